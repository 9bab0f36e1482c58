"""Zero-copy rows that the ranks of one host read where the experts wrote them."""

import array
import functools
import struct

import torch

from deep_ep_py.links.presence import Presence
from deep_ep_py.links.segment import SegmentHandle, handle_of, open_segment

_NAME = struct.Struct("2q")  # the random part of a segment's name, as two words
_MAPPED_PER_RANK = 4  # a mapping keeps its memory after the owner has dropped it


class Loans:
    def __init__(self, presence: Presence) -> None:
        self._presence = presence
        self._words = array.array("q", [0] * 4)
        self._mapped = functools.lru_cache(_MAPPED_PER_RANK * presence.num_ranks)(_map)

    def offer(self, address: int) -> int:
        """Where the kernels find the words that describe this memory, until the next offer; 0 if it is not shared."""
        if (handle := handle_of(address)) is None:
            return 0
        name = _NAME.unpack(bytes.fromhex(handle.name.rpartition("-")[2]))
        self._words[:] = array.array("q", (handle.fd, *name, handle.num_bytes))
        return self._words.buffer_info()[0]

    def borrow(self, rank: int, *words: int) -> int:
        """The address of what `rank` offered; 0 if it has failed since, as its caller may then be writing there."""
        if self._presence.has_failed(rank):
            return 0
        memory = self._mapped(self._presence.pids[rank], *words)
        return 0 if memory is None else memory.data_ptr()

    def close(self) -> None:
        self._mapped.cache_clear()
        del self._presence  # handles and the kernels outlive the buffer, and hold this object


def _map(pid: int, fd: int, name_0: int, name_1: int, num_bytes: int) -> torch.Tensor | None:
    handle = SegmentHandle(fd, f"deep_ep_py-{_NAME.pack(name_0, name_1).hex()}", num_bytes)
    segment = open_segment(pid, handle, is_writable=False)
    return None if segment is None else segment.memory
