"""A transfer's life, which is the same on both sides: it begins, has a deadline, and ends exactly once."""

import collections
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from deep_ep_py.errors import ExchangeError
from deep_ep_py.kv.cache import NO_BLOCK, KVCache
from deep_ep_py.kv.messages import END, Ending, encode
from deep_ep_py.kv.progress import Progress
from deep_ep_py.trace import Recorder

if TYPE_CHECKING:
    from deep_ep_py.kv.peers import Peer

PENDING, FINISHED, FAILED, CANCELLED = "pending", "done", "failed", "cancelled"
_REMEMBERED = 4096

Terms = tuple[str, int, int, list[list[int]], float, "torch.cuda.Event | None"]
"""The call's name, the key, the tokens, each group's block ids, the timeout, and the GPU work that comes first."""


class TransferError(ExchangeError):
    """A transfer failed or was cancelled. `reason` is one word of docs/serving.md's list.

    `bad_blocks` has, for each group, this side's blocks that were to move. A receiver must compute them afresh.
    """

    def __init__(self, message: str, reason: str = "", bad_blocks: list[list[int]] | None = None) -> None:
        super().__init__(message)
        self.reason, self.bad_blocks = reason, bad_blocks or []


class Ledger:
    """The transfers of one exchange."""

    def __init__(self, cache: KVCache, progress: Progress, recorder: Recorder | None, remembers: bool) -> None:
        self.cache, self.progress, self.recorder = cache, progress, recorder
        self.pending: dict[int, Side] = {}  # by key
        self.counts = dict.fromkeys((FINISHED, FAILED, CANCELLED), 0)
        self.bytes_moved = {"sent": 0, "received": 0}
        self.ended: collections.OrderedDict[int, None] | None = collections.OrderedDict() if remembers else None
        """The latest keys that are over, where one that is not known might otherwise be yet to come."""
        self.next_deadline = math.inf

    def expire(self, now: float) -> None:
        for transfer in [each for each in self.pending.values() if each.deadline <= now]:
            transfer.fail(Ending.EXPIRED, f"nothing happened for {transfer.timeout_secs} s")
        self.next_deadline = min((each.deadline for each in self.pending.values()), default=math.inf)


class Side:
    """This rank's side of a transfer. It is only touched under the exchange's lock."""

    direction: str

    def __init__(self, ledger: Ledger, terms: Terms) -> None:
        self.ledger = ledger
        self.op, self.key, self.num_tokens, self.ids, timeout_secs, self.event = terms
        self.state = PENDING
        self.error: TransferError | None = None
        self.num_blocks = self.num_bytes = 0
        self.job: str | None = None  # the other side, once it is known
        self.peers: dict[Peer, Any] = {}  # its ranks that have joined, and what this side keeps about each
        self._num_awaited = 0  # those that have not finished
        self._started_at = time.monotonic()
        self._pinned = ledger.cache.pool.pin(self.ids)
        ledger.pending[self.key] = self
        self.set_timeout(timeout_secs)

    def set_timeout(self, secs: float) -> None:
        self.timeout_secs, self.deadline = secs, time.monotonic() + secs
        if self.deadline < self.ledger.next_deadline:
            self.ledger.next_deadline = self.deadline
            self.ledger.progress.wake_by(self.deadline)

    def has_ended(self) -> bool:
        return self.state is not PENDING

    def advance_deadline(self) -> None:
        self.deadline = time.monotonic() + self.timeout_secs

    def call(self, job: str, peers: Sequence["Peer"]) -> None:
        """Takes up a ticket of `job`'s. `peers` is empty if that has gone."""
        self.job, self._num_awaited = job, len(peers)
        for peer in peers:
            self.join(peer)
        if not peers:
            self.fail(Ending.LOST, f"job {job} has died or left")

    def join(self, peer: "Peer") -> None:
        raise NotImplementedError

    def has_met(self, peer: "Peer") -> bool:
        return any((each.job, each.layout.rank) == (peer.job, peer.layout.rank) for each in self.peers)

    def admits(self, peer: "Peer") -> bool:
        """A ticket goes to the first job that shows it."""
        if self.job is None:
            self.job, self._num_awaited = peer.job, peer.num_partners
            return True
        return self.job == peer.job and not self.has_met(peer)

    def part_with(self, peer: "Peer") -> None:
        """`peer` has done its share."""
        peer.transfers.discard(self)
        self._num_awaited -= 1
        if not self._num_awaited:
            self._end(FINISHED)

    def fail(self, ending: Ending, why: str, source: "Peer | None" = None) -> None:
        if self.state is not PENDING:
            return
        for peer in self.peers:
            if self in peer.transfers and peer is not source:
                peer.send(encode([END, self.key, ending]))
            peer.transfers.discard(self)
        bad = [[block for block in ids if block != NO_BLOCK] for ids in self.ids]
        state, listed = CANCELLED if ending == Ending.CANCELLED else FAILED, str([ids[:8] for ids in bad])
        self.error = TransferError(
            f"The {self.op} of {self.num_tokens} tokens {'failed' if state is FAILED else 'was cancelled'}: {why}. "
            f"{sum(map(len, bad))} blocks did not move, starting with {listed}.",
            ending.name.lower(),
            bad,
        )
        self._end(state)

    def _release(self, state: str) -> None:
        """Called last, while its pages are still pinned."""
        raise NotImplementedError

    def _end(self, state: str) -> None:
        ledger = self.ledger
        self._release(state)
        if self._pinned:
            ledger.cache.pool.unpin(self._pinned)
        del ledger.pending[self.key]
        if ledger.ended is not None:
            ledger.ended[self.key] = None
            if len(ledger.ended) > _REMEMBERED:
                ledger.ended.popitem(last=False)
        ledger.counts[state] += 1
        ledger.bytes_moved[self.direction] += self.num_bytes
        if ledger.recorder is not None:
            self._record(ledger.recorder, state)
        self.peers = {}
        self.state = state
        ledger.progress.notify()

    def _record(self, recorder: Recorder, state: str) -> None:
        recorder.record(
            f"kv_{self.op}",
            int(self._started_at * 1e9),
            "ok" if state is FINISHED else CANCELLED if state is CANCELLED else self.error or state,
            transfer=f"{self.key:x}",
            direction=self.direction,
            peer=self.job,
            peer_ranks=[peer.layout.rank for peer in self.peers],
            links=[peer.link for peer in self.peers],
            num_tokens=self.num_tokens,
            blocks=self.ids,
            bytes=self.num_bytes,
        )


def stream_event(cache: KVCache) -> torch.cuda.Event | None:
    """Marks the work that the caller has queued on a GPU so far."""
    if not cache.is_cuda:
        return None
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("A KV transfer cannot be part of a CUDA graph. Make this call outside the capture.")
    return torch.cuda.current_stream(cache.device).record_event()
