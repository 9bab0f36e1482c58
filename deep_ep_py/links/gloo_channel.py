"""Channels between processes that share a torch.distributed group.

The group only lends its store. Each channel is a gloo group of two, as a loss closes all of a group's connections.
"""

import collections
import contextlib
import queue
import secrets
import struct
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from deep_ep_py.links import gloo
from deep_ep_py.links.channel import BOX_BYTES, GRACE_SECS, MAX_MESSAGE_BYTES, NUM_BOXES, Delivery, host_boxes

_HEAD = struct.Struct("<III")  # of a frame: the message's bytes, the box, and the box's bytes
_FRAME_BYTES = 4096  # a longer message follows its frame
_MOST_SENDS = 256
_ACCEPT_SECS = 0.05


class GlooPost:
    """`wake` is called, on any thread, when `poll` has work."""

    def __init__(self, group: dist.ProcessGroup, timeout_secs: float, wake: Callable[[], None]) -> None:
        self.contact = secrets.token_hex(8)
        self._store: Any = group.get_group_store()
        self._timeout_secs, self._wake = timeout_secs, wake
        self._deliveries: collections.deque[Delivery] = collections.deque()
        self._channels: set[GlooChannel] = set()
        self._is_closed = threading.Event()
        self._calls = self._store_of(self.contact)
        self._calls.add("calls", 0)
        self._acceptor = _start(self._accept)

    def dial(self, contact: str, timeout_secs: float) -> "GlooChannel":
        try:
            store = self._store_of(contact)
            if not store.check(["calls"]):
                raise ConnectionError("it has closed, or is in no group with this process")
            return self._open(contact, store.add("calls", 1), 1, timeout_secs)
        except RuntimeError as error:
            raise ConnectionError(f"the group's store failed: {error}") from None

    def poll(self) -> list[Delivery]:
        return [self._deliveries.popleft() for _ in range(len(self._deliveries))]

    def close(self) -> None:
        self._is_closed.set()
        self._acceptor.join(GRACE_SECS)
        channels = list(self._channels)
        for channel in channels:
            channel.close()
        deadline = time.monotonic() + 2 * GRACE_SECS
        for channel in channels:  # a thread that is still in gloo when Python ends would abort the process
            channel.reader.join(max(0, deadline - time.monotonic()))
            channel.writer.join(max(0, deadline - time.monotonic()))

    def _store_of(self, path: str) -> dist.Store:
        """A client of its own, since one that waits for a key blocks its other users."""
        return dist.PrefixStore(f"deep_ep_py/channels/{path}", self._store.clone())

    def _accept(self) -> None:
        num_accepted = 0
        with contextlib.suppress(RuntimeError):  # the store has gone, and with it any caller
            while not self._is_closed.wait(_ACCEPT_SECS):
                while num_accepted < int(self._calls.get("calls")):
                    num_accepted += 1
                    self._open(self.contact, num_accepted, 0, self._timeout_secs)
            self._calls.delete_key("calls")

    def _open(self, contact: str, number: int, rank: int, timeout_secs: float) -> "GlooChannel":
        store = self._store_of(f"{contact}/{number}")
        self._channels -= {channel for channel in list(self._channels) if not channel.writer.is_alive()}
        channel = GlooChannel(store, rank, timeout_secs, self._deliver)
        self._channels.add(channel)
        return channel

    def _deliver(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)
        self._wake()


class GlooChannel:
    """gloo can only wait, so a thread does for each direction. An empty message is a side's last."""

    name, pid, is_open, part_bytes = "torch", 0, True, BOX_BYTES // 2

    def __init__(self, store: dist.Store, rank: int, timeout_secs: float, deliver: Callable[[Delivery], None]) -> None:
        self.inboxes, self.outboxes = host_boxes(), host_boxes()
        self._peer, self._deliver = 1 - rank, deliver
        self._unsent: queue.SimpleQueue[tuple[bytes, int, int]] = queue.SimpleQueue()
        self.writer = self.reader = _start(self._run, store, rank, timeout_secs)

    def send(self, message: bytes, box: int = 0, num_bytes: int = 0) -> None:
        self._unsent.put((message, box, num_bytes))

    def close(self) -> None:
        self.is_open = False
        self._unsent.put((b"", 0, 0))

    def _run(self, store: dist.Store, rank: int, timeout_secs: float) -> None:
        gloo.be_unhurried()
        try:
            group = gloo.new_group(store, rank, 2, timeout_secs)
        except RuntimeError:
            self._deliver((self, None))
            return
        self.reader = _start(self._read_all, group)
        with contextlib.suppress(RuntimeError):  # the reader reports a broken connection
            self._write_all(group, timeout_secs)
            self.reader.join(GRACE_SECS)
            if self.reader.is_alive():
                gloo.hang_up(group, self._peer)
        self.reader.join(GRACE_SECS)

    def _write_all(self, group: Any, timeout_secs: float) -> None:
        """A send is only waited for once later ones have been queued, so that a stopped peer cannot keep it here."""
        sending: collections.deque[Any] = collections.deque()
        while True:
            message, box, num_bytes = self._unsent.get()
            data = torch.frombuffer(bytearray(_HEAD.pack(len(message), box, num_bytes) + message), dtype=torch.uint8)
            parts = data[:_FRAME_BYTES], data[_FRAME_BYTES:], self.outboxes[box, :num_bytes]
            sending.extend(group.send([part], self._peer, 0) for part in parts if len(part))
            while len(sending) > (_MOST_SENDS if message else 0):
                sending.popleft().wait(timedelta(seconds=timeout_secs if message else GRACE_SECS))
            if not message:
                return

    def _read_all(self, group: Any) -> None:
        def receive(tensor: torch.Tensor) -> np.ndarray:
            gloo.receive(group, self._peer, tensor)
            return tensor.numpy()

        frame = torch.empty(_FRAME_BYTES, dtype=torch.uint8, device="cpu")
        with contextlib.suppress(RuntimeError):
            while True:
                message_bytes, box, num_bytes = _HEAD.unpack_from(data := receive(frame).data)
                message = data[_HEAD.size : _HEAD.size + message_bytes].tobytes()
                if not message or message_bytes > MAX_MESSAGE_BYTES or box >= NUM_BOXES or num_bytes > BOX_BYTES:
                    break
                if len(message) < message_bytes:
                    message += receive(frame.new_empty(message_bytes - len(message))).tobytes()
                if num_bytes:
                    receive(self.inboxes[box, :num_bytes])
                self._deliver((self, message))
        self._deliver((self, None))


def _start(target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="deep_ep_py", daemon=True)
    thread.start()
    return thread
