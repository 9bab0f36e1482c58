"""A timeline in the Trace Event Format, the JSON that Perfetto and chrome://tracing open."""

import json
from typing import Any, TextIO

from deep_ep_py.trace.reader import Record, Series

_LEFT_OUT = frozenset({"n", "op", "start_ns", "ns", "at", "ids", "blocks", "value"})
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Timeline:
    """Each rank of each run is a process. Times count from `unix_ns`, by each host's own clock."""

    def __init__(self, file: TextIO, unix_ns: int) -> None:
        self._file, self._unix_ns = file, unix_ns
        self._pid = self._offset_ns = self._num_overlaps = 0
        self._busy_until: int | None = None
        self._separator = "\n"
        file.write('{"displayTimeUnit":"ns","traceEvents":[')

    def begin(self, run: str, series: Series) -> None:
        """The records that follow are this rank's."""
        self._pid, self._offset_ns, self._busy_until = self._pid + 1, series.unix_ns - self._unix_ns, None
        self._write(ph="M", name="process_name", args={"name": f"rank {series.rank} on {series.host}, run {run}"})
        self._write(ph="M", name="thread_name", args={"name": "operations"})

    def add(self, record: Record) -> None:
        start, name = self._offset_ns + record["start_ns"], record["op"]
        args = {key: value for key, value in record.items() if key not in _LEFT_OUT}
        if "ns" not in record:
            if name == "dropped":
                self._write(ph="i", s="t", name=name, ts=start / 1000, args=args)
        elif self._busy_until is None or start >= self._busy_until:
            self._busy_until = start + record["ns"]
            self._write(ph="X", name=name, ts=start / 1000, dur=record["ns"] / 1000, args=args)
        else:  # a thread's slices must nest, but asynchronous ones may overlap
            self._num_overlaps += 1
            same = {"name": name, "cat": "deep_ep", "id2": {"local": hex(self._num_overlaps)}}
            self._write(ph="b", ts=start / 1000, args=args, **same)
            self._write(ph="e", ts=(start + record["ns"]) / 1000, **same)

    def close(self) -> None:
        self._file.write("\n]}\n")

    def _write(self, **event: Any) -> None:
        event["pid"] = event["tid"] = self._pid
        try:
            text = _encode(event)
        except (ValueError, RecursionError):  # a NaN, which Python reads but JSON lacks
            text = _encode({**event, "args": {}})
        self._file.write(self._separator + text)
        self._separator = ",\n"
