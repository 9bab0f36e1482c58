"""Trains a small mixture-of-experts network with its experts split over the ranks, each on its share of the batch.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_moe.py

The same network trains beside it in one process. The script exits with 1 unless the two losses stay together.
"""

import argparse
import math
import os
import sys

import torch
import torch.distributed as dist

from deep_ep_py.nn import Dispatcher, MoE

HIDDEN, INTERMEDIATE, NUM_EXPERTS, NUM_TOPK, NUM_LAYERS = 32, 64, 8, 2, 2
BATCH = 256
TOLERANCE = 0.01  # sums round differently, and in time that changes a few tokens' picks


class Network(torch.nn.Module):
    def __init__(self, dispatcher):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(
            MoE(dispatcher, HIDDEN, INTERMEDIATE, NUM_EXPERTS, NUM_TOPK) for _ in range(NUM_LAYERS)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


class Trainer:
    def __init__(self, group, device, is_compiled=False):
        self.group, self.network = group, Network(Dispatcher(group)).to(device)
        self.forward = torch.compile(self.network, fullgraph=True, disable=not is_compiled)
        self.optimizer = torch.optim.SGD(self.network.parameters(), lr=0.01, momentum=0.9)

    def step(self, inputs, targets):
        """Takes the whole batch, trains on this rank's share of it, and returns the whole batch's loss."""
        inputs, targets = (each.tensor_split(self.group.size())[self.group.rank()] for each in (inputs, targets))
        loss = (self.forward(inputs) - targets).square().sum() / BATCH
        self.optimizer.zero_grad()
        loss.backward()
        # The experts' gradients already cover every rank's tokens. Those of replicated parameters do not.
        for layer in self.network.layers:
            dist.all_reduce(layer.router.weight.grad, group=self.group)
        self.optimizer.step()
        dist.all_reduce(loss := loss.detach(), group=self.group)
        return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--compile", action="store_true", help="compile the split network to one graph")
    args = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group()
    split, alone = Trainer(dist.group.WORLD, device, args.compile), Trainer(dist.new_subgroups(1)[0], device)

    data = torch.Generator().manual_seed(1)
    for step in range(args.steps):
        inputs = torch.randn(BATCH, HIDDEN, generator=data).to(device)
        targets = inputs + inputs.roll(1, dims=1).abs()
        loss, expected = split.step(inputs, targets), alone.step(inputs, targets)
        if dist.get_rank() == 0 and (step % 10 == 0 or step == args.steps - 1):
            print(f"step {step:3}: loss {loss:.5f} on {dist.get_world_size()} ranks, {expected:.5f} in one process")
        if not math.isclose(loss, expected, rel_tol=TOLERANCE):
            sys.exit(f"At step {step} the loss is {loss}, but in one process it is {expected}.")
    dist.barrier()  # gloo's threads abort the process if they still hold a tensor when Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
