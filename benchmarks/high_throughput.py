"""Times a BF16 dispatch plus combine of many tokens, through both interfaces, forward and backward.

python benchmarks/high_throughput.py
"""

import functools

import harness
import numpy as np
import peers
import torch
import torch.distributed as dist
import workloads

from deep_ep_py import Buffer, Config, ElasticBuffer

NUM_ROUTINGS = 4
MOST_COMPARED_BYTES = 128 << 20  # above this, all the contenders' tensors together would not fit a small machine


def memory_copy(num_bytes, device):
    """A copy that reads and writes `num_bytes` in all."""
    source, to = torch.ones(2, num_bytes // 2, dtype=torch.uint8, device=device)
    if device.type == "cuda":
        return lambda _: to.copy_(source)
    return lambda _: np.copyto(to.numpy(), source.numpy())


def contenders(ranks, transports, shape, num_tokens, links=None):
    """The experts' work is left out: each combine returns the rows that its dispatch brought.

    `links` maps names to values of `link=`, whose forward trips then take the place of our other contenders.
    """
    device, num_experts = ranks.device, shape.num_experts
    routings = [(i.to(device), w.to(device)) for i, w in workloads.random_routings(shape, num_tokens, NUM_ROUTINGS)]
    x = torch.randn(num_tokens, shape.hidden, dtype=torch.bfloat16, device=device)
    num_bytes = Buffer.get_dispatch_config(ranks.size).get_nvl_buffer_size_hint(2 * shape.hidden, ranks.size)
    buffer = Buffer(dist.group.WORLD, num_bytes, device=device)
    elastic = ElasticBuffer(dist.group.WORLD, hidden=shape.hidden, device=device, prefer_overlap_with_compute=False)
    config = Config(elastic.get_theoretical_num_sms(num_experts, shape.num_topk))

    def dispatch(index, buffer=buffer):
        ids, weights = routings[index % NUM_ROUTINGS]
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
        return buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids, weights, config=config)

    def forward(index, buffer=buffer):
        recv_x, recv_ids, _, counts, handle, _ = dispatch(index, buffer)
        return recv_x, recv_ids, counts, buffer.combine(recv_x, handle, config=config)[0]

    _, _, recv_weights, _, cached, _ = dispatch(0)

    def backward(_):
        return buffer.combine(buffer.dispatch(x, cached, config=config)[0], cached, recv_weights, config=config)

    def forward_elastic(index, do_expand=False):
        rows, _, _, handle, _ = elastic.dispatch(
            x, *routings[index % NUM_ROUTINGS], num_experts=num_experts, do_expand=do_expand
        )
        return elastic.combine(rows, handle)

    def forward_by(peer):
        def trip(index):
            recv_x, recv_ids, _, counts, handle = peer.dispatch(x, *routings[index % NUM_ROUTINGS])
            return recv_x, recv_ids, counts, peer.combine(recv_x, handle)

        torch.testing.assert_close(forward(0), trip(0))
        return trip

    found = {"Buffer": forward, "Buffer, backward": backward, "ElasticBuffer": forward_elastic}
    if x.nbytes > MOST_COMPARED_BYTES:
        return found
    found["ElasticBuffer, expanded"] = lambda index: forward_elastic(index, True)
    if links:
        buffers = {name: Buffer(dist.group.WORLD, num_bytes, device=device, link=link) for name, link in links.items()}
        found = {name: functools.partial(forward, buffer=each) for name, each in buffers.items()}
    for name, transport in transports.items():
        found[name] = forward_by(peers.HighThroughputPeer(transport, ranks.rank, ranks.size, shape))
    return found | {"memory copy": memory_copy(2 * (x.nbytes + len(recv_weights) * x[0].nbytes), device)}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=workloads.SHAPES, default=["deepseek-v3", "gpt-oss-120b"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 512, 4096, 40960])
    args = parser.parse_args()
    ranks = harness.Ranks(args)
    torch.manual_seed(ranks.rank)
    transports, results, targets = peers.transports(ranks), {}, []
    for name in args.shapes:
        for count in args.tokens:
            results[f"{name}, T={count}"] = ranks.time(contenders(ranks, transports, workloads.SHAPES[name], count))
        if usual := results.get(f"{name}, T=4096"):
            on_one_host = ("torch + MPI", 4), ("memory copy", 0.6)
            for peer, least in on_one_host if ranks.comm or ranks.device.type == "cuda" else [("torch + gloo", 2)]:
                if peer in usual:
                    targets.append((f"{name}, T=4096, times {peer}", harness.speedup(usual, peer, "Buffer"), least))
            if large := results.get(f"{name}, T=40960"):
                rate = 10 * usual["Buffer"]["median_us"] / large["Buffer"]["median_us"]
                targets.append((f"{name}, tokens per second at T=40960 over those at 4096", rate, 0.8))
    ranks.finish(results, targets)


if __name__ == "__main__":
    main()
