"""A model, not a measurement: the time that a rank's low-latency messages would take on its network link.

It counts the bytes of our messages for DeepSeek-V3's shape at 128 tokens, with even routing and eight ranks on a host.
"""

import math

import harness
import torch
import workloads

from deep_ep_py import layout

SHAPE, NUM_TOKENS, RANKS_PER_HOST = workloads.SHAPES["deepseek-v3"], 128, 8
BYTES_PER_US = 50_000, 39_000  # a 400 Gb/s link, and the rate that DeepEP reaches on one at 256 ranks


def chance_of_a_pick(num_experts):
    """That a token picks any of `num_experts` given experts."""
    return 1 - math.comb(SHAPE.num_experts - num_experts, SHAPE.num_topk) / math.comb(SHAPE.num_experts, SHAPE.num_topk)


def network_bytes(num_ranks):
    """What one rank sends in an FP8 dispatch, and in a BF16 combine."""
    route = layout.RouteFormat.of(0, num_ranks, SHAPE.num_experts, SHAPE.num_topk, layout.Rows.PADDED)
    dispatch = layout.DispatchFormat.of(route, torch.bfloat16, SHAPE.hidden, cast=layout.Cast.FP8)
    combine = layout.CombineFormat.of(route, torch.bfloat16, SHAPE.hidden)
    num_far, local = num_ranks - RANKS_PER_HOST, SHAPE.num_experts // num_ranks
    heads = NUM_TOKENS * num_far * chance_of_a_pick(local) * dispatch.head_bytes
    bodies = NUM_TOKENS * num_far / RANKS_PER_HOST * chance_of_a_pick(RANKS_PER_HOST * local) * dispatch.body_bytes
    rows = NUM_TOKENS * SHAPE.num_topk * num_far / num_ranks * combine.record_bytes
    lines = num_far * layout.LINE_BYTES
    return heads + bodies + num_far * dispatch.header_bytes + lines, rows + lines


if __name__ == "__main__":
    table = [["Ranks", "Dispatch, MB", "Combine, MB", *(f"us at {rate // 1000} GB/s" for rate in BYTES_PER_US)]]
    for ranks in (16, 64, 256):
        sizes = network_bytes(ranks)
        times = (" + ".join(f"{size / rate:.0f}" for size in sizes) for rate in BYTES_PER_US)
        table.append([str(ranks), *(f"{size / 1e6:.1f}" for size in sizes), *times])
    harness.print_rows(table)
