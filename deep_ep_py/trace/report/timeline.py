"""A timeline in the Trace Event Format, the JSON that Perfetto and chrome://tracing open."""

import json
from typing import Any, TextIO

from deep_ep_py.trace.reader import Record, Series

_MAX_LANES = 64
_LEFT_OUT = frozenset({"n", "op", "start_ns", "ns", "at", "ids", "blocks", "value"})
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Timeline:
    """Each rank of each run is a process. Times count from `unix_ns`, by each host's own clock.

    The slices of a thread must not overlap, so operations that do go to further lanes, each a thread.
    """

    def __init__(self, file: TextIO, unix_ns: int) -> None:
        self._file, self._unix_ns = file, unix_ns
        self._pid = self._offset_ns = self._num_overflows = 0
        self._lane_ends: list[int] = []
        self._separator = "\n"
        file.write('{"displayTimeUnit":"ns","traceEvents":[')

    def begin(self, run: str, series: Series) -> None:
        """The records that follow are this rank's."""
        self._pid, self._offset_ns, self._lane_ends = self._pid + 1, series.unix_ns - self._unix_ns, []
        self._write(0, ph="M", name="process_name", args={"name": f"rank {series.rank} on {series.host}, run {run}"})

    def add(self, record: Record) -> None:
        start, name = self._offset_ns + record["start_ns"], record["op"]
        args = {key: value for key, value in record.items() if key not in _LEFT_OUT}
        if "ns" not in record:
            if name == "dropped":
                self._write(0, ph="i", s="p", name=name, ts=start / 1000, args=args)
        elif (lane := self._take_lane(start, start + record["ns"])) is not None:
            self._write(lane, ph="X", name=name, ts=start / 1000, dur=record["ns"] / 1000, args=args)
        else:
            self._num_overflows += 1
            same = {"name": name, "cat": "deep_ep", "id": self._num_overflows}
            self._write(0, ph="b", ts=start / 1000, args=args, **same)
            self._write(0, ph="e", ts=(start + record["ns"]) / 1000, **same)

    def close(self) -> None:
        self._file.write("\n]}\n")

    def _take_lane(self, start: int, end: int) -> int | None:
        for lane, busy_until in enumerate(self._lane_ends):
            if busy_until <= start:
                self._lane_ends[lane] = end
                return lane
        if (lane := len(self._lane_ends)) == _MAX_LANES:
            return None
        self._lane_ends.append(end)
        self._write(lane, ph="M", name="thread_name", args={"name": "overlapping" if lane else "operations"})
        return lane

    def _write(self, lane: int, **event: Any) -> None:
        event["pid"], event["tid"] = self._pid, self._pid * _MAX_LANES + lane
        try:
            text = _encode(event)
        except (ValueError, RecursionError):  # a NaN, which Python reads but JSON lacks
            text = _encode({**event, "args": {}})
        self._file.write(self._separator + text)
        self._separator = ",\n"
