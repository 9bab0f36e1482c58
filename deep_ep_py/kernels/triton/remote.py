"""Writes to ranks whose buffers are not mapped, through NVSHMEM's device library.

An address on a remote rank is given as that of the same place in this rank's buffer.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language import core

SIGNAL_SET = tl.constexpr(9)

# The compiler does not check these against the library. Pointers and sizes are 64 bits wide.
SIGNATURES = {
    "nvshmemx_putmem_nbi_block": (tl.int64, tl.int64, tl.int64, tl.int32),
    "nvshmemx_putmem_signal_nbi_block": (tl.int64, tl.int64, tl.int64, tl.int64, tl.int64, tl.int32, tl.int32),
    "nvshmemx_signal_op": (tl.int64, tl.int64, tl.int32, tl.int32),
    "nvshmem_fence": (),
}


@core.extern
def _call(name: tl.constexpr, *args: Any, _semantic: Any = None) -> tl.tensor:
    types = SIGNATURES[name.value]
    values = [core.cast(arg, dtype, _semantic=_semantic).handle for arg, dtype in zip(args, types, strict=True)]
    result = _semantic.builder.create_extern_elementwise(
        "", "", name.value, values, tl.int32.to_ir(_semantic.builder), False
    )
    return tl.tensor(result, tl.int32)


@triton.jit
def _is_first_thread() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, is_pure=True, pack=1) == 0


@triton.jit
def put(to: tl.tensor, source: tl.tensor, num_bytes: tl.tensor, peer: tl.tensor) -> None:
    _call("nvshmemx_putmem_nbi_block", to, source, num_bytes, peer)


@triton.jit
def fence() -> None:
    """Each peer gets the puts before this one ahead of those after it."""
    tl.debug_barrier()
    if _is_first_thread():
        _call("nvshmem_fence")
    tl.debug_barrier()


@triton.jit
def put_signal(
    to: tl.tensor, source: tl.tensor, num_bytes: tl.tensor, word: tl.tensor, value: tl.tensor, peer: tl.tensor
) -> None:
    _call("nvshmemx_putmem_signal_nbi_block", to, source, num_bytes, word, value, SIGNAL_SET, peer)


@triton.jit
def signal(word: tl.tensor, value: tl.tensor, peer: tl.tensor) -> None:
    if _is_first_thread():
        _call("nvshmemx_signal_op", word, value, SIGNAL_SET, peer)
