"""The contract between the exchange and a link."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class DeviceLibrary(NamedTuple):
    """What GPU kernels link against to send their staging."""

    name: str
    path: str
    attach: Callable[[int], None]  # prepares a loaded CUDA module


@dataclass(frozen=True, kw_only=True)
class Link:
    """This rank's buffer, and the way to each peer's."""

    memory: torch.Tensor
    """The buffer: uint8, zeroed and 2 MiB aligned. It stays valid as long as any view of it does."""
    addresses: list[int]
    """Where each rank's buffer is in this process, or 0 if it is not mapped."""
    staging: list[int] | None = None
    """For each rank that is not mapped, local memory in which kernels build its messages. None if all are mapped."""
    library: DeviceLibrary | None = None
    resources: Any = None
    """Whatever keeps the addresses valid."""
    close: Callable[[], None] = lambda: None
    """Called when this rank's kernels are done, before its peers learn that it has left."""
    free: Callable[[], None] = lambda: None
    """Called after they have."""
