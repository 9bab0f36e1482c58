"""The link for CUDA tensors between hosts. Kernels store to the peers that NVSHMEM maps, and put to the rest."""

import contextlib
import io
import secrets
import weakref
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch

from deep_ep_py import extras
from deep_ep_py.layout import BASE_ALIGNMENT, BufferLayout
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.cuda_memory import padding_of, zeroed_tensor
from deep_ep_py.links.interface import DeviceLibrary, Link

Version = tuple[int, ...]

# Triton reads bitcode no newer than its own LLVM. Each row is an NVSHMEM release, and the Triton that it and those
# after it need.
_LEAST_TRITON: list[tuple[Version, Version]] = [((3, 4, 5), (3, 6)), ((3, 8), (3, 7))]


@dataclass
class _Allocation:
    buffers: list[Any]
    views: weakref.ref
    is_closed: bool = False


@dataclass
class _World:
    """NVSHMEM starts once in a process, with the ranks of the first buffer that needs it."""

    name: str
    rank: int
    num_ranks: int
    allocations: list[_Allocation] = field(default_factory=list)


_worlds: list[_World] = []  # at most one


def check_versions(nvshmem: str, triton: str) -> None:
    nvshmem_version, triton_version = _parse(nvshmem), _parse(triton)
    needs = [least for first, least in _LEAST_TRITON if nvshmem_version >= first]
    if not needs:
        raise RuntimeError(
            f"NVSHMEM is {nvshmem}, but 3.4.5 is the oldest that works with Triton {triton}. Upgrade it."
        )
    if triton_version < needs[-1]:
        raise RuntimeError(
            f"Triton {triton} cannot link the device library of NVSHMEM {nvshmem}, which needs Triton "
            f"{'.'.join(map(str, needs[-1]))} or later. Upgrade Triton, or install nvidia-nvshmem-cu13==3.6.5."
        )


def load() -> ModuleType:
    for module in ("nvshmem", "triton"):
        extras.require(module, "The NVSHMEM link")
    try:
        import nvshmem.core
        import triton
    except ImportError as error:
        raise RuntimeError(f"NVSHMEM is installed, but cannot be imported: {error}") from None
    check_versions(nvshmem.core.get_version().libnvshmem_version, triton.__version__)
    return nvshmem.core


def device_library(capability: int) -> DeviceLibrary:
    """`capability` is 90 for sm_90."""
    core = load()
    paths = []
    for arch in (capability, capability // 10 * 10):  # some releases have a library per architecture, some one for all
        with contextlib.suppress(core.NvshmemInvalid):
            paths.append(core.find_device_bitcode_library(arch=arch))
    path = paths[0] if paths else core.find_device_bitcode_library()
    return DeviceLibrary("libnvshmem_device", path, "nvshmemi_device_state_d", _attach)


def connect(bootstrap: Bootstrap, device: torch.device, layout: BufferLayout) -> Link:
    core = bootstrap.together(load)
    bootstrap.agree(NVSHMEM=core.get_version().libnvshmem_version)
    from nvshmem.bindings import ptr as mapped_address

    with torch.cuda.device(device):
        world = _join(core, bootstrap, device)
        _free_unused(core, bootstrap, world)
        buffers = [bootstrap.together(lambda: core.buffer(layout.num_bytes + BASE_ALIGNMENT, except_on_del=False))]
        start = int(buffers[0].handle)
        bootstrap.agree(alignment=padding_of(start))  # an address must name the same place on every rank
        memory, views = zeroed_tensor(start + padding_of(start), layout.num_bytes, device)
        allocation = _Allocation(buffers, views)
        world.allocations.append(allocation)
        addresses = [mapped_address(memory.data_ptr(), rank) or 0 for rank in range(bootstrap.num_ranks)]

        # Puts read from symmetric memory too, of which every rank must take the same amount.
        remote = [rank for rank, address in enumerate(addresses) if not address]
        staging = [0] * bootstrap.num_ranks
        if most := max(bootstrap.gather(len(remote))):
            buffers.append(bootstrap.together(lambda: core.buffer(most * layout.staging_bytes, except_on_del=False)))
        for index, rank in enumerate(remote):
            staging[rank] = int(buffers[1].handle) + index * layout.staging_bytes

    major, minor = torch.cuda.get_device_capability(device)
    return Link(
        memory=memory,
        addresses=addresses,
        names=["NVSHMEM, mapped" if address else "NVSHMEM" for address in addresses],
        reasons=[""] * len(addresses),
        host_of=bootstrap.hosts([rank for rank, address in enumerate(addresses) if address]),
        staging=staging if remote else None,
        library=device_library(10 * major + minor) if remote else None,
        free=lambda: setattr(allocation, "is_closed", True),
    )


def _join(core: ModuleType, bootstrap: Bootstrap, device: torch.device) -> _World:
    def check() -> None:
        if not _worlds and core.init_status() >= core.InitStatus.STATUS_IS_INITIALIZED:
            raise RuntimeError("Another library has started NVSHMEM in this process, and it can only be started once.")
        if _worlds and (_worlds[0].rank, _worlds[0].num_ranks) != (bootstrap.rank, bootstrap.num_ranks):
            raise ValueError(
                f"This is rank {bootstrap.rank} of {bootstrap.num_ranks}, but NVSHMEM was started here as rank "
                f"{_worlds[0].rank} of {_worlds[0].num_ranks}. All buffers that use it must have the same ranks."
            )

    bootstrap.together(check)
    bootstrap.agree(**{"the NVSHMEM job": _worlds[0].name if _worlds else None})
    if not _worlds:
        from cuda.core import Device

        unique_id = bootstrap.together(lambda: core.get_unique_id(empty=bootstrap.rank != 0))
        id_bytes = unique_id._data.view(np.uint8)
        first_id, name = bootstrap.gather([id_bytes.tobytes().hex(), secrets.token_hex(8)])[0]
        id_bytes[:] = np.frombuffer(bytes.fromhex(first_id), np.uint8)
        gpu = Device(device.index)
        gpu.set_current()
        core.init(device=gpu, uid=unique_id, rank=bootstrap.rank, nranks=bootstrap.num_ranks, initializer_method="uid")
        _worlds.append(_World(name, bootstrap.rank, bootstrap.num_ranks))
    return _worlds[0]


def _free_unused(core: ModuleType, bootstrap: Bootstrap, world: _World) -> None:
    """Freeing waits for every rank, which `destroy` must not. So it happens here, where all are known to be present."""
    in_use = bootstrap.gather([not each.is_closed or each.views() is not None for each in world.allocations])
    kept = []
    for allocation, flags in zip(world.allocations, zip(*in_use, strict=True), strict=True):
        if any(flags):
            kept.append(allocation)
            continue
        torch.cuda.synchronize()
        for buffer in allocation.buffers:
            core.free(buffer)
    world.allocations = kept


def _attach(module: int) -> None:
    core = load()
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its status
        core.module_init(core.NvshmemKernelObject.from_handle(module))


def _parse(version: str) -> Version:
    return tuple(int(part) for part in version.partition("+")[0].split(".")[:3] if part.isdigit())
