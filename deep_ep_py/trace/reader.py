"""Finds the runs in a folder, and streams their records. Whatever is amiss is noted by file and line."""

import contextlib
import functools
import gzip
import json
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from deep_ep_py.layout import MAX_RANKS
from deep_ep_py.trace.format import FORMAT, VERSION, FileName

_MAX_LINE_CHARS = 1 << 28
_MAX_PROBLEMS = 100
_MAX_NUMBER = 1 << 63
_LASTING = ("buffer", "kv_cache")  # the states that a series declares first, and once

Record = dict[str, Any]
"""A line of a log. The reader adds "at", its `Place`."""
BAD_VALUE = (KeyError, IndexError, TypeError, ValueError, OverflowError, AttributeError)
"""What using a field that a file got wrong raises."""


class TraceError(ValueError):
    """The input cannot be used at all."""


class Place(NamedTuple):
    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


@contextlib.contextmanager
def blaming(place: Place, action: str) -> Iterator[None]:
    """Turns what a wrong field raises into an error that names its line."""
    try:
        yield
    except TraceError:
        raise
    except BAD_VALUE as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise TraceError(f"{place}: cannot {action}: {cause}") from error


class Problems:
    """Keeps the first hundred, and counts the rest."""

    def __init__(self) -> None:
        self.first: list[tuple[Place, str]] = []
        self.count = 0

    def add(self, place: Place, message: str) -> None:
        self.count += 1
        if self.count <= _MAX_PROBLEMS:
            self.first.append((place, message[:500]))

    def lines(self) -> list[str]:
        lines = [f"{place}: {message}" for place, message in self.first]
        return lines + [f"... and {self.count - _MAX_PROBLEMS:,} more"] * (self.count > _MAX_PROBLEMS)


@dataclass
class Series:
    """One rank's files, in order."""

    rank: int
    num_ranks: int
    host: str
    unix_ns: int
    """The time of day at which `start_ns` is 0."""
    files: dict[int, Path] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    """What is declared where its first file begins."""

    @property
    def start(self) -> Place:
        return Place(self.files[min(self.files)], 1)

    @property
    def num_bytes(self) -> int:
        return sum(map(size_of, self.files.values()))

    def records(self, problems: Problems, on_read: Callable[[int], object] | None = None) -> Iterator[Record]:
        """A header's states come as records too, where what declared them is gone. `on_read` is told of bytes read."""
        next_number, next_part = 0, 0
        for part, path in sorted(self.files.items()):
            lines = objects(path, problems, on_read)
            header = next(lines, None)
            if header is None:  # it has been cleaned up since the folder was listed
                continue
            if part != next_part:
                lost = f"file {next_part} is" if part == next_part + 1 else f"files {next_part} to {part - 1} are"
                problems.add(header["at"], f"gap: rank {self.rank}'s {lost} missing, or cleaned up")
                for name, value in header.get("state", {}).items():
                    yield {"op": "state", "start_ns": 0, "name": name, "value": value, "at": header["at"]}
                next_number = -1
            next_part = part + 1
            for record in lines:
                number = record.get("n")
                if type(number) is int and number != next_number:
                    if number < next_number:
                        problems.add(record["at"], f"record {number} comes twice, or out of order")
                        continue
                    if next_number >= 0:
                        problems.add(record["at"], f"gap: records {next_number} to {number - 1} are missing")
                if fault := _fault_of(record, self.num_ranks):
                    problems.add(record["at"], fault)
                else:
                    if record["op"] == "dropped":
                        count, reason = record.get("count"), record.get("reason")
                        problems.add(record["at"], f"gap: the recorder dropped {count} records ({reason})")
                    yield record
                next_number = number + 1 if type(number) is int else next_number + 1


@dataclass
class Run:
    """What the ranks of one buffer, or of one job's KV exchange, recorded."""

    name: str
    num_ranks: int
    job: str | None = None
    """The name by which a KV exchange's peers know it."""
    series: dict[int, Series] = field(default_factory=dict)

    @property
    def first(self) -> Series:
        return self.series[min(self.series)]

    @property
    def num_bytes(self) -> int:
        return sum(series.num_bytes for series in self.series.values())

    def missing_ranks(self) -> tuple[Place, str] | None:
        if not (missing := [rank for rank in range(self.num_ranks) if rank not in self.series]):
            return None
        ranks = f"rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
        return self.first.start, f"the run has {self.num_ranks} ranks, but no file of {ranks}"


