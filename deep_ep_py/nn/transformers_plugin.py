"""Brings the experts of a transformers model their tokens."""

import weakref
from typing import ClassVar, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

from deep_ep_py import layout
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.nn.dispatcher import Dispatcher
from deep_ep_py.nn.low_latency import LowLatencyCalls
from deep_ep_py.nn.shared_batch import JoinShares, TakeShare, share_of
from deep_ep_py.options import Options

_MAX_SMALL_SHARE = 32  # tokens. Past this the low-latency calls, which return a row per pick, gain nothing


class _Buffers:
    """What the layers of one model have in common. Each buffer is built when it is first used."""

    def __init__(self, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh, shares_batch: bool, options: Options | None) -> None:
        self.mesh = ep_mesh  # held, so that its id is not reused
        experts, sharers = ep_mesh.get_group(), tp_mesh.get_group()
        self.experts, self.fast_experts = Dispatcher(experts, options=options), LowLatencyCalls(experts, options)
        self.sharers = self.experts if shares_batch else Dispatcher(sharers, options=options)
        self.fast_sharers = self.fast_experts if shares_batch else LowLatencyCalls(sharers, options)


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
        self._num_sharers = tp_mesh.size()

    def __call__(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        buffers, num_tokens = self._buffers, x.shape[0]
        max_share = self._low_latency_limit(num_tokens)
        if self._num_sharers == 1:
            return self._route(x, topk_idx, topk_weights, max_share)
        topk_idx = share_of(topk_idx, buffers.sharers)
        if max_share:
            y = self._route(share_of(x, buffers.sharers), topk_idx, share_of(topk_weights, buffers.sharers), max_share)
            return buffers.fast_sharers.gather(y, num_tokens, max_share)
        x, topk_weights = TakeShare.apply(x, buffers.sharers), TakeShare.apply(topk_weights, buffers.sharers)
        return JoinShares.apply(self._route(x, topk_idx, topk_weights, 0), buffers.sharers, num_tokens)

    def _low_latency_limit(self, num_tokens: int) -> int:
        """The most tokens that a rank sends, or 0 for the high-throughput calls. All ranks get the same answer."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return 0
        if self.shares_batch:
            max_share = layout.ceil_div(num_tokens, self._num_sharers)
            return max_share if max_share <= _MAX_SMALL_SHARE else 0
        if self.max_inference_tokens is None:
            return 0
        if num_tokens > self.max_inference_tokens:
            raise ValueError(
                f"The batch has {num_tokens} tokens, but max_inference_tokens is {self.max_inference_tokens}. "
                "Raise it in register_with_transformers on every rank, or leave it out."
            )
        return layout.ceil_div(self.max_inference_tokens, self._num_sharers)

    def _route(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, max_share: int) -> Tensor:
        if max_share:
            calls = self._buffers.fast_experts
            return calls.run_experts(self._run_unweighted, x, topk_idx, topk_weights, self._num_experts, max_share)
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

    def _run_unweighted(self, rows: Tensor, experts: Tensor) -> Tensor:
        return self.experts_forward(rows, experts, rows.new_ones(experts.shape))


def register(name: str, max_inference_tokens: int | None, options: Options | None) -> None:
    if max_inference_tokens is not None:
        max_inference_tokens = check_int("max_inference_tokens", max_inference_tokens, 1, layout.MAX_ROWS)
    settings = {"max_inference_tokens": max_inference_tokens, "options": options}
    EPImplementationInterface.register(name, type(DeepEP.__name__, (DeepEP,), settings))
