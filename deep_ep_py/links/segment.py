"""Host memory that the processes of one machine share.

It is a memfd, so it needs no room in /dev/shm, and is gone when the last process that maps it ends.
"""

import ctypes
import fcntl
import os
import secrets
import weakref
from typing import NamedTuple

import torch

from deep_ep_py import libc
from deep_ep_py.layout import BASE_ALIGNMENT, align
from deep_ep_py.links.bootstrap import Bootstrap


class Segment(NamedTuple):
    memory: torch.Tensor  # uint8; unmapped when its last view goes
    pid: int


def share_segments(bootstrap: Bootstrap, num_bytes: int) -> list[Segment | None]:
    """Gives every rank a zeroed segment. Returns them all, with None for those on other hosts."""
    name = f"deep_ep_py-{secrets.token_hex(16)}"
    fds: list[int] = []

    def create() -> None:
        fds.append(os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
        os.fchmod(fds[0], 0o600)
        os.ftruncate(fds[0], num_bytes)
        fcntl.fcntl(fds[0], fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)

    try:
        bootstrap.together(create)
        offers = bootstrap.gather([os.getpid(), fds[0], name])
        return bootstrap.together(lambda: [_open(int(pid), int(fd), name, num_bytes) for pid, fd, name in offers])
    finally:
        for fd in fds:
            os.close(fd)


def _open(pid: int, peer_fd: int, name: str, num_bytes: int) -> Segment | None:
    """The segment's random name is the test for "same host": host names can be equal where memory cannot be shared."""
    path, expected = f"/proc/{pid}/fd/{peer_fd}", f"/memfd:{name} (deleted)"
    try:
        if os.readlink(path) != expected:
            return None
        fd = os.open(path, os.O_RDWR | os.O_CLOEXEC)
    except (FileNotFoundError, PermissionError):
        return None
    try:
        if os.readlink(f"/proc/self/fd/{fd}") != expected or os.fstat(fd).st_size != num_bytes:
            return None
        return Segment(_map(fd, num_bytes), pid)
    finally:
        os.close(fd)


def _map(fd: int, num_bytes: int) -> torch.Tensor:
    reserved_bytes = num_bytes + BASE_ALIGNMENT
    start = libc.reserve(reserved_bytes)
    address = align(start, BASE_ALIGNMENT)
    array = (ctypes.c_uint8 * num_bytes).from_address(address)
    weakref.finalize(array, libc.unmap, start, reserved_bytes).atexit = False  # other threads may still be in a call
    libc.map_at(address, num_bytes, fd)
    with torch.inference_mode(False):
        return torch.frombuffer(array, dtype=torch.uint8)
