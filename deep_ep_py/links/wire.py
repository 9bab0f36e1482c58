"""Carries one rank's writes to one remote rank, and applies that rank's, in order, over a gloo group.

Every frame holds the sender's credits and barrier word as they stand, so a credit can ride on the next message.
"""

import collections
import contextlib
import threading
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from deep_ep_py import _native
from deep_ep_py.layout import FRAME_BYTES, FRAME_HEAD_BYTES, LINE_BYTES, STATUS_BYTES, BufferLayout, Frame, Line
from deep_ep_py.links.presence import Presence

_SIGNALS, _MESSAGE, _STATUS, _LAST = range(4)
_LINE_WORDS = LINE_BYTES // 8
_INLINE_BYTES = FRAME_BYTES - FRAME_HEAD_BYTES  # a larger message follows its frame, straight from mirror to slot
_FOREVER = timedelta(days=3650)  # a gloo timeout would close the connections to healthy ranks too


class Wire:
    def __init__(
        self,
        group: Any,
        ranks: tuple[int, int],
        layout: BufferLayout,
        buffers: tuple[torch.Tensor, torch.Tensor],
        presence: Presence,
    ) -> None:
        """`ranks` is (this rank, the peer), and `buffers` is (this rank's buffer, the mirror of the peer's)."""
        self._group, (self._rank, self._peer), self._layout = group, ranks, layout
        self._memory, self.mirror = buffers
        self._own_bytes, self._mirror_bytes = (buffer.numpy() for buffer in buffers)
        self._mirror_words = self._mirror_bytes.data.cast("q")
        self._signals_out, self._signals_in = (layout.signal_offsets(rank) for rank in ranks)
        # Where this rank is the peer's gateway, its neighbours wait for the same messages.
        self._presence, self._sleepers = presence, [presence.sleeper_addresses()[rank] for rank in presence.pids]

        self._lock = threading.RLock()  # the garbage collector may close the buffer on a thread that holds it
        self._is_open = True
        self._last_sent = [0] * len(layout.lanes)
        self._told = [0] * len(self._signals_out)
        # gloo cannot say whether a send is done without blocking. So each frame counts those that have been received.
        self._unconfirmed: collections.deque[tuple[int, list]] = collections.deque()
        self._num_confirmed = self._num_received = 0
        self._thread = threading.Thread(target=self._receive_all, name="deep_ep_py", daemon=True)
        self._thread.start()

    def flush(self, lane_index: int, sequence: int) -> None:
        """Sends message `sequence` of a lane if it is new, or else a credit that no message is going to carry."""
        at = self._layout.lanes[lane_index].line_offset(sequence, self._rank) // 8
        if self._last_sent[lane_index] != sequence == self._mirror_words[at]:  # a masked rank's line stays old
            self._last_sent[lane_index] = sequence
            line = self._mirror_words[at : at + _LINE_WORDS].tolist()
            start = self._layout.lanes[lane_index].slot_offset(sequence) + line[Line.MESSAGE_OFFSET]
            self._send(_MESSAGE, self._mirror_bytes[start : start + line[Line.MESSAGE_BYTES]], [lane_index, *line])
            return
        # The peer needs the credit for n when it sends n + 2. Message n + 1 has gone without it.
        index = 2 * lane_index + (sequence - 1) % 2
        if self._mirror_words[self._signals_out[index] // 8] != self._told[index]:
            self.send_signals()

    def send_signals(self) -> None:
        self._send(_SIGNALS, self._mirror_bytes[:0])

    def send_status(self, page: np.ndarray) -> None:
        self._send(_STATUS, page)

    def send_last(self) -> None:
        """Each side sends one last frame: when it closes, or in answer to the other's."""
        self._send(_LAST, self._mirror_bytes[:0])

    def clean(self) -> None:
        self._last_sent = [0] * len(self._last_sent)
        for lane in self._layout.lanes:
            self._mirror_bytes[lane.offset : lane.offset + min(lane.head_bytes, lane.num_bytes)] = 0

    def has_messages_in_flight(self) -> bool:
        with self._lock:
            return any(kind == _MESSAGE for kind, _ in self._unconfirmed)

    def join(self, timeout_secs: float) -> bool:
        """Whether the peer has sent its last frame, or gone, within the time."""
        if threading.current_thread() is not self._thread:  # the garbage collector can run on any thread
            self._thread.join(max(0, timeout_secs))
        return not self._thread.is_alive()

    def _send(self, kind: int, body: np.ndarray, lane_and_line: list[int] | None = None) -> None:
        is_inline = len(body) <= _INLINE_BYTES
        frame = np.zeros(FRAME_HEAD_BYTES + len(body) * is_inline, np.uint8)
        if is_inline:
            frame[FRAME_HEAD_BYTES:] = body
        with self._lock:
            if not self._is_open:
                return
            self._is_open = kind != _LAST
            self._told = [self._mirror_words[offset // 8] for offset in self._signals_out]
            head = [kind, self._num_received, *self._told, *(lane_and_line or ())]
            frame[: 8 * len(head)].view(np.int64)[:] = head
            works: list = []
            self._unconfirmed.append((kind, works))
            with contextlib.suppress(RuntimeError):  # the receiving thread reports a broken connection
                for part in (frame,) if is_inline else (frame, body):
                    works.append(self._group.send([torch.from_numpy(part)], self._peer, 0))

    def _receive_all(self) -> None:
        frame = torch.zeros(FRAME_BYTES, dtype=torch.uint8, device="cpu")
        head, body = frame.numpy()[:FRAME_HEAD_BYTES].view(np.int64), frame.numpy()[FRAME_HEAD_BYTES:]
        try:
            while self._receive(frame) and self._apply(head.tolist(), body):
                pass
        except (RuntimeError, ValueError):
            self._presence.note_end(self._peer, has_left=False)
        else:
            self._presence.note_end(self._peer, has_left=True)
        self.send_last()

    def _receive(self, tensor: torch.Tensor) -> bool:
        """A shorter message fills the start of `tensor`."""
        return self._group.recv([tensor], self._peer, 0).wait(_FOREVER)

    def _apply(self, head: list[int], body: np.ndarray) -> bool:
        """Returns whether more frames follow."""
        stores = list(zip(self._signals_in, head[Frame.SIGNALS : Frame.LANE], strict=True))
        if head[Frame.KIND] == _MESSAGE:
            stores.append(self._place_message(head[Frame.LANE], head[Frame.LINE : Frame.LINE + _LINE_WORDS], body))
        elif head[Frame.KIND] == _STATUS:
            self._presence.note_status(self._peer, body[:STATUS_BYTES])
        self._num_received += 1
        _native.release(self._memory.data_ptr(), stores, self._sleepers)
        with self._lock:
            while self._unconfirmed and self._num_confirmed < head[Frame.NUM_RECEIVED]:
                self._unconfirmed.popleft()
                self._num_confirmed += 1
        return head[Frame.KIND] != _LAST

    def _place_message(self, lane_index: int, line: list[int], body: np.ndarray) -> tuple[int, int]:
        """Writes a message and its line, all but the sequence number. Returns where that goes, and its value."""
        sequence, offset, num_bytes = line[Line.SEQUENCE], line[Line.MESSAGE_OFFSET], line[Line.MESSAGE_BYTES]
        lane = self._layout.lanes[lane_index == 1]
        low, high = 0, lane.slot_bytes
        if lane.can_shrink:
            low, high = self._peer * lane.part_bytes, (self._peer + 1) * lane.part_bytes
        if not (high and low <= offset <= offset + num_bytes <= high):
            raise ValueError("The message does not fit its slot.")
        start, line_offset = lane.slot_offset(sequence) + offset, lane.line_offset(sequence, self._peer)
        if num_bytes <= _INLINE_BYTES:
            self._own_bytes[start : start + num_bytes] = body[:num_bytes]
        else:
            self._receive(self._memory[start : start + num_bytes])
        self._own_bytes[line_offset + 8 : line_offset + LINE_BYTES].view(np.int64)[:] = line[1:]
        return line_offset, sequence
