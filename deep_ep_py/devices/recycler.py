"""Reuses CPU outputs once their callers have dropped them.

The pages of a fresh 200 MB tensor cost more to fault in than a dispatch costs to fill them.
"""

import sys

import torch

from deep_ep_py import libc
from deep_ep_py.devices.interface import Block
from deep_ep_py.layout import align
from deep_ep_py.links.segment import new_segment

_MAX_TRACKED = 128  # past this, the oldest storage is simply left to its holder
_MAX_IDLE_TAKES = 1024  # a storage that this many calls have not needed is freed
_HUGE_PAGE_BYTES = 2 << 20

# Views, numpy arrays, DLPack capsules and autograd's saved tensors all count as uses of a storage.
_use_count = torch._C._storage_Use_Count


class _Tracked:
    """A storage, and how many references it has when only this object holds it."""

    __slots__ = ("address", "block", "idle_counts", "last_take", "num_bytes", "storage", "tensors")

    def __init__(self, block: Block) -> None:
        # Sizes go up in steps of an eighth, so that a slightly larger batch finds room.
        self.num_bytes = align(block.num_bytes + 1, 1 << max(block.num_bytes.bit_length() - 4, 0))
        if block.is_shared:
            self.storage = new_segment(self.num_bytes).untyped_storage()
        else:
            self.storage = torch.UntypedStorage(self.num_bytes, device="cpu")
        self.address = self.storage.data_ptr()
        self.last_take = 0
        if block.is_dense and self.num_bytes >= 2 * _HUGE_PAGE_BYTES:
            libc.prefer_huge_pages(self.address, self.num_bytes)
        self.cut(block)

    def cut(self, block: Block) -> None:
        self.block = block
        with torch.inference_mode(False):  # the next caller may be training
            self.tensors = [view.of(self.storage) for view in block.views]
        self.idle_counts = _use_count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_idle(self) -> bool:
        return self.idle_counts == (_use_count(self.storage._cdata), sys.getrefcount(self.storage))

    def is_intact(self) -> bool:
        """False once a holder has resized the storage or moved it to shared memory."""
        return self.storage.data_ptr() == self.address and self.storage.nbytes() == self.num_bytes


class Recycler:
    def __init__(self) -> None:
        self._tracked: list[_Tracked] = []
        self._num_takes = 0

    def take(self, block: Block) -> tuple[torch.UntypedStorage, list[torch.Tensor]]:
        for tracked in self._tracked:
            if tracked.block is block and tracked.is_idle() and tracked.is_intact():
                break
        else:
            tracked = self._make_room(block)
        tracked.last_take = self._num_takes = self._num_takes + 1
        if not self._num_takes % _MAX_IDLE_TAKES:
            self._prune()
        # New tensor objects, so that nothing a caller does to one reaches the next caller.
        return tracked.storage, [tensor.detach() for tensor in tracked.tensors]

    def clear(self) -> None:
        self._tracked = []

    def _prune(self) -> None:
        self._tracked = [
            tracked
            for tracked in self._tracked[1 - _MAX_TRACKED :]
            if tracked.is_intact() and self._num_takes - tracked.last_take < _MAX_IDLE_TAKES
        ]

    def _make_room(self, block: Block) -> _Tracked:
        """Cuts an idle storage of about the right size anew, or else makes one."""
        self._prune()
        kind = block.is_dense, block.is_shared
        idle = [
            each for each in self._tracked if (each.block.is_dense, each.block.is_shared) == kind and each.is_idle()
        ]
        for tracked in idle:
            if block.num_bytes <= tracked.num_bytes <= 1.5 * block.num_bytes:
                tracked.cut(block)
                return tracked
        for tracked in idle:
            if 0.75 * block.num_bytes <= tracked.num_bytes < block.num_bytes:  # the new storage will serve its calls
                self._tracked.remove(tracked)
        self._tracked.append(_Tracked(block))
        return self._tracked[-1]
