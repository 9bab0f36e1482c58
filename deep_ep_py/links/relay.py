"""Reaches the ranks on other hosts through host memory.

Kernels write to a local mirror of each remote rank's buffer as if it were mapped, and a `Wire` carries what changed.
Mirrors are sparse: only the pages that this rank's messages touch take memory.
"""

import mmap
import time

import torch

from deep_ep_py.interrupts import Uninterrupted
from deep_ep_py.layout import BufferLayout, Counter
from deep_ep_py.links.presence import Presence
from deep_ep_py.links.wire import Carrier, Wire

_GRACE_SECS = 1.0
_HEARTBEAT_SECS = 0.2


class Relay:
    """None of its calls waits for a peer, except `close`."""

    def __init__(
        self,
        carrier: Carrier,
        presence: Presence,
        layout: BufferLayout,
        buffers: dict[int, torch.Tensor],
        timeout_secs: float,
    ) -> None:
        """`buffers` has this rank's own, and a mirror for each rank to reach."""
        self._carrier, self._presence, self._timeout_secs, self.poll = carrier, presence, timeout_secs, carrier.poll
        memory = buffers[presence.rank]
        self.wires = {
            peer: Wire(carrier, peer, layout, (memory, mirror), presence)
            for peer, mirror in buffers.items()
            if peer != presence.rank
        }
        words = memory.numpy().data.cast("q")
        self._sent_counters = [
            (index, words[(lane.offset + lane.counters_offset) // 8 + Counter.SENT :])
            for index, lane in enumerate(layout.lanes)
            if lane.slot_bytes
        ]
        self._last_heartbeat = 0.0
        self.go_on = carrier.go_on
        presence.on_change = self._send_status
        carrier.start(self.wires)

    def flush(self) -> None:
        """After each phase of a step."""
        for lane_index, counter in self._sent_counters:
            for wire in self.wires.values():
                wire.flush(lane_index, counter[0])

    def flush_meeting(self) -> None:
        """After arriving at a barrier."""
        for wire in self.wires.values():
            wire.send_signals()

    def clean(self) -> None:
        """Returns the mirrors' lanes to the clean state."""
        for wire in self.wires.values():
            wire.clean()

    def close(self) -> None:
        """Peers may still need this rank's last messages, so it waits for those to arrive, unless it has failed."""
        presence, start = self._presence, time.monotonic()
        presence.on_change = lambda is_urgent: None
        for wire in self.wires.values():
            wire.send_last()
        for peer, wire in self.wires.items():
            is_needed = not presence.has_failed(presence.rank) and not presence.mask_of(presence.rank)[peer]
            limit_secs = self._timeout_secs if is_needed and wire.has_messages_in_flight() else _GRACE_SECS
            self.go_on(False)
            wire.has_ended.wait(start + limit_secs - time.monotonic())
        self._carrier.close()
        self.wires.clear()
        self._sent_counters.clear()
        del self._presence  # handles and the kernels outlive the buffer, and hold this object

    def _send_status(self, is_urgent: bool) -> None:
        if is_urgent or time.monotonic() > self._last_heartbeat + _HEARTBEAT_SECS:
            self._last_heartbeat = time.monotonic()
            with Uninterrupted():
                for wire in list(self.wires.values()):
                    wire.send_status(self._presence.page(self._presence.rank).data)


def sparse_zeros(num_bytes: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
