"""The optional packages, and how to install them."""

import importlib.util

_PACKAGES = {"nvshmem": "nvshmem4py-cu13", "transformers": "transformers accelerate"}  # where the module's name differs


def install_command(module: str) -> str:
    return f"pip install {_PACKAGES.get(module, module)}"


def require(module: str, what: str) -> None:
    """`what` needs `module`."""
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(f"{what} needs {module}, which is not installed. Run: {install_command(module)}")


class MissingExtraError(ImportError, RuntimeError):
    pass
