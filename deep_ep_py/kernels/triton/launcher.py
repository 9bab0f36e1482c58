"""Compiles a kernel once for each `Spec`, and launches it."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton.language as tl

from deep_ep_py.kernels.triton.primitives import INTERPRETED
from deep_ep_py.kernels.triton.spec import NUM_WARPS, Launch, Spec, Words
from deep_ep_py.links.interface import DeviceLibrary

# Triton specialises on integers that are 1, multiples of 16, or small. A kernel compiled for this one takes any.
_ANY_INTEGER = (1 << 40) + 1
interpreter_lock = threading.Lock()  # the interpreter's state is global

Launcher = Callable[..., None]
"""`launcher(num_programs, launch, *args)`"""


@dataclass(frozen=True)
class _Constants:
    """A `Spec` as the compiler wants it. Its repr is the key of Triton's cache on disk, so it holds every value."""

    spec: Spec
    words: tuple = tuple(item for item in vars(Words).items() if item[0].isupper())

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_"):
            raise AttributeError(name)
        return tl.constexpr(getattr(self.spec, name))


def compile_kernel(kernel: Any, arg_types: tuple[type, ...], spec: Spec, library: DeviceLibrary | None) -> Any:
    """Compiles for the active Triton driver's GPU. `arg_types` are the named tuples that follow the `Launch`."""
    examples = [cls(*[_ANY_INTEGER] * len(cls._fields)) for cls in (Launch, *arg_types)]  # type: ignore[attr-defined]
    return kernel.warmup(
        *examples,
        _Constants(spec),
        grid=(1,),
        num_warps=NUM_WARPS,
        num_stages=1,  # pipelining would move loads ahead of the waits that they follow
        maxnreg=128,  # two programs fit an SM; left to itself, ptxas spills to fit a third
        enable_fp_fusion=False,
        extern_libs={} if library is None else {library.name: library.path},
    )


def uses(compiled: Any, library: DeviceLibrary) -> bool:
    """Triton links a library only into the kernels that call it, and attaching it to any other fails."""
    return library.state_symbol in compiled.asm["ptx"]


@functools.cache  # never evicted: a CUDA graph may hold the kernel
def launcher_for(
    kernel: Any, arg_types: tuple[type, ...], spec: Spec, device: torch.device, library: DeviceLibrary | None
) -> Launcher:
    if INTERPRETED:
        return functools.partial(_interpret, kernel, spec)
    compiled = compile_kernel(kernel, arg_types, spec, library)
    compiled[1, 1, 1]  # loads the module
    if library is not None and uses(compiled, library):
        library.attach(compiled.module)
    return lambda num_programs, *args: compiled[num_programs, 1, 1](*args, spec)


def _interpret(kernel: Any, spec: Spec, num_programs: int, *args: Any) -> None:
    # The interpreter computes in numpy, which warns of the infinities that a GPU takes in its stride.
    with interpreter_lock, np.errstate(all="ignore"):
        kernel[num_programs,](*(type(words)(*map(_as_int64, words)) for words in args), spec)


def _as_int64(value: int) -> tl.tensor:
    """The interpreter would pick a type by the value. This gives the one that compiled kernels have."""
    from triton.runtime.interpreter import TensorHandle

    return tl.tensor(TensorHandle(np.array([value], dtype=np.int64), tl.int64), tl.int64)
