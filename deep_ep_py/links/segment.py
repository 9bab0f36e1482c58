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


class SegmentHandle(NamedTuple):
    """What another process needs, beside the owner's pid, to map a segment."""

    fd: int
    name: str
    num_bytes: int


_handles: dict[int, SegmentHandle] = {}  # of the segments that `new_segment` made, by address


def share_segments(bootstrap: Bootstrap, num_bytes: int) -> list[Segment | None]:
    """Gives every rank a zeroed segment. Returns them all, with None for those on other hosts."""
    own: list[SegmentHandle] = []
    try:
        bootstrap.together(lambda: own.append(_create(num_bytes)))
        offers = bootstrap.gather([os.getpid(), own[0].fd, own[0].name])
        return bootstrap.together(
            lambda: [open_segment(int(pid), SegmentHandle(int(fd), name, num_bytes)) for pid, fd, name in offers]
        )
    finally:
        for handle in own:
            os.close(handle.fd)


def new_segment(num_bytes: int) -> torch.Tensor:
    """Zeroed uint8, 2 MiB aligned, that other processes can map for as long as any view of it lives."""
    handle = _create(num_bytes)
    try:
        memory = _map(handle.fd, num_bytes, is_writable=True)
    except BaseException:
        os.close(handle.fd)
        raise
    _handles[memory.data_ptr()] = handle
    return memory


def handle_of(address: int) -> SegmentHandle | None:
    """None unless `new_segment` gave this address."""
    return _handles.get(address)


def open_segment(pid: int, handle: SegmentHandle, is_writable: bool = True) -> Segment | None:
    """The segment's random name is the test for "same host": host names can be equal where memory cannot be shared."""
    path, expected = f"/proc/{pid}/fd/{handle.fd}", f"/memfd:{handle.name} (deleted)"
    try:
        if os.readlink(path) != expected:
            return None
        fd = os.open(path, (os.O_RDWR if is_writable else os.O_RDONLY) | os.O_CLOEXEC)
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return None
    try:
        if os.readlink(f"/proc/self/fd/{fd}") != expected:
            return None
        memory = map_segment(fd, handle.num_bytes, is_writable)
        return None if memory is None else Segment(memory, pid)
    finally:
        os.close(fd)


def map_segment(fd: int, num_bytes: int, is_writable: bool) -> torch.Tensor | None:
    """None unless it has that size and is sealed against shrinking, as an access past its end would be fatal."""
    if os.fstat(fd).st_size != num_bytes or not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
        return None
    return _map(fd, num_bytes, is_writable)


def _create(num_bytes: int) -> SegmentHandle:
    name = f"deep_ep_py-{secrets.token_hex(16)}"
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, num_bytes)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except BaseException:
        os.close(fd)
        raise
    return SegmentHandle(fd, name, num_bytes)


def _map(fd: int, num_bytes: int, is_writable: bool) -> torch.Tensor:
    reserved_bytes = num_bytes + BASE_ALIGNMENT
    start = libc.reserve(reserved_bytes)
    address = align(start, BASE_ALIGNMENT)
    array = (ctypes.c_uint8 * num_bytes).from_address(address)
    weakref.finalize(array, _unmap, start, reserved_bytes).atexit = False  # other threads may still be in a call
    libc.map_at(address, num_bytes, fd, is_writable)
    with torch.inference_mode(False):
        return torch.frombuffer(array, dtype=torch.uint8)


def _unmap(start: int, reserved_bytes: int) -> None:
    if handle := _handles.pop(align(start, BASE_ALIGNMENT), None):
        os.close(handle.fd)
    libc.unmap(start, reserved_bytes)
