"""Ranks that hold the same batch each send a share of it, so that no expert computes a token twice.

Such ranks also compute the same loss. So the gradient of a share is a share of the gradient, and the gradient of the
whole is the shares' gradients put together.
"""

from typing import Any

import torch
from torch import Tensor

from deep_ep_py.nn import ops
from deep_ep_py.nn.dispatcher import Dispatcher


def share_of(whole: Tensor, sharers: Dispatcher) -> Tensor:
    """This rank's rows. Shares differ by at most one row."""
    num_ranks, num_tokens = sharers.num_ranks, whole.shape[0]
    start, end = ((rank * num_tokens + num_ranks - 1) // num_ranks for rank in (sharers.rank, sharers.rank + 1))
    return whole[start:end]


def _gather(share: Tensor, sharers: Dispatcher, num_tokens: int) -> Tensor:
    return ops.gather(sharers.channel, share, num_tokens, sharers.num_ranks)


class TakeShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, sharers: Dispatcher) -> Tensor:
        ctx.sharers, ctx.num_tokens = sharers, whole.shape[0]
        return share_of(whole, sharers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gather(grad, ctx.sharers, ctx.num_tokens), None


class JoinShares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, sharers: Dispatcher, num_tokens: int) -> Tensor:
        ctx.sharers = sharers
        return _gather(share, sharers, num_tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return share_of(grad, ctx.sharers), None, None
