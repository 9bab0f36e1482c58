"""A GPU as a device: calls queue work on a stream, and outputs come from torch's allocator."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from deep_ep_py.devices.interface import Block, Result, View
from deep_ep_py.events import Event, EventHandle, EventOverlap

_SPIN_SECS = 0.01


def tensors_in(nest: Any) -> Iterator[torch.Tensor]:
    """The tensors in nested tuples, lists, and handles with a `memory` attribute."""
    if isinstance(nest, torch.Tensor):
        yield nest
    elif isinstance(nest, torch.UntypedStorage):
        yield View(torch.uint8, (nest.nbytes(),)).of(nest)
    elif hasattr(nest, "memory"):
        yield from tensors_in(nest.memory)
    elif isinstance(nest, tuple | list):
        for item in nest:
            yield from tensors_in(item)


class CudaDevice:
    round_bytes = 32 << 20  # about the L2 cache

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._comm_stream = torch.cuda.Stream(device, priority=-1)
        self._last_stream = torch.cuda.current_stream(device)
        self._has_changed_stream = False

    def take(self, block: Block) -> tuple[torch.UntypedStorage, list[torch.Tensor]]:
        # Not torch.empty, which fills its result in deterministic mode.
        storage = torch.UntypedStorage(block.num_bytes, device=self.device)
        return storage, [view.of(storage) for view in block.views]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        view = View(dtype, shape)
        return view.of(torch.UntypedStorage(view.end_bytes, device=self.device))

    def host_words(self, count: int) -> torch.Tensor:
        # With unified addressing, pinned memory has the same address on the device.
        return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=True)

    def max_workers(self, num_sms: int) -> int:
        # Two programs fill an SM. A receive that waited in all that room could shut out another buffer's send, for
        # which a peer in turn waits.
        return num_sms or self.num_sms

    def run(
        self, body: Callable[..., Result], args: tuple[Any, ...], is_async: bool, after: tuple[Event | None, ...]
    ) -> tuple[Result, EventOverlap]:
        with torch.cuda.device(self.device):
            caller = torch.cuda.current_stream()
            if not is_async:
                return self._run_on(caller, body, args, after), EventOverlap()
            # An event from a synchronous call is empty, so it says nothing of when the inputs are ready.
            if not after or getattr(after[0], "event", after[0]) is None:
                self._comm_stream.wait_stream(caller)
            with torch.cuda.stream(self._comm_stream):
                result = self._run_on(self._comm_stream, body, args, after)
                for tensor in tensors_in(result):
                    tensor.record_stream(caller)
                return result, EventOverlap(EventHandle())

    def _run_on(
        self, stream: torch.cuda.Stream, body: Callable[..., Result], args: tuple, after: tuple[Event | None, ...]
    ) -> Result:
        for event in after:
            if event is not None:
                event.current_stream_wait()
        self._follow_last_call(stream)
        result = body(*args)
        if self._has_changed_stream:  # the allocator knows only the stream on which a tensor, or a handle, was made
            self.retain(args)
        return result

    def _follow_last_call(self, stream: torch.cuda.Stream) -> None:
        last, self._last_stream = self._last_stream, stream
        if last == stream:
            return
        self._has_changed_stream = True
        with torch.cuda.stream(last):
            last_is_capturing = self.is_capturing()
        # A graph cannot depend on work outside it. Capture starts with the device idle.
        if last_is_capturing == self.is_capturing():
            stream.wait_stream(last)

    def retain(self, tensors: Any) -> None:
        for tensor in tensors_in(tensors):
            if tensor.device == self.device:
                tensor.record_stream(torch.cuda.current_stream())

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def check_host_wait(self) -> None:
        if self.is_capturing():
            raise ValueError(
                "This call waits for the GPU, which a CUDA graph cannot capture. "
                "Dispatch with num_worst_tokens, or with do_cpu_sync=False."
            )

    def synchronize(self) -> None:
        self.check_host_wait()
        start = time.monotonic()
        for stream in (self._last_stream, torch.cuda.current_stream(self.device)):
            while not stream.query():  # unlike a blocking wait, this lets Python handle Ctrl-C
                time.sleep(0 if time.monotonic() - start < _SPIN_SECS else 0.001)

    def comm_stream(self) -> torch.Stream:
        return self._comm_stream

    def close(self) -> None:
        torch.cuda.synchronize(self.device)  # not only the last stream: a graph may be replaying on any
