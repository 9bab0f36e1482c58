"""A rank's KV cache, and the blocks of one request in it."""

import itertools
import threading
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch

from deep_ep_py.exchange.checks import check_int
from deep_ep_py.kv.groups import MAX_TOKENS, CacheGroup, block_keys, prefix_boundary
from deep_ep_py.kv.pool import MAX_PAGES, PageAllocator
from deep_ep_py.kv.regions import CacheLayout, describe

NO_BLOCK = -1  # stands for a null block, or one that need not move, in all that follows the caller's tables

TokenIds = Sequence[int] | np.ndarray | torch.Tensor
Tables = Sequence[Any] | np.ndarray | torch.Tensor
"""A block table for each group; or just the table, if there is one group."""


class KVCache:
    """Describes the tensors of `groups`, which must then stay where they are.

    `null_block` is the id that stands for "no block" in a table; vLLM's is 0. `pool` is what `allocate` takes pages
    from: the `PagePool` that the tensors were cut from, or by default an allocator of the ids that all groups have.
    """

    def __init__(
        self,
        groups: CacheGroup | Sequence[CacheGroup],
        *,
        pool: PageAllocator | None = None,
        null_block: int | None = None,
    ) -> None:
        self.groups = tuple(groups) if isinstance(groups, Sequence) else (groups,)
        if not self.groups or not all(isinstance(group, CacheGroup) for group in self.groups):
            raise TypeError("groups must be a CacheGroup, or a list of at least one.")
        layout, storages = describe(self.groups, has_heads=False)
        self.device, self.num_layers = storages[0].device, layout.num_layers
        self.is_cuda = self.device.type == "cuda"
        self.geometries = [group.geometry for group in layout.groups]
        self.num_blocks = [group.num_blocks for group in layout.groups]
        self._overlaid = _overlaid_groups(layout)
        self.pool = PageAllocator(min(*self.num_blocks, MAX_PAGES)) if pool is None else pool
        if not isinstance(self.pool, PageAllocator):
            raise TypeError(f"pool is a {type(pool).__name__}, but must be a PagePool.")
        if self.pool.num_pages > min(self.num_blocks):
            raise ValueError(f"pool has {self.pool.num_pages} pages, but a group has {min(self.num_blocks)} blocks.")
        self.null_block = None if null_block is None else check_int("null_block", null_block, -1, 1 << 62)
        if self.null_block is not None:
            self.pool.withhold(self.null_block)

    def spans(self, num_tokens: int, held_tokens: int = 0) -> list[range]:
        """For each group, the positions in its table that move to a side that holds the first `held_tokens`."""
        num_tokens = check_int("num_tokens", num_tokens, 0, MAX_TOKENS)
        held_tokens = check_int("held_tokens", held_tokens, 0, num_tokens)
        return [geometry.span(num_tokens, held_tokens) for geometry in self.geometries]

    def prefix_hit(self, token_ids: TokenIds, *, salt: str = "") -> int:
        """How many of the prompt's tokens need no computing. The last always does, as its logits are not cached."""
        ids = _token_array(token_ids)
        keys = block_keys(self.geometries, ids, salt.encode())
        return min(prefix_boundary(self.geometries, keys, self.pool.holds), max(0, len(ids) - 1))

    def allocate(
        self, prompt: int | TokenIds, *, for_prefill: bool = False, salt: str = "", timeout: float | None = None
    ) -> "Blocks":
        """Takes the pages for a prompt, all or none. If the pool is full it waits, then raises PoolFullError.

        Given token ids in place of their number, it shares the pages that hold the same prefix with the same `salt`.
        A sliding group gets pages for its last window; or with `for_prefill`, for all that follows the prefix hit.
        """
        if isinstance(prompt, int | np.integer):
            num_tokens = check_int("The number of tokens", prompt, 0, MAX_TOKENS)
            keys: list[list[bytes]] = [[] for _ in self.groups]
        else:
            ids = _token_array(prompt)
            num_tokens, keys = len(ids), block_keys(self.geometries, ids, salt.encode())
        spans, boundary = self.spans(num_tokens), 0
        self.pool.check_room(sum(map(len, spans)))

        def keys_wanted() -> list[bytes | None]:
            nonlocal boundary
            boundary = prefix_boundary(self.geometries, keys, self.pool.holds)
            wanted: list[bytes | None] = []
            for index, (geometry, chain) in enumerate(zip(self.geometries, keys, strict=True)):
                num_shared = len(chain)
                if for_prefill:  # what it computes must not land on a page that others read
                    spans[index] = range(geometry.span(boundary).start, spans[index].stop)
                    num_shared = boundary // geometry.block_tokens
                wanted += [chain[position] if position < num_shared else None for position in spans[index]]
            return wanted

        pages, are_held = self.pool.claim(keys_wanted, timeout)
        held = {page for page, is_held in zip(pages, are_held, strict=True) if is_held}
        return Blocks(self, num_tokens, min(boundary, max(0, num_tokens - 1)), spans, pages, held, keys)

    def tables_of(self, tables: Tables) -> list[list[Any]]:
        """A list for each group."""
        if not isinstance(tables, list):
            tables = _as_list(tables)
        if len(self.groups) == 1 and (len(tables) != 1 or isinstance(tables[0], (int, np.integer))):
            return [tables]
        if len(tables) != len(self.groups):
            raise ValueError(f"blocks has {len(tables)} tables, but the cache has {len(self.groups)} groups.")
        return [table if isinstance(table, list) else _as_list(table) for table in tables]

    def select(self, tables: Tables, num_tokens: int) -> list[list[int]]:
        """For each group, the checked ids of the blocks in its span."""
        selected: list[list[int]] = []
        for index, table in enumerate(self.tables_of(tables)):
            start, stop = self.geometries[index].bounds(num_tokens)
            num_blocks = self.num_blocks[index]
            if len(table) >= stop:
                table = table[start:stop]
            elif len(table) != stop - start:
                tail = f", or just the last {stop - start}" if start else ""
                raise ValueError(
                    f"Group {index}'s table has {len(table)} blocks, but {num_tokens} tokens need {stop}{tail}."
                )
            try:
                real = ids = array("q", table).tolist()
            except (TypeError, OverflowError):
                raise TypeError(f"Group {index}'s table must hold block ids, which are integers.") from None
            if self.null_block is not None and self.null_block in ids:
                real = [block for block in ids if block != self.null_block]
                ids = [NO_BLOCK if block == self.null_block else block for block in ids]
            if real and not (min(real) >= 0 and max(real) < num_blocks):
                bad = next(block for block in real if not 0 <= block < num_blocks)
                raise ValueError(f"Group {index}'s table has block {bad}, but the cache has {num_blocks}.")
            selected.append(ids)
        return selected

    def check_distinct(self, selected: list[list[int]]) -> None:
        """Two positions that were received into the same memory would overwrite each other."""
        if self._overlaid:
            selected = [*selected, [block for index in self._overlaid for block in selected[index]]]
        for ids in selected:
            if len(set(ids)) < len(ids):
                real = sorted(block for block in ids if block != NO_BLOCK)
                if twice := [block for block, following in itertools.pairwise(real) if block == following]:
                    raise ValueError(f"blocks has block {twice[0]} twice, in one group or in two that share memory.")


