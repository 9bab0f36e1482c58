"""The link for CPU tensors between hosts, over a private gloo group. It needs nothing but torch.

Kernels write to a local mirror of each remote rank's buffer as if it were mapped, and a `Wire` carries what changed.
Mirrors are sparse: only the pages that messages touch take memory.
"""

import contextlib
import mmap
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from deep_ep_py.layout import STATUS_MASK_OFFSET, BufferLayout, Counter, Status
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.presence import Presence
from deep_ep_py.links.wire import Wire

_GRACE_SECS = 1.0
_HEARTBEAT_SECS = 0.2
_UNUSED_TAG = 1


class TorchRelay:
    """The wires to the ranks that this one does not map."""

    def __init__(
        self, bootstrap: Bootstrap, presence: Presence, layout: BufferLayout, memory: torch.Tensor, far: list[int]
    ) -> None:
        self._timeout_secs, self._rank = bootstrap.timeout_secs, bootstrap.rank
        store = dist.PrefixStore(f"deep_ep_py/{bootstrap.gather(secrets.token_hex(8))[0]}", bootstrap.store())
        # A group of its own, since closing it is the only way to end a receive.
        self._group = bootstrap.together(lambda: _new_group(store, bootstrap))
        self.wires = {
            peer: Wire(self._group, (self._rank, peer), layout, (memory, _sparse_zeros(layout.num_bytes)), presence)
            for peer in far
        }
        words = memory.numpy().data.cast("q")
        self._sent_counters = [
            (index, words[(lane.offset + lane.counters_offset) // 8 + Counter.SENT :])
            for index, lane in enumerate(layout.lanes)
            if lane.slot_bytes
        ]
        self._status = presence.page(self._rank)
        self._last_heartbeat = 0.0
        presence.on_change = self._send_status

    def flush(self) -> None:
        for lane_index, counter in self._sent_counters:
            for wire in self.wires.values():
                wire.flush(lane_index, counter[0])

    def flush_meeting(self) -> None:
        for wire in self.wires.values():
            wire.send_signals()

    def clean(self) -> None:
        for wire in self.wires.values():
            wire.clean()

    def close(self) -> None:
        """Peers may still need this rank's last messages, so it waits for those to arrive, unless it has failed."""
        has_failed = self._status.view("int64")[Status.ERROR_KIND]
        start = time.monotonic()
        for wire in self.wires.values():
            wire.send_last()
        for peer, wire in self.wires.items():
            is_needed = wire.has_messages_in_flight() and not has_failed and not self._status[STATUS_MASK_OFFSET + peer]
            limit_secs = self._timeout_secs if is_needed else _GRACE_SECS
            wire.join(start + limit_secs - time.monotonic())
        for peer, wire in self.wires.items():
            if not wire.join(0):
                # gloo closes all of a group's connections when one wait runs out.
                with contextlib.suppress(RuntimeError):
                    self._group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
                wire.join(_GRACE_SECS)
        self.wires.clear()
        self._sent_counters.clear()
        del self._group, self._status  # handles and the kernels outlive the buffer, and hold this object

    def _send_status(self, is_urgent: bool) -> None:
        if is_urgent or time.monotonic() > self._last_heartbeat + _HEARTBEAT_SECS:
            self._last_heartbeat = time.monotonic()
            for wire in self.wires.values():
                wire.send_status(self._status)


def _new_group(store: dist.Store, bootstrap: Bootstrap) -> Any:
    """gloo's socket thread spins on a lock that senders hold. If waking it preempts the sender, it spins for a whole
    time slice. Threads of the batch policy do not preempt, and it inherits that from the thread that makes the group.
    """

    def build() -> Any:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        timeout = timedelta(seconds=bootstrap.timeout_secs)
        return dist.ProcessGroupGloo(store, bootstrap.rank, bootstrap.num_ranks, timeout)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(build).result()


def _sparse_zeros(num_bytes: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
