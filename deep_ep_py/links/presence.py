"""What the ranks of one host know of each other without a call: who is alive, waiting, failed or gone."""

import errno
import os
import select
import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from deep_ep_py import libc
from deep_ep_py.layout import STATUS_BYTES, STATUS_MASK_OFFSET, STATUS_TEXT_OFFSET, Status
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.segment import share_segments

_NEVER = (1 << 63) - 1
Position = tuple[int, int]


class State(IntEnum):
    PRESENT = 0
    LEFT = 1
    DIED = 2


class Notice(NamedTuple):
    """Why a rank failed: the kind of error (from 1), the rank at fault, the resets before it, and the message."""

    kind: int
    culprit: int
    num_resets: int
    text: str


class Presence:
    """Each rank has a status page, which it writes and the others read.

    For a rank on another host there is a local copy, which stays blank unless a link keeps it up to date.
    """

    def __init__(self, bootstrap: Bootstrap, is_alone: bool) -> None:
        """With `is_alone`, all other ranks are treated as if they were on other hosts."""
        self.rank, self.num_ranks = bootstrap.rank, bootstrap.num_ranks
        self.num_resets = 0
        self.on_change: Callable[[bool], None] = lambda is_urgent: None
        segments = share_segments(bootstrap, STATUS_BYTES)
        neighbours = [rank for rank, segment in enumerate(segments) if segment is not None]
        self.host_of = hosts = bootstrap.hosts([self.rank] if is_alone else neighbours)
        segments = [segment if hosts[rank] == hosts[self.rank] else None for rank, segment in enumerate(segments)]
        self.pids = {rank: segment.pid for rank, segment in enumerate(segments) if segment is not None}
        self._pages = [
            np.zeros(STATUS_BYTES, np.uint8) if segment is None else segment.memory.numpy() for segment in segments
        ]
        self._words = [page.view(np.int64) for page in self._pages]
        self._pidfds: dict[int, int] = {}
        weakref.finalize(self, _close, self._pidfds).atexit = False
        bootstrap.together(self._watch_processes)

        cores = bootstrap.gather(hex(sum(1 << core for core in os.sched_getaffinity(0))))
        mine = int(cores[self.rank], 16)
        self.num_cores = mine.bit_count() // sum(bool(mine & int(cores[rank], 16)) for rank in neighbours)
        """This rank's share of the cores that it may run on. It is 0 where ranks outnumber them."""

    def _watch_processes(self) -> None:
        for rank, pid in self.pids.items():
            try:
                self._pidfds[rank] = libc.pidfd_open(pid)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.EPERM):  # in such a sandbox, `state` asks by pid
                    raise

    def sleeper_addresses(self) -> list[int]:
        return [words[Status.SLEEPER :].ctypes.data for words in self._words]

    def state(self, rank: int) -> State:
        if ended := self._words[rank][Status.HAS_ENDED]:
            return State.LEFT if ended == State.LEFT else State.DIED
        return State.DIED if rank in self.pids and self._has_ended(rank) else State.PRESENT

    def resets_to_return(self, rank: int) -> int:
        """It is no use waiting for `rank` until the buffer has begun this many resets."""
        if self.state(rank) != State.PRESENT:
            return _NEVER
        words = self._words[rank]
        return int(words[Status.RESETS]) + 1 if words[Status.ERROR_KIND] else 0

    def _has_ended(self, rank: int) -> bool:
        if rank not in self._pidfds:
            return not os.path.exists(f"/proc/{self.pids[rank]}/exe")  # a zombie has none
        poll = select.poll()
        poll.register(self._pidfds[rank], select.POLLIN)
        return bool(poll.poll(0))

    def notice(self, rank: int) -> Notice | None:
        """Why `rank` last failed, even if it has reset, left or died since."""
        words = self._words[rank]
        if not words[Status.ERROR_KIND]:
            return None
        text = self._pages[rank][STATUS_TEXT_OFFSET:].tobytes().partition(b"\0")[0].decode(errors="replace")
        return Notice(int(words[Status.ERROR_KIND]), int(words[Status.CULPRIT]), int(words[Status.RESETS]), text)

    def has_failed(self, rank: int) -> bool:
        """Whether `rank` has failed since this rank's last reset."""
        words = self._words[rank]
        return bool(words[Status.ERROR_KIND]) and words[Status.RESETS] >= self.num_resets

    def heartbeat(self, rank: int) -> tuple[int, Position]:
        """A number that changes while `rank` waits, and the position at which it waits."""
        heartbeat, resets, steps = self._words[rank][Status.HEARTBEAT : Status.POSITION + 2].tolist()
        return heartbeat, (resets, steps)

    def beat(self, position: Position) -> None:
        self._words[self.rank][Status.POSITION : Status.POSITION + 2] = position
        self._words[self.rank][Status.HEARTBEAT] += 1
        self.on_change(False)

    def fail(self, notice: Notice) -> None:
        words, room = self._words[self.rank], STATUS_BYTES - STATUS_TEXT_OFFSET
        self._pages[self.rank][STATUS_TEXT_OFFSET:] = list(notice.text.encode()[:room].ljust(room, b"\0"))
        words[Status.CULPRIT] = notice.culprit
        words[Status.ERROR_KIND] = notice.kind
        words[Status.RESETS] = notice.num_resets
        self.on_change(True)

    def mask_of(self, rank: int) -> np.ndarray:
        """uint8 [R]: the ranks that `rank` has masked, in its generation."""
        return self._pages[rank][STATUS_MASK_OFFSET:][: self.num_ranks]

    def evict(self, ranks: list[int]) -> None:
        if not self.mask_of(self.rank)[ranks].all():
            self.mask_of(self.rank)[ranks] = 1
            self.on_change(True)

    def evictor(self) -> int | None:
        """A rank that has masked this one. What the ranks that this one has masked say does not count."""
        for rank, is_masked in enumerate(self.mask_of(self.rank)):
            if not is_masked and self.generation(rank) >= self.generation(self.rank) and self.mask_of(rank)[self.rank]:
                return rank
        return None

    def generation(self, rank: int) -> int:
        return int(self._words[rank][Status.GENERATION])

    def roll_call(self, rank: int) -> int:
        return int(self._words[rank][Status.ROLL_CALL])

    def answer(self, roll_call: int) -> None:
        self._words[self.rank][Status.ROLL_CALL] = roll_call
        self.on_change(True)

    def begin(self, generation: int, absent: list[int]) -> None:
        self.mask_of(self.rank)[:] = np.isin(np.arange(self.num_ranks), absent)
        self._words[self.rank][Status.GENERATION] = generation  # last, as readers look at it first
        self.on_change(True)

    def leave(self) -> None:
        self._words[self.rank][Status.HAS_ENDED] = State.LEFT

    def page(self, rank: int) -> np.ndarray:
        return self._pages[rank]

    def note_status(self, rank: int, sent: memoryview) -> None:
        """Takes over the page that a rank on another host sent."""
        page = np.frombuffer(sent, np.uint8, STATUS_BYTES)
        self._pages[rank][STATUS_MASK_OFFSET:] = page[STATUS_MASK_OFFSET:]  # ahead of the words that vouch for it
        self._words[rank][: STATUS_MASK_OFFSET // 8] = page[:STATUS_MASK_OFFSET].view(np.int64)

    def note_end(self, rank: int, has_left: bool) -> None:
        self._words[rank][Status.HAS_ENDED] = State.LEFT if has_left else State.DIED


def _close(pidfds: dict[int, int]) -> None:
    for fd in pidfds.values():
        os.close(fd)
