"""Channels over NIXL. A message is a notification, and a box crosses with one transfer.

Only the boxes are registered. NIXL cannot stop a transfer that is under way, so it must never aim at a cache.
"""

import base64
import collections
import contextlib
import secrets
import struct
import time

import torch

from deep_ep_py import libc
from deep_ep_py.links.channel import BOX_BYTES, GRACE_SECS, NUM_BOXES, Delivery, host_boxes
from deep_ep_py.links.nixl_agent import NixlAgent, NixlError, NixlTransfer

_HEAD = struct.Struct("<QB")  # the channel's number, and the kind
_OPEN, _MESSAGE, _PING, _BYE = range(4)
_BOXES = struct.Struct("<QiI")  # in an _OPEN: the inboxes' address, their GPU or -1, and the metadata's bytes
_PING_SECS = 0.2  # a death only shows when something is sent
_LEAST_SILENCE_SECS = 30.0  # a peer that says nothing for this long, and for the timeout, is taken for lost


class NixlPost:
    def __init__(self, device: torch.device, timeout_secs: float) -> None:
        self.agent = NixlAgent()
        self.contact = base64.b64encode(self.agent.metadata()).decode()
        self.device, self._timeout_secs = device, timeout_secs
        self.channels: dict[tuple[str, int], NixlChannel] = {}
        self.writes: dict[NixlTransfer, NixlChannel] = {}  # those under way
        self.lost: list[Delivery] = []
        self._retired: collections.deque[tuple[float, torch.Tensor]] = collections.deque()
        self._next_ping = 0.0

    def dial(self, contact: str, timeout_secs: float) -> "NixlChannel":
        try:
            return NixlChannel(self, self.agent.add_peer(base64.b64decode(contact)), secrets.randbits(64))
        except (NixlError, ValueError) as error:
            raise ConnectionError(str(error)) from None

    def poll(self) -> list[Delivery]:
        deliveries: list[Delivery] = []
        if self.writes:
            self.writes = {write: channel for write, channel in self.writes.items() if channel.is_writing(write)}
        for sender, notifications in self.agent.notifications().items():
            for notification in notifications:
                with contextlib.suppress(struct.error):  # not from one of us
                    self._receive(sender, notification, deliveries)
        if (now := time.monotonic()) > self._next_ping:
            self._next_ping = now + _PING_SECS
            for channel in list(self.channels.values()):
                channel.notify(_PING)
                if now > channel.heard_at + max(self._timeout_secs, _LEAST_SILENCE_SECS):
                    channel.lose()
            while self._retired and self._retired[0][0] < now:
                self._retired.popleft()
        if self.lost:
            deliveries += self.lost
            self.lost.clear()
        return deliveries

    def retire(self, channel: "NixlChannel") -> None:
        """A write that was under way may still land in the boxes, so their addresses are not given out again."""
        del self.channels[channel.peer, channel.number]
        if all(peer != channel.peer for peer, _ in self.channels):
            self.agent.remove_peer(channel.peer)
        self.agent.deregister(channel.boxes.data_ptr())
        if self.device.type == "cpu":
            libc.discard(channel.boxes.data_ptr(), channel.boxes.numel())
        keep_secs = float("inf") if self.device.type == "cpu" else self._timeout_secs
        self._retired.append((time.monotonic() + keep_secs, channel.boxes))

    def close(self) -> None:
        """Waits a moment for the peers' answers, as the last messages may not have left yet."""
        for channel in self.channels.values():
            channel.notify(_BYE)
        deadline = time.monotonic() + GRACE_SECS
        waiting: set[object] = set(self.channels.values())
        while waiting and time.monotonic() < deadline:
            waiting -= {channel for channel, message in self.poll() if message is None}
            time.sleep(0.001)
        self.agent.close()
        self.channels.clear()
        self._retired.clear()

    def _receive(self, sender: str, notification: bytes, deliveries: list[Delivery]) -> None:
        number, kind = _HEAD.unpack_from(notification)
        channel, at = self.channels.get((sender, number)), _HEAD.size
        if kind == _OPEN:
            address, gpu, metadata_bytes = _BOXES.unpack_from(notification, at)
            if address >> 62:
                return
            at += _BOXES.size + metadata_bytes
            try:
                self.agent.add_peer(notification[at - metadata_bytes : at])
                channel = channel or NixlChannel(self, sender, number)
            except NixlError:
                return
            channel.remote = address, torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu % 128)
        if channel is None:
            return
        channel.heard_at = time.monotonic()
        if kind != _PING:
            deliveries.append((channel, None if kind == _BYE else notification[at:]))


