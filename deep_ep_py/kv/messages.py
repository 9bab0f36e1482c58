"""What the two sides of a transfer say. A message is int64 words: its kind, the transfer's key, then these.

    WANT    receiver   tokens                                       asks for an offer
    READY   sender     tokens, layers, lease, generation, ids...    the first `layers` can be read; again as they grow
    FETCH   receiver   box, group, first layer, stop layer,         asks for a range of the blocks' stream of bytes,
                       begin, end, positions...                     where it cannot read the sender's memory itself
    DATA    sender     box, bytes                                   answers every FETCH; with 0 bytes after an END
    DONE    receiver   blocks, bytes                                it has all that it needs from this sender
    END     either     ending                                       the transfer will not finish

Only a page's owner ever writes to it. So a peer that wakes up late finds nothing that it could spoil.
"""

from array import array
from enum import IntEnum

WANT, READY, FETCH, DATA, DONE, END = range(6)


class Ending(IntEnum):
    """Why a transfer did not finish."""

    CANCELLED = 0
    EXPIRED = 1
    LOST = 2
    UNKNOWN = 3
    MISMATCH = 4
    FAULT = 5


AS_TOLD = {
    Ending.CANCELLED: "cancelled it",
    Ending.EXPIRED: "gave up at its deadline",
    Ending.LOST: "lost another rank",
    Ending.UNKNOWN: "does not know the ticket: it has expired, or has been cancelled or used",
    Ending.MISMATCH: "has another number of tokens for it",
    Ending.FAULT: "could not copy it",
}


class ProtocolError(ValueError):
    """A peer said what the protocol does not allow. It is dropped."""


def encode(words: list[int]) -> bytes:
    return array("q", words).tobytes()


def decode(message: bytes) -> list[int]:
    if len(message) < 24 or len(message) % 8:
        raise ProtocolError(f"a message of {len(message)} bytes")
    return array("q", message).tolist()
