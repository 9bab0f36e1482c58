"""The contract between the exchange and a link."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from deep_ep_py.links.loans import Loans
from deep_ep_py.links.relay import Relay


class DeviceLibrary(NamedTuple):
    """What GPU kernels link against to send their staging."""

    name: str
    path: str
    state_symbol: str  # the variable that `attach` fills in
    attach: Callable[[int], None]  # prepares a loaded CUDA module


@dataclass(frozen=True, kw_only=True)
class Link:
    """This rank's buffer, and the way to each peer's."""

    memory: torch.Tensor
    """The buffer: uint8, zeroed and 2 MiB aligned. It stays valid as long as any view of it does."""
    addresses: list[int]
    """Where each rank's buffer is in this process, or its mirror for the relay; 0 if kernels stage for it."""
    names: list[str]
    """What carries the data to each rank."""
    reasons: list[str]
    """For each rank, why a faster link does not, or nothing."""
    host_of: list[int]
    """Ranks with the same number map each other's buffers."""
    relay: Relay | None = None
    loans: Loans | None = None
    """Where all ranks can read each other's zero-copy rows."""
    staging: list[int] | None = None
    """For each rank that is not mapped, local memory in which kernels build its messages. None if all are mapped."""
    library: DeviceLibrary | None = None
    resources: Any = None
    """Whatever keeps the addresses valid."""
    close: Callable[[], None] = lambda: None
    """Called when this rank's kernels are done, before its peers learn that it has left."""
    free: Callable[[], None] = lambda: None
    """Called after they have."""