class NixlChannel:
    name, pid, is_open = "NIXL", 0, True

    def __init__(self, post: NixlPost, peer: str, number: int) -> None:
        self._post, self.peer, self.number = post, peer, number
        if post.device.type == "cpu":
            self.boxes = host_boxes(2 * NUM_BOXES)
        else:
            self.boxes = torch.empty(2 * NUM_BOXES, BOX_BYTES, dtype=torch.uint8, device=post.device)
            torch.cuda.current_stream(post.device).synchronize()  # the memory's last user may still be queued
        self.inboxes, self.outboxes = self.boxes.split(NUM_BOXES)
        post.agent.register(self.boxes.data_ptr(), self.boxes.numel(), post.device)
        self.part_bytes = BOX_BYTES // 4 if post.device.type == "cpu" else BOX_BYTES
        self.remote = 0, post.device
        self._prepared: dict[int, tuple[int, NixlTransfer]] = {}  # each box's last write, and its size
        self._is_introduced = self._is_lost = False
        self.heard_at = time.monotonic()
        post.channels[peer, number] = self

    def send(self, message: bytes, box: int = 0, num_bytes: int = 0) -> None:
        agent, device = self._post.agent, self._post.device
        if not self._is_introduced:
            self._is_introduced = True
            metadata, gpu = agent.metadata(self.boxes.data_ptr()), -1 if device.index is None else device.index
            self.notify(_OPEN, _BOXES.pack(self.inboxes.data_ptr(), gpu, len(metadata)) + metadata + message)
        elif not num_bytes:
            self.notify(_MESSAGE, message)
        else:
            try:
                write = self._write_of(box, num_bytes)
                if not write.post(_HEAD.pack(self.number, _MESSAGE) + message):
                    self._post.writes[write] = self
            except NixlError:
                self.lose()

    def notify(self, kind: int, body: bytes = b"") -> None:
        try:
            if not self._is_lost:  # NIXL logs every failure
                self._post.agent.notify(self.peer, _HEAD.pack(self.number, kind) + body)
        except NixlError:
            self.lose()

    def lose(self) -> None:
        self._is_lost = True
        self._post.lost.append((self, None))

    def is_writing(self, write: NixlTransfer) -> bool:
        try:
            if not write.is_done():
                return True
        except NixlError:
            self.lose()
        return False

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.notify(_BYE)
            for _, write in self._prepared.values():
                self._post.writes.pop(write, None)
                write.release()
            self._post.retire(self)

    def _write_of(self, box: int, num_bytes: int) -> NixlTransfer:
        """Preparing one costs as much as posting it, and most have the size of the last."""
        size, write = self._prepared.get(box, (0, None))
        if write is not None and self._post.writes.pop(write, None) is not None:
            write.is_done()  # the peer has answered it, but NIXL has to be asked
        if write is None or size != num_bytes:
            if write is not None:
                write.release()
            local, remote = (start + box * BOX_BYTES for start in (self.outboxes.data_ptr(), self.remote[0]))
            write = self._post.agent.prepare_write(
                self.peer, local, remote, num_bytes, (self._post.device, self.remote[1])
            )
            self._prepared[box] = num_bytes, write
        return write
