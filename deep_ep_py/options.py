"""Settings."""

import dataclasses
import os
import tomllib
from pathlib import Path
from typing import Any

_PREFIX = "DEEP_EP_"
_FILE_VARIABLE = "DEEP_EP_OPTIONS_FILE"
_MAX_TIMEOUT_SECS = 10**7
_CHOICES = {
    "kernels": ("auto", "native", "triton"),
    "link": ("auto", "torch", "nixl", "nvshmem"),
    "instruction_set": ("auto", "avx512", "avx2", "baseline"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of a buffer. `Options(...)` takes only its keywords; `Options.load(...)` also reads the rest."""

    timeout_secs: float = 100.0
    """How long a call waits for a rank that is alive but does not take part."""
    kernels: str = "auto"
    """`native` (C++) or `triton`. `auto` takes the first for CPU tensors and the second for CUDA tensors."""
    link: str = "auto"
    """`auto` maps the peers on this host and reaches the others as it can. The other values force one link for all."""
    instruction_set: str = "auto"
    """Which build of the native kernels runs. `auto` takes the widest that the processor has."""

    def __post_init__(self) -> None:
        if isinstance(self.timeout_secs, bool) or not isinstance(self.timeout_secs, int | float):
            raise TypeError(f"timeout_secs is {self.timeout_secs!r}, but must be a number of seconds.")
        if not 0 < self.timeout_secs <= _MAX_TIMEOUT_SECS:
            raise ValueError(
                f"timeout_secs is {self.timeout_secs}, but must be above 0 and at most {_MAX_TIMEOUT_SECS}."
            )
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {', '.join(choices)}.")

    @classmethod
    def load(cls, file: str | os.PathLike[str] | None = None, **keywords: Any) -> "Options":
        """Reads a TOML file, then `DEEP_EP_*` variables, then `keywords`. A later source wins.

        The file defaults to `$DEEP_EP_OPTIONS_FILE`. The variable of `timeout_secs` is `DEEP_EP_TIMEOUT_SECS`.
        """
        options = cls()
        if file := file or os.environ.get(_FILE_VARIABLE):
            options = options._with(_read_file(Path(file)), f"In {file}")
        for variable, text in os.environ.items():
            if variable.startswith(_PREFIX) and variable != _FILE_VARIABLE and text.strip():
                options = options._with({variable.removeprefix(_PREFIX).lower(): text}, f"In ${variable}")
        return options._with(keywords, "In the keywords")

    def _with(self, settings: dict[str, Any], source: str) -> "Options":
        types = {field.name: field.type for field in dataclasses.fields(self)}
        try:
            if unknown := settings.keys() - types.keys():
                raise ValueError(f"{min(unknown)!r} is not a setting. The settings are {', '.join(types)}.")
            parsed = {name: _parse(name, value, types[name]) for name, value in settings.items()}
            return dataclasses.replace(self, **parsed)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{source}: {error}") from None


def _parse(name: str, value: Any, wanted: object) -> Any:
    if not isinstance(value, str):
        return value
    if wanted is str:
        return value.strip().lower()
    try:
        return float(value)
    except ValueError:
        raise ValueError(f"{name} is {value!r}, but must be a number.") from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {path} as TOML in UTF-8: {error}") from None
