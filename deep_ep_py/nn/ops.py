"""Dispatch and combine as custom ops, with their shapes and gradients. Each is the other's transpose.

A dispatch also returns `anchor`, an empty tensor that its combine takes. It joins the two in the autograd graph, so a
rank whose experts ignored their input, as they may with no rows, still makes the calls that the others wait for.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode

from deep_ep_py.nn.channel import NUM_SIZES, Channel, as_tensor


def run_dispatch(
    channel: Channel, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, num_experts: int, num_local_experts: int
) -> list[Tensor]:
    """Returns the rows, their weights, the counts, the anchor and the route's three tensors.

    They are one list because Inductor finds an ordered op's data-dependent sizes only in its first output.
    """
    rows, weights, counts, route = channel.dispatch(x, topk_idx, topk_weights, num_experts)
    return [rows, weights, as_tensor(counts), x.new_empty(0), *route]


dispatch = torch.library.custom_op("deep_ep_py::dispatch", run_dispatch, mutates_args=())


@torch.library.custom_op("deep_ep_py::combine", mutates_args=())
def combine(channel: Channel, rows: Tensor, anchor: Tensor, route: list[Tensor], num_tokens: int) -> Tensor:
    return channel.combine(rows, None, route)[0]


@torch.library.custom_op("deep_ep_py::dispatch_backward", mutates_args=())
def dispatch_backward(
    channel: Channel, grad_rows: Tensor, grad_weights: Tensor, route: list[Tensor], num_tokens: int, num_topk: int
) -> tuple[Tensor, Tensor]:
    grad_x, grad_topk_weights = channel.combine(grad_rows, grad_weights, route)
    assert grad_topk_weights is not None
    return grad_x, grad_topk_weights


@torch.library.custom_op("deep_ep_py::combine_backward", mutates_args=())
def combine_backward(channel: Channel, grad: Tensor, route: list[Tensor], num_rows: int) -> Tensor:
    return channel.repeat(grad, route)


@torch.library.custom_op("deep_ep_py::gather", mutates_args=())
def gather(channel: Channel, x: Tensor, num_tokens: int, num_ranks: int) -> Tensor:
    """The `num_tokens` rows that the ranks' `x` have together: each rank stands in as an expert that all pick."""
    ranks = torch.arange(num_ranks, device=x.device).expand(len(x), -1)
    rows = channel.dispatch(x, ranks, x.new_zeros(ranks.shape, dtype=torch.float32), num_ranks)[0]
    if len(rows) != num_tokens:
        raise ValueError(
            f"This rank's batch has {num_tokens} tokens, but the ranks' shares add up to {len(rows)}. "
            "Give the same batch to the ranks of a tensor-parallel group."
        )
    return rows


@dispatch.register_fake
def _(
    channel: Channel, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, num_experts: int, num_local_experts: int
) -> list[Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    num_rows = new_size()
    return [
        x.new_empty(num_rows, x.shape[1]),
        topk_weights.new_empty(num_rows),
        torch.empty(num_local_experts, dtype=torch.int64, device="cpu"),
        x.new_empty(0),
        x.new_empty(new_size(), dtype=torch.int32),
        x.new_empty(new_size(), dtype=torch.int32),
        torch.empty(NUM_SIZES, dtype=torch.int64, device="cpu"),
    ]


@combine.register_fake
def _(channel: Channel, rows: Tensor, anchor: Tensor, route: list[Tensor], num_tokens: int) -> Tensor:
    return rows.new_empty(num_tokens, rows.shape[1])


@dispatch_backward.register_fake
def _(
    channel: Channel, grad_rows: Tensor, grad_weights: Tensor, route: list[Tensor], num_tokens: int, num_topk: int
) -> tuple[Tensor, Tensor]:
    return grad_rows.new_empty(num_tokens, grad_rows.shape[1]), grad_weights.new_empty(num_tokens, num_topk)


@combine_backward.register_fake
def _(channel: Channel, grad: Tensor, route: list[Tensor], num_rows: int) -> Tensor:
    return grad.new_empty(num_rows, grad.shape[1])


@gather.register_fake
def _(channel: Channel, x: Tensor, num_tokens: int, num_ranks: int) -> Tensor:
    return x.new_empty(num_tokens, x.shape[1])


# Saving the route frees it after backward. It also keeps ranks in step under activation checkpointing, which recomputes
# at the first use of a saved tensor, and only as far as the last one saved.
def _save_dispatch(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.channel, ctx.picks_shape = inputs[0], tuple(inputs[2].shape)
    ctx.save_for_backward(*output[4:])


def _save_combine(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.channel, rows, _, route, _ = inputs
    ctx.num_rows = rows.shape[0]
    ctx.save_for_backward(*route)


def _dispatch_gradients(ctx: Any, grads: list[Tensor]) -> tuple:
    grad_rows, grad_weights, route = grads[0], grads[1], list(ctx.saved_tensors)
    grad_x, grad_topk_weights = dispatch_backward(ctx.channel, grad_rows, grad_weights, route, *ctx.picks_shape)
    return None, grad_x, None, grad_topk_weights, None, None


def _combine_gradients(ctx: Any, grad: Tensor) -> tuple:
    route = list(ctx.saved_tensors)
    return None, combine_backward(ctx.channel, grad, route, ctx.num_rows), grad.new_empty(0), [None] * len(route), None


def _keep_if_compiled(mode: Any, op: Any, types: tuple, args: tuple, keywords: dict) -> Any:
    """The compiler cannot recompute an ordered op, so a checkpoint inside a compiled graph keeps our outputs."""
    policy = mode.policy_fn
    if torch.compiler.is_compiling():
        mode.policy_fn = lambda *_, **__: CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(op, types, args, keywords)
    finally:
        mode.policy_fn = policy


dispatch.register_autograd(_dispatch_gradients, setup_context=_save_dispatch)
combine.register_autograd(_combine_gradients, setup_context=_save_combine)

# Ranks may compile different graphs, for different shapes. None may drop, repeat or reorder a call.
for _op in (dispatch, combine, dispatch_backward, combine_backward, gather):
    _op.register_effect(torch.library.EffectType.ORDERED)
    _op.register_torch_dispatch(_CachingTorchDispatchMode, _keep_if_compiled)
