"""Runs one token through a few of a transformers model's experts, on the CPU.

The experts' own forward sorts, masks and unsorts every pick, including the other ranks'. For one token that takes a
third as long again as the products, and on the CPU it costs nothing to read the picks and run just those.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

_PLAIN_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False, "has_post_expert_norm": False}


def is_plain(experts: torch.nn.Module) -> bool:
    """Whether an expert is a product, a gate and a product."""
    return all(getattr(experts, name, None) is value for name, value in _PLAIN_LAYOUT.items())


def can_run(experts: Any, x: Tensor) -> bool:
    """For plain experts. False if they are quantised, or if the user has chosen their implementation."""
    weight = experts.gate_up_proj
    is_ordinary = type(weight) is Tensor and weight.dtype == x.dtype
    return x.is_cpu and x.shape[0] == 1 and is_ordinary and experts.config._experts_implementation == "auto"


def run(experts: Any, mine: range, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
    """The weighted sum [1, H] over the picks that are in `mine`, the ids of this rank's experts."""
    picks = zip(topk_idx.tolist()[0], topk_weights.tolist()[0], strict=True)
    weights = [(expert - mine.start, weight) for expert, weight in picks if expert in mine]
    if not weights:
        return torch.zeros_like(x)
    gate_up, down = experts.gate_up_proj, experts.down_proj
    gated = experts._apply_gate(torch.cat([linear(x, gate_up[expert]) for expert, _ in weights]))
    rows = torch.cat([linear(row, down[expert]) for row, (expert, _) in zip(gated.split(1), weights, strict=True)])
    return torch.tensor([[weight for _, weight in weights]], dtype=torch.float32, device="cpu") @ rows.float()
