"""One of a layer's tensors, as bytes that travel by dispatch."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deep_ep_py import layout
from deep_ep_py.exchange.checks import address_of
from deep_ep_py.exchange.high_throughput import DispatchMode
from deep_ep_py.exchange.session import Session
from deep_ep_py.experts.agreement import dispatch_lane
from deep_ep_py.experts.schedule import MOST_TARGETS, Send
from deep_ep_py.kernels.pages import PageKernels, Runs

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # torch cannot copy every dtype
_MOST_ROW_BYTES = 64 << 10
_SMALL_BYTES = 256 << 10  # below this, a dispatch for each expert would cost more than its bytes


class Weight:
    """A tensor [slots, ...]. A slot's bytes are sent as `num_rows` tokens, straight from the tensor if they divide."""

    def __init__(self, name: str, tensor: Any, num_slots: int, session: Session) -> None:
        self._session = session
        self.stored = as_integers(name, tensor)
        if tensor.device != session.torch_device:
            raise ValueError(f"{name} is on {tensor.device}, but the buffer is on {session.torch_device}.")
        if tensor.shape[:1] != (num_slots,):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but must start with this rank's {num_slots} slots."
            )
        if tensor.numel() and any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise ValueError(f"{name} has strides {tensor.stride()}, so its elements overlap. It is written in place.")
        self.dtype, self.shape = tensor.dtype, tuple(tensor.shape[1:])
        self.num_bytes = math.prod(self.shape) * tensor.itemsize
        self.is_small = self.num_bytes < _SMALL_BYTES
        self._num_rows, self._row_bytes = _divide(max(1, self.num_bytes), _most_row_bytes(dispatch_lane(session)))

    def stage(self, slot: int) -> Tensor:
        return self._session.device.empty(self.shape, self.stored.dtype).copy_(self.stored[slot])

    def exchange(self, waves: Sequence[Sequence[Send]]) -> Iterator[tuple[int, Tensor]]:
        """Yields each expert that comes to this rank, with its values. A wave that lacks any yields none."""
        session, dtype, mode = self._session, self.stored.dtype, DispatchMode()
        ids_for = functools.cache(self._ids_for)
        for wave in waves:
            mine = {send.slot: tuple(send.targets) for send in wave if send.source == session.rank}
            slots = range(min(mine, default=0), max(mine, default=-1) + 1)
            ids = ids_for(*(mine.get(slot, ()) for slot in slots))
            rows = session.high_throughput.dispatch(self._rows_of(slots), ids, None, session.num_ranks, mode).x
            assert isinstance(rows, Tensor)
            experts = [send.expert for send in wave if session.rank in send.targets]
            if experts and rows.shape[0] == len(experts) * self._num_rows:
                values = rows.view(len(experts), -1)[:, : self.num_bytes].view(dtype).view(len(experts), *self.shape)
                yield from zip(experts, values.unbind(), strict=True)

    def write(self, sources: Mapping[int, Tensor]) -> None:
        """Fills each slot from its source, which is no slot that is filled."""
        stored = self.stored
        if self.is_small or not stored.is_cpu or not stored.is_contiguous():
            with torch.inference_mode():  # the weights may have been made in it
                for slot, source in sources.items():
                    stored[slot].copy_(source)
        elif sources:
            # The page kernel bypasses the cache. To it, a source is the block whose number is its address.
            runs = Runs._make(np.array([[0], [1], [stored.data_ptr()], [self.num_bytes], [self.num_bytes]]))
            copy, addresses = (
                PageKernels(stored.device, "native").bind(runs),
                [each.data_ptr() for each in sources.values()],
            )
            copy(addresses, list(sources), 0, len(sources) * self.num_bytes, 0, 0, self._session.device.max_workers(0))
            torch.autograd.graph.increment_version(stored)

    def _ids_for(self, *targets_by_slot: tuple[int, ...]) -> Tensor:
        ids = np.full((len(targets_by_slot), self._num_rows, MOST_TARGETS), -1, np.int32)
        for slot, targets in enumerate(targets_by_slot):
            ids[slot, :, : len(targets)] = targets
        return torch.from_numpy(ids.reshape(-1, MOST_TARGETS)).to(self.stored.device)

    def _rows_of(self, slots: range) -> Tensor:
        values, padded_bytes = self.stored[slots.start : slots.stop], self._num_rows * self._row_bytes
        if slots and values.is_contiguous() and padded_bytes == self.num_bytes:
            return values.view(-1).view(torch.uint8).view(-1, self._row_bytes)
        rows = self._session.device.empty((len(slots), padded_bytes), torch.uint8)
        if slots:
            rows[:, self.num_bytes :].zero_()
            rows[:, : self.num_bytes].view(values.dtype).view(values.shape).copy_(values)
        return rows.view(-1, self._row_bytes)


def as_integers(name: str, tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor.")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_complex():
        raise TypeError(f"{name} is a {tensor.layout} tensor of {tensor.dtype}, but must be dense, real and plain.")
    address_of(name, tensor)
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


@functools.lru_cache(maxsize=64)
def _most_row_bytes(lane: layout.LaneLayout) -> int:
    """Rows are short enough for several to fit a round, so that little of a small buffer goes unused."""
    route = layout.RouteFormat.of(0, lane.num_ranks, lane.num_ranks, MOST_TARGETS, layout.Rows.BY_RANK)
    shortest = layout.DispatchFormat.of(route, torch.uint8, layout.ROW_ALIGNMENT)
    room = layout.ROW_ALIGNMENT + (lane.slot_bytes - shortest.slot_bytes(1)) // lane.num_ranks
    if room < layout.ROW_ALIGNMENT:
        raise ValueError("The buffer is too small to move weights. Build it with the bytes that a size hint gives.")
    return max(layout.ROW_ALIGNMENT, min(_MOST_ROW_BYTES, room // 4) // layout.ROW_ALIGNMENT * layout.ROW_ALIGNMENT)


@functools.lru_cache(maxsize=256)
def _divide(num_bytes: int, most_row_bytes: int) -> tuple[int, int]:
    """The number of rows and their size. Where no good size divides `num_bytes`, the last row is padded."""
    fewest = layout.ceil_div(num_bytes, most_row_bytes)
    if fewest == 1:
        return 1, num_bytes
    for row_bytes in range(most_row_bytes, most_row_bytes // 16, -layout.ROW_ALIGNMENT):
        if not num_bytes % row_bytes:
            return num_bytes // row_bytes, row_bytes
    return fewest, layout.align(layout.ceil_div(num_bytes, fewest), layout.ROW_ALIGNMENT)
