"""Lets `import deep_ep` find this library, on request, where DeepEP itself is not installed.

The package named `deep_ep` lies in a folder that is on nobody's path until `enable` or `install` puts it there.
"""

import importlib
import os
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path

_NAME = "deep_ep"
_FOLDER = Path(__file__).resolve().parent / "path"


def enable() -> None:
    """Gives the name to this process and to those that it starts from now on. Call it before importing a framework."""
    _check_name_is_free()
    if str(_FOLDER) not in sys.path:
        sys.path.append(str(_FOLDER))
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if str(_FOLDER) not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([*inherited, str(_FOLDER)])
    importlib.invalidate_caches()


def install() -> Path:
    """Gives the name to every process that starts in this Python environment. Returns the one file that it writes."""
    _check_name_is_free()
    _path_file().write_text(f"{_FOLDER}\n", encoding="utf-8")
    return _path_file()


def uninstall() -> None:
    _path_file().unlink(missing_ok=True)


def find_other() -> ModuleSpec | None:
    """The `deep_ep` that would be imported if ours did not exist."""
    others = [entry for entry in sys.path if Path(entry).resolve() != _FOLDER]
    for finder in sys.meta_path:
        is_by_path = finder is importlib.machinery.PathFinder
        spec = finder.find_spec(_NAME, others if is_by_path else None)
        # A folder with no __init__.py, as an uninstall may leave behind, has no origin.
        if spec is not None and spec.origin is not None and _FOLDER not in Path(spec.origin).resolve().parents:
            return spec
    return None


def _check_name_is_free() -> None:
    if (other := find_other()) is not None:
        raise ImportError(
            f"The name {_NAME} belongs to {other.origin}, which is left as it is. "
            "Uninstall that package first, or import deep_ep_py by its own name."
        )


def _path_file() -> Path:
    return Path(sysconfig.get_path("purelib")) / "deep_ep_py_alias.pth"
