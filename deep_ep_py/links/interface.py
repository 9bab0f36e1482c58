"""The contract between the exchange and a link."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class Link:
    """This rank's buffer, and the way to each peer's."""

    memory: torch.Tensor
    """The buffer: uint8, zeroed and 2 MiB aligned. It stays valid as long as any view of it does."""
    addresses: list[int]
    """Where each rank's buffer is in this process, or 0 if it is not mapped."""
    names: list[str]
    """What carries the data to each rank."""
    resources: Any = None
    """Whatever keeps `addresses` valid."""
    close: Callable[[], None] = lambda: None
    """Called once this rank's kernels are done, before peers are told that it has left."""
