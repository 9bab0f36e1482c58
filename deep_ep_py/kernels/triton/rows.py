"""Whole rows: copying one to several places, and summing several. In a vector of addresses, 0 stands for none."""

import triton
import triton.language as tl

from deep_ep_py.kernels.triton import numerics
from deep_ep_py.kernels.triton.primitives import aligned_pointer, element, flag


@triton.constexpr_function
def _unit(alignment: int) -> tl.dtype:
    return {1: tl.int8, 2: tl.int16}.get(alignment, tl.int32)


@triton.constexpr_function
def _units_in(num_bytes: int, alignment: int) -> int:
    return num_bytes // min(alignment, 4)


@triton.constexpr_function
def _block_for(count: int, alignment: int) -> int:
    """Four accesses for each thread, which is a usual row in one go."""
    return min(triton.next_power_of_2(count), 1024 * max(1, alignment // 4))


@triton.jit
def scatter(
    targets: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, alignment: tl.constexpr
) -> None:
    """Stores `values` at `offsets`, counted in their own type, from each of `targets`."""
    for index in range(targets.shape[0]):
        target = element(targets, index)
        if target != 0:
            tl.store(aligned_pointer(target, values.dtype, alignment) + offsets, values, mask=mask)


@triton.jit
def copy_row(
    targets: tl.tensor, source: tl.tensor, num_bytes: tl.constexpr, alignment: tl.constexpr, stride: tl.tensor = None
) -> None:
    """Reads the row once. A `source` of 0 gives zeros. With `stride`, its words are spread that far apart."""
    count: tl.constexpr = _units_in(num_bytes, alignment)
    block: tl.constexpr = _block_for(count, alignment)
    for start in range(0, count, block):
        units = tl.multiple_of(start, block) + tl.arange(0, block)
        values = tl.load(
            aligned_pointer(source, _unit(alignment), alignment) + units,
            mask=(units < count) & flag(source != 0),
            other=0,
        )
        if stride is None:
            scatter(targets, units, values, units < count, alignment)
        else:
            scatter(targets, units.to(tl.int64) * stride, values, units < count, 4)


@triton.jit
def add_rows(
    total: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    tile: tl.tensor,
    count: tl.constexpr,
    LOGFMT: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """Adds a tile of the first `count` rows, in order and unfused. `weights` are the bits of floats."""
    for index in tl.range(0, count, loop_unroll_factor=1 if LOGFMT else 4):  # unrolled, the loads overlap
        row = element(rows, index)
        if LOGFMT:
            values = numerics.load_logfmt(row, tile, flag(row != 0), F)
        else:
            values = numerics.load_tile(row, tile, flag(row != 0), F)
        total = tl.where(row != 0, total + values * numerics.as_float(element(weights, index)), total)
    return total
