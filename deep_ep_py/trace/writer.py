"""The queue of records, and the thread that empties it onto the disk."""

import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from deep_ep_py.options import Options
from deep_ep_py.trace.files import Series
from deep_ep_py.trace.format import FORMAT, VERSION, members

_CLOSE_SECS = 5.0  # a disk that hangs delays the end of a program no longer than this
_log = logging.getLogger("deep_ep_py.trace")


class Writer:
    """Callers encode their own records, so the thread holds the GIL only to number them."""

    def __init__(self, options: Options, rank: int, num_ranks: int, state: dict[str, Any]) -> None:
        self.origin_ns = time.monotonic_ns()
        self.state = state
        """What the records so far have declared. Each file's header repeats it."""
        self.collect: Callable[[bool], None] = lambda is_last: None
        """Called before each flush, to `put` records that had to wait for a device."""
        self._header = {
            "format": FORMAT,
            "version": VERSION,
            "rank": rank,
            "num_ranks": num_ranks,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "unix_ns": time.time_ns(),
        }
        self.series = Series(options, rank, lambda: {**self._header, "state": self.state.copy()})
        self._flush_records, self._flush_secs = options.trace_flush_records, options.trace_flush_secs
        self._queue_bytes, self._wake_bytes = options.trace_queue_bytes, options.trace_queue_bytes // 8
        self._records: list[bytes | tuple[str, Any, bytes]] = []
        # Callers add to the first of each pair, and the thread to the second.
        self._bytes_in = self._bytes_out = self._num_dropped = self._num_told = 0
        self._num_unwritten, self._disk_error = 0, ""
        self._is_woken = self._is_closed = False
        # Unlike an Event, this may be signalled from a finalizer that has interrupted its own use.
        self._alarms: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="deep_ep_py trace", daemon=True)
        self._thread.start()

    def put(self, record: bytes) -> None:
        """Queues the members of a JSON object. It never waits."""
        waiting = self._bytes_in - self._bytes_out
        if waiting >= self._queue_bytes:
            self._num_dropped += 1
            return
        size = len(record)
        self._bytes_in += size
        self._records.append(record)
        if (len(self._records) >= self._flush_records or waiting > self._wake_bytes) and not self._is_woken:
            self.wake()

    def put_state(self, name: str, value: Any, record: bytes) -> None:
        self.put(record)
        self._records.append((name, value, record))

    def drop(self) -> None:
        self._num_dropped += 1

    def wake(self) -> None:
        self._is_woken = True
        self._alarms.put(None)

    def flush(self) -> None:
        if not self._is_closed:
            self._alarms.put(done := threading.Event())
            done.wait(_CLOSE_SECS)

    def close(self) -> None:
        self._is_closed = True
        self.wake()
        if threading.current_thread() is not self._thread:  # the garbage collector runs on any thread
            self._thread.join(_CLOSE_SECS)

    def _work(self) -> None:
        is_last = False
        while not is_last:
            try:
                done = self._alarms.get(timeout=self._flush_secs)
            except queue.Empty:
                done = None
            is_last, self._is_woken = self._is_closed, False
            self.collect(is_last)
            self._flush()
            if done is not None:
                done.set()
            if not is_last:
                self.series.tidy()
        self._queue_bytes = 0
        self.series.close()

    def _flush(self) -> None:
        items: list[Any] = self._records[:]
        del self._records[: len(items)]
        start = 0
        if tuple in set(map(type, items)):
            for end, item in enumerate(items):
                if type(item) is tuple:
                    self._write(items[start:end])
                    self.state[item[0]], start = item[1], end + 1
        self._write(items[start:])
        if (count := self._num_dropped - self._num_told) and self._tell_of_drops(count, "the queue was full"):
            self._num_told += count

    def _write(self, records: list[bytes]) -> None:
        if self._num_unwritten and self._tell_of_drops(self._num_unwritten, self._disk_error):
            self._num_unwritten = 0
        self._num_unwritten += len(records) if self._num_unwritten else self._append(records)
        self._bytes_out += sum(map(len, records))

    def _tell_of_drops(self, count: int, reason: str) -> bool:
        now = time.monotonic_ns() - self.origin_ns
        return not self._append([members({"op": "dropped", "start_ns": now, "count": count, "reason": reason})])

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
