"""The page-copy kernel. A program copies one piece of one block."""

import contextlib
import math
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl

from deep_ep_py.kernels.triton.launcher import interpreter_lock
from deep_ep_py.kernels.triton.primitives import INTERPRETED, aligned_pointer

OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
_PIECE_BYTES = 32 << 10  # longer runs are cut, so that a few large pages still fill the GPU


@triton.jit
def copy_pages(pieces: tl.tensor, job: tl.tensor, ALIGNMENT: tl.constexpr) -> None:
    """`pieces` is a table of runs. `job` has their number, the stream's range, the shifts, then pairs of ids."""
    UNIT: tl.constexpr = tl.int32 if ALIGNMENT >= 4 else tl.int8
    UNITS: tl.constexpr = (ALIGNMENT + 3) // 4  # in one aligned access
    TILE: tl.constexpr = 512 * UNITS  # four accesses for each thread

    num_pieces = tl.load(job)
    block = tl.program_id(0) // num_pieces
    piece = pieces + 6 * (tl.program_id(0) % num_pieces)
    num_bytes = tl.load(piece + 4)
    start = block * tl.load(pieces + 6 * num_pieces - 1) + tl.load(piece + 5) - num_bytes
    first = tl.maximum(tl.load(job + 1) - start, 0)
    last = tl.maximum(tl.minimum(tl.load(job + 2) - start, num_bytes), first)
    source = tl.load(job + 3) + tl.load(piece) + tl.load(job + 5 + 2 * block) * tl.load(piece + 1) + first
    target = tl.load(job + 4) + tl.load(piece + 2) + tl.load(job + 6 + 2 * block) * tl.load(piece + 3) + first

    count = ((last - first) // ALIGNMENT).to(tl.int32) * UNITS
    tile = 0
    while tile * TILE < count:
        units = tile * TILE + tl.arange(0, TILE)
        values = tl.load(aligned_pointer(source, UNIT, ALIGNMENT) + units, mask=units < count)
        tl.store(aligned_pointer(target, UNIT, ALIGNMENT) + units, values, mask=units < count)
        tile += 1


class TritonPages:
    """Launches on a stream of its own, so that a copy neither waits for the model nor holds it up."""

    def __init__(self, device: torch.device) -> None:
        if (device.type == "cpu") != INTERPRETED:
            raise ValueError(f"The cache is on {device}, so TRITON_INTERPRET must be {int(not INTERPRETED)}.")
        self._device = device
        self._stream = None if INTERPRETED else torch.cuda.Stream(device)

    def bind(self, table: np.ndarray) -> Callable[..., None]:
        table_alignment = int(np.gcd.reduce(table, axis=None))
        with self.scope():
            pieces = torch.from_numpy(_cut(table)).to(self._device)

        def copy(from_ids: list[int], to_ids: list[int], *words: int) -> None:
            begin, end, from_shift, to_shift, _ = words
            alignment = math.gcd(16, table_alignment, begin, end, from_shift, to_shift)
            alignment = {8: 4, 2: 1}.get(alignment, alignment)  # fewer kernels to compile
            ids = np.stack([from_ids, to_ids], axis=1).ravel()
            with self.scope():
                job = torch.from_numpy(np.concatenate([[len(pieces), begin, end, from_shift, to_shift], ids]))
                copy_pages[len(from_ids) * len(pieces),](pieces, job.to(self._device), alignment, **OPTIONS)
            if self._stream is not None:
                self._stream.synchronize()

        return copy

    def scope(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if self._stream is None:
            stack.enter_context(interpreter_lock)
        else:
            stack.enter_context(torch.cuda.device(self._device))
            stack.enter_context(torch.cuda.stream(self._stream))
        return stack


def _cut(table: np.ndarray) -> np.ndarray:
    counts = -(-table[:, 4] // _PIECE_BYTES)
    pieces = table.repeat(counts, axis=0)
    skipped = (np.arange(len(pieces)) - (counts.cumsum() - counts).repeat(counts)) * _PIECE_BYTES
    pieces[:, 0] += skipped
    pieces[:, 2] += skipped
    pieces[:, 4] = np.minimum(pieces[:, 4] - skipped, _PIECE_BYTES)
    pieces[:, 5] = pieces[:, 4].cumsum()
    return pieces
