"""Repeats and checks the placing and moving of experts."""

import torch
from torch import Tensor

from deep_ep_py.exchange.checks import check_int
from deep_ep_py.layout import MAX_BUFFER_BYTES
from deep_ep_py.trace.replay.turn import Turn


def place(turn: Turn) -> None:
    turn.run(turn.buffer.place_experts, turn.fields["slots"], turn.fields["num_experts"])


def exchange(turn: Turn) -> None:
    """Each tensor of a layer is stood in for by bytes, which differ from expert to expert."""
    fields, stage = turn.fields, turn.stage
    old, new, num_experts = fields["old"], fields["new"], fields["num_experts"]
    if len({expert for slots in old for expert in slots} - {-1}) < num_experts:
        stage.left_out["exchange_experts after experts were lost"] += turn.is_own
        return
    placement = turn.buffer.place_experts(old, num_experts)
    sizes = [check_int("tensor_bytes", size, 0, MAX_BUFFER_BYTES) for size in fields["tensor_bytes"]]
    stage.check_memory(sum(sizes) * sum(map(len, old)))
    generator = torch.Generator().manual_seed(turn.seed)
    patterns = [torch.randint(256, (size,), dtype=torch.uint8, generator=generator).to(stage.device) for size in sizes]
    weights = [pattern.new_empty(len(old[stage.rank]), len(pattern)) for pattern in patterns]
    for weight, pattern in zip(weights, patterns, strict=True):
        for slot, expert in enumerate(old[stage.rank]):
            weight[slot] = _values(pattern, expert)
    turn.run(turn.buffer.exchange_experts, placement, new, weights)

    def check() -> dict[str, bool]:
        slots = [(slot, expert) for slot, expert in enumerate(new[stage.rank]) if expert >= 0]
        pairs = zip(weights, patterns, strict=True)
        return {
            "placement": list(map(list, placement.by_rank)) == new,
            "weights": all(
                each[slot].equal(_values(pattern, expert)) for each, pattern in pairs for slot, expert in slots
            ),
        }

    turn.then_check(check)


def _values(pattern: Tensor, expert: int) -> Tensor:
    values = pattern + expert % 251
    values[::2] += expert // 251 % 251
    return values
