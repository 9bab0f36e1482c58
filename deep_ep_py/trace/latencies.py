"""Percentiles of any number of durations, in bounded memory."""

import math
from collections import Counter

_BINS_PER_E = 200


class Latencies:
    """Counts in bins that are half a percent wide."""

    def __init__(self) -> None:
        self.bins: Counter[int] = Counter()
        self.count = self.total_ns = self.max_ns = 0

    def add(self, ns: int) -> None:
        self.bins[round(_BINS_PER_E * math.log(ns or 1))] += 1
        self.count += 1
        self.total_ns += ns
        if ns > self.max_ns:
            self.max_ns = ns

    def dump(self) -> list:
        """As JSON holds it, for `merge`."""
        return [list(self.bins.items()), self.total_ns, self.max_ns]

    def merge(self, dumped: list) -> None:
        bins, total_ns, max_ns = dumped
        self.bins.update(dict(bins))
        self.count, self.total_ns, self.max_ns = self.bins.total(), self.total_ns + total_ns, max(self.max_ns, max_ns)

    def percentile(self, percent: float) -> float:
        """The least duration that at least `percent` in a hundred do not exceed."""
        left = self.count * percent / 100
        for index, count in sorted(self.bins.items()):
            if (left := left - count) <= 0:
                return min(math.exp(index / _BINS_PER_E), self.max_ns)
        return self.max_ns
