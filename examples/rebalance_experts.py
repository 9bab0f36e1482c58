"""Serves a small mixture-of-experts model with skewed routing, and rebalances its experts without stopping.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/rebalance_experts.py

It decodes the same requests three times: to count the load, while the layers move one after each step, and afterwards.
It exits with 1 unless every output keeps every bit.
"""

import argparse
import sys

import torch
import torch.distributed as dist

from deep_ep_py import Buffer
from deep_ep_py.experts import rebalance_experts

NUM_LAYERS, NUM_EXPERTS, NUM_TOPK, HIDDEN, BATCH, NUM_STEPS = 4, 16, 2, 64, 16, 8


class Layer:
    """Each expert is an int8 matrix with a scale for each output. A rank keeps those of its own slots."""

    def __init__(self, buffer, slots):
        self.buffer, self.placement = buffer, buffer.place_experts(slots, NUM_EXPERTS)
        self.router = torch.randn(HIDDEN, NUM_EXPERTS).to(buffer.device) / HIDDEN**0.5
        self.bias = (torch.randn(NUM_EXPERTS) / 2 + torch.linspace(2, 0, NUM_EXPERTS)).to(buffer.device)
        mine = list(self.placement.local_experts)
        self.matrices = torch.randint(-127, 128, (NUM_EXPERTS, HIDDEN, HIDDEN), dtype=torch.int8)[mine].to(
            buffer.device
        )
        self.scales = (torch.rand(NUM_EXPERTS, HIDDEN) / 300)[mine].to(buffer.device)
        self.counts = torch.zeros(len(mine), dtype=torch.int32, device=buffer.device)

    def __call__(self, x):
        x = torch.nn.functional.rms_norm(x, (HIDDEN,))
        scores, ids = (x.float() @ self.router + self.bias).topk(NUM_TOPK)
        rows, counts, handle, _, _ = self.buffer.low_latency_dispatch(
            x, ids, BATCH, NUM_EXPERTS, self.counts, use_fp8=False, placement=self.placement
        )
        for slot, count in enumerate(counts.tolist()):
            # Not a matrix product, whose rounding may depend on how many rows a replica gets.
            sums = (rows[slot, :count, None].float() * self.matrices[slot]).sum(2)
            rows[slot, :count] = (sums * self.scales[slot]).tanh()
        return x + self.buffer.low_latency_combine(rows, ids, scores.softmax(1), handle)[0]


def decode(layers, x, after_step=lambda step: None):
    for layer in layers:
        layer.counts.zero_()
    outputs = []
    for step in range(NUM_STEPS):
        for layer in layers:
            x = layer(x)
        outputs.append(x)
        after_step(step)
    return torch.stack(outputs)


def print_load(title, layers):
    mine, everyone = [int(layer.counts.sum()) for layer in layers], [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    loads = torch.tensor(everyone).T
    if dist.get_rank() == 0:
        excess = loads.amax(1).sum() / loads.double().mean(1).sum() - 1
        print(f"{title}: the heaviest ranks have {excess:.0%} more tokens than the mean")
        for number, load in enumerate(loads.tolist()):
            print(f"  layer {number}: {load}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--forget-scales", action="store_true", help="leave the scales behind, to see the check fail")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank, num_ranks = dist.get_rank(), dist.get_world_size()
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    num_slots = (NUM_EXPERTS // num_ranks + 1) * num_ranks
    num_bytes = Buffer.get_low_latency_rdma_size_hint(BATCH, HIDDEN, num_ranks, num_slots)

    with Buffer(dist.group.WORLD, num_rdma_bytes=num_bytes, low_latency_mode=True) as buffer:
        torch.manual_seed(0)  # every rank draws the same model
        layers = [Layer(buffer, torch.arange(num_slots) * NUM_EXPERTS // num_slots) for _ in range(NUM_LAYERS)]
        requests = torch.randn(num_ranks, BATCH, HIDDEN, dtype=torch.bfloat16)[rank].to(buffer.device)
        before = decode(layers, requests)
        print_load("Before", layers)

        load = torch.stack([buffer.gather_expert_load(layer.placement, layer.counts) for layer in layers])
        current = torch.stack([layer.placement.slots for layer in layers])
        plan = rebalance_experts(load, num_slots, 1, 1, num_ranks, current=current)

        def move_a_layer(step):
            if step < NUM_LAYERS:
                layer = layers[step]
                weights = [layer.matrices] if args.forget_scales else [layer.matrices, layer.scales]
                moved = buffer.exchange_experts(layer.placement, plan.slots[step], weights)
                if rank == 0:
                    print(
                        f"After step {step}, layer {step} moved {moved.num_experts} experts, {moved.num_bytes:,} bytes"
                    )

        during, after = decode(layers, requests, move_a_layer), decode(layers, requests)
        print_load("After", layers)

    num_changed = ((during != before) | (after != before)).sum().cpu()
    dist.all_reduce(num_changed)
    dist.barrier()  # gloo's threads abort the process if they still hold a tensor when Python exits
    dist.destroy_process_group()
    if rank == 0:
        if num_changed:
            sys.exit(f"{num_changed} output values changed.")
        print("The outputs are the same, bit for bit.")


if __name__ == "__main__":
    main()
