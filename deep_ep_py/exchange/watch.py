"""Sees steps through to their end: deadlines, heartbeats, and who is to blame when one cannot finish."""

import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from deep_ep_py.errors import ExchangeError, ExchangeTimeoutError, MismatchError, RankLostError
from deep_ep_py.exchange import faults
from deep_ep_py.exchange.sentry import Sentry
from deep_ep_py.kernels.interface import SEND, Fault, Report
from deep_ep_py.links.presence import Notice, Presence, State

_LONGEST_GAP_SECS = 0.5
_KINDS = {1: ExchangeError, 2: RankLostError, 3: ExchangeTimeoutError, 4: MismatchError}


class Watch:
    def __init__(self, presence: Presence, report: torch.Tensor, memory: torch.Tensor, timeout_secs: float) -> None:
        self.presence = presence
        self.report = report.numpy().data.cast("B").cast("q")
        self.timeout_secs = timeout_secs
        self.num_ranks = (len(self.report) - Report.MISSING) // 3
        self.call = ""  # the name of the latest call, for errors
        self.num_sends = 0  # on all lanes: ranks make the same calls, so it says how far each has got
        self.is_mid_call = False  # whether the running call has taken a step
        self.num_resets = 0
        self._sentry: Sentry | None = None
        self._memory = memory

    def post_sentry(self) -> None:
        """For kernels that go on waiting after their step has returned."""
        self._sentry = Sentry(self.presence, self.report, self.num_ranks)

    def finish(self, step: Callable[..., int], phases: int, send_number: int, *args: Any) -> None:
        """Runs the `phases` that `step(phases, *args)` has left, until it is done or cannot be."""
        waited_secs, last_look = [0.0] * self.num_ranks, time.monotonic()
        heartbeats = [self.presence.heartbeat(rank)[0] for rank in range(self.num_ranks)]
        while self.report[Report.FAULT] == Fault.WAITING:
            position = 2 * send_number + (not phases & SEND)
            self.presence.beat(position)
            suspects = {rank for rank in self._missing() if self.is_gone(rank)}
            # A long gap between looks means that this process was suspended, most likely along with its peers.
            gap_secs, last_look = min(time.monotonic() - last_look, _LONGEST_GAP_SECS), time.monotonic()
            for rank in self._missing():
                waited_secs[rank] += gap_secs
                # A rank that is itself waiting, at an earlier point, is slow through no fault of its own.
                heartbeat, their_position = self.presence.heartbeat(rank)
                if heartbeat != heartbeats[rank] and their_position < position:
                    waited_secs[rank] = 0
                heartbeats[rank] = heartbeat
                if waited_secs[rank] > self.timeout_secs:
                    suspects.add(rank)
            # Look again before blaming: a rank may have done its part just before it left.
            self.report[Report.FAULT] = Fault.NONE
            before, phases = phases, step(phases, *args)
            if not phases:
                return
            if phases == before and self.report[Report.FAULT] == Fault.WAITING and suspects & set(self._missing()):
                raise self._blame([rank for rank in self._missing() if rank in suspects])
        self.raise_reported()

    def raise_reported(self) -> NoReturn:
        fault, *values = self.report[Report.FAULT : Report.REFUSAL]
        if fault == Fault.DEADLINE:
            raise self._blame(self._missing())
        if fault:
            raise faults.failure(self.call, fault, values, self.presence.rank, self._memory)
        fault, *values = self.report[Report.REFUSAL : Report.MISSING]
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
        del self.presence, self._memory  # a handle that outlives its buffer must not keep these

    def _missing(self) -> list[int]:
        return [rank for rank in range(self.num_ranks) if self.report[Report.MISSING + rank]]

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
