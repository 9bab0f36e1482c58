"""What a kernel knows of each rank. `peer` may be a vector, and may be out of range."""

import triton
import triton.language as tl

from deep_ep_py.kernels.triton.primitives import pointer
from deep_ep_py.kernels.triton.spec import Launch


@triton.jit
def entry(s: Launch, ROW: tl.constexpr, peer: tl.tensor, other: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    return tl.load(pointer(s.peers, tl.int64) + ROW * F.R + peer, mask=(peer >= 0) & (peer < F.R), other=other)


@triton.jit
def mapped(s: Launch, peer: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The buffer of `peer`; 0 if it is not mapped."""
    return entry(s, F.MAPPED, peer, 0, F)


@triton.jit
def holders_buffer(s: Launch, peer: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return mapped(s, entry(s, F.HOLDER, peer, -1, F), F) if F.HP > 0 else s.base


@triton.jit
def via(s: Launch, peer: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return entry(s, F.VIA, peer, -1, F).to(tl.int32) if F.HP > 0 else peer


@triton.jit
def mask_words(s: Launch, F: tl.constexpr) -> tl.tensor:
    """The bytes sent to each rank follow them."""
    return pointer(s.control + (1 + F.R) * F.LINE_BYTES, tl.int64)


@triton.jit
def is_masked(s: Launch, peer: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """After its wait, all programs of a kernel get the same answer."""
    peer += tl.zeros((), tl.int32)  # the interpreter's loops count in plain integers
    if F.can_shrink:
        result = tl.load(mask_words(s, F) + peer, mask=(peer >= 0) & (peer < F.R), other=0, volatile=True) != 0
    else:
        result = tl.zeros(peer.shape, tl.int1)
    return result


@triton.jit
def is_in(s: Launch, AUDIENCE: tl.constexpr, peer: tl.tensor, F: tl.constexpr) -> tl.tensor:
    result = ~is_masked(s, peer, F) & (peer < F.R)
    if AUDIENCE != F.EVERYONE:
        result &= entry(s, F.IS_GATHERED, peer, 0, F) == AUDIENCE - F.DIRECT
    return result