def find_runs(source: Path, problems: Problems, only: str | None = None) -> list[Run]:
    """The runs in a folder and the folders below it, or in one file, oldest first. `only` is a part of a name."""
    if not source.exists():
        raise TraceError(f"{source} does not exist.")
    paths = [source] if source.is_file() else sorted([*source.rglob("*.jsonl"), *source.rglob("*.jsonl.gz")])
    runs: dict[str, Run] = {}
    for path in filter(Path.is_file, paths):
        name = FileName.parse(path.name)
        if name and name.is_compressed and path.with_suffix("").exists():  # a rank is, or was, compressing it
            continue
        if (header := _header_of(path, problems)) is None or (only or "") not in header["run"]:
            continue
        run = runs.setdefault(header["run"], Run(header["run"], header["num_ranks"], header.get("job")))
        if header["num_ranks"] != run.num_ranks:
            problems.add(header["at"], f"num_ranks is {header['num_ranks']}, but {run.num_ranks} in the run's others")
            continue
        about = header["rank"], run.num_ranks, str(header.get("host", "")), header["unix_ns"]
        series = run.series.setdefault(header["rank"], Series(*about))
        if (first := series.files.setdefault(header["part"], path)) != path:
            problems.add(header["at"], f"it is left out, as another copy of {first}")
        elif header["part"] == min(series.files):
            series.state = {name: header["state"][name] for name in _LASTING if name in header["state"]}
    if not runs:
        what = f"run with {only!r} in its name" if only else "log. Set DEEP_EP_TRACE_DIR to record one"
        raise TraceError("\n".join([*problems.lines(), f"{source} holds no {what}."]))
    return sorted(runs.values(), key=lambda run: min(series.unix_ns for series in run.series.values()))


def objects(path: Path, problems: Problems, on_read: Callable[[int], object] | None = None) -> Iterator[Record]:
    """The JSON objects of a file that has one on each line. It is gzip if its name ends in `.gz`."""
    number, position, decode = 0, 0, json.JSONDecoder().decode
    if not path.exists() and Path(f"{path}.gz").exists():  # it has been rotated since the folder was listed
        path = Path(f"{path}.gz")
    is_packed = path.suffix == ".gz"
    try:
        with (gzip.open if is_packed else open)(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(iter(functools.partial(file.readline, _MAX_LINE_CHARS), ""), 1):
                if on_read is not None and (not is_packed or not number % 256):
                    step = os.lseek(file.fileno(), 0, os.SEEK_CUR) - position if is_packed else len(line)
                    position += step
                    on_read(step)
                try:
                    record = decode(line)
                    record["at"] = Place(path, number)
                except (ValueError, TypeError, RecursionError):
                    if len(line) == _MAX_LINE_CHARS:
                        raise OSError(f"the line before this has over {_MAX_LINE_CHARS:,} characters") from None
                    if line.strip():
                        whole = f"it is not a JSON object in UTF-8: {line.strip()[:40]!r}"
                        problems.add(Place(path, number), whole if line[-1] == "\n" else "the last line is cut short")
                    continue
                yield record
    except (OSError, EOFError, zlib.error) as error:
        problems.add(Place(path, number + 1), f"cannot read on from here: {error}")
    if on_read is not None:
        on_read(size_of(path) - position)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < _MAX_NUMBER


def _header_of(path: Path, problems: Problems) -> Record | None:
    own = Problems()
    lines = objects(path, own)
    if (header := next(lines, {})).get("format") != FORMAT:
        cause = own.first[0][1] if own.count else "it has other fields" if header else "it is empty"
        problems.add(Place(path, 1), f"the file is left out, as it does not begin with a log's header: {cause}")
        return None
    version, place = header.get("version"), header["at"]
    if is_count(version) and version != VERSION:
        raise TraceError(f"{place}: the format is version {version}, but this release reads {VERSION}. Upgrade it.")
    if isinstance(state := header.get("state"), dict):
        if (second := next(lines, {})).get("op") == "state" and second.get("name") in _LASTING:
            state[second["name"]] = second.get("value")
        if isinstance(cache := state.get("kv_cache"), dict):  # each rank of its job has named a run of its own
            job = str(cache.get("job"))
            header |= {"run": f"kv-{job}", "job": job, "rank": cache.get("rank"), "num_ranks": cache.get("num_ranks")}
    wrong = [name for name in ("version", "part", "rank", "num_ranks", "unix_ns") if not is_count(header.get(name))]
    wrong += [name for name, kind in (("run", str), ("state", dict)) if not isinstance(header.get(name), kind)]
    if wrong or not header["rank"] < header["num_ranks"] <= MAX_RANKS:
        name = (wrong or ["rank"])[0]
        problems.add(place, f"it is left out, as its header's {name} is {header.get(name)!r}")
        return None
    return header


def _fault_of(record: Record, num_ranks: int) -> str | None:
    """Checks the fields that every kind of record shares."""
    get = record.get
    start, waits, size = get("start_ns"), get("wait_ns"), get("bytes", 0)
    if type(get("n")) is not int:
        name = "n"
    elif type(get("op")) is not str:
        name = "op"
    elif type(start) is not int or abs(start) >= _MAX_NUMBER:
        name = "start_ns"
    elif not is_count(get("ns", 0)):
        name = "ns"
    elif type(get("outcome", "")) is not str:
        name = "outcome"
    elif not is_count(size):
        name = "bytes"
    elif waits is not None and not (type(waits) is list and len(waits) == num_ranks and all(map(is_count, waits))):
        name = "wait_ns"
    else:
        return None
    return f"the record is left out, as its {name} is {get(name)!r}"
