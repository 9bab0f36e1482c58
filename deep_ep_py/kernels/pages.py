"""Copies cache pages: with `csrc/pages.cpp` on the CPU, and with `triton/pages.py` on a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch

from deep_ep_py import _native, extras

Copy = Callable[[list[int], list[int], int, int, int, int, int], None]
"""`copy(from_ids, to_ids, begin, end, from_shift, to_shift, max_threads)`

The runs of one block after another are a stream of bytes, of which it copies `[begin, end)`. The shifts are added to
every address. It returns when the bytes are in place, and trusts its caller for the ids.
"""


class Runs(NamedTuple):
    """Bytes that every block has. Each field is int64 [runs]; block n's run starts at `address + n * stride`."""

    from_address: np.ndarray
    from_stride: np.ndarray
    to_address: np.ndarray
    to_stride: np.ndarray
    num_bytes: np.ndarray

    def merged(self) -> "Runs":
        """Joins neighbours that are contiguous on both sides, which leaves the stream as it is."""
        is_first = np.zeros(len(self.num_bytes), bool)
        is_first[0] = True
        for address, stride in (self[:2], self[2:4]):
            is_first[1:] |= (address[1:] != (address + self.num_bytes)[:-1]) | (stride[1:] != stride[:-1])
        firsts = np.flatnonzero(is_first)
        return Runs._make([*(column[firsts] for column in self[:4]), np.add.reduceat(self.num_bytes, firsts)])

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """The address and stride of each run in the stream itself."""
        ends = self.num_bytes.cumsum()
        return ends - self.num_bytes, np.full_like(ends, ends[-1])

    def table(self) -> np.ndarray:
        """What the kernels read: a row for each run, ending with the block's bytes so far."""
        return np.stack([*self, self.num_bytes.cumsum()], axis=1)


class PageKernels:
    """`kernels` is the setting of that name."""

    def __init__(self, device: torch.device, kernels: str) -> None:
        self.device = device
        self._triton = None
        if device.type == "cuda" and kernels == "native":
            raise ValueError(f"kernels is 'native', which takes CPU tensors, but the cache is on {device}.")
        if device.type == "cuda" or kernels == "triton":
            extras.require("triton", "The page-copy kernel")
            from deep_ep_py.kernels.triton.pages import TritonPages  # importing Triton takes a while

            self._triton = TritonPages(device)

    def bind(self, runs: Runs, from_pid: int = 0, is_read_soon: bool = False) -> Copy:
        """With `from_pid`, the source is that process's host memory, and a failure raises OSError.

        Unless the target `is_read_soon`, stores bypass the processor's cache, which saves fetching what they overwrite.
        """
        if self._triton is not None and not from_pid:
            return self._triton.bind(runs.merged().table())
        return _native.PageRuns(runs.merged().table().tobytes(), from_pid, not is_read_soon).copy

    def empty(self, num_bytes: int) -> torch.Tensor:
        """Memory that no work of the caller's stream can still be using."""
        with self._scope():
            return torch.empty(num_bytes, dtype=torch.uint8, device=self.device)

    def move(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copies between the host and the GPU, and waits for that alone."""
        with self._scope():
            target.copy_(source)

    def _scope(self) -> AbstractContextManager:
        return nullcontext() if self._triton is None else self._triton.scope()
