"""The CPU as a device: work is done when its call returns, and outputs are recycled."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from deep_ep_py.devices.interface import Block, Result, View
from deep_ep_py.devices.recycler import Recycler
from deep_ep_py.events import Event, EventHandle, EventOverlap

_SMALL_BYTES = 64 << 10  # malloc itself recycles what is smaller
_INTERPRETED_PROGRAMS = 4


@functools.lru_cache(maxsize=256)
def _dense_block(shape: tuple[int, ...], dtype: torch.dtype) -> Block:
    view = View(dtype, shape)
    return Block(view.end_bytes, view, is_dense=True)


class CpuDevice:
    round_bytes = 2 << 20  # a round's messages stay in the cache

    def __init__(self, num_cores: int) -> None:
        self.device = torch.device("cpu")
        self._recycler = Recycler()
        self.take = self._recycler.take
        self.num_sms = self._num_cores = max(1, num_cores)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if math.prod(shape) * dtype.itemsize < _SMALL_BYTES:
            return torch.empty(size=shape, dtype=dtype, device=self.device)  # torch parses it faster by name
        return self.take(_dense_block(shape, dtype))[1][0]

    def host_words(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int64, device=self.device)

    def max_workers(self, num_sms: int) -> int:
        # Threads past this rank's share of the cores would only wait for each other.
        return 1 if self._num_cores == 1 else min(torch.get_num_threads(), self._num_cores)

    def run(
        self, body: Callable[..., Result], args: tuple[Any, ...], is_async: bool, after: tuple[Event | None, ...]
    ) -> tuple[Result, EventOverlap]:
        return body(*args), EventOverlap(EventHandle() if is_async else None)

    def retain(self, tensors: Any) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def check_host_wait(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def comm_stream(self) -> torch.Stream:
        return torch.Stream(device=self.device)

    def close(self) -> None:
        self._recycler.clear()


class InterpreterDevice(CpuDevice):
    """The CPU as Triton's interpreter uses it. Programs run one after another; a few divide the work as a GPU does."""

    def max_workers(self, num_sms: int) -> int:
        return min(num_sms or _INTERPRETED_PROGRAMS, _INTERPRETED_PROGRAMS)
