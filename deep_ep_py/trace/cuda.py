"""Records calls that run on a GPU. The host only queues work; the writer's thread picks up what the GPU has written."""

import ctypes
import functools
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import numpy as np
import torch

from deep_ep_py.exchange.session import Session
from deep_ep_py.trace import calls
from deep_ep_py.trace.format import members, pack_unchecked_ids
from deep_ep_py.trace.recorder import Recorder
from deep_ep_py.trace.tap import NOTES, Tap

_RELAXED_CAPTURE = 2
_local = threading.local()


class _Mapped:
    """Pinned memory as the GPU sees it, which is at the same address."""

    def __init__(self, words: memoryview) -> None:
        self._words = np.frombuffer(words, np.int64)
        interface = {"shape": (2 * len(words),), "typestr": "<i4", "data": (self._words.ctypes.data, False)}
        self.__cuda_array_interface__ = {**interface, "version": 3}


class _Ring:
    """Pinned words that are taken and given back in order. Pinning for each call could wait for the device."""

    def __init__(self, num_words: int) -> None:
        with torch.inference_mode(False):
            self._words = torch.empty(num_words, dtype=torch.int32, device="cpu", pin_memory=True)
        self._array = self._words.numpy()
        self.taken = self.given_back = 0

    def fill(self, words: torch.Tensor) -> np.ndarray | None:
        """Queues a copy, and returns where it will land; or None if there is no room."""
        size, count, start = len(self._array), len(words), self.taken
        if start % size + count > size:
            start += -start % size
        if count > size or (start + count - self.given_back > size and self.taken > self.given_back):
            return None
        self.taken, start = start + count, start % size
        self._words[start : start + count].copy_(words, non_blocking=True)
        return self._array[start : start + count]


class _Queued:
    """A `Promise` of a call's record. `words` has the running totals of waits before and after it, then its ids."""

    def __init__(
        self, ring: _Ring, words: np.ndarray, events: list[Any], device: torch.device, finish: Callable[..., bytes]
    ) -> None:
        self._ring, self._ring_end, self._words = ring, ring.taken, words
        self._events, self._device, self._finish = events, device, finish

    def __len__(self) -> int:
        return 256 + self._words.size

    def __call__(self) -> bytes | None:
        begun, ended, copied = self._events
        try:
            _enter_device(self._device)
            if not copied.query():
                return None
            ns = round(1e6 * begun.elapsed_time(ended))
        except RuntimeError:  # the device has failed, which the caller's thread will learn too
            return None
        record = self._finish(ns, self._words)
        self._ring.given_back = self._ring_end
        return record


class CudaTap(Tap):
    def __init__(self, session: Session, recorder: Recorder) -> None:
        super().__init__(session, recorder)
        self._device = session.torch_device
        with torch.inference_mode(False):
            self._totals_on_device = torch.as_tensor(_Mapped(session.waited_ns), device=self._device)
        self._ring = _Ring(session.options.trace_queue_bytes // 4)
        # CUDA loads a kernel at its first use, which may wait for the device. It must not come behind a call's wait.
        picks = torch.zeros(2, 2, dtype=torch.int64, device=self._device).T
        torch.cat([self._totals_on_device + 0, picks.int().flatten(), picks.flatten().int()])

    def _observe(self, call: str, body: Callable, args: tuple, is_async: bool, start: int) -> Any:
        """Runs on the call's stream, so a copy sees the ids and the totals as the call's kernels do."""
        self._waited = self._totals()  # so that a failure shows the waits since the last call began
        if call not in NOTES:
            return super()._observe(call, body, args, is_async, start)
        is_captured = torch.cuda.is_current_stream_capturing()
        if not is_captured:
            before = self._totals_on_device + 0  # a kernel: a plain copy from host memory need not wait its turn
            begun = _event(is_timed=True)
        result = body(*args)
        try:
            ended = None if is_captured else _event(is_timed=True)
            key, more, ids, num_experts = NOTES[call](self, args, result)
            host_ns, start = monotonic_ns() - start, start - self._origin_ns
            if is_captured:
                self._put(
                    members({**calls.fields_of(key), "start_ns": start, "ns": host_ns, "outcome": "captured"}) + more
                )
                return result
            template = self._templates[is_async].get(key) or self._new_template(key, is_async)
            sizes = len(self._waited), 0 if ids is None else num_experts
            finish = functools.partial(_finish, template, start, b'%b,"host_ns":%d' % (more, host_ns), *sizes)
            parts = [before, self._totals_on_device + 0, *([] if ids is None else [ids.int().flatten()])]
            self._queue(torch.cat(parts), [begun, ended], finish)
        except Exception as error:
            self._recorder.writer.drop(f"{call}: {error!r}")
        return result

    def _queue(self, words: torch.Tensor, events: list[Any], finish: Callable[..., bytes]) -> None:
        taken = self._ring.taken
        if (landed := self._ring.fill(words)) is None:
            self._recorder.writer.drop("queue full")
        elif not self._put(_Queued(self._ring, landed, [*events, _event(is_timed=False)], self._device, finish)):
            self._ring.taken = taken  # the next copy follows this one on the device


def _event(is_timed: bool) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=is_timed)
    event.record()
    return event


def _finish(
    template: bytes, start: int, more: bytes, num_ranks: int, num_experts: int, ns: int, words: np.ndarray
) -> bytes:
    before, after = np.frombuffer(words[: 4 * num_ranks].tobytes(), np.int64).reshape(2, num_ranks)
    if num_experts:
        more += b',"ids":"%b"' % pack_unchecked_ids(words[4 * num_ranks :], num_experts)
    return template % (start, ns, *(after - before).tolist(), more)


def _enter_device(device: torch.device) -> None:
    """By default, asking about an event spoils a graph that any other thread is capturing."""
    if not getattr(_local, "has_entered", False):
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
        torch.cuda.set_device(device)
        _local.has_entered = True
