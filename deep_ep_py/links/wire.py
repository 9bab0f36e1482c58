"""Carries one rank's writes to one remote rank, and applies that rank's, in order.

Every frame holds the sender's credits and barrier word as they stand, so a credit can ride on the next message.
"""

import collections
import struct
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Protocol

import torch

from deep_ep_py import _native
from deep_ep_py.layout import FRAME_HEAD_BYTES, LINE_BYTES, STATUS_BYTES, BufferLayout, Frame, Line
from deep_ep_py.links.presence import Presence

_LINE_WORDS = LINE_BYTES // 8
_HEAD = struct.Struct(f"{FRAME_HEAD_BYTES // 8}q")
_LINE_TAIL = struct.Struct(f"{_LINE_WORDS - 1}q")  # all but the sequence number
_NO_MESSAGE = (0,) * (1 + _LINE_WORDS)
_KIND, _NUM_RECEIVED, _SIGNALS, _LANE, _LINE = map(int, Frame)
_OFFSET, _BYTES = int(Line.MESSAGE_OFFSET), int(Line.MESSAGE_BYTES)


class Kind(IntEnum):
    SIGNALS = 0
    MESSAGE = 1
    STATUS = 2
    LAST = 3


_ONLY_SIGNALS, _MESSAGE, _STATUS, _LAST = map(int, Kind)  # an enum's attributes are slow to look up


class Carrier(Protocol):
    """Delivers frames to `Wire.apply`, each peer's in order."""

    name: str
    inline_bytes: int
    """A larger message goes beside its frame, straight from mirror to slot."""

    @property
    def poll(self) -> Callable[[], None] | None:
        """If not None, frames come sooner when a thread that waits for them calls this."""

    def start(self, wires: dict[int, "Wire"]) -> None: ...

    def send(self, peer: int, frame: bytes, span: slice | None) -> Any:
        """Sends without waiting, with `span` of the mirror. The result is kept until the peer has the frame."""

    def fetch(self, peer: int, span: slice) -> None:
        """Returns once the span that goes with the current frame is in this rank's buffer."""

    def go_on(self, is_waiting: bool) -> None:
        """The caller stops polling. With `is_waiting`, a kernel of its own waits for frames until the next call."""

    def close(self) -> None: ...


