"""Tiles of channels, [groups, 128], in and out of memory: as floats, as FP8 and as LogFMT.

Rounding to bf16 and e4m3 is done in integers, which every GPU and the interpreter do alike.
"""

import triton
import triton.language as tl

from deep_ep_py.kernels.triton.primitives import aligned_pointer, pointer

_INFINITY = tl.constexpr(0x7F800000)
_BFLOAT16, _FLOAT16 = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def groups_of(tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return tile * F.tile_groups + tl.arange(0, F.tile_groups)


@triton.jit
def channels_of(tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return groups_of(tile, F)[:, None] * F.GROUP + tl.arange(0, F.GROUP)[None, :]


@triton.jit
def _typed(row: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.dtype == _BFLOAT16:
        typed = aligned_pointer(row, tl.int16, F.alignment)
    elif F.dtype == _FLOAT16:
        typed = aligned_pointer(row, tl.float16, F.alignment)
    else:
        typed = aligned_pointer(row, tl.float32, F.alignment)
    return typed


@triton.jit
def _widen(stored: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return as_float(stored.to(tl.int32) << 16) if F.dtype == _BFLOAT16 else stored.to(tl.float32)


@triton.jit
def _narrow(values: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.dtype == _BFLOAT16:
        bits = _bits(values)
        stored = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    elif F.dtype == _FLOAT16:
        stored = values.to(tl.float16)
    else:
        stored = values
    return stored


@triton.jit
def rounded(values: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return _widen(_narrow(values, F), F)


@triton.jit
def load_tile(row: tl.tensor, tile: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Channels past the row's end, or outside `mask`, are 0."""
    channels = channels_of(tile, F)
    return _widen(tl.load(_typed(row, F) + channels, mask=(channels < F.H) & mask, other=0), F)


@triton.jit
def store_tile(row: tl.tensor, tile: tl.tensor, values: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> None:
    channels = channels_of(tile, F)
    tl.store(_typed(row, F) + channels, _narrow(values, F), mask=(channels < F.H) & mask)


@triton.jit
def quantize(values: tl.tensor, F: tl.constexpr) -> tuple:
    """Returns e4m3 codes, and the bits of each group's scale. A group with an infinity or a NaN becomes all NaN."""
    top = tl.max(_bits(values) & 0x7FFFFFFF, axis=1)  # magnitudes order as their bits do, with NaN on top
    is_finite = top < _INFINITY
    amax = tl.maximum(as_float(tl.where(is_finite, top, 0)), 1e-4)
    scale = _bits(amax * (1.0 / 448.0))
    if F.rounds_scale:
        scale = (scale + 0x7FFFFF) & _INFINITY
        factor = as_float((254 << 23) - scale)
    else:
        factor = tl.div_rn(tl.full(amax.shape, 448.0, tl.float32), amax)
    scaled = _bits(values * factor[:, None])
    size = scaled & 0x7FFFFFFF
    exponent = tl.maximum(size & _INFINITY, 121 << 23)
    # Adding 2^20 times the leading power of two leaves three fraction bits, rounded, at the bottom of the sum.
    steps = _bits(as_float(size) + as_float(exponent + (20 << 23))) & 0xFF
    codes = (steps + ((exponent - (121 << 23)) >> 20)) | ((scaled >> 24) & 0x80)
    return tl.where(is_finite[:, None], codes, 0x7F).to(tl.int8), tl.where(is_finite, scale, 0x7FC00000)


@triton.jit
def _log2(size: tl.tensor) -> tl.tensor:
    m = as_float((size & 0x7FFFFF) | (127 << 23)) - 1.0
    fraction = m * (1.4419656 + m * (-0.7096632 + m * (0.4175958 + m * (-0.1962697 + m * 0.0463854))))
    return ((size >> 23) - 127).to(tl.float32) + fraction


@triton.jit
def _exp2(exponent: tl.tensor) -> tl.tensor:
    whole = (exponent + 127.0).to(tl.int32)
    f = exponent - (whole - 127).to(tl.float32)
    return as_float(whole << 23) * (1.0 + f * (0.6930448 + f * (0.2412802 + f * (0.0522425 + f * 0.0134267))))


@triton.jit
def _logfmt_places(record: tl.tensor, tile: tl.tensor, F: tl.constexpr) -> tuple:
    """For each group: its codes' upper 8 bits, its 16 words of low bits, and its range; and whether it is whole."""
    groups = groups_of(tile, F)
    starts = groups[:, None] * (F.GROUP * (F.token_bytes // F.H))
    high_bits = aligned_pointer(record, tl.uint8, 16) + starts + tl.arange(0, F.GROUP)[None, :]
    low_words = aligned_pointer(record + F.GROUP, tl.uint16, 16) + starts // 2
    return high_bits, low_words, pointer(record + F.extras_offset, tl.float32) + 2 * groups, groups < F.H // F.GROUP


@triton.jit
def _low_bits_shift(F: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, F.GROUP)[None, :]
    return channels // 32 * 4 + channels % 2 * 2


@triton.jit
def store_logfmt(record: tl.tensor, tile: tl.tensor, values: tl.tensor, F: tl.constexpr) -> None:
    """docs/architecture.md defines the format."""
    high_bits, low_words, ranges, is_whole = _logfmt_places(record, tile, F)
    size = _bits(values) & 0x7FFFFFFF
    top = tl.max(size, axis=1)
    high = _log2(top)
    low = tl.maximum(_log2(tl.min(tl.where(size == 0, _INFINITY, size), axis=1)), high - 32.0)
    is_coded = is_whole & (top < (127 << 23)) & (top >= (37 << 23)) & (low < high)
    step = tl.div_rn(tl.where(is_coded, high - low, 510.0), tl.full(low.shape, 510.0, tl.float32))
    tl.store(ranges, tl.where(is_coded, low, 0.0), mask=is_whole)
    tl.store(ranges + 1, tl.where(is_coded, step, 0.0), mask=is_whole)

    level = (_log2(size) - low[:, None]) * tl.div_rn(tl.full(low.shape, 1.0, tl.float32), step)[:, None] + 1.5
    codes = tl.minimum(tl.maximum(level, 0.0).to(tl.int32), 511) | ((_bits(values) >> 22) & 512)
    tl.store(high_bits, (codes >> 2).to(tl.uint8), mask=is_coded[:, None])
    shifted = tl.reshape((codes & 3) << _low_bits_shift(F), [F.tile_groups, 4, 16, 2])
    words = tl.sum(tl.sum(shifted, axis=3), axis=1)
    tl.store(low_words + tl.arange(0, 16)[None, :], words.to(tl.uint16), mask=is_coded[:, None])
    store_tile(record, tile, values, ~is_coded[:, None], F)


@triton.jit
def load_logfmt(record: tl.tensor, tile: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> tl.tensor:
    high_bits, low_words, ranges, is_whole = _logfmt_places(record, tile, F)
    low = tl.load(ranges, mask=is_whole & mask, other=0.0)[:, None]
    step = tl.load(ranges + 1, mask=is_whole & mask, other=0.0)[:, None]
    is_coded = step != 0.0
    words = tl.load(low_words + tl.arange(0, F.GROUP)[None, :] // 2 % 16, mask=is_coded, other=0).to(tl.int32)
    codes = (tl.load(high_bits, mask=is_coded, other=0).to(tl.int32) << 2) | ((words >> _low_bits_shift(F)) & 3)
    level = codes & 511
    size = tl.where(level == 0, 0, _bits(_exp2((level - 1).to(tl.float32) * step + low)))
    decoded = rounded(as_float(size | (codes >> 9 << 31)), F)
    return tl.where(is_coded, decoded, load_tile(record, tile, ~is_coded & mask, F))
