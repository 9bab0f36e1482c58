"""Sees steps through to their end: deadlines, heartbeats, and who is to blame when one cannot finish."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from deep_ep_py.errors import EvictedError, ExchangeError, ExchangeTimeoutError, MismatchError, RankLostError
from deep_ep_py.exchange import faults
from deep_ep_py.exchange.deadlines import Deadlines
from deep_ep_py.exchange.roll_call import call_the_roll
from deep_ep_py.exchange.sentry import Sentry
from deep_ep_py.kernels.interface import Column, Fault, Report, Site
from deep_ep_py.layout import GENERATION
from deep_ep_py.links.presence import Notice, Presence, State

_KINDS = {1: ExchangeError, 2: RankLostError, 3: ExchangeTimeoutError, 4: MismatchError, 5: EvictedError}


class Watch:
    def __init__(self, presence: Presence, site: Site, timeout_secs: float, needs_sentry: bool) -> None:
        """`needs_sentry` is for kernels that go on waiting after their step has returned."""
        self._presence, self.timeout_secs = presence, timeout_secs
        self.presence = weakref.proxy(presence)  # so that an error's traceback does not keep the status pages
        self.num_ranks = size = presence.num_ranks
        self.report = site.report.numpy().data.cast("B").cast("q")
        self.columns = [self.report[Report.COLUMNS + column * size :][:size] for column in Column]
        self.call = ""  # the name of the latest call, for errors
        self.is_mid_call = False  # whether the running call has taken a step
        self._memory, self._can_shrink = site.link.memory, site.layout.can_shrink
        self.mask = self._memory[site.layout.mask_offset :].view(torch.int64)[:size]
        self._sentry = Sentry(presence, self.report, self.columns) if needs_sentry else None

    @property
    def num_resets(self) -> int:
        return self.presence.num_resets

    def finish(self, step: Callable[..., int], phases: int, *args: Any) -> None:
        """Runs the `phases` that `step(phases, *args)` has left, until it is done or cannot be."""
        deadlines = Deadlines(self.presence, self.timeout_secs)
        while self.report[Report.FAULT] == Fault.WAITING:
            position, missing = (self.report[Report.POSITION], self.report[Report.POSITION + 1]), self._missing()
            overdue = deadlines.overdue(missing, position)
            suspects = [rank for rank in missing if self.is_gone(rank)] or deadlines.likeliest(overdue)
            self.report[Report.FAULT] = Fault.NONE
            if self._can_shrink and self.presence.evictor() is not None:
                raise self._eviction()
            # Look again before blaming: a rank may have done its part just before it left.
            before, phases = phases, step(phases, *args)
            if not phases:
                return
            if phases != before:
                deadlines = Deadlines(self.presence, self.timeout_secs)
            elif self.report[Report.FAULT] == Fault.WAITING and (lost := sorted({*suspects} & {*self._missing()})):
                if not self._can_shrink:
                    raise self._blame(lost)
                self.evict(lost)
        self.raise_reported()

    def evict(self, ranks: list[int]) -> None:
        if self.presence.evictor() is not None:
            raise self._eviction()
        for rank in ranks:
            self.mask[rank].fill_(1)
        self.presence.evict(ranks)

    def regroup(self) -> None:
        """Masks the ranks that do not come to this mask reset, and no others. The device must be idle."""
        if self._sentry is not None:
            self._sentry.stop()
        try:
            generation, absent = call_the_roll(self.call, self.presence, self.timeout_secs)
            self.presence.num_resets = generation * GENERATION
            self.mask.copy_(torch.tensor([rank in absent for rank in range(self.num_ranks)], device="cpu"))
            self.report[Report.IS_EVICTED] = 0
            for rank in range(self.num_ranks):
                self.columns[Column.MASKED][rank] = 0
        finally:
            self._sentry = self._sentry and Sentry(self.presence, self.report, self.columns)

    def raise_reported(self) -> NoReturn:
        fault, *values = self.report[Report.FAULT : Report.REFUSAL]
        if fault == Fault.EVICTED:
            raise self._eviction()
        if fault == Fault.DEADLINE:
            raise self._blame(self._missing())
        if fault:
            raise faults.failure(self.call, fault, values, self.presence.rank, self._memory)
        fault, *values = self.report[Report.REFUSAL : Report.POSITION]
        self.report[Report.REFUSAL] = Fault.NONE
        raise faults.refusal(fault, values)

    def is_gone(self, rank: int) -> bool:
        return self.presence.resets_to_return(rank) > self.num_resets

    def publish(self, error: ExchangeError) -> None:
        """Tells the other ranks, so that they name the same culprit and do not wait for the deadline."""
        kind = next(kind for kind, cls in _KINDS.items() if cls is type(error))
        culprit = self.presence.rank if error.rank is None else error.rank
        self.presence.fail(Notice(kind, culprit, self.num_resets, str(error)))

    def leave(self) -> None:
        if self._sentry is not None:
            self._sentry.stop()
        self.presence.leave()
        del self._presence, self._memory, self.mask  # a handle that outlives its buffer must not keep these

    def _missing(self) -> list[int]:
        return [rank for rank in range(self.num_ranks) if self.columns[Column.MISSING][rank]]

    def _eviction(self) -> EvictedError:
        return EvictedError(
            f"{self.call}: rank {self.presence.rank} has been masked by rank {self.presence.evictor()}. "
            "To take it back, call low_latency_clean_mask_buffer() on every rank.",
            self.presence.rank,
        )

    def _blame(self, ranks: list[int]) -> ExchangeError:
        passed_on = None  # a rank that failed may only be passing on another's failure, so it is named last
        for rank in filter(self.is_gone, ranks):
            notice = self.presence.notice(rank)
            if notice is None or notice.num_resets < self.num_resets:
                return RankLostError(f"{self.call}: rank {rank} {self._fate_of(rank)}.", rank)
            if passed_on is None:
                message = f"{self.call}: rank {rank} stopped with this error. {notice.text}"
                passed_on = _KINDS.get(notice.kind, ExchangeError)(message, notice.culprit)
        return passed_on or ExchangeTimeoutError(
            f"{self.call}: rank {', rank '.join(map(str, ranks))} did not take part within {self.timeout_secs} s. "
            "Every rank must make the same calls in the same order. If it is only slow, raise timeout=.",
            ranks[0] if ranks else None,
        )

    def _fate_of(self, rank: int) -> str:
        if self.presence.state(rank) == State.LEFT:
            return "has destroyed its buffer"
        pid = self.presence.pids.get(rank)
        return "died, or its connection broke" if pid is None else f"(pid {pid}) died"
