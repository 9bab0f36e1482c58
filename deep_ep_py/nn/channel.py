"""A buffer that sizes itself, and whose handles are plain tensors.

Only tensors and numbers can pass between custom ops. As tensors, handles are also saved, recomputed, offloaded and
freed by autograd like any other activation, and no table has to remember them.
"""

import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.opaque_object import register_opaque_type
from torch._opaque_base import OpaqueBase

from deep_ep_py.elastic import ElasticBuffer, EPHandle
from deep_ep_py.exchange.high_throughput import Room, Route
from deep_ep_py.layout import RouteFormat, Rows, ceil_div
from deep_ep_py.options import Options

NUM_SIZES = 3 + len(Room._fields)
_route_format = functools.lru_cache(maxsize=64)(RouteFormat.of)


def as_tensor(numbers: list[int]) -> Tensor:
    """int64, on the host. torch.tensor takes several times as long."""
    return torch.from_numpy(np.array(numbers, np.int64))


class Channel(OpaqueBase):
    """A `route` is three tensors: the tables of tokens sent and received, and NUM_SIZES sizes on the host."""

    def __init__(self, group: dist.ProcessGroup, options: Options | None) -> None:
        self._group, self._options = group, options
        self._buffer: ElasticBuffer | None = None
        self._hidden = 0  # in the size hint's unit, which is two bytes
        self._blank: EPHandle | None = None  # a handle of the buffer, without its tables

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # a copy of a model talks to the same ranks

    def dispatch(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, num_experts: int
    ) -> tuple[Tensor, Tensor, list[int], list[Tensor]]:
        """Returns the rows, their weights, each local expert's count, and the route."""
        rows, _, weights, handle, _ = self._buffer_for(x).dispatch(
            x, topk_idx, topk_weights, num_experts=num_experts, do_expand=True
        )
        assert isinstance(rows, Tensor) and weights is not None
        route = handle.route
        if self._blank is None:
            nothing = route.sent.new_empty(0)
            self._blank = handle.with_route(route._replace(sent=nothing, received=nothing))
        sizes = as_tensor([num_experts, topk_idx.shape[1], x.shape[0], *route.room])
        return rows, weights, handle.num_recv_tokens_per_expert_list, [route.sent, route.received.flatten(), sizes]

    def repeat(self, x: Tensor, route: Sequence[Tensor]) -> Tensor:
        buffer, handle = self._restore(route)
        rows = buffer.dispatch(x, handle=handle)[0]
        assert isinstance(rows, Tensor)
        return rows

    def combine(self, rows: Tensor, weights: Tensor | None, route: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        buffer, handle = self._restore(route)
        return buffer.combine(rows, handle, weights)[:2]

    def destroy(self) -> None:
        if self._buffer is not None:
            self._buffer.destroy()
        self._buffer = self._blank = None

    def _buffer_for(self, x: Tensor) -> ElasticBuffer:
        """Ranks agree on a token's width and device, so they all rebuild at the same call."""
        hidden = ceil_div(x.shape[1] * x.itemsize, 2)
        if self._buffer is None or self._buffer.device != x.device or self._hidden < hidden:
            self._buffer = ElasticBuffer(self._group, hidden=hidden, device=x.device, options=self._options)
            self._hidden, self._blank = hidden, None
        return self._buffer

    def _restore(self, route: Sequence[Tensor]) -> tuple[ElasticBuffer, EPHandle]:
        """The tables say nothing of the buffer's size, so a route outlives the buffer that made it."""
        buffer, blank = self._buffer, self._blank
        if buffer is None or blank is None:
            raise ValueError("This dispatcher has no buffer: it was destroyed, or the dispatch was another's.")
        sent, received, sizes = route
        num_experts, num_topk, num_tokens, *room = sizes.tolist()
        route_format = _route_format(buffer.rank, buffer.num_ranks, num_experts, num_topk, Rows.PACKED)
        entries = received.view(-1, route_format.entry_words)
        restored = Route(blank.route.lane, route_format, sent, entries, num_tokens, 1, Room(*room), None)
        return buffer, blank.with_route(restored)


register_opaque_type(Channel, typ="reference")
