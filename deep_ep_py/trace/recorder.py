"""What the rest of the library calls to log an operation."""

import json
import multiprocessing.util
import time
from typing import Any

from deep_ep_py.options import Options
from deep_ep_py.trace.format import members, outcome_of
from deep_ep_py.trace.writer import Writer


def open_recorder(options: Options, rank: int, num_ranks: int) -> "Recorder | None":
    """A recorder that writes a series of files of its own, or None if `options.trace_dir` is not set.

    A buffer has one already, as its `recorder`. A folder that cannot be written to raises ValueError.
    """
    return Recorder(options, rank, num_ranks) if options.trace_dir else None


class Recorder:
    """Logs one rank's operations. Any thread may call it, and no call but `flush` and `close` waits for the disk.

        start_ns = time.monotonic_ns()
        ...
        if recorder is not None:
            recorder.record("kv_push", start_ns, "ok", peer=1, blocks=[[3, 4]], bytes=1 << 20)

    It closes when its last reference goes, and at the end of the program.
    """

    def __init__(self, options: Options, rank: int, num_ranks: int) -> None:
        self.writer = Writer(options, rank, num_ranks)
        self.lent: dict[str, dict[str, Any]] = {}
        """Fields that a buffer adds to the next record of an operation that it has carried."""
        # Unlike atexit, this also runs when a worker of multiprocessing ends, and never in a forked child.
        self._close = multiprocessing.util.Finalize(self, self.writer.close, exitpriority=0)

    def record(self, op: str, start_ns: int, outcome: str | BaseException, **fields: Any) -> None:
        """Logs an operation that began at `start_ns`, from `time.monotonic_ns()`, and has just ended.

        `outcome` is "ok", another word such as "cancelled", or the exception that ended it. `fields` are what JSON
        holds; tuples, ranges, numpy arrays and CPU tensors become lists, and anything else its `str`. The report sums
        `bytes`, and reads `wait_ns` as the time waited for each rank. Pass enough to repeat the operation, but never
        activations, prompts, or keys that were made from a prompt.
        """
        record = {"op": op, "start_ns": start_ns - self.writer.origin_ns, "ns": time.monotonic_ns() - start_ns}
        self.writer.put(members({**record, **outcome_of(outcome), **self.lent.pop(op, {}), **fields}))
        if isinstance(outcome, BaseException):  # the process may be about to end
            self.writer.wake()

    def declare(self, name: str, **fields: Any) -> None:
        """Logs a fact that later records rest on, such as a cache's layout, in place of the last one of that name.

        Every later file repeats it in its header, so it outlives the clean-up of old files.
        """
        self.writer.put_state(name, json.loads(b"{%b}" % members(fields)))  # a copy, which the caller cannot change

    def flush(self) -> None:
        """Returns once the records so far are in their file, or after 5 s. It does not wait for a GPU's calls."""
        self.writer.flush()

    def close(self) -> None:
        """Writes what is left. Later records are ignored."""
        self._close()
