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
from deep_ep_py.kv.pool import check_secs
from deep_ep_py.kv.progress import Progress
from deep_ep_py.trace import Recorder, span

if TYPE_CHECKING:
    from deep_ep_py.kv.peers import Peer

PENDING, DONE, FAILED, CANCELLED = "pending", "done", "failed", "cancelled"
_REMEMBERED = 4096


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
        self.pending: dict[int, Transfer] = {}  # by key
        self.counts = dict.fromkeys((DONE, FAILED, CANCELLED, "bytes_sent", "bytes_received"), 0)
        self.ended: collections.OrderedDict[int, None] | None = collections.OrderedDict() if remembers else None
        """The latest keys that are over, where one that is not known might otherwise be yet to come."""
        self.next_deadline = math.inf

    def expire(self, now: float) -> None:
        for transfer in [each for each in self.pending.values() if each._deadline <= now]:
            transfer._fail(Ending.EXPIRED, f"nothing happened for {transfer._timeout_secs} s")
        self.next_deadline = min((each._deadline for each in self.pending.values()), default=math.inf)

    def remember(self, key: int) -> None:
        if self.ended is not None:
            self.ended[key] = None
            if len(self.ended) > _REMEMBERED:
                self.ended.popitem(last=False)


class Transfer:
    """One side of one request's hand-off. It goes on in the background. After its end nobody touches its blocks."""

    state = PENDING
    """"pending", then exactly one of "done", "failed" and "cancelled"."""
    error: TransferError | None = None
    num_blocks = 0
    """The blocks that have moved."""
    num_bytes = 0

    _bytes_counter: str
    _job: str | None = None  # the other side, once it is known
    _num_awaited = 0  # its ranks that have not finished

    def __init__(
        self, ledger: Ledger, op: str, ticket: str, key: int, num_tokens: int, ids: list[list[int]], timeout_secs: float
    ) -> None:
        self.ticket, self.num_tokens = ticket, num_tokens
        self._ledger, self._op, self._key, self._ids, self._timeout_secs = ledger, op, key, ids, timeout_secs
        self._peers: dict[Peer, Any] = {}  # those that have joined, and what this side keeps about each
        self._started_at = time.monotonic()
        self._deadline = self._started_at + timeout_secs
        self._pinned = ledger.cache.pool.pin(ids)
        ledger.pending[key] = self
        if self._deadline < ledger.next_deadline:
            ledger.next_deadline = self._deadline
            ledger.progress.wake_by(self._deadline)

    def poll(self) -> bool:
        """Whether it is done, without waiting. If it failed or was cancelled, this raises its TransferError."""
        if self.state is PENDING:
            self._ledger.progress.poll()
        return self._is_done()

    def wait(self, timeout: float | None = None) -> bool:
        """Like `poll`, after waiting for the end. If `timeout` runs out first, the transfer goes on."""
        secs = math.inf if timeout is None else check_secs("timeout", timeout)
        if self.state is PENDING:
            with span("kv_wait"):
                self._ledger.progress.wait(lambda: self.state is not PENDING, secs)
        return self._is_done()

    def cancel(self) -> bool:
        """Ends it at once, and tells the other side. Returns False if it had ended already."""
        with self._ledger.progress.lock:
            was_pending = self.state is PENDING
            self._fail(Ending.CANCELLED, "cancel() was called")
        return was_pending

    def renew(self) -> bool:
        """Restarts this side's deadline, as any progress does. Returns False if the transfer has ended."""
        with self._ledger.progress.lock:
            self._advance_deadline()
            return self.state is PENDING

    def __repr__(self) -> str:
        return f"<{self._op} of {self.num_tokens} tokens: {self.state}>"

    def _is_done(self) -> bool:
        if self.state is DONE or self.state is PENDING:
            return self.state is DONE
        assert self.error is not None
        raise TransferError(str(self.error), self.error.reason, self.error.bad_blocks)

    # The rest is for the exchange, which holds the lock.

    def _advance_deadline(self) -> None:
        self._deadline = time.monotonic() + self._timeout_secs

    def _start(self, job: str | None, peers: Sequence["Peer"], is_held_back: bool) -> None:
        """`job` is None for a ticket of our own. `peers` is empty if the job has gone."""
        if job is not None:
            self._job, self._num_awaited = job, len(peers)
            for peer in peers:
                self._join(peer)
            if not peers:
                self._fail(Ending.LOST, f"job {job} has died or left")

    def _join(self, peer: "Peer") -> None:
        self._peers[peer] = None
        peer.transfers.add(self)

    def _has_met(self, peer: "Peer") -> bool:
        return any((each.job, each.layout.rank) == (peer.job, peer.layout.rank) for each in self._peers)

    def _admits(self, peer: "Peer") -> bool:
        """A ticket goes to the first job that shows it."""
        if self._job is None:
            self._job, self._num_awaited = peer.job, peer.num_partners
        return self._job == peer.job

    def _part_with(self, peer: "Peer") -> None:
        """`peer` has done its share."""
        peer.transfers.discard(self)
        self._num_awaited -= 1
        if not self._num_awaited:
            self._end(DONE)

    def _fail(self, ending: Ending, why: str, source: "Peer | None" = None) -> None:
        if self.state is not PENDING:
            return
        for peer in self._peers:
            if self in peer.transfers and peer is not source:
                peer.send(encode([END, self._key, ending]))
            peer.transfers.discard(self)
        bad = [[block for block in ids if block != NO_BLOCK] for ids in self._ids]
        state, listed = CANCELLED if ending == Ending.CANCELLED else FAILED, str([ids[:8] for ids in bad])
        self.error = TransferError(
            f"The {self._op} of {self.num_tokens} tokens {'failed' if state is FAILED else 'was cancelled'}: {why}. "
            f"{sum(map(len, bad))} blocks did not move, starting with {listed}.",
            ending.name.lower(),
            bad,
        )
        self._end(state)

    def _release(self, state: str) -> None:
        """Called last, while its pages are still pinned."""

    def _end(self, state: str) -> None:
        ledger = self._ledger
        self._release(state)
        if self._pinned:
            ledger.cache.pool.unpin(self._pinned)
        del ledger.pending[self._key]
        ledger.remember(self._key)
        ledger.counts[state] += 1
        ledger.counts[self._bytes_counter] += self.num_bytes
        if ledger.recorder is not None:
            self._record(ledger.recorder, state)
        self._peers = {}
        self.state = state
        ledger.progress.notify()

    def _record(self, recorder: Recorder, state: str) -> None:
        recorder.record(
            f"kv_{self._op}",
            int(self._started_at * 1e9),
            "ok" if state is DONE else CANCELLED if state is CANCELLED else self.error or state,
            transfer=f"{self._key:x}",
            direction=self._bytes_counter.removeprefix("bytes_"),
            peer=self._job,
            peer_ranks=[peer.layout.rank for peer in self._peers],
            links=[peer.link for peer in self._peers],
            num_tokens=self.num_tokens,
            blocks=self._ids,
            bytes=self.num_bytes,
        )


def stream_event(device: torch.device) -> torch.cuda.Event | None:
    """Marks the work that the caller has queued on a GPU so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
