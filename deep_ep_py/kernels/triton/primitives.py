"""Pointers, and the few operations that the interpreter must do in another way than a GPU."""

import time

import triton
import triton.language as tl
from triton import knobs

INTERPRETED: bool = knobs.runtime.interpret


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def aligned_pointer(address: tl.tensor, dtype: tl.constexpr, alignment: tl.constexpr) -> tl.tensor:
    """A pointer made from an integer has no known alignment, and would be read two bytes at a time."""
    # The mask changes nothing, but stops Triton from moving an addition past the cast, which would drop the hint.
    # Triton 3.6 also drops a hint on the result of a call, so this does not use `pointer`.
    return tl.multiple_of((address.to(tl.int64) & -alignment).to(tl.pointer_type(dtype)), alignment)


@triton.jit
def element(vector: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0))


@triton.jit
def flag(condition: tl.tensor) -> tl.tensor:
    """A scalar condition, fit to be part of a vector mask. The interpreter would spread it as an integer."""
    return tl.where(condition, True, False)


@triton.jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def share_of(count: tl.tensor, index: tl.tensor, num_shares: tl.tensor) -> tuple:
    """The range of `count` items that falls to share `index`. Where shares outnumber items, the last are empty."""
    size = (count + num_shares - 1) // num_shares
    return tl.minimum(index * size, count), tl.minimum((index + 1) * size, count)


if INTERPRETED:

    def clock_ns() -> tl.tensor:
        return tl.full((), time.monotonic_ns(), tl.int64)

    def pause() -> None:
        time.sleep(0.001)  # the rank that is waited for may need this core

    @triton.jit
    def load_acquire(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
        return tl.atomic_add(words, 0, mask=mask, sem="acquire", scope="sys")

    @triton.jit
    def store_release(words: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
        tl.atomic_xchg(words, value.to(tl.int64), mask=mask, sem="release", scope="sys")

else:

    @triton.jit
    def clock_ns() -> tl.tensor:
        return tl.extra.cuda.globaltimer()

    @triton.jit
    def pause() -> None:
        pass

    # Triton's vector atomics are read-modify-writes, which host memory may not support and a signal does not need.
    @triton.jit
    def load_acquire(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b64 $0, 0; @p ld.acquire.sys.global.b64 $0, [$1]; }",
            "=&l,l,r,~{memory}",
            [words.to(tl.int64), mask.to(tl.int32)],
            tl.int64,
            is_pure=False,
            pack=1,
        )

    @triton.jit
    def store_release(words: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
        """Orders this thread's earlier accesses, and those that a barrier has ordered before them."""
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.b32 $0, 0; @p st.release.sys.global.b64 [$1], $2; }",
            "=&r,l,l,r,~{memory}",
            [words.to(tl.int64), value.to(tl.int64), mask.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
