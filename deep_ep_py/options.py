"""Settings."""

import dataclasses
import os
import re
import tomllib
from pathlib import Path
from typing import Any

_PREFIX = "DEEP_EP_"
_FILE_VARIABLE = "DEEP_EP_OPTIONS_FILE"
_MAX_SECS = 10**7
_MAX_FILE_BYTES = 1 << 20
CHOICES = {
    "kernels": ("auto", "native", "triton"),
    "link": ("auto", "torch", "nixl", "nvshmem"),
    "instruction_set": ("auto", "avx512", "avx2", "baseline"),
}
_MOST = {"trace_max_age_secs": 10**10}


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

    trace_dir: str | os.PathLike[str] | None = None
    """The folder for the operation log. Without one, nothing is recorded."""
    trace_flush_records: int = 2048
    """Records are written once this many wait."""
    trace_flush_secs: float = 1.0
    """They are also written this often."""
    trace_queue_bytes: int = 32 << 20
    """While this much waits to be written, further records are dropped and counted."""
    trace_file_bytes: int = 16 << 20
    """A file of this size is compressed, and the next is begun."""
    trace_max_bytes: int = 1 << 30
    """The oldest files of a rank number are deleted while they take more than this together."""
    trace_max_age_secs: float = 7 * 24 * 3600.0
    """Files that are older than this are deleted."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type in (int, float):
                _check_number(name, value, field.type is int)
            elif name in CHOICES and value not in CHOICES[name]:
                raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(CHOICES[name])}.")
        if not isinstance(self.trace_dir, str | os.PathLike | None):
            raise TypeError(f"trace_dir is {self.trace_dir!r}, but must be the path of a folder.")

    @classmethod
    def load(cls, file: str | os.PathLike[str] | None = None, **keywords: Any) -> "Options":
        """Reads a TOML file, then `DEEP_EP_*` variables, then `keywords`. A later source wins.

        The file defaults to `$DEEP_EP_OPTIONS_FILE`. The variable of `timeout_secs` is `DEEP_EP_TIMEOUT_SECS`.
        """
        options = cls()
        if file := file or os.environ.get(_FILE_VARIABLE):
            for name, value, line in _read_file(Path(file)):
                options = options._with(name, value, f"In {file}, line {line}")
        for variable, text in os.environ.items():
            if variable.startswith(_PREFIX) and variable != _FILE_VARIABLE and text.strip():
                options = options._with(variable.removeprefix(_PREFIX).lower(), text, f"In ${variable}")
        for name, value in keywords.items():
            options = options._with(name, value, "In the keywords")
        return options

    def _with(self, name: str, value: Any, source: str) -> "Options":
        types = {field.name: field.type for field in dataclasses.fields(self)}
        try:
            if isinstance(value, dict):
                raise ValueError(f"{name!r} is a table, but settings stand at the top level: {', '.join(types)}.")
            if name not in types:
                raise ValueError(f"{name!r} is not a setting. The settings are {', '.join(types)}.")
            return dataclasses.replace(self, **{name: _parse(name, value, types[name])})
        except (TypeError, ValueError) as error:
            raise type(error)(f"{source}: {error}") from None


def _check_number(name: str, value: Any, is_whole: bool) -> None:
    if isinstance(value, bool) or not isinstance(value, int if is_whole else int | float):
        raise TypeError(f"{name} is {value!r}, but must be {'a whole number' if is_whole else 'a number of seconds'}.")
    most = _MOST.get(name, 1 << 60 if is_whole else _MAX_SECS)
    if not 0 < value <= most:
        raise ValueError(f"{name} is {value}, but must be above 0 and at most {most}.")


def _parse(name: str, value: Any, wanted: object) -> Any:
    if isinstance(value, str):
        if wanted not in (int, float):
            return value.strip().lower() if name in CHOICES else value.strip() or None
        try:
            value = float(value)
        except ValueError:
            raise ValueError(f"{name} is {value!r}, but must be a number, with no unit or separators.") from None
    return int(value) if wanted is int and isinstance(value, float) and value.is_integer() else value


def _read_file(path: Path) -> list[tuple[str, Any, int]]:
    """Each top-level key, with its value and its line."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {path} as TOML in UTF-8: {error}") from None
    if len(text) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {_MAX_FILE_BYTES} bytes, which is too long for a file of settings.")
    lines = text.split("\n")
    try:
        settings = tomllib.loads(text + "\n")  # the last line, too, then has its number in an error
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        number = min(int(place[1]), len(lines)) if place else len(text.rstrip().split("\n"))
        raise ValueError(
            f"In {path}, line {number}: {lines[number - 1].strip()[:200]!r} is not valid TOML. {error}. "
            'A line is key = number or key = "text", in straight quotes, and each key comes once.'
        ) from None
    first_lines: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if key := re.match(r"""[\s\[]*(?:"(.*?)"|'(.*?)'|([\w-]+))""", line):
            first_lines.setdefault(key[key.lastindex or 0], number)
    return [(name, value, first_lines.get(name, 1)) for name, value in settings.items()]
