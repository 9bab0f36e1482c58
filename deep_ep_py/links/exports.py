"""Lets another process of this host read given storages in place, whoever allocated them."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from deep_ep_py import _native, libc
from deep_ep_py.layout import BASE_ALIGNMENT
from deep_ep_py.links.segment import SegmentHandle, handle_of, open_segment


class Imported(NamedTuple):
    """A peer's storages, and a segment of words that it writes."""

    name: str
    addresses: list[int]
    pid: int
    """The process that the addresses are in; 0 for this one."""
    words_address: int
    num_words: int
    resources: Any = None
    close: Callable[[], None] = lambda: None


def export(storages: list[torch.UntypedStorage], words: torch.Tensor) -> dict[str, Any]:
    """JSON, for `open_export`. `words` is from `new_segment`."""
    addresses = [storage.data_ptr() for storage in storages]
    description: dict[str, Any] = {"addresses": addresses, "words": [words.data_ptr(), handle_of(words.data_ptr())]}
    if storages[0].device.type == "cuda":
        from deep_ep_py.links import cuda_exports  # CPU builds of torch lack what it imports

        return description | {"cuda": cuda_exports.export(addresses, storages[0].device)}
    segments = [handle_of(address) for address in addresses]
    for storage, segment in zip(storages, segments, strict=True):
        if segment is None and storage.nbytes() >= BASE_ALIGNMENT:
            # The kernel pins each page that another process reads, so it reads huge ones twice as fast.
            libc.prefer_huge_pages(storage.data_ptr(), storage.nbytes())
            libc.collapse_to_huge_pages(storage.data_ptr(), storage.nbytes())
    return description | {"segments": segments}


def open_export(description: dict[str, Any], sizes: list[int], pid: int, device: torch.device) -> Imported | None:
    """None if kernels on `device` cannot read them. Each address is good for its size, or else its reads fail."""
    addresses, (words_address, words_handle) = description["addresses"], description["words"]
    if len(addresses) != len(sizes) or not all(0 < address < 1 << 62 for address in (*addresses, words_address)):
        raise ValueError("its addresses do not match its storages")
    if not pid or ("cuda" in description) != (device.type == "cuda"):
        return None
    words = open_segment(pid, _handle(words_handle), is_writable=False)
    if words is None:
        return None
    num_words = len(words.memory) // 8
    if device.type == "cuda":
        from deep_ep_py.links import cuda_exports

        opened = cuda_exports.open_export(description["cuda"], sizes, pid == os.getpid(), device)
        return opened and Imported("CUDA IPC", opened[0], 0, words.memory.data_ptr(), num_words, words, opened[1])

    if all(description["segments"]):
        segments = [open_segment(pid, _handle(handle), is_writable=False) for handle in description["segments"]]
        mapped = [each.memory for each, size in zip(segments, sizes, strict=True) if each and len(each.memory) >= size]
        if len(mapped) == len(sizes):
            addresses = [memory.data_ptr() for memory in mapped]
            return Imported("shared memory", addresses, 0, words.memory.data_ptr(), num_words, (words, mapped))
    try:
        _native.load_word(pid, words_address)
    except OSError:  # Yama or seccomp forbids it
        return None
    return Imported("process memory", addresses, pid, words_address, num_words)


def _handle(fields: list[Any]) -> SegmentHandle:
    fd, name, num_bytes = fields
    return SegmentHandle(int(fd), str(name), int(num_bytes))
