"""The contract of a connection between two processes that need not share a group.

A channel carries small messages, and bulk bytes through a few boxes. A peer's bytes only ever land in a box, so one
that is late, or wrong, reaches no other memory.
"""

import mmap
from typing import Protocol

import torch

NUM_BOXES = 4
BOX_BYTES = 4 << 20
MAX_MESSAGE_BYTES = 64 << 20
GRACE_SECS = 1.0  # how long a post that closes waits for its peers


class Channel(Protocol):
    """No call waits for the peer or raises on its account. A post reports the loss."""

    name: str
    pid: int
    """The peer's process, if it is on this host and can be seen from here. Otherwise 0."""
    is_open: bool
    part_bytes: int
    """The most of a box that it pays to fill."""
    inboxes: torch.Tensor
    outboxes: torch.Tensor
    """Both are uint8 [NUM_BOXES, BOX_BYTES]."""

    def send(self, message: bytes, box: int = 0, num_bytes: int = 0) -> None:
        """By the time that the peer has `message`, its inbox `box` starts with `num_bytes` of our outbox `box`.

        The outbox must stay as it is until the peer has answered. Messages may overtake each other.
        """

    def close(self) -> None:
        """What has been sent still arrives. A second call does nothing."""


Delivery = tuple[Channel, bytes | None]
"""None is a channel's last: the peer has gone, and the channel is to be closed."""


class Post(Protocol):
    """Accepts and makes the channels of one kind. One thread at a time calls it and its channels."""

    contact: str
    """For a peer's `dial`."""

    def dial(self, contact: str, timeout_secs: float) -> Channel:
        """Raises ConnectionError if this kind of channel does not lead there."""

    def poll(self) -> list[Delivery]: ...

    def close(self) -> None: ...


def host_boxes(count: int = NUM_BOXES) -> torch.Tensor:
    """They take no memory until they are used."""
    with torch.inference_mode(False):
        memory = mmap.mmap(-1, count * BOX_BYTES, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=torch.uint8).view(count, BOX_BYTES)
