"""When a repeated operation starts, how long it takes, and whether its result is right."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from deep_ep_py.elastic import ElasticBuffer
from deep_ep_py.launch import is_under_torchrun, world
from deep_ep_py.options import Options
from deep_ep_py.text import size
from deep_ep_py.trace.latencies import Latencies
from deep_ep_py.trace.reader import Place, Problems, Record

_SHARED_BYTES = 128
_SPIN_NS = 300_000  # a sleep may overshoot by about this much
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Settings:
    options: Options
    device: str
    is_paced: bool = False
    is_checked: bool = True


class Stage:
    """One rank's. Every rank makes one, and calls `line_up` at the same points."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.rank, self.num_ranks = settings, dist.get_rank(), dist.get_world_size()
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if settings.device == "cuda" else torch.device("cpu")
        )
        if settings.device == "cpu" and settings.options.kernels == "triton":
            os.environ["TRITON_INTERPRET"] = "1"
        self.problems, self.wrong = Problems(), Problems()
        self.left_out: Counter[str] = Counter()
        self.stand_ins = 0
        """The calls in which this rank took part with no record of its own."""
        self.links: set[str] = set()
        self.remarks: list[str] = []
        self._times: dict[str, dict[str, Latencies]] = defaultdict(lambda: defaultdict(Latencies))
        self._bytes: Counter[str] = Counter()
        self._num_checks = self._lag_ns = 0
        self._offset_ns: int | None = None
        # Its barrier lets the ranks go within a microsecond of each other. gloo's takes longer than a small call.
        options = Options(timeout_secs=settings.options.timeout_secs)
        self._gate = ElasticBuffer(world(), 1 << 20, device="cpu", options=options)

    def meet(self) -> None:
        self._synchronize()
        self._gate.barrier()

    def share(self, text: str, source: int) -> str:
        """Rank `source`'s short `text`. Like `meet`, it lets all ranks go at once."""
        row = torch.tensor([list(text.encode().ljust(_SHARED_BYTES))], dtype=torch.uint8)
        everyone = torch.arange(self.num_ranks)[None]
        rows: Any = self._gate.dispatch(row, everyone, num_experts=self.num_ranks)[0]
        return rows[source].numpy().tobytes().decode().rstrip()

    def check_memory(self, num_bytes: int) -> None:
        """A log from a cluster may ask for more than this host has. `num_bytes` is for all ranks."""
        has = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if self.settings.device == "cpu" and num_bytes > has and not is_under_torchrun():
            raise ValueError(f"the ranks need {size(num_bytes)} of memory, but this host has {size(has)}")

    def line_up(self, first_ns: int) -> None:
        """Keeps one rank's checking out of another's times. `first_ns` is when the recorded operation began."""
        if not self.settings.is_paced or self._offset_ns is None:
            self.meet()
            self._offset_ns = time.monotonic_ns() - first_ns

    def await_turn(self, start_ns: int) -> None:
        if self.settings.is_paced and self._offset_ns is not None:
            due = start_ns + self._offset_ns
            self._lag_ns = max(self._lag_ns, time.monotonic_ns() - due)
            while (left := due - time.monotonic_ns()) > 0:
                if left > _SPIN_NS:
                    time.sleep(min(left - _SPIN_NS, 10**9) / 1e9)

    def time(self, op: str, record: Record | None, action: Callable[[], Result]) -> Result:
        """Without a `record`, there is nothing to compare with, and the action is not timed."""
        self._synchronize()
        start = time.perf_counter_ns()
        result = action()
        self._synchronize()
        if record is not None:
            self.add_time(op, record, time.perf_counter_ns() - start)
        return result

    def add_time(self, op: str, record: Record, ns: int) -> None:
        self._times[op]["replayed"].add(ns)
        if not op.endswith(("dispatch", "combine")):  # whose bytes are those of the tokens, not of the traffic
            self._bytes[op] += record.get("bytes", 0)
        if "ns" in record:
            self._times[op]["recorded"].add(record["ns"])
            self._times[op]["working"].add(max(0, record["ns"] - max(record.get("wait_ns") or [0])))

    def check(self, place: Place, op: str, **findings: bool) -> None:
        """Each finding says whether that part of a result is right."""
        self._num_checks += 1
        if wrong := [name for name, is_right in findings.items() if not is_right]:
            self.wrong.add(place, f"{op} on rank {self.rank} gave wrong {' and '.join(wrong)}")

    def finish(self) -> dict[str, Any]:
        self._gate.barrier()
        self._gate.destroy()
        return {
            "times": {op: {kind: each.dump() for kind, each in kinds.items()} for op, kinds in self._times.items()},
            "bytes": self._bytes,
            "num_checks": self._num_checks,
            "num_wrong": self.wrong.count,
            "wrong": self.wrong.lines(),
            "problems": self.problems.lines(),
            "left_out": self.left_out,
            "stand_ins": self.stand_ins,
            "remarks": self.remarks,
            "links": sorted(self.links),
            "lag_ns": self._lag_ns,
        }

    def _synchronize(self) -> None:
        if self.settings.device == "cuda":
            torch.cuda.synchronize()
