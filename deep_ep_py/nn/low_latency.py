"""The low-latency calls for a model's layers, on a buffer that sizes itself. They have no gradients."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_py.buffer import Buffer
from deep_ep_py.options import Options

Experts = Callable[[Tensor, Tensor], Tensor]
"""Takes rows [N, H] and their local experts (int64 [N, 1]), and returns the experts' outputs [N, H]."""


class LowLatencyCalls:
    """`max_tokens` is the limit on a rank's tokens in one call. It must be the same on all ranks, but may vary."""

    def __init__(self, group: dist.ProcessGroup, options: Options | None) -> None:
        self._group, self._options, self._num_ranks = group, options, group.size()
        self._buffer: Buffer | None = None
        self._kinds: set[tuple] = set()  # of the calls that are known to fit

    def run_experts(
        self, experts: Experts, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, num_experts: int, max_tokens: int
    ) -> Tensor:
        """Returns the weighted sum of each token's experts' outputs."""
        buffer = self._buffer_for(x, max_tokens, num_experts, topk_idx.shape[1])
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, topk_idx, max_tokens, num_experts, use_fp8=False)
        # Most rows are padding. Reading the counts costs a GPU a wait, but spares the experts those rows.
        room, flat = rows.shape[1], rows.flatten(0, 1)
        if used := [expert * room + row for expert, count in enumerate(counts.tolist()) for row in range(count)]:
            index = torch.tensor(used, device=x.device)
            flat.index_copy_(0, index, experts(flat.index_select(0, index), index[:, None] // room).to(x.dtype))
        return buffer.low_latency_combine(rows, topk_idx, topk_weights.float(), handle)[0]

    def sum_over_ranks(self, x: Tensor, max_tokens: int) -> Tensor:
        """The sum of the ranks' `x` [T, H], the same on each: every rank stands in as an expert that all pick."""
        num_ranks, num_tokens = self._num_ranks, x.shape[0]
        buffer = self._buffer_for(x, max_tokens, num_ranks, num_ranks)
        ranks = torch.arange(num_ranks, device=x.device).expand(num_tokens, -1)
        rows = buffer.low_latency_dispatch(x, ranks, num_tokens, num_ranks, use_fp8=False)[0]
        return rows.view(num_ranks, num_tokens, -1).sum(0)

    def _buffer_for(self, x: Tensor, max_tokens: int, num_experts: int, num_topk: int) -> Buffer:
        """Ranks agree on all that decides the size, so they all rebuild at the same call."""
        buffer, kind = self._buffer, (x.device, x.dtype, x.shape[1], max_tokens, num_experts, num_topk)
        if buffer is not None and kind in self._kinds:
            return buffer
        num_bytes = Buffer.get_low_latency_rdma_size_hint(
            max_tokens, x.shape[1], self._num_ranks, num_experts, num_topk=num_topk, dtype=x.dtype
        )
        if buffer is None or buffer.device != x.device or buffer.num_rdma_bytes < num_bytes:
            buffer = self._buffer = Buffer(self._group, 0, num_bytes, True, device=x.device, options=self._options)
            self._kinds.clear()
        self._kinds.add(kind)
        return buffer
