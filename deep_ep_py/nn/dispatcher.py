"""Differentiable dispatch and combine. T tokens, H hidden size, K picks, L experts on this rank, N rows received."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from deep_ep_py import layout
from deep_ep_py.exchange.checks import ID_DTYPES, check_int, check_tensor
from deep_ep_py.nn import eager
from deep_ep_py.nn.channel import Channel
from deep_ep_py.options import Options


class Handle(NamedTuple):
    """What a combine needs to undo a dispatch."""

    anchor: Tensor
    route: list[Tensor]
    num_tokens: int


class Dispatched(NamedTuple):
    x: Tensor
    """[N, H]: a row for each (token, expert), sorted by (expert, source rank, token)."""
    weights: Tensor
    """[N]: each row's routing weight, in the dtype that was sent. A token that picks an expert twice has the sum."""
    counts: Tensor
    """int64 [L], on the CPU: each local expert's number of rows."""
    handle: Handle


class Dispatcher:
    """Moves tokens to their experts and back, and their gradients the other way. One serves all of a model's layers.

        rows, weights, counts, handle = dispatcher.dispatch(x, topk_idx, topk_weights, num_experts)
        rows = torch.cat([expert(part) for expert, part in zip(experts, rows.split(counts.tolist()))])
        y = dispatcher.combine(rows * weights[:, None], handle)

    Every rank makes the same calls in the same order, also in backward. The first dispatch builds the buffer, on its
    tokens' device, and any number of tokens fits. `group` defaults to all ranks.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, *, options: Options | None = None) -> None:
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group is {group!r}, but must be a process group that has this rank. "
                "Call torch.distributed.init_process_group first."
            )
        self.rank, self.num_ranks = group.rank(), group.size()
        self.channel = Channel(group, options)

    def local_experts(self, num_experts: int) -> range:
        """The ids of this rank's experts."""
        return layout.experts_of(
            self.rank, self.num_ranks, check_int("num_experts", num_experts, 1, layout.MAX_EXPERTS)
        )

    def dispatch(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, num_experts: int) -> Dispatched:
        """Sends `x` [T, H] and `topk_weights` [T, K] to the experts in `topk_idx` [T, K], where -1 is no expert."""
        if not isinstance(x, Tensor):
            raise TypeError(f"x is a {type(x).__name__}, but must be a tensor.")
        check_tensor("x", x, x.device, layout.FLOAT_DTYPES, ("num_tokens", "hidden"))
        check_tensor("topk_idx", topk_idx, x.device, ID_DTYPES, ("num_tokens", "num_topk"))
        check_tensor("topk_weights", topk_weights, x.device, layout.FLOAT_DTYPES, ("num_tokens", "num_topk"))
        rows, weights, counts, anchor, *route = eager.dispatch(
            self.channel, x, topk_idx, topk_weights.float(), num_experts, len(self.local_experts(num_experts))
        )
        return Dispatched(rows, weights.to(topk_weights.dtype), counts, Handle(anchor, route, x.shape[0]))

    def combine(self, x: Tensor, handle: Handle) -> Tensor:
        """Returns the rows `x` [N, any width] to their tokens and sums them. The caller has applied the weights."""
        if not isinstance(handle, Handle):
            raise TypeError(f"handle is a {type(handle).__name__}, but must be the handle that dispatch returned.")
        return eager.combine(self.channel, x, *handle)

    def destroy(self) -> None:
        """Frees the buffer, which also happens when the last reference goes. The next dispatch builds another."""
        self.channel.destroy()
