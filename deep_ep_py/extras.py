"""The optional packages, and how to install them."""

import importlib.util

_PACKAGES = {"nvshmem": "nvshmem4py-cu13", "transformers": "transformers accelerate"}  # where the module's name differs


def install_command(module: str) -> str:
    return f"pip install {_PACKAGES.get(module, module)}"


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(module: str, what: str) -> None:
    """`what` needs `module`."""
    if not is_installed(module):
        raise MissingExtraError(f"{what} needs {module}, which is not installed. Run: {install_command(module)}")


class MissingExtraError(ImportError, RuntimeError):
    """A RuntimeError too, as a missing link is a reason to fall back."""