class Blocks:
    """The pages of one request. As a context manager, it frees them on leaving.

    `tables[g][i]` is the page of group g's block i. Before a sliding window it is the null block, or -1 without one.
    """

    def __init__(
        self,
        cache: KVCache,
        num_tokens: int,
        num_cached_tokens: int,
        spans: list[range],
        pages: list[int],
        held: set[int],
        keys: list[list[bytes]],
    ) -> None:
        self.cache, self.num_tokens, self.num_cached_tokens = cache, num_tokens, num_cached_tokens
        self.held = held
        """The pages that have their bytes already. A transfer leaves them alone."""
        null, unplaced = NO_BLOCK if cache.null_block is None else cache.null_block, iter(pages)
        self.tables = [[null] * span.start + list(itertools.islice(unplaced, len(span))) for span in spans]
        self._starts, self._keys = [span.start for span in spans], keys
        self._pages: list[int] | None = pages
        self._lock = threading.RLock()

    def grow(self, num_tokens: int, timeout: float | None = None) -> None:
        """Adds pages until the tables hold `num_tokens` in all, for what decode generates."""
        with self._lock:
            pages = self._held_pages()
            spans = self.cache.spans(num_tokens)
            counts = [max(0, span.stop - len(table)) for span, table in zip(spans, self.tables, strict=True)]
            self.cache.pool.check_room(len(pages) + sum(counts))
            fresh = self.cache.pool.take(sum(counts), timeout)
            pages += fresh
            unplaced = iter(fresh)
            for table, count in zip(self.tables, counts, strict=True):
                table += itertools.islice(unplaced, count)

    def publish(self) -> None:
        """Lets later prompts share the full blocks. Call it after computing them; a transfer does so by itself."""
        with self._lock:
            self._held_pages()
            self.cache.pool.publish(self.keyed_pages(self.num_tokens))

    def free(self) -> None:
        """A transfer that is under way keeps its pages until it ends."""
        with self._lock:
            pages, self._pages = self._held_pages(), None
        self.cache.pool.free(reversed(pages))  # a prefix is of more use than what follows it, so it goes last

    def keyed_pages(self, num_tokens: int) -> Iterator[tuple[bytes, int]]:
        """The blocks that the first `num_tokens` fill."""
        for geometry, start, chain, table in zip(
            self.cache.geometries, self._starts, self._keys, self.tables, strict=True
        ):
            stop = num_tokens // geometry.block_tokens
            yield from zip(chain[start:stop], table[start:stop], strict=False)

    def tables_for(self, cache: KVCache, num_tokens: int) -> list[list[int]]:
        self._held_pages()
        if cache is not self.cache:
            raise ValueError("blocks were allocated in another cache.")
        for index, (span, start) in enumerate(zip(cache.spans(num_tokens), self._starts, strict=True)):
            if span and not start <= span.start < span.stop <= len(self.tables[index]):
                raise ValueError(f"blocks were allocated for {self.num_tokens} tokens, and lack some for {num_tokens}.")
        return self.tables

    def _held_pages(self) -> list[int]:
        if self._pages is None:
            raise ValueError("These blocks have been freed.")
        return self._pages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pages is not None:
            self.free()


