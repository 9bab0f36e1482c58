"""Caches in every layout, and what a hand-off must leave in them, worked out with plain indexing."""

import os
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from benchmarks.kv_models import V4_FLASH
from deep_ep_py.kv import CacheGroup, KVCache, KVExchange, PagePool, shared_zeros

LAYOUTS = ["kv first", "blocks first", "kv first, heads first", "blocks first, heads first", "apart", "scales"]


@dataclass
class Model:
    """A cache with one group. `parts` are its K, V and scales as [blocks, tokens, heads, dim], for the test's eyes."""

    cache: KVCache
    parts: list
    heads: slice
    num_heads: int

    def truth(self, seed, count):
        generator = torch.Generator().manual_seed(seed)
        shapes = [(count, part.shape[1], self.num_heads, part.shape[3]) for part in self.parts]
        return [torch.randint(1, 100, shape, generator=generator)[:, :, self.heads] for shape in shapes]

    def write(self, seed, table, only=None):
        for index, (part, values) in enumerate(zip(self.parts, self.truth(seed, len(table)), strict=True)):
            if only is None or index in only:
                part[table] = values.to(part)

    def check(self, seed, table, moved=None):
        """The blocks at the positions `moved` are right, and all others are still zero. Then it zeroes them."""
        moved = list(range(len(table)) if moved is None else moved)
        for part, values in zip(self.parts, self.truth(seed, len(table)), strict=True):
            expected = torch.zeros_like(part)
            expected[[table[position] for position in moved]] = values[moved].to(part)
            assert torch.equal(part, expected)
            part.zero_()


def model(
    layout="kv first", *, device="cpu", shared=True, tp=(0, 1), num_heads=2, window=None, null_block=None, **sizes
):
    sizes = {"blocks": 12, "tokens": 4, "dim": 8, "layers": 2, "dtype": torch.bfloat16} | sizes
    blocks, tokens, dim, dtype = sizes["blocks"], sizes["tokens"], sizes["dim"], sizes["dtype"]
    num_heads = 1 if layout == "mla" else num_heads
    heads, first = max(1, num_heads // tp[1]), tp[0] * num_heads // tp[1]

    def zeros(*shape, dtype=dtype):
        return shared_zeros(shape, dtype, device) if shared else torch.zeros(shape, dtype=dtype, device=device)

    layers, parts = [], []
    for _ in range(sizes["layers"]):
        if layout == "mla":
            layers.append(zeros(blocks, tokens, dim))
            parts.append(layers[-1].unsqueeze(2))
        elif layout == "apart":
            layers.append((zeros(blocks, tokens, heads, dim), zeros(blocks, tokens, heads, dim)))
            parts += layers[-1]
        elif layout == "scales":  # int8 pages, then a float for each token and head, in one allocation
            count = blocks * tokens * heads
            pages, scales = zeros(2 * count * (dim + 4), dtype=torch.int8).split([2 * count * dim, 8 * count])
            scales = scales.view(torch.float32).view(2, blocks, tokens, heads, 1)
            layers.append((pages.view(2, blocks, tokens, heads, dim), scales))
            parts += [*layers[-1][0], *scales]
        else:
            outer = (2, blocks) if layout.startswith("kv") else (blocks, 2)
            if layout.endswith("heads first"):
                layers.append(zeros(*outer, heads, tokens, dim).transpose(2, 3))
            else:
                layers.append(zeros(*outer, tokens, heads, dim))
            parts += layers[-1].unbind(outer.index(2))
    cache = KVCache(CacheGroup(layers, tokens, window=window, num_heads=num_heads), null_block=null_block)
    return Model(cache, parts, slice(first, first + heads), num_heads)


def v4_flash(num_pages, shrink=1, device="cpu"):
    """The five groups share one pool. `shrink` divides every page's bytes."""
    page_bytes = max(sum(size // shrink for size in sizes) for _, _, sizes in V4_FLASH)
    pool = PagePool(num_pages * page_bytes, page_bytes, device)
    groups = [
        CacheGroup(pool.views([(size // shrink,) for size in sizes]), block_tokens, window=window)
        for block_tokens, window, sizes in V4_FLASH
    ]
    return KVCache(groups, pool=pool, null_block=0)


def tell(value=None, source=0):
    """Stands for the channel between two jobs' schedulers."""
    values = [value]
    dist.broadcast_object_list(values, source)
    return values[0]


def meet(world, cache, link="auto", **keywords):
    """An exchange for each rank, all connected to rank 0's."""
    os.environ["UCX_NET_DEVICES"] = "lo"
    exchange = KVExchange(cache, link=link, **{"timeout": 30, **keywords})
    address = tell(exchange.address)
    if world.rank:
        exchange.connect(address, timeout=30)
    dist.barrier()
    return exchange


def hand_over(world, exchange, mode, blocks, num_tokens=None, sender=None, receiver=None):
    """Begins a transfer from rank 0 to rank 1. `sender` and `receiver` are more keywords."""
    keywords = (receiver if world.rank else sender) or {}
    if world.rank == (mode == "push"):
        transfer = (exchange.reserve if world.rank else exchange.offer)(blocks, num_tokens, **keywords)
        tell(transfer.ticket, world.rank)
        return transfer
    return (exchange.pull if world.rank else exchange.push)(tell(source=1 - world.rank), blocks, **keywords)


def soon(condition, secs=10):
    deadline = time.monotonic() + secs
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.002)
