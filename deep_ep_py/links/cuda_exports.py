"""CUDA IPC for memory from any allocator that is built on `cuMemAlloc`, as torch's is without expandable segments.

A handle names a whole allocation, so a storage travels as its allocation's handle and its offset there.
"""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from deep_ep_py.layout import BASE_ALIGNMENT
from deep_ep_py.links.cuda_driver import HANDLE_BYTES, call, open_handle
from deep_ep_py.links.cuda_memory import padding_of, zeroed_tensor


def allocate(num_bytes: int, device: torch.device) -> torch.Tensor:
    """Zeroed uint8, 2 MiB aligned, that can be exported however torch's allocator is set."""
    with torch.cuda.device(device):
        _make_context_current()
        address = int(call(driver.cuMemAlloc, num_bytes + BASE_ALIGNMENT))
        memory, views = zeroed_tensor(address + padding_of(address), num_bytes, device)
    weakref.finalize(views(), _free, address, device).atexit = False
    return memory


def export(addresses: list[int], device: torch.device) -> list[tuple[str, int]] | None:
    """None if any of the memory is of a kind that has no handle."""
    handles: dict[int, str] = {}
    exported = []
    with torch.cuda.device(device):
        _make_context_current()
        try:
            for address in addresses:
                base = int(call(driver.cuMemGetAddressRange, address)[0])
                if base not in handles:
                    handle = call(driver.cuIpcGetMemHandle, base)
                    handles[base] = ctypes.string_at(handle.getPtr(), HANDLE_BYTES).hex()
                exported.append((handles[base], address - base))
        except RuntimeError:
            return None
    return exported


def open_export(
    exported: list[Any] | None, sizes: list[int], is_own: bool, device: torch.device
) -> tuple[list[int], Callable[[], None]] | None:
    """The storages' addresses here, and what unmaps them. None if this GPU cannot reach them."""
    if exported is None or is_own:  # a process cannot open its own handles
        return None
    needed: dict[str, int] = {}
    for (handle, offset), size in zip(exported, sizes, strict=True):
        if int(offset) < 0:
            raise ValueError("a storage starts before its allocation")
        needed[handle] = max(needed.get(handle, 0), int(offset) + size)
    opened: dict[str, int] = {}

    def close() -> None:
        with torch.cuda.device(device):
            _make_context_current()
            while opened:
                driver.cuIpcCloseMemHandle(opened.popitem()[1])

    with torch.cuda.device(device):
        _make_context_current()
        try:
            for handle, num_bytes in needed.items():
                opened[handle] = open_handle(bytes.fromhex(handle), num_bytes)
        except RuntimeError:
            close()
            return None
    return [opened[handle] + int(offset) for handle, offset in exported], close


def _make_context_current() -> None:
    """The driver's calls need it, and a thread has none until it calls the runtime."""
    torch.cuda.mem_get_info()


def _free(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        call(driver.cuMemFree, address)