class Wire:
    def __init__(
        self,
        carrier: Carrier,
        peer: int,
        layout: BufferLayout,
        buffers: tuple[torch.Tensor, torch.Tensor],
        presence: Presence,
    ) -> None:
        """`buffers` is (this rank's buffer, the mirror of the peer's)."""
        self._carrier, self._rank, self._peer, self._lanes = carrier, presence.rank, peer, layout.lanes
        self.memory, self.mirror = buffers
        self._own_bytes, self._mirror_bytes = (buffer.numpy().data for buffer in buffers)
        self._mirror_words = self._mirror_bytes.cast("q")
        self._signals_out = [offset // 8 for offset in layout.signal_offsets(self._rank)]
        self._signals_in = layout.signal_offsets(peer)
        # Where this rank is the peer's gateway, its neighbours wait for the same messages.
        self._presence, self._sleepers = presence, [presence.sleeper_addresses()[rank] for rank in presence.pids]

        self.has_ended = threading.Event()
        """Set once the peer has sent its last frame, or is lost."""
        self._lock = threading.RLock()  # the garbage collector may close the buffer on a thread that holds it
        self._is_open = True
        self._last_sent, self._last_received = [0, 0], [0, 0]
        self._told = [0] * len(self._signals_out)
        # A carrier may not know when a frame has arrived. So each frame counts those that have been received.
        self._unconfirmed: collections.deque[tuple[int, Any]] = collections.deque()
        self._num_confirmed = self._num_received = 0

    def flush(self, lane_index: int, sequence: int) -> None:
        """Sends message `sequence` of a lane if it is new, or else a credit that no message is going to carry."""
        lane, words = self._lanes[lane_index], self._mirror_words
        if self._last_sent[lane_index] != sequence:
            at = lane.line_offset(sequence, self._rank) // 8
            if words[at] == sequence:  # it is not, for a masked rank, or before a gateway has summed
                self._last_sent[lane_index] = sequence
                start = lane.slot_offset(sequence) + words[at + _OFFSET]
                message, span = (lane_index, *words[at : at + _LINE_WORDS]), slice(start, start + words[at + _BYTES])
                if words[at + _BYTES] > self._carrier.inline_bytes:
                    self._send(_MESSAGE, message, span=span)
                else:
                    self._send(_MESSAGE, message, self._mirror_bytes[span])
                return
        # The peer needs the credit for n when it sends n + 2. Message n + 1 has gone without it.
        index = 2 * lane_index + (sequence - 1) % 2
        if words[self._signals_out[index]] != self._told[index]:
            self.send_signals()

    def send_signals(self) -> None:
        self._send(_ONLY_SIGNALS)

    def send_status(self, page: memoryview) -> None:
        self._send(_STATUS, body=page)

    def send_last(self) -> None:
        """Each side sends one last frame: when it closes, or in answer to the other's."""
        self._send(_LAST)

    def clean(self) -> None:
        self._last_sent, self._last_received = [0, 0], [0, 0]
        for lane in self._lanes:
            self.mirror.numpy()[lane.offset : lane.offset + min(lane.head_bytes, lane.num_bytes)] = 0

    def expects_a_frame(self) -> bool:
        sent, received = self._last_sent, self._last_received
        return (sent[0] > received[0] or sent[1] > received[1] or not self._is_open) and not self.has_ended.is_set()

    def has_messages_in_flight(self) -> bool:
        with self._lock:
            return any(kind == _MESSAGE for kind, _ in self._unconfirmed)

    def apply(self, frame: memoryview) -> None:
        """Takes the peer's next frame, which may be followed by unused bytes. One that makes no sense ends the wire."""
        try:
            head = _HEAD.unpack_from(frame)
            stores = list(zip(self._signals_in, head[_SIGNALS:_LANE], strict=True))
            if head[_KIND] == _MESSAGE:
                stores.append(self._place_message(head[_LANE] == 1, head[_LINE:], frame[FRAME_HEAD_BYTES:]))
            elif head[_KIND] == _STATUS:
                self._presence.note_status(self._peer, frame[FRAME_HEAD_BYTES:][:STATUS_BYTES])
        except (ValueError, struct.error):
            return self.end(has_left=False)
        self._num_received += 1
        _native.release(self.memory.data_ptr(), stores, self._sleepers)
        with self._lock:
            while self._unconfirmed and self._num_confirmed < head[_NUM_RECEIVED]:
                self._unconfirmed.popleft()
                self._num_confirmed += 1
        if head[_KIND] == _LAST:
            self.end(has_left=True)

    def end(self, has_left: bool) -> None:
        if not self.has_ended.is_set():
            self._presence.note_end(self._peer, has_left)
            self.send_last()
            self.has_ended.set()

    def _send(
        self,
        kind: int,
        message: tuple[int, ...] = _NO_MESSAGE,
        body: bytes | memoryview = b"",
        span: slice | None = None,
    ) -> None:
        with self._lock:
            if self._is_open:
                self._is_open = kind != _LAST
                self._told = [self._mirror_words[index] for index in self._signals_out]
                frame = _HEAD.pack(kind, self._num_received, *self._told, *message) + body
                self._unconfirmed.append((kind, self._carrier.send(self._peer, frame, span)))

    def _place_message(self, lane_index: int, line: tuple[int, ...], body: memoryview) -> tuple[int, int]:
        """Writes a message and its line, all but the sequence number. Returns where that goes, and its value."""
        lane, sequence, offset, num_bytes = self._lanes[lane_index], line[0], line[_OFFSET], line[_BYTES]
        low, high = 0, lane.slot_bytes
        if lane.can_shrink:
            low, high = self._peer * lane.part_bytes, (self._peer + 1) * lane.part_bytes
        if not (high and low <= offset <= offset + num_bytes <= high):
            raise ValueError("The message does not fit its slot.")
        start, line_offset = lane.slot_offset(sequence) + offset, lane.line_offset(sequence, self._peer)
        if num_bytes <= self._carrier.inline_bytes:
            self._own_bytes[start : start + num_bytes] = body[:num_bytes]
        else:
            self._carrier.fetch(self._peer, slice(start, start + num_bytes))
        _LINE_TAIL.pack_into(self._own_bytes, line_offset + 8, *line[1:])
        self._last_received[lane_index] = sequence
        return line_offset, sequence
