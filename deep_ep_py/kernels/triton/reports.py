"""Telling the host what went wrong."""

import triton
import triton.language as tl

from deep_ep_py.kernels.triton.primitives import pointer, store_release
from deep_ep_py.kernels.triton.spec import Launch


@triton.jit
def report(
    s: Launch, at: tl.constexpr, code: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, F: tl.constexpr
) -> None:
    words, index = pointer(s.report, tl.int64) + at, tl.arange(0, F.WIDE)  # so that one thread stores each word
    numbers = tl.where(index == 1, a, tl.where(index == 2, b, c)).to(tl.int64)
    tl.store(words + index, numbers, mask=(index > 0) & (index < 4))
    tl.debug_barrier()  # the host reads the code first
    store_release(words + index, tl.zeros([F.WIDE], tl.int64) + code, index == 0)


@triton.jit
def is_first_to_set(s: Launch, word: tl.constexpr) -> tl.tensor:
    return tl.atomic_xchg(pointer(s.control, tl.int64) + word, 1, sem="relaxed") == 0


@triton.jit
def fail(s: Launch, code: tl.constexpr, a: tl.tensor, b: tl.tensor, F: tl.constexpr) -> None:
    """Stops the buffer: until the host resets it, every wait fails at once and nothing is signalled."""
    if is_first_to_set(s, F.FAILED):
        report(s, F.FAULT, code, a, b, 0, F)


@triton.jit
def refuse(s: Launch, code: tl.constexpr, token: tl.tensor, value: tl.tensor, F: tl.constexpr) -> None:
    if is_first_to_set(s, F.REFUSED):
        report(s, F.REFUSAL, code, token, value, F.E, F)


@triton.jit
def has_failed(s: Launch, F: tl.constexpr) -> tl.tensor:
    # One thread does a scalar atomic and shares the result, so the whole program branches alike.
    return tl.atomic_add(pointer(s.control, tl.int64) + F.FAILED, 0, sem="relaxed") != 0
