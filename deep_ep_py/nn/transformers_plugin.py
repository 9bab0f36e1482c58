"""Brings the experts of a transformers model their tokens."""

import functools
import weakref
from typing import ClassVar, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

from deep_ep_py import layout
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.nn import one_token
from deep_ep_py.nn.dispatcher import Dispatcher
from deep_ep_py.nn.low_latency import LowLatencyCalls
from deep_ep_py.nn.shared_batch import JoinShares, TakeShare, share_of
from deep_ep_py.options import Options

_MAX_SUMMED_ROWS = 512  # tokens times ranks. Each rank receives that many rows, so large batches are sent in shares


class _Buffers:
    """What the layers of one model have in common. Each buffer is built when it is first used."""

    def __init__(self, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh, shares_batch: bool, options: Options | None) -> None:
        self.mesh = ep_mesh  # held, so that its id is not reused
        self.low_latency = LowLatencyCalls(ep_mesh.get_group(), options)
        self.experts = Dispatcher(ep_mesh.get_group(), options=options)
        self.sharers = self.experts if shares_batch else Dispatcher(tp_mesh.get_group(), options=options)


class DeepEP(EPImplementation):
    max_inference_tokens: ClassVar[int | None] = None
    options: ClassVar[Options | None] = None
    # transformers gives a layer nothing of its model but the meshes. The key is the model's own mesh object and not
    # the group, as ranks may collect an earlier model at different times, and must agree on whether to build anew.
    _buffers_by_mesh: ClassVar[weakref.WeakValueDictionary[int, _Buffers]] = weakref.WeakValueDictionary()

    def __init__(self, experts: torch.nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        unbuilt = _Buffers(ep_mesh, tp_mesh, self.shares_batch, self.options)
        self._buffers = self._buffers_by_mesh.setdefault(id(ep_mesh), unbuilt)
        self._num_experts = cast(int, self.num_local_experts) * ep_mesh.size()
        self._mine = self._buffers.experts.local_experts(self._num_experts)
        self._local_ids: Tensor | None = None
        self._experts, self._is_plain = experts, one_token.is_plain(experts)

    def __call__(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        """Which way the tokens go follows only from what all ranks have in common."""
        sharers, num_tokens = self._buffers.sharers, x.shape[0]
        route = self._route_any_size
        if not torch.is_grad_enabled() and not torch.compiler.is_compiling():
            if self.shares_batch and 0 < num_tokens <= (max_summed := _MAX_SUMMED_ROWS // sharers.num_ranks):
                # Every rank has the tokens already, so only the results move, and ranks wait for each other once.
                partial = self._run_own_experts(x, topk_idx, topk_weights)
                return self._buffers.low_latency.sum_over_ranks(partial.to(x.dtype), max_summed)
            if not self.shares_batch and self.max_inference_tokens is not None:
                max_share = _max_share(num_tokens, self.max_inference_tokens, sharers.num_ranks)
                route = functools.partial(self._route_small, max_share)
        if sharers.num_ranks == 1:
            return route(x, topk_idx, topk_weights)
        y = route(TakeShare.apply(x, sharers), share_of(topk_idx, sharers), TakeShare.apply(topk_weights, sharers))
        return JoinShares.apply(y, sharers, num_tokens)

    def _run_own_experts(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        mine = self._mine
        if self._is_plain and one_token.can_run(self._experts, x):
            return one_token.run(self._experts, mine, x, topk_idx, topk_weights)
        if self._local_ids is None or self._local_ids.device != x.device:
            # transformers' experts skip the id that is one past their last, if its weight is 0.
            ids = [expert - mine.start if expert in mine else len(mine) for expert in range(self._num_experts)]
            self._local_ids = torch.tensor(ids, device=x.device)
        local_idx = self._local_ids[topk_idx]
        return self.experts_forward(x, local_idx, topk_weights.masked_fill(local_idx == len(mine), 0))

    def _route_small(self, max_tokens: int, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        def run_unweighted(rows: Tensor, experts: Tensor) -> Tensor:
            return self.experts_forward(rows, experts, rows.new_ones(experts.shape))

        calls = self._buffers.low_latency
        return calls.run_experts(run_unweighted, x, topk_idx, topk_weights, self._num_experts, max_tokens)

    def _route_any_size(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        rows, weights, counts, handle = self._buffers.experts.dispatch(x, topk_idx, topk_weights, self._num_experts)
        num_rows = rows.shape[0]
        inputs = rows, torch.repeat_interleave(counts.to(x.device), output_size=num_rows)[:, None], weights[:, None]
        if torch.compiler.is_compiling() or not num_rows:
            # Experts may fail on no rows, and must run all the same: FSDP waits for every rank's gradients.
            rows = self.experts_forward(*(torch.cat([each, each.new_zeros(1, each.shape[1])]) for each in inputs))
            rows = rows[:num_rows]
        else:
            rows = self.experts_forward(*inputs)
        return self._buffers.experts.combine(rows.to(x.dtype), handle)


def _max_share(num_tokens: int, max_tokens: int, num_sharers: int) -> int:
    if num_tokens > max_tokens:
        raise ValueError(
            f"The batch has {num_tokens} tokens, but max_inference_tokens is {max_tokens}. "
            "Raise it in register_with_transformers on every rank, or leave it out."
        )
    return layout.ceil_div(max_tokens, num_sharers)


def register(name: str, max_inference_tokens: int | None, options: Options | None) -> None:
    if max_inference_tokens is not None:
        max_inference_tokens = check_int("max_inference_tokens", max_inference_tokens, 1, layout.MAX_ROWS)
    settings = {"max_inference_tokens": max_inference_tokens, "options": options}
    EPImplementationInterface.register(name, type(DeepEP.__name__, (DeepEP,), settings))
