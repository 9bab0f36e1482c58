"""Two jobs that hand generated KV blocks over, one transfer at a time."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_py import launch
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.kv import Blocks, CacheGroup, KVCache, KVExchange, shared_zeros
from deep_ep_py.kv.regions import heads_of
from deep_ep_py.layout import MAX_BUFFER_BYTES, align
from deep_ep_py.trace.replay.samples import indices
from deep_ep_py.trace.replay.stage import Stage

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_LAYER = 1 << 16
_PART_BYTES = 1 << 20  # generated at a time, so that it stays in the cache


class Region(NamedTuple):
    layer: int
    itemsize: int
    shape: tuple[int, ...]
    """Of a block. With three dimensions, the second has this rank's heads."""
    num_heads: int | None = None
    """Over all ranks."""

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Group(NamedTuple):
    block_tokens: int
    window: int | None
    num_blocks: int
    regions: list[Region]

    @property
    def block_bytes(self) -> int:
        return sum(region.block_bytes for region in self.regions)


class Side:
    """This rank's cache and exchange. The group's first `sizes[0]` ranks are the sending job, and the rest receive."""

    def __init__(self, stage: Stage, sizes: tuple[int, int], groups: Sequence[Group]) -> None:
        self.is_sender = stage.rank < sizes[0]
        self._stage, self._firsts, self._num_transfers = stage, (0, sizes[0]), 0
        jobs = [
            dist.new_group(list(range(first, first + size))) for first, size in zip(self._firsts, sizes, strict=True)
        ]
        job: Any = jobs[not self.is_sender]
        groups = [group._replace(regions=list(map(_widened, group.regions))) for group in groups]
        self._tensors = [_tensors_of(group, stage.device) for group in groups]
        self._patterns = [[_pattern(region, job, stage.device) for region in group.regions] for group in groups]
        self.cache = KVCache(list(map(_cache_group, groups, self._tensors)), null_block=-1)
        reach: dict[str, Any] = {"network": True, "shared_group": launch.world()} if launch.is_under_torchrun() else {}
        tp_group = job if job.size() > 1 else None
        self.exchange = KVExchange(self.cache, tp_group=tp_group, options=stage.settings.options, **reach)
        addresses = launch.gather(self.exchange.address)
        if not self.is_sender:
            self.exchange.connect(addresses[0])
        stage.meet()
        stage.links.update(self.exchange.stats()["links"].values())

    def fill(self, group: int, blocks: np.ndarray, marks: np.ndarray) -> None:
        """A block's values follow from its mark, which both sides know."""
        for tensor, ids, values in self._parts(group, blocks, marks):
            tensor.index_copy_(0, ids, values)

    def holds(self, group: int, blocks: np.ndarray, marks: np.ndarray) -> bool:
        parts = self._parts(group, blocks, marks)
        return all(tensor.index_select(0, ids).equal(values) for tensor, ids, values in parts)

    def hand_over(
        self, tables: Blocks | list[list[int]], num_tokens: int, is_pull: bool, start_ns: int
    ) -> tuple[int, int]:
        """Returns the time from the ticket's arrival to the end, and the bytes that moved to or from this rank."""
        stage, exchange, transfer = self._stage, self.exchange, None
        stage.line_up(start_ns)
        stage.await_turn(start_ns)
        self._num_transfers += 1
        if self.is_sender == is_pull:
            begin: Any = exchange.offer if is_pull else exchange.reserve
            transfer = begin(tables, num_tokens, request=str(self._num_transfers))
        ticket = stage.share("" if transfer is None else transfer.ticket, self._firsts[not is_pull])
        began = time.perf_counter_ns()
        if transfer is None:
            transfer = exchange.pull(ticket, tables) if is_pull else exchange.push(ticket, tables)
        transfer.wait()
        return time.perf_counter_ns() - began, transfer.num_bytes

    def close(self) -> None:
        self._stage.meet()
        self.exchange.close()

    def _parts(self, group: int, blocks: np.ndarray, marks: np.ndarray) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        ids = indices(blocks, self._stage.device)
        for index, (tensor, pattern) in enumerate(zip(self._tensors[group], self._patterns[group], strict=True)):
            offsets = (
                indices(marks + 17 * index + 5 * group, ids.device).to(tensor.dtype).view(-1, *[1] * pattern.dim())
            )
            step = max(1, (_PART_BYTES if tensor.is_cpu else 1 << 28) // pattern.nbytes)
            for start in range(0, len(ids), step):
                yield tensor, ids[start : start + step], pattern + offsets[start : start + step]


def _widened(region: Region) -> Region:
    """The same bytes as fewer, wider integers, which are quicker to make and less often equal by chance."""
    if not region.shape:
        return region
    row_bytes = region.shape[-1] * region.itemsize
    itemsize = math.gcd(row_bytes, 8)
    return region._replace(itemsize=itemsize, shape=(*region.shape[:-1], row_bytes // itemsize))


def _tensors_of(group: Group, device: torch.device) -> list[Tensor]:
    """On the CPU, only the blocks that are used take memory."""
    sizes = [align(group.num_blocks * region.block_bytes, 128) for region in group.regions]
    memory = shared_zeros([check_int("A cache group's bytes", sum(sizes), 1, MAX_BUFFER_BYTES)], device=device)
    return [
        part[: group.num_blocks * region.block_bytes].view(_INTEGERS[region.itemsize]).view(-1, *region.shape)
        for region, part in zip(group.regions, memory.split(sizes), strict=True)
    ]


def _cache_group(group: Group, tensors: list[Tensor]) -> CacheGroup:
    layers = defaultdict(list)
    for region, tensor in zip(group.regions, tensors, strict=True):
        layers[check_int("A tensor's layer", region.layer, 0, _MAX_LAYER)].append(tensor)
    num_heads = {region.num_heads for region in group.regions} - {None}
    entries = [layers.get(layer) for layer in range(max(layers) + 1)]
    return CacheGroup(
        entries, group.block_tokens, window=group.window, num_heads=num_heads.pop() if len(num_heads) == 1 else None
    )


def _pattern(region: Region, job: dist.ProcessGroup, device: torch.device) -> Tensor:
    """This rank's heads of a block that is the same however the heads are split."""
    shape = list(region.shape)
    heads = heads_of(region.num_heads, job.rank(), job.size()) if region.num_heads else None
    if region.num_heads:
        shape[1] = region.num_heads
    whole = torch.randint(1 << 62, shape, generator=torch.Generator().manual_seed(0))
    mine = whole if heads is None else whole[:, heads.start : heads.stop]
    return mine.to(device, _INTEGERS[region.itemsize]).contiguous()
