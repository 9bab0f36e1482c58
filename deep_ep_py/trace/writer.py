"""The queue of records, and the thread that empties it onto the disk."""

import logging
import os
import queue
import socket
import threading
import time
from typing import Any, NamedTuple, Protocol

from deep_ep_py.options import Options
from deep_ep_py.trace.files import Series
from deep_ep_py.trace.format import FORMAT, VERSION, members

_CLOSE_SECS = 5.0  # a disk that hangs delays the end of a program no longer than this
_DEVICE_SECS = 2.0  # and a device no longer than this
_log = logging.getLogger("deep_ep_py.trace")


class Promise(Protocol):
    """A record that waits for a device. Those behind it wait too, so the order holds."""

    def __len__(self) -> int:
        """About how many bytes it holds."""

    def __call__(self) -> bytes | None:
        """The record, or None if it is not ready. Only the writer's thread calls it."""


class _State(NamedTuple):
    name: str
    value: Any
    start_ns: int

    def record(self) -> bytes:
        return members({"op": "state", "start_ns": self.start_ns, "name": self.name, "value": self.value})


class Writer:
    """Callers encode their own records, so the thread holds the GIL only to number them."""

    def __init__(self, options: Options, rank: int, num_ranks: int) -> None:
        self.origin_ns = time.monotonic_ns()
        states: dict[str, _State] = {}
        about = {"rank": rank, "num_ranks": num_ranks, "host": socket.gethostname(), "pid": os.getpid()}
        about["unix_ns"] = time.time_ns()

        def header(run: str, part: int) -> dict[str, Any]:
            values = {name: state.value for name, state in states.items()}
            return {"format": FORMAT, "version": VERSION, "run": run, "part": part, **about, "state": values}

        self.series, self._states = Series(options, rank, header), states
        self._flush_records, self._flush_secs = options.trace_flush_records, options.trace_flush_secs
        self._queue_bytes, self._wake_bytes = options.trace_queue_bytes, options.trace_queue_bytes // 32
        self._items: list[Any] = []
        # Callers add to the first of each pair, and the thread to the second.
        self._bytes_in = self._bytes_out = self._num_dropped = self._num_told = 0
        self._num_unwritten, self._disk_error = 0, ""
        self._is_woken = self._is_closed = False
        # Unlike an Event, this may be signalled from a finalizer that has interrupted its own use.
        self._alarms: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="deep_ep_py trace", daemon=True)
        self._thread.start()

    def put(self, record: bytes | Promise) -> bool:
        """Queues the members of a JSON object, or else counts a drop and returns False. It never waits."""
        waiting = self._bytes_in - self._bytes_out
        if waiting >= self._queue_bytes:
            self._num_dropped += 1
            return False
        size = len(record)
        self._bytes_in += size
        self._items.append(record)
        if (len(self._items) >= self._flush_records or waiting > self._wake_bytes) and not self._is_woken:
            self.wake()
        return True

    def put_state(self, name: str, value: Any) -> None:
        """Other records rest on it, so a full queue takes it too."""
        if not self._is_closed:
            self._items.append(_State(name, value, time.monotonic_ns() - self.origin_ns))

    def drop(self, reason: str) -> None:
        """Counts a record that could not be made."""
        self.put(self._notice(1, reason))

    def wake(self) -> None:
        if not self._is_closed:
            self._is_woken = True
            self._alarms.put(None)

    def flush(self) -> None:
        if not self._is_closed:
            self._alarms.put(done := threading.Event())
            done.wait(_CLOSE_SECS)

    def close(self) -> None:
        self._is_closed, self._queue_bytes = True, 0
        self._alarms.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector runs on any thread
            self._thread.join(_CLOSE_SECS)

    def _work(self) -> None:
        while not self._is_closed:
            try:
                done = self._alarms.get(timeout=self._flush_secs)
            except queue.Empty:
                done = None
            self._is_woken = False
            self._flush()
            if done is not None:
                done.set()
            self.series.tidy()
        deadline = time.monotonic() + _DEVICE_SECS
        while not self._flush() and time.monotonic() < deadline:
            time.sleep(0.001)
        if self._items:
            self._write([self._notice(len(self._items), "the GPU had not finished")])
        self.series.close()

    def _flush(self) -> bool:
        """Returns whether every promise was ready."""
        items, num_dropped = self._items[:], self._num_dropped
        if set(map(type, items)) <= {bytes}:
            records, count, num_bytes = items, len(items), sum(map(len, items))
        else:
            records, count, num_bytes = [], 0, 0
            for item in items:
                if isinstance(item, _State):
                    self._write([*records, item.record()])
                    self._states[item.name], records = item, []
                elif (record := item if isinstance(item, bytes) else item()) is not None:
                    records.append(record)
                    num_bytes += len(item)
                else:
                    break
                count += 1
        del self._items[:count]
        self._write(records)
        self._bytes_out += num_bytes
        if num_dropped > self._num_told and not self._append(
            [self._notice(num_dropped - self._num_told, "queue full")]
        ):
            self._num_told = num_dropped
        return count == len(items)

    def _write(self, records: list[bytes]) -> None:
        if self._num_unwritten:  # a state may have been among them
            states = [state.record() for state in self._states.values()]
            if not self._append([*states, self._notice(self._num_unwritten, self._disk_error)]):
                self._num_unwritten = 0
        self._num_unwritten += len(records) if self._num_unwritten else self._append(records)

    def _notice(self, count: int, reason: str) -> bytes:
        now = time.monotonic_ns() - self.origin_ns
        return members({"op": "dropped", "start_ns": now, "count": count, "reason": reason})

    def _append(self, records: list[bytes]) -> int:
        """Returns how many could not be written."""
        end = self.series.num_lines + len(records)
        try:
            self.series.append(records)
        except OSError as error:
            if not self._disk_error:
                _log.warning("Records are being dropped: cannot write to %s: %s", self.series.folder, error)
            self._disk_error = error.strerror or str(error)
        return end - self.series.num_lines
