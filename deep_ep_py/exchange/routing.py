"""Counting where tokens go, for callers that ask before they dispatch."""

import torch
from torch import Tensor

from deep_ep_py.exchange import faults
from deep_ep_py.exchange.checks import check_ids
from deep_ep_py.kernels.interface import Fault


def count_routing(
    topk_idx: Tensor, num_experts: int, num_ranks: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns tokens per rank (int32 [R]), tokens per expert (int32 [E]), and which ranks get each token (bool [T, R]).

    A token counts once for an expert that it picks twice. On a GPU, a bad id is left for the dispatch to report.
    """
    _, num_experts = check_ids(topk_idx, "num_tokens", num_experts, device)
    ids = topk_idx.long()
    if device.type == "cpu" and (is_bad := (ids < -1) | (ids >= num_experts)).any():
        token, pick = is_bad.nonzero()[0].tolist()
        raise faults.refusal(Fault.BAD_ID, (token, int(ids[token, pick]), num_experts))

    # Ids move up by one, which leaves column 0 to picks of no expert.
    ids = (ids + 1).masked_fill_((ids < 0) | (ids >= num_experts), 0).sort(dim=1).values
    ids[:, 1:].masked_fill_(ids[:, 1:] == ids[:, :-1], 0)
    ones = torch.ones(1, dtype=torch.int32, device=device).expand(ids.numel())
    per_expert = ones.new_zeros(num_experts + 1).scatter_add_(0, ids.flatten(), ones)[1:]

    each, extra = divmod(num_experts, num_ranks)
    ranks = torch.arange(num_ranks, device=device)
    owners = torch.bucketize(ids, ranks * each + ranks.clamp(max=extra))
    in_rank = torch.zeros(len(ids), num_ranks + 1, dtype=torch.bool, device=device).scatter_(1, owners, True)[:, 1:]
    return in_rank.sum(0, dtype=torch.int32), per_expert.clone(), in_rank.contiguous()
