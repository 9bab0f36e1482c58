"""How often each expert was picked, over time, in bounded memory."""

import numpy as np

from deep_ep_py.layout import experts_of

MAX_PERIODS = 48
_BATCH_PICKS = 1 << 16
_BATCH_CALLS = 1024


def experts_in_slots(slots: list[list[int]], num_ids: int, num_experts: int) -> np.ndarray:
    """For each id under a placement, and one more for no pick, the expert in that slot; or E for none."""
    experts = np.full(num_ids + 1, num_experts, np.uint32)
    for rank, held in enumerate(slots):
        first = experts_of(rank, len(slots), num_ids).start
        experts[first : first + len(held)] = [each if 0 <= each < num_experts else num_experts for each in held]
    return experts


class ExpertLoad:
    """Periods double in length whenever the run has outgrown `MAX_PERIODS` of them."""

    def __init__(self, num_experts: int) -> None:
        self.num_experts = num_experts
        self.period_ns = 1 << 10
        self._periods: dict[int, np.ndarray] = {}
        self._batch: list[np.ndarray] = []
        self._batch_period = self._batch_picks = 0

    def add(self, start_ns: int, ids: np.ndarray) -> None:
        """`ids` are unsigned, as the log stores them."""
        if start_ns // self.period_ns != self._batch_period or not self._batch:
            self._count_batch()
            self._make_room(start_ns)
            self._batch_period = start_ns // self.period_ns
        self._batch.append(ids)
        self._batch_picks += len(ids)
        if self._batch_picks >= _BATCH_PICKS or len(self._batch) >= _BATCH_CALLS:
            self._count_batch()

    def by_period(self) -> tuple[int, np.ndarray]:
        """When the first period starts, and the picks [periods, E]."""
        self._count_batch()
        first, none = min(self._periods), np.zeros(self.num_experts, np.int64)
        rows = [self._periods.get(index, none) for index in range(first, max(self._periods) + 1)]
        return first * self.period_ns, np.stack(rows)

    def by_expert(self) -> np.ndarray:
        return self.by_period()[1].sum(0)

    def by_rank(self, num_ranks: int) -> np.ndarray:
        totals = self.by_expert()
        owned = (experts_of(rank, num_ranks, self.num_experts) for rank in range(num_ranks))
        return np.array([totals[experts.start : experts.stop].sum() for experts in owned])

    def _count_batch(self) -> None:
        if self._batch:
            ids = np.concatenate(self._batch)
            counts = np.bincount(ids[ids < self.num_experts], minlength=self.num_experts)
            self._periods[self._batch_period] = self._periods.get(self._batch_period, 0) + counts
            self._batch, self._batch_picks = [], 0

    def _make_room(self, start_ns: int) -> None:
        while True:
            indices = [*self._periods, start_ns // self.period_ns]
            if max(indices) - min(indices) < MAX_PERIODS:
                return
            merged: dict[int, np.ndarray] = {}
            for index, counts in self._periods.items():
                merged[index // 2] = merged.get(index // 2, 0) + counts
            self._periods, self.period_ns = merged, 2 * self.period_ns
