"""The link for CUDA tensors on one host.

It calls the driver itself, as torch's own IPC fails on expandable segments in containers.
"""

import ctypes
import os
import time
import weakref
from dataclasses import dataclass

import torch
from cuda.bindings import driver

from deep_ep_py.layout import BASE_ALIGNMENT
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.cuda_driver import HANDLE_BYTES, call, open_handle
from deep_ep_py.links.cuda_memory import padding_of, zeroed_tensor
from deep_ep_py.links.interface import Link
from deep_ep_py.links.presence import Presence, State

_GRACE_SECS = 1.0  # ranks usually destroy their buffers together


@dataclass
class _Allocation:
    """Memory that peers may have mapped, and may write credits to until they leave."""

    address: int
    device: torch.device
    presence: Presence
    views: weakref.ref

    def is_mapped(self, ranks: list[int]) -> bool:
        return any(self.presence.state(rank) not in (State.LEFT, State.DIED) for rank in ranks)


_retired: list[_Allocation] = []  # of buffers that have ended, until nobody uses them


def connect(bootstrap: Bootstrap, presence: Presence, device: torch.device, num_bytes: int) -> Link | str:
    """Returns the link, or why the GPUs cannot map each other's memory."""
    _free_retired()
    with torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()  # the driver's calls need the context that this makes current
        own: list[_Allocation] = []
        opened: list[int] = []

        def allocate() -> tuple[torch.Tensor, str]:
            address = int(call(driver.cuMemAlloc, num_bytes + BASE_ALIGNMENT))
            memory, views = zeroed_tensor(address + padding_of(address), num_bytes, device)
            own.append(_Allocation(address, device, presence, views))
            handle = call(driver.cuIpcGetMemHandle, address)
            return memory, ctypes.string_at(handle.getPtr(), HANDLE_BYTES).hex()

        def open_peer(rank: int, handle: str, address: int) -> int:
            if presence.pids[rank] == os.getpid():  # a process cannot open its own handle
                return address + padding_of(address)
            opened.append(open_handle(bytes.fromhex(handle), num_bytes + BASE_ALIGNMENT))
            return opened[-1] + padding_of(address)

        def close() -> None:
            with torch.cuda.device(device):
                while opened:
                    call(driver.cuIpcCloseMemHandle, opened.pop())

        def free() -> None:
            others = [rank for rank, pid in presence.pids.items() if pid != os.getpid()]
            deadline = time.monotonic() + _GRACE_SECS
            while own and own[0].is_mapped(others) and time.monotonic() < deadline:
                time.sleep(0.005)
            _retired.extend(own)
            _free_retired()

        try:
            memory, handle = bootstrap.together(allocate)
            offers = bootstrap.gather([handle, own[0].address])
            addresses: list[int] = []
            if objection := bootstrap.first_objection(
                lambda: addresses.extend(open_peer(rank, *offer) for rank, offer in enumerate(offers))
            ):
                bootstrap.together(close)
                call(driver.cuMemFree, own.pop().address)
                return objection
        except BaseException:
            close()
            presence.leave()
            free()
            raise
    return Link(
        memory=memory,
        addresses=addresses,
        names=["CUDA IPC"] * len(addresses),
        reasons=[""] * len(addresses),
        host_of=presence.host_of,
        close=close,
        free=free,
    )


def _free_retired() -> None:
    for allocation in list(_retired):
        if allocation.views() is None and not allocation.is_mapped(list(allocation.presence.pids)):
            _retired.remove(allocation)
            with torch.cuda.device(allocation.device):
                torch.cuda.synchronize()  # callers' own kernels may still use a view that they have dropped
                call(driver.cuMemFree, allocation.address)
