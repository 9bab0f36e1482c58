"""The ops of `ops.py` without torch's dispatcher, which costs several times as much as a small call itself.

Compilers, selective checkpointing and tensor subclasses need to see ops, so they get those.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deep_ep_py.nn import ops
from deep_ep_py.nn.channel import Channel


def dispatch(channel: Channel, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, *sizes: int) -> list[Tensor]:
    run = _Dispatch.apply if _is_unobserved(x, topk_idx, topk_weights) else ops.dispatch
    return run(channel, x, topk_idx, topk_weights, *sizes)


def combine(channel: Channel, rows: Tensor, anchor: Tensor, route: list[Tensor], num_tokens: int) -> Tensor:
    if _is_unobserved(rows, anchor):
        return _Combine.apply(channel, rows, anchor, *route)
    return ops.combine(channel, rows, anchor, route, num_tokens)


def _is_unobserved(*tensors: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and not torch._C._len_torch_dispatch_stack()
        and all(type(tensor) is Tensor for tensor in tensors)
    )


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, channel: Channel, *args: Any) -> tuple[Tensor, ...]:
        outputs = ops.run_dispatch(channel, *args)
        ctx.channel = channel
        ctx.set_materialize_grads(False)  # or it would make zeros for the route too
        ctx.gradients_like = [(each.shape, each.dtype, each.device) for each in outputs[:2]]
        ctx.save_for_backward(*outputs[4:])
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple:
        grad_rows, grad_weights = (
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grads, ctx.gradients_like, strict=False)
        )
        grad_x, grad_topk_weights = ctx.channel.combine(grad_rows, grad_weights, ctx.saved_tensors)
        return None, grad_x, None, grad_topk_weights, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, channel: Channel, rows: Tensor, anchor: Tensor, *route: Tensor) -> Tensor:
        ctx.channel = channel
        ctx.save_for_backward(*route)
        return channel.combine(rows, None, route)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        route = ctx.saved_tensors
        return None, ctx.channel.repeat(grad, route), grad.new_empty(0), *(None for _ in route)
