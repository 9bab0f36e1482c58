"""The system calls that Python's own modules lack, or lack in common builds."""

import ctypes
import functools
import mmap
import os

_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # from Linux 6.1
_SYS_PIDFD_OPEN = 434  # the same on every architecture


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def reserve(num_bytes: int) -> int:
    """Takes a range of addresses, with no memory behind it."""
    return _checked(_libc().mmap(None, num_bytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))


def map_at(address: int, num_bytes: int, fd: int, is_writable: bool = True) -> None:
    access = mmap.PROT_READ | (mmap.PROT_WRITE if is_writable else 0)
    _checked(_libc().mmap(address, num_bytes, access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0))


def unmap(address: int, num_bytes: int) -> None:
    _checked(_libc().munmap(address, num_bytes))


def prefer_huge_pages(address: int, num_bytes: int) -> None:
    """Only advice, which a kernel without huge pages turns down."""
    skipped = -address % mmap.PAGESIZE
    _libc().madvise(address + skipped, num_bytes - skipped, mmap.MADV_HUGEPAGE)


def collapse_to_huge_pages(address: int, num_bytes: int) -> None:
    """Backs the range's whole 2 MiB pages with huge ones now, where the kernel can. The contents stay as they are."""
    skipped = -address % mmap.PAGESIZE
    _libc().madvise(address + skipped, max(0, num_bytes - skipped) & -mmap.PAGESIZE, _MADV_COLLAPSE)


def discard(address: int, num_bytes: int) -> None:
    """Gives back the memory of a private mapping, which then reads as zeros."""
    _libc().madvise(address, num_bytes, mmap.MADV_DONTNEED)


def pidfd_open(pid: int) -> int:
    return _checked(_libc().syscall(_SYS_PIDFD_OPEN, pid, 0))
