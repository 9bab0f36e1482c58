"""The contract between the exchange and a device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from deep_ep_py.events import Event, EventOverlap

Result = TypeVar("Result")


class View(NamedTuple):
    """A tensor inside a storage. Without `strides` it is contiguous."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset_bytes: int = 0
    strides: tuple[int, ...] | None = None

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + math.prod(self.shape) * self.dtype.itemsize

    def of(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset_bytes // self.dtype.itemsize, self.shape, self.strides or ())


class Block:
    """A storage that a call asks for, and the tensors to cut from it. Callers keep one, as it compares by identity."""

    def __init__(self, num_bytes: int, *views: View, is_dense: bool, is_shared: bool = False) -> None:
        self.num_bytes = num_bytes
        self.views = views
        self.is_dense = is_dense  # whether the call writes all of it
        self.is_shared = is_shared  # whether other processes can map it; only on the CPU


class Device(Protocol):
    device: torch.device
    num_sms: int
    round_bytes: int
    """The bytes of a slot that stay in the cache between a send and its receive."""

    def take(self, block: Block) -> tuple[torch.UntypedStorage, list[torch.Tensor]]:
        """Uninitialised memory that nobody else holds, and the block's views of it."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...

    def host_words(self, count: int) -> torch.Tensor:
        """Zeroed int64 words that both the host and running kernels can read and write."""

    def max_workers(self, num_sms: int) -> int:
        """The threads or SMs that a call may use. `num_sms` is the caller's cap on SMs, or 0."""

    def run(
        self, body: Callable[..., Result], args: tuple[Any, ...], is_async: bool, after: tuple[Event | None, ...]
    ) -> tuple[Result, EventOverlap]:
        """Calls `body(*args)`, so that its work comes after the events, and after the buffer's earlier calls."""

    def retain(self, tensors: Any) -> None:
        """Keeps the memory of a nest of tensors from reuse until the work queued so far is done."""

    def is_capturing(self) -> bool: ...

    def check_host_wait(self) -> None:
        """Raises if the host cannot wait for the device now."""

    def synchronize(self) -> None:
        """Waits for the buffer's queued work. It answers Ctrl-C."""

    def comm_stream(self) -> torch.Stream: ...

    def close(self) -> None: ...
