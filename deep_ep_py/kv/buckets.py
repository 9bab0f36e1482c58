"""Context-length buckets: a few static widths of block table, so that a graph or a compiled program serves each."""

import bisect
import struct
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from deep_ep_py.exchange.checks import check_int
from deep_ep_py.kv.cache import Blocks, KVCache, Tables
from deep_ep_py.kv.groups import MAX_TOKENS
from deep_ep_py.layout import align, ceil_div

Phase = Literal["prefill", "decode"]
Lengths = str | Sequence[int] | None
_ROUNDING, _FIRST = 1024, 4096


class Specialisation(NamedTuple):
    """What one graph is captured for. The bucket is part of it, so no two have the same input shapes."""

    phase: Phase
    batch: int
    sequence_length: int
    bucket: int


class Buckets:
    """The lengths of each phase: a list, a string such as "1024,2048", or "auto".

    A phase without lengths has one bucket, the whole context. If neither has any, both are "auto": 4096 and its
    doubles, up to the context rounded up to a multiple of 1024.
    """

    def __init__(self, context_length: int, *, prefill: Lengths = None, decode: Lengths = None) -> None:
        self.context_length = check_int("context_length", context_length, 1, MAX_TOKENS)
        if prefill is None and decode is None:
            prefill = decode = "auto"
        self.prefill, self.decode = self._settle("prefill", prefill), self._settle("decode", decode)

    def lengths(self, phase: Phase) -> tuple[int, ...]:
        if phase not in ("prefill", "decode"):
            raise ValueError(f"phase is {phase!r}, but must be 'prefill' or 'decode'.")
        return self.prefill if phase == "prefill" else self.decode

    def pick(self, phase: Phase, num_tokens: int, num_new_tokens: int = 1) -> int:
        """The smallest bucket that holds the `num_tokens` in the cache and those that the next step adds."""
        needed = check_int("num_tokens", num_tokens, 0, 1 << 62) + check_int(
            "num_new_tokens", num_new_tokens, 1, 1 << 62
        )
        if needed > self.context_length:
            raise ValueError(
                f"{num_tokens} tokens and {num_new_tokens} more do not fit the context length of {self.context_length}."
            )
        lengths = self.lengths(phase)
        return lengths[bisect.bisect_left(lengths, needed)]

    def specialisations(self, programs: Mapping[str, tuple[Phase, int, int]]) -> dict[Specialisation, str]:
        """Each named (phase, batch, sequence length) in each bucket that holds it, and the name that it came from."""
        names: dict[Specialisation, str] = {}
        for name, (phase, batch, sequence_length) in programs.items():
            batch = check_int(f"The batch of {name!r}", batch, 1, MAX_TOKENS)
            length = check_int(f"The sequence length of {name!r}", sequence_length, 1, self.context_length)
            for key in (Specialisation(phase, batch, length, each) for each in self.lengths(phase) if each >= length):
                if key in names:
                    raise ValueError(f"{names[key]!r} and {name!r} are both {key}. Leave one out.")
                names[key] = name
        return names

    def _settle(self, phase: Phase, lengths: Lengths) -> tuple[int, ...]:
        if isinstance(lengths, str):
            if lengths.strip() == "auto":
                last = align(self.context_length, _ROUNDING)
                return *(_FIRST << n for n in range(last.bit_length()) if _FIRST << n < last), last
            try:
                lengths = [int(word) for word in lengths.split(",")]
            except ValueError:
                raise ValueError(f"{phase} is {lengths!r}, but must be 'auto' or like '1024,2048,4096'.") from None
        if not isinstance(lengths, Sequence | None):
            raise TypeError(f"{phase} is {lengths!r}, but must be a list of lengths, a string of them, or None.")
        clamped = {
            min(check_int(f"A length in {phase}", each, 1, 1 << 62), self.context_length) for each in lengths or ()
        }
        return tuple(sorted(clamped | {self.context_length}))


class StaticTables:
    """Block tables at fixed addresses: int32 [batch, the bucket's blocks], for each bucket of a phase and group."""

    def __init__(self, cache: KVCache, buckets: Buckets, phase: Phase, batch: int = 1) -> None:
        if cache.null_block is None:
            raise ValueError(
                "Tables are padded with the null block, so the cache needs one. Pass null_block to KVCache."
            )
        self._cache, self._buckets, self._phase, self._null = cache, buckets, phase, cache.null_block
        self._batch = check_int("batch", batch, 1, MAX_TOKENS)
        self.tables = {
            bucket: [
                torch.from_numpy(self._padding(ceil_div(bucket, each.block_tokens))).to(cache.device)
                for each in cache.geometries
            ]
            for bucket in buckets.lengths(phase)
        }

    def fill(
        self, requests: Sequence[tuple[Blocks | Tables, int]], num_new_tokens: int = 1
    ) -> tuple[int, list[torch.Tensor]]:
        """Takes each request's blocks and the tokens in them. Returns the bucket that holds all, and its tables."""
        check_int("The number of requests", len(requests), 1, self._batch)
        bucket = max(self._buckets.pick(self._phase, num_tokens, num_new_tokens) for _, num_tokens in requests)
        filled = [self._padding(table.shape[1]) for table in self.tables[bucket]]
        for row, (blocks, num_tokens) in enumerate(requests):
            given = blocks.tables_for(self._cache, 0) if isinstance(blocks, Blocks) else blocks
            for table, ids, geometry in zip(filled, self._cache.tables_of(given), self._cache.geometries, strict=True):
                if len(ids) < (needed := geometry.bounds(num_tokens + num_new_tokens)[1]):
                    raise ValueError(
                        f"Request {row} has a table of {len(ids)} blocks, but {num_tokens + num_new_tokens} tokens "
                        f"need {needed}. Call blocks.grow() first."
                    )
                width = min(len(ids), table.shape[1])
                try:  # several times as fast as torch or numpy at reading a list
                    struct.pack_into(f"{width}i", table[row].data, 0, *ids[:width])
                except struct.error:
                    raise TypeError(f"Request {row}'s table must hold block ids, which are integers.") from None
        for static, values in zip(self.tables[bucket], filled, strict=True):
            static.copy_(torch.from_numpy(values))
        return bucket, self.tables[bucket]

    def _padding(self, width: int) -> np.ndarray:
        return np.full((self._batch, width), self._null, np.int32)
