"""The driver's calls for sharing GPU memory, through `cuda-bindings`, which CUDA builds of torch bring."""

import ctypes
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

HANDLE_BYTES = 64


def call(function: Callable[..., tuple], *args: Any) -> Any:
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}.")
    return results[0] if len(results) == 1 else results


def open_handle(handle_bytes: bytes, num_bytes: int) -> int:
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), handle_bytes.ljust(HANDLE_BYTES), HANDLE_BYTES)
    try:
        address = int(call(driver.cuIpcOpenMemHandle, handle, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
    except RuntimeError as error:
        raise RuntimeError(f"{error} CUDA IPC needs peer access between the GPUs.") from None
    _, mapped_bytes = call(driver.cuMemGetAddressRange, address)
    if mapped_bytes < num_bytes:
        call(driver.cuIpcCloseMemHandle, address)
        raise RuntimeError(f"A peer shared {mapped_bytes} bytes of GPU memory, but its buffer needs {num_bytes}.")
    return address
