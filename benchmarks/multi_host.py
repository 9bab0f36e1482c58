"""Times dispatch plus combine between two hosts of one rank each, over TCP: both our links, torch + gloo, torch + MPI.

With --count-bytes it counts what two hosts of eight ranks send over the network, and times nothing.
The hosts are namespaces on this machine, which takes root. Otherwise the ranks use TCP on loopback.
"""

import os
import sys

import harness
import high_throughput
import hosts
import low_latency
import peers
import torch
import torch.distributed as dist
import workloads

from deep_ep_py import Buffer, ElasticBuffer

LINKS = {"NIXL link": "nixl", "torch link": "torch"}
MOST_LOW_LATENCY_TOKENS = 128
RANKS_PER_HOST = 8


def time_links(ranks):
    transports, results, targets = peers.transports(ranks), {}, []
    for name in ranks.args.shapes:
        shape = workloads.SHAPES[name]
        for count in ranks.args.tokens:
            label = f"{name}, T={count}"
            if count <= MOST_LOW_LATENCY_TOKENS:
                routings = workloads.random_routings(shape, count, low_latency.NUM_ROUTINGS)
                results[label] = low_latency.measure(ranks, transports, shape, routings, LINKS)
            else:
                results[label] = ranks.time(high_throughput.contenders(ranks, transports, shape, count, LINKS))
            ratios = {link: harness.speedup(results[label], "torch + gloo", link) for link in LINKS}
            targets.append((f"{label}, best link, times torch + gloo", max(ratios.values()), 2))
            targets.append((f"{label}, torch link, times torch + gloo", ratios["torch link"], 1))
    ranks.finish(results, targets)


def count_bytes(ranks):
    """A message per pick would carry a row to each expert on the other host, and a row back."""
    shape, count = workloads.SHAPES["deepseek-v3"], MOST_LOW_LATENCY_TOKENS
    ((ids, weights),) = workloads.random_routings(shape, count, 1)
    x = torch.randn(count, shape.hidden, dtype=torch.bfloat16)
    buffer = ElasticBuffer(dist.group.WORLD, hidden=shape.hidden, device="cpu")
    rows, _, _, handle, _ = buffer.dispatch(x, ids, weights, num_experts=shape.num_experts)
    buffer.combine(rows, handle)
    hint = Buffer.get_low_latency_rdma_size_hint(count, shape.hidden, ranks.size, shape.num_experts)
    decoder = Buffer(dist.group.WORLD, num_rdma_bytes=hint, device="cpu")
    decoder.low_latency_dispatch(x, ids, count, shape.num_experts, use_fp8=False)

    is_far = torch.tensor(buffer.stats()["hosts"]) != buffer.stats()["hosts"][ranks.rank]
    per_pick = is_far[ids // (shape.num_experts // ranks.size)].sum() * x[0].nbytes
    totals = torch.stack([per_pick, *(torch.tensor(each.stats()["bytes"])[is_far].sum() for each in (buffer, decoder))])
    dist.all_reduce(totals)
    per_pick, both_ways, one_way = totals.tolist()
    ranks.finish(
        {},
        [
            (f"high-throughput trip, {both_ways:,} bytes, times fewer than by pick", 2 * per_pick / both_ways, 3),
            (f"low-latency dispatch, {one_way:,} bytes, times fewer than by pick", per_pick / one_way, 3),
        ],
    )


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=workloads.SHAPES, default=["deepseek-v3", "gpt-oss-120b"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 128, 4096])
    parser.add_argument("--count-bytes", action="store_true")
    args = parser.parse_args()
    if "RANK" in os.environ or harness.is_under_mpi():
        ranks = harness.Ranks(args)
        torch.manual_seed(ranks.rank)
        return count_bytes(ranks) if args.count_bytes else time_links(ranks)
    use_namespaces = hosts.can_make_namespaces()
    print("Between network namespaces." if use_namespaces else "On loopback.", flush=True)
    if not args.count_bytes:
        sys.exit(hosts.run_mpi_on_hosts(harness.find_mpiexec(), 2, [sys.executable, *sys.argv], use_namespaces))
    if not use_namespaces:
        sys.exit("--count-bytes needs hosts of several ranks, and so namespaces. Run it as root.")
    sys.exit(any(hosts.run_on_hosts([RANKS_PER_HOST] * 2, sys.argv, 900, use_namespaces)))


if __name__ == "__main__":
    main()
