"""Counting where tokens go, for callers that ask before they dispatch. Nothing is sent."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from deep_ep_py.devices.interface import Device
from deep_ep_py.exchange.checks import address_of, check_ids
from deep_ep_py.exchange.watch import Watch
from deep_ep_py.kernels.interface import CountArgs, Kernels
from deep_ep_py.layout import RouteFormat, Rows


class RoutingCounter:
    def __init__(self, rank: int, host_of: list[int], kernels: Kernels, device: Device, watch: Watch) -> None:
        self._num_ranks = num_ranks = len(host_of)
        self._device, self._watch, self._is_on_host = device, watch, None
        if max(host_of):
            self._is_on_host = torch.nn.functional.one_hot(torch.tensor(host_of, device=device.device)).float()

        @functools.lru_cache(maxsize=64)
        def step(num_experts: int, num_topk: int) -> Callable[[CountArgs], int]:
            return kernels.count_step(RouteFormat.of(rank, num_ranks, num_experts, num_topk, Rows.BY_RANK))

        self._step = step

    def count(self, topk_idx: Tensor, num_experts: int) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Returns tokens per rank (int32 [R]), per host if there are several, per expert (int32 [E]), and each token's
        ranks (bool [T, R]).
        """
        device = self._device
        num_topk, num_experts = check_ids(topk_idx, "num_tokens", num_experts, device.device)
        topk_idx, num_tokens = topk_idx.contiguous(), topk_idx.shape[0]
        outputs = (
            device.empty((self._num_ranks,), torch.int32),
            device.empty((num_experts,), torch.int32),
            device.empty((num_tokens, self._num_ranks), torch.bool),
        )
        addresses = (output.data_ptr() for output in outputs)
        args = CountArgs(num_tokens, address_of("topk_idx", topk_idx), topk_idx.itemsize, *addresses)
        if self._step(num_experts, num_topk)(args):
            self._watch.raise_reported()
        per_rank, per_expert, in_rank = outputs
        if self._is_on_host is None:
            return per_rank, None, per_expert, in_rank
        return per_rank, (in_rank.float() @ self._is_on_host > 0).sum(0, dtype=torch.int32), per_expert, in_rank