def _as_list(values: Any) -> list[Any]:
    if isinstance(values, np.ndarray | torch.Tensor) and values.ndim:
        return values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise TypeError(f"blocks has a {type(values).__name__} where a list of block ids belongs, one for each group.")
    return list(values)


def _token_array(token_ids: TokenIds) -> np.ndarray:
    ids = token_ids.cpu().numpy() if isinstance(token_ids, torch.Tensor) else np.asarray(token_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"The prompt is {ids.dtype} of shape {list(ids.shape)}, but must be a flat list of token ids.")
    check_int("The number of tokens", len(ids), 0, MAX_TOKENS)
    return ids


def _overlaid_groups(layout: CacheLayout) -> list[int]:
    """The groups whose block 0 shares bytes with another group's."""
    starts = sorted(
        (region.storage, region.offset, region.offset + region.extent(1), index)
        for index, group in enumerate(layout.groups)
        for region in group.regions
    )
    overlaid: set[int] = set()
    reaches: dict[int, tuple[int, int]] = {}  # by group: the storage and the end of its furthest region so far
    for storage, start, end, index in starts:
        for other, reach in reaches.items():
            if other != index and reach > (storage, start):
                overlaid |= {index, other}
        reaches[index] = max(reaches.get(index, (0, 0)), (storage, end))
    return sorted(overlaid)
