"""Cache groups, and which of their blocks a request needs."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
import torch

from deep_ep_py.exchange.checks import check_int

MAX_TOKENS = 1 << 26

Layer = torch.Tensor | Sequence[torch.Tensor | None] | None


class Geometry(NamedTuple):
    block_tokens: int
    window: int | None

    def bounds(self, num_tokens: int) -> tuple[int, int]:
        """The first block that the token after `num_tokens` needs, and one past the last.

        With blocks of 64 and a window of 128, 1,000 tokens give (13, 16).
        """
        block_tokens, window = self
        start = (num_tokens - window) // block_tokens if window and window < num_tokens else 0
        return start, -(-num_tokens // block_tokens)

    def span(self, num_tokens: int, held_tokens: int = 0) -> range:
        """The blocks within `bounds` that a side lacks if it holds the first `held_tokens`."""
        start, stop = self.bounds(num_tokens)
        return range(stop if held_tokens >= num_tokens else max(start, held_tokens // self.block_tokens), stop)


@dataclass(frozen=True, eq=False)
class CacheGroup:
    """Tensors that share a block table. They are used where they lie, with any strides but a contiguous last dimension.

    `layers[i]` belongs to the model's layer i: a tensor, several (K and V, or pages and their scales), or None.

        (2, blocks, tokens, heads, dim) or (blocks, 2, tokens, heads, dim)      K and V
        (blocks, tokens, heads, dim)                                            K, V, or their scales
        (blocks, tokens, dim), (blocks, bytes) or (blocks,)                     the same on every tensor-parallel rank

    `window` is a sliding window, in tokens. `num_heads` is the model's number of KV heads; it is only needed where
    there are fewer than tensor-parallel ranks.
    """

    layers: Sequence[Layer]
    block_tokens: int
    _: KW_ONLY
    window: int | None = None
    num_heads: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Sequence):
            raise TypeError(f"layers is a {type(self.layers).__name__}, but must be a list with an entry a layer.")
        for name in ("block_tokens", "window", "num_heads"):
            if name == "block_tokens" or getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), 1, MAX_TOKENS))

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.block_tokens, self.window)


def block_keys(geometries: Sequence[Geometry], token_ids: np.ndarray, salt: bytes) -> list[list[bytes]]:
    """For each group, a key for each full block. A key stands for every token up to the block's last."""
    data, keys = token_ids.astype("<i8").tobytes(), []
    for index, geometry in enumerate(geometries):
        key, step = hashlib.sha256(b"group %d %b" % (index, salt)).digest(), 8 * geometry.block_tokens
        keys.append(
            [key := hashlib.sha256(key + data[at - step : at]).digest() for at in range(step, len(data) + 1, step)]
        )
    return keys


def prefix_boundary(geometries: Sequence[Geometry], keys: list[list[bytes]], holds: Callable[[bytes], bool]) -> int:
    """The most tokens after which every group holds what the next token needs. It is a boundary of all their blocks."""
    step = math.lcm(*(geometry.block_tokens for geometry in geometries))
    most = min(len(chain) * geometry.block_tokens for geometry, chain in zip(geometries, keys, strict=True))
    for geometry, chain in zip(geometries, keys, strict=True):
        if geometry.window is None:
            num_held = next((position for position, key in enumerate(chain) if not holds(key)), len(chain))
            most = min(most, num_held * geometry.block_tokens)
    sliding = [(geometry, chain) for geometry, chain in zip(geometries, keys, strict=True) if geometry.window]
    for boundary in range(most // step * step, 0, -step):
        if all(holds(chain[at]) for geometry, chain in sliding for at in reversed(geometry.span(boundary))):
            return boundary
    return 0
