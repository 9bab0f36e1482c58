"""Private gloo groups, used for nothing but sends and receives."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_FOREVER = timedelta(days=3650)  # a gloo timeout would close the connections to healthy ranks too
_UNUSED_TAG = 1


def new_group(store: dist.Store, rank: int, size: int, timeout_secs: float) -> Any:
    """gloo's socket thread spins on a lock that senders hold. If waking it preempts the sender, it spins for a whole
    time slice. Threads of the batch policy do not preempt, and it inherits that from the thread that makes the group.
    """

    def build() -> Any:
        be_unhurried()
        return dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout_secs))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(build).result()


def be_unhurried() -> None:
    """Gives this thread, and those that it starts, the batch policy."""
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def receive(group: Any, peer: int, tensor: torch.Tensor) -> None:
    """A shorter message fills the start of `tensor`. Raises a RuntimeError once the connection has closed."""
    group.recv([tensor], peer, 0).wait(_FOREVER)


def hang_up(group: Any, peer: int) -> None:
    """Ends the group's receives: gloo closes all of its connections when one wait runs out."""
    with contextlib.suppress(RuntimeError):
        group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
