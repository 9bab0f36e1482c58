"""Who does an exchange's work: a caller that waits, or else a thread that sleeps until there is some."""

import atexit
import contextlib
import math
import os
import select
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from deep_ep_py.errors import ExchangeError

_SPIN_SECS = 10e-6  # after this, a caller that waits offers its core to others
_BUSY_SECS = 1e-3  # after this, it leaves the work to the thread
_ASIDE_SECS = 2e-3  # the thread stands aside for this long after a caller's turn, as waking it would slow the next


class FairLock:
    """A thread that takes a plain lock again at once can keep another waiting for ever. Here it has to queue."""

    def __init__(self) -> None:
        self._lock, self._queue = threading.RLock(), threading.Lock()

    def __enter__(self) -> None:
        if self._queue.locked() or not self._lock.acquire(False):
            with self._queue:
                self._lock.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.release()


class Work(Protocol):
    """Each call is made under the lock."""

    def begin(self) -> None:
        """On the thread, before its first turn."""

    def turn(self, is_brief: bool) -> bool:
        """Does a bounded amount, and returns whether there was any."""

    def nap_secs(self) -> float:
        """How long the next turn can wait if no file descriptor asks for it."""

    def shut_down(self, error: BaseException | None) -> None: ...


class Progress:
    def __init__(self) -> None:
        self.lock = FairLock()
        self.is_closing = False
        self.failure: BaseException | None = None
        self._changed = threading.Condition(threading.Lock())
        self._num_sleepers = 0
        self._aside_until = 0.0
        self._wakes_at = math.inf
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._bell).atexit = False  # any thread may ring it at any time

    def start(self, work: Work, fd: int) -> None:
        self._work = work
        self._thread = threading.Thread(target=self._run, args=(fd,), name="deep_ep_py kv", daemon=True)
        self._thread.start()
        _started.add(self)

    def check_open(self) -> None:
        if self.is_closing:
            raise ExchangeError("The KV exchange is closed.") from self.failure

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def wake_by(self, moment: float) -> None:
        """Has a turn taken by then. Call it under the lock."""
        if moment < self._wakes_at:
            self._wakes_at = 0.0
            self.wake()

    def notify(self) -> None:
        """Has sleeping callers look at their conditions again."""
        if self._num_sleepers:
            with self._changed:
                self._changed.notify_all()

    def poll(self) -> None:
        with self.lock:
            self._turn(True)

    def wait(self, is_over: Callable[[], object], timeout_secs: float = math.inf) -> bool:
        """Returns whether `is_over` came true in time."""
        lock, turn, clock = self.lock, self._turn, time.monotonic
        now = worked_at = clock()
        deadline = now + timeout_secs
        while now < worked_at + _BUSY_SECS:
            self._aside_until = now + _ASIDE_SECS
            with lock:
                has_worked = turn(not timeout_secs)
            if is_over():
                return True
            if (now := clock()) > deadline:
                return False
            if has_worked:
                worked_at = now
            elif now > worked_at + _SPIN_SECS:
                os.sched_yield()
        self._aside_until = 0.0
        self.wake()
        with self._changed:
            self._num_sleepers += 1
            try:
                return bool(self._changed.wait_for(is_over, None if deadline == math.inf else deadline - now))
            finally:
                self._num_sleepers -= 1

    def close(self, wait: bool) -> None:
        """The thread shuts the work down. The garbage collector must not wait for it, as it may hold the lock."""
        if not self.is_closing:
            self.is_closing = True
            self.wake()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _turn(self, is_brief: bool) -> bool:
        """A turn that a GPU's fault or Ctrl-C breaks off may have lost messages, so that closes the exchange."""
        if self.is_closing:
            return False
        try:
            return self._work.turn(is_brief)
        except BaseException as error:
            self.failure = error
            self.close(wait=False)
            if not isinstance(error, Exception):
                raise
            return False

    def _run(self, fd: int) -> None:
        bell, everything = select.poll(), select.poll()
        for poll, each in ((bell, self._bell), (everything, self._bell), (everything, fd)):
            poll.register(each, select.POLLIN)
        try:
            with self.lock:
                self._work.begin()
            while not self.is_closing:
                if time.monotonic() < self._aside_until:
                    events = bell.poll(1000 * _ASIDE_SECS)
                else:
                    with self.lock:
                        has_worked = self._turn(False)
                        secs = 0.0 if has_worked else self._work.nap_secs()
                        self._wakes_at = time.monotonic() + secs if secs else 0.0
                    if secs < 1e-3:  # poll counts in milliseconds
                        if not has_worked:
                            time.sleep(secs)  # even 0 is some 50 us, in which the model's thread can take the GIL
                        continue
                    events = everything.poll(1000 * secs)
                    self._wakes_at = 0.0
                if (self._bell, select.POLLIN) in events:
                    with contextlib.suppress(BlockingIOError):
                        os.eventfd_read(self._bell)
        finally:
            with self.lock:
                self.is_closing = True
                self._work.shut_down(self.failure)
                del self._work  # it refers to this, and the cache should not wait for the garbage collector
            self.notify()


_started: weakref.WeakSet[Progress] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for progress in list(_started):
        progress.close(wait=True)


def _disown_all() -> None:
    """A forked child has the sockets but not the thread, and would take messages that are its parent's."""
    for progress in list(_started):
        progress.is_closing, progress.lock = True, FairLock()


os.register_at_fork(after_in_child=_disown_all)
