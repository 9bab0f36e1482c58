"""Which bytes of a sender's block go where in a receiver's. Both sides work out the same plan."""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from deep_ep_py.kernels.pages import Copy, Runs
from deep_ep_py.kv.regions import HEADS, CacheLayout, Region, heads_of


def partners(rank: int, num_ranks: int, num_others: int) -> range:
    """The other job's ranks whose share of the heads overlaps this rank's. Every transfer involves just those."""
    return range(rank * num_others // num_ranks, -(-(rank + 1) * num_others // num_ranks))


def heads_from(sender: CacheLayout, receiver: CacheLayout, num_heads: int) -> range:
    """The heads that this sender gives. One that several of the receiver's partners have comes from the first."""
    has, needs = (heads_of(num_heads, side.rank, side.num_ranks) for side in (sender, receiver))
    first = max(has.start, needs.start)
    if sender.rank - 1 in partners(receiver.rank, receiver.num_ranks, sender.num_ranks):
        first = max(first, heads_of(num_heads, sender.rank - 1, sender.num_ranks).stop)
    return range(first, min(has.stop, needs.stop))


class Slice(NamedTuple):
    """Some layers of a group, ready to copy."""

    block_bytes: int
    copy: Copy


class Plan:
    """`addresses` are those of the sender's storages and of the receiver's. `bind` makes a kernel of some runs.

    A side whose addresses are None is the packed stream: block after block, with no gaps.
    """

    def __init__(
        self,
        sender: CacheLayout,
        receiver: CacheLayout,
        addresses: tuple[list[int] | None, list[int] | None],
        bind: Callable[[Runs], Copy],
    ) -> None:
        self._sides, self._addresses, self._bind = (sender, receiver), addresses, bind
        self._layers = [[region.layer for region in group.regions] for group in receiver.groups]
        self.slice = functools.lru_cache(4 * len(receiver.groups) * receiver.num_layers)(self._slice)

    def _slice(self, group: int, first_layer: int, stop_layer: int) -> Slice | None:
        """None if the sender has nothing to give there."""
        first, stop = (bisect.bisect_left(self._layers[group], layer) for layer in (first_layer, stop_layer))
        pairs = zip(*(side.groups[group].regions[first:stop] for side in self._sides), strict=True)
        tables = [table for pair in pairs if (table := self._table(*pair)) is not None]
        if not tables:
            return None
        runs = Runs(*np.concatenate(tables, axis=1))
        if self._addresses[0] is None:
            runs = Runs(*runs.packed(), *runs[2:])
        if self._addresses[1] is None:
            runs = Runs(*runs[:2], *runs.packed(), runs.num_bytes)
        return Slice(int(runs.num_bytes.sum()), self._bind(runs))

    def _table(self, *regions: Region) -> np.ndarray | None:
        """The columns of `Runs`, for a tensor of the sender and the receiver's like of it."""
        num_heads = regions[1].num_heads
        heads = heads_from(*self._sides, num_heads or 1)
        if not heads:
            return None
        shape, starts = list(regions[1].shape), []
        for region, side, addresses in zip(regions, self._sides, self._addresses, strict=True):
            starts.append(region.offset + (addresses[region.storage] if addresses else 0))
            if num_heads:
                shape[HEADS] = len(heads)
                skipped = heads.start - heads_of(num_heads, side.rank, side.num_ranks).start
                starts[-1] += skipped * region.strides[HEADS]

        # In the order of the receiver's memory, the inner dimensions that are contiguous on both sides make one run.
        dims = [dim for dim in zip(regions[1].strides, regions[0].strides, shape, strict=True)][1:]
        dims = sorted((dim for dim in dims if dim[2] > 1), reverse=True)
        num_bytes = regions[1].itemsize
        while dims and dims[-1][:2] == (num_bytes, num_bytes):
            num_bytes *= dims.pop()[2]
        sources, targets = (np.array([start], np.int64) for start in starts)
        for to_stride, from_stride, size in dims:
            sources = np.add.outer(sources, np.arange(size) * from_stride).ravel()
            targets = np.add.outer(targets, np.arange(size) * to_stride).ravel()
        return np.stack(np.broadcast_arrays(sources, regions[0].strides[0], targets, regions[1].strides[0], num_bytes))
