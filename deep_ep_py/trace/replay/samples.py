"""Tokens to stand in for a model's, and where a routing must put them.

Every token, and every expert's output, is a row of one small table that all ranks share. So what must arrive is known
without being sent, and is checked at the speed of a copy. The values are eighths, whose sums are exact.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from deep_ep_py.layout import FLOAT_DTYPES, align, ceil_div, experts_of

LARGEST = 0.75
_GROUP = 128
_CPU_PART_BYTES = 1 << 19
_MAX_TABLE_VALUES = 1 << 22


@functools.lru_cache(maxsize=16)
def table(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every FP8 group has the same largest value. Dtypes that are never summed hold random bytes."""
    num_rows = min(max(_MAX_TABLE_VALUES // width, 7), 509) | 1
    generator = torch.Generator().manual_seed(width)
    if dtype not in FLOAT_DTYPES:
        data = torch.randint(256, (num_rows, width * dtype.itemsize), dtype=torch.uint8, generator=generator)
        return data.to(device).view(dtype)
    values = torch.randint(-6, 7, (num_rows, width), dtype=torch.int8, generator=generator) / 8
    values[:, ::_GROUP] = LARGEST
    return values.to(device, dtype)


@functools.lru_cache(maxsize=8)
def quantized_table(width: int, cast: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """What FP8 makes of the table, and the scales of any of its rows."""
    largest, num_groups = np.float32(LARGEST), ceil_div(width, _GROUP)
    scale, factor = largest * np.float32(1 / 448), np.float32(448) / largest
    if cast != "fp8":
        scale = np.exp2(np.ceil(np.log2(scale)))
        factor = 1 / scale
    codes = (table(width, torch.float32, device) * float(factor)).to(torch.float8_e4m3fn)
    if cast != "fp8_ue8m0":
        return codes, torch.full((num_groups,), float(scale), device=device)
    exponents = torch.zeros(align(num_groups, 4), dtype=torch.uint8, device=device)
    exponents[:num_groups] = 127 + int(np.log2(scale))
    return codes, exponents.view(torch.int32)


def indices(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(device)


def rows_of(source: Tensor, rows: np.ndarray) -> Tensor:
    """`rows` wrap around."""
    return _as_bytes(source).index_select(0, indices(rows % len(source), source.device)).view(source.dtype)


def holds(actual: Tensor, places: np.ndarray, source: Tensor, rows: np.ndarray) -> bool:
    """Whether the rows of `actual` at `places` are those `rows` of `source`, to the bit."""
    if (actual.dtype, actual.shape[1:]) != (source.dtype, source.shape[1:]) or places.max(initial=-1) >= len(actual):
        return False
    return all(_is_same(rows_of(actual, places[part]), rows_of(source, rows[part])) for part in _parts(source, rows))


def fill(target: Tensor, places: np.ndarray, source: Tensor, rows: np.ndarray) -> None:
    for part in _parts(source, rows):
        target.index_copy_(0, indices(places[part], target.device), rows_of(source, rows[part]))


def _parts(source: Tensor, rows: np.ndarray) -> list[slice]:
    """Few enough rows at a time that copies of them stay in the cache."""
    step = max(1, (_CPU_PART_BYTES if source.is_cpu else 1 << 28) // (source.shape[1] * source.itemsize))
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def is_sum(actual: Tensor, source: Tensor, rows: np.ndarray, weights: np.ndarray, slack: float = 0) -> bool:
    """Whether `actual` [T, H] sums `rows` [T, K] of `source` with whole `weights`, to within `slack` of each term."""
    most = LARGEST * float(weights.sum(1).max(initial=0))
    slack += 0 if 8 * most <= 256 else 2**-7  # past this, bfloat16 rounds
    expected = torch.nn.functional.embedding_bag(
        indices(rows % len(source), source.device),
        table(source.shape[1], torch.float32, source.device),
        per_sample_weights=indices(weights.astype(np.float32), source.device),
        mode="sum",
    )
    return actual.shape == expected.shape and (
        not len(rows) or bool(expected.sub_(actual).abs_().max() <= slack * most)
    )


def _as_bytes(rows: Tensor) -> Tensor:
    """torch cannot index every one-byte dtype."""
    return rows.view(torch.uint8) if rows.itemsize == 1 else rows


def _is_same(one: Tensor, other: Tensor) -> bool:
    words = torch.int64 if one.shape[1] * one.itemsize % 8 == 0 else torch.uint8
    return torch.equal(one.view(words), other.view(words))


class Routing:
    """One dispatch's routing as `rank` sees it. A *token* is an index into all ranks' tokens, in order of rank."""

    def __init__(self, ids_by_rank: list[np.ndarray], num_experts: int, rank: int, seed: int) -> None:
        sizes = [len(ids) for ids in ids_by_rank]
        self.num_ranks, self.num_experts, self.seed = len(sizes), num_experts, seed
        self.ids = np.concatenate(ids_by_rank)
        self.mine = np.arange(sizes[rank]) + sum(sizes[:rank])
        self.at_source = np.concatenate([np.arange(size) for size in sizes])
        self.weights = 1 + (np.arange(len(self.ids))[:, None] + np.arange(self.ids.shape[1])) % 2
        self.experts = experts_of(rank, self.num_ranks, num_experts)
        self.is_here = (self.ids >= self.experts.start) & (self.ids < self.experts.stop)
        self.arrivals = np.flatnonzero(self.is_here.any(1))
        """The tokens that come to this rank."""
        total, local = max(1, len(self.ids)), self.ids[self.is_here] - self.experts.start
        self.pair_experts, self.pair_tokens = np.divmod(np.unique(local * total + self.is_here.nonzero()[0]), total)
        """The (local expert, token) of each row, where rows go by expert."""
        self.counts = np.bincount(self.pair_experts, minlength=len(self.experts))

    def places(self, room: np.ndarray) -> np.ndarray:
        """The row of each pair, where each local expert has `room` rows."""
        spare = room - self.counts
        return np.arange(len(self.pair_tokens)) + (spare.cumsum() - spare)[self.pair_experts]

    def output_rows(self, tokens: np.ndarray, makers: np.ndarray | int) -> np.ndarray:
        """The table's rows that experts, or ranks, make of `tokens`."""
        return self.seed + tokens + 3 * makers + 1

    def owners(self, ids: np.ndarray) -> np.ndarray:
        """The rank of each id, or -1."""
        starts = [experts_of(rank, self.num_ranks, self.num_experts).start for rank in range(self.num_ranks)]
        return np.searchsorted(starts, ids, side="right") - 1
