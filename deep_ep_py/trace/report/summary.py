"""Sums up a run in one pass, in memory that does not grow with its length."""

import math
from collections import Counter
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

import numpy as np

from deep_ep_py.exchange.checks import check_int
from deep_ep_py.layout import MAX_EXPERTS
from deep_ep_py.trace.format import stored_ids
from deep_ep_py.trace.latencies import Latencies
from deep_ep_py.trace.reader import BAD_VALUE, Problems, Record, Run
from deep_ep_py.trace.report.load import ExpertLoad, experts_in_slots

_MAX_NAMES = 64  # of operations, and of outcomes
_MAX_EXPERT_COUNTS = 8
_MAX_FAILURES = 10
_NO_PICKS = {"by_rank", "repeat"}  # the ids of such a dispatch are ranks, or have been counted
_STANDS_OUT = 2  # times the wait for any other rank
_MATTERS = 0.05  # of the time that the other ranks spent in calls


@dataclass
class Operation:
    """The calls of one name. Only those that ended well count toward the times and the bytes."""

    latencies: Latencies = field(default_factory=Latencies)
    outcomes: Counter[str] = field(default_factory=Counter)
    num_bytes: int = 0
    first_ns: float = math.inf
    last_ns: float = -math.inf


class Straggler(NamedTuple):
    rank: int
    waited_ns: int
    share: float
    """Of all waiting."""
    share_of_calls: float
    """Of the other ranks' calls that waited at all, those that waited longest for this one."""


class Summary:
    def __init__(self, run: Run, problems: Problems) -> None:
        self.run, self.problems = run, problems
        self.operations: dict[str, Operation] = {}
        self.loads: dict[int, ExpertLoad] = {}
        self.waits = {rank: [0] * run.num_ranks for rank in run.series}
        """Nanoseconds that each rank with a log waited for each rank."""
        self.idle_ns: Counter[int] = Counter()
        """How long each rank waited. It waits for several at once, so this is less than the sum of its row."""
        self.failures: list[tuple[int, Record]] = []
        self._placements: dict[str, dict] = {}
        self._slot_loads: dict[tuple[int, int], ExpertLoad] = {}  # by the numbers of experts and of ids
        self.num_records = self.num_dropped = 0
        self._longest: Counter[int] = Counter()
        self._num_waits: Counter[int] = Counter()
        self._busy_ns: Counter[int] = Counter()
        if missing := run.missing_ranks():
            problems.add(*missing)

    def add(self, rank: int, record: Record) -> None:
        try:
            if record["op"] == "dropped":
                self.num_dropped += check_int("count", record["count"], 0, 1 << 63)
            elif record["op"] == "state":
                if record["name"].startswith("placement "):
                    value = record["value"]
                    self._placements[record["name"]] = {"num_experts": value["num_experts"], "slots": value["slots"]}
            else:
                self._add_operation(rank, record)
        except BAD_VALUE as error:
            self.problems.add(record["at"], f"a field is wrong or missing: {error}")

    def _add_operation(self, rank: int, record: Record) -> None:
        name, start, ns, outcome = record["op"], record["start_ns"], record["ns"], record["outcome"]
        if name not in self.operations:
            name = name if len(self.operations) < _MAX_NAMES else "(others)"
            self.operations.setdefault(name, Operation())
        operation = self.operations[name]
        self.num_records += 1
        if outcome == "ok":
            operation.latencies.add(ns)
            operation.num_bytes += record.get("bytes", 0)
        else:
            is_known = outcome in operation.outcomes or len(operation.outcomes) < _MAX_NAMES
            operation.outcomes[outcome if is_known else "(others)"] += 1
            if "error" in record and len(self.failures) < _MAX_FAILURES:
                self.failures.append((rank, record))
        if start < operation.first_ns:
            operation.first_ns = start
        if start + ns > operation.last_ns:
            operation.last_ns = start + ns
        if (waits := record.get("wait_ns")) is not None:
            self._busy_ns[rank] += ns
            if longest := max(waits):
                self.waits[rank] = list(map(add, self.waits[rank], waits))
                self._longest[waits.index(longest)] += waits.index(longest) != rank
                self._num_waits[rank] += 1
                self.idle_ns[rank] += longest
        if "ids" in record and outcome == "ok" and name.endswith("dispatch") and not _NO_PICKS & record.keys():
            self._add_picks(record)

    def _add_picks(self, record: Record) -> None:
        ids = picks = stored_ids(record["ids"], record["tokens"] * record["topk"])
        num_ids = num_experts = record["experts"]
        if "layer" in record:
            placement = self._placements[f"placement {record['layer']}"]
            if "experts" not in placement or len(placement["experts"]) != num_ids + 1:
                sizes = (check_int("experts", size, 1, MAX_EXPERTS) for size in (num_ids, placement["num_experts"]))
                placement["experts"] = experts_in_slots(placement["slots"], *sizes)
            num_experts, picks = placement["num_experts"], placement["experts"].take(ids, mode="clip")
        _add_to(self._slot_loads, (num_experts, num_ids), num_ids, 0, ids)
        _add_to(self.loads, num_experts, num_experts, record["start_ns"], picks)

    def rank_load(self, num_experts: int) -> np.ndarray:
        """The picks that went to each rank, in the dispatches over that many experts."""
        loads = (load for (each, _), load in self._slot_loads.items() if each == num_experts)
        return sum((load.by_rank(self.run.num_ranks) for load in loads), np.zeros(self.run.num_ranks, np.int64))

    @property
    def span_ns(self) -> float:
        operations = self.operations.values()
        return max(each.last_ns for each in operations) - min(each.first_ns for each in operations) if operations else 0

    def waited_for(self) -> list[int]:
        """For each rank, how long the others waited for it."""
        ranks = range(self.run.num_ranks)
        return [sum(row[rank] for waiter, row in self.waits.items() if waiter != rank) for rank in ranks]

    def straggler(self) -> Straggler | None:
        """The rank that the others wait for, if one stands out and the wait is long enough to matter."""
        totals = self.waited_for()
        longest, second, *_ = *sorted(totals, reverse=True), 0
        rank = totals.index(longest)
        if longest <= max(_STANDS_OUT * second, _MATTERS * (self._busy_ns.total() - self._busy_ns[rank])):
            return None
        num_waits = self._num_waits.total() - self._num_waits[rank]
        return Straggler(rank, longest, longest / sum(totals), self._longest[rank] / num_waits)


def _add_to(loads: dict, key: object, num_experts: int, start_ns: int, ids: np.ndarray) -> None:
    if key not in loads:
        if len(loads) >= _MAX_EXPERT_COUNTS:
            return
        loads[key] = ExpertLoad(check_int("experts", num_experts, 1, MAX_EXPERTS))
    loads[key].add(start_ns, ids)
