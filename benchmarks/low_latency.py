"""Times an FP8 dispatch plus a BF16 combine, through the public calls, with a new routing on every call.

python benchmarks/low_latency.py                 all shapes, beside gloo and MPI
torchrun --nproc-per-node 2 benchmarks/low_latency.py --shapes deepseek-v3      without MPI
"""

import functools

import harness
import numpy as np
import peers
import torch
import torch.distributed as dist
import workloads

from deep_ep_py import Buffer

NUM_ROUTINGS = 48


def check(ours, theirs):
    """Both must deliver the same tokens to the same rows, and the same sums."""
    ((codes, scales), counts, combined), ((their_codes, their_scales), their_counts, their_combined) = ours, theirs
    assert counts.tolist() == their_counts.tolist()
    hidden = codes.shape[2]
    for expert, count in enumerate(counts.tolist()):
        mine, peer = (
            c[expert, :count, :hidden].float() * s[expert, :count].repeat_interleave(128, 1)[:, :hidden]
            for c, s in ((codes, scales), (their_codes, their_scales))
        )
        torch.testing.assert_close(mine, peer, rtol=0.13, atol=1e-3)  # the peer divides, so a tie may go the other way
    torch.testing.assert_close(combined, their_combined, rtol=0.02, atol=0.02)


def limits(ranks, shape, routings):
    """An all-to-all of the bytes that must cross, and a copy of the rows that the experts get and give back."""
    num_tokens, fp8_bytes = len(routings[0][0]), shape.hidden + shape.hidden // 32
    owners = torch.stack([ids for ids, _ in routings]) // (shape.num_experts // ranks.size)
    share = torch.stack([(owners == rank).any(2).float().mean() for rank in range(ranks.size)]).mean().cpu()
    dist.broadcast(share, 0)
    row_bytes = [num_tokens * shape.num_topk * size for size in (fp8_bytes, 2 * shape.hidden)]
    copies = [torch.ones(2, size, dtype=torch.uint8, device=ranks.device).unbind() for size in row_bytes]
    if ranks.device.type == "cuda":
        return {"memory copy": lambda _: [to.copy_(source) for to, source in copies]}
    copies = [(to.numpy(), source.numpy()) for to, source in copies]
    found = {"memory copy": lambda _: [np.copyto(to, source) for to, source in copies]}
    if ranks.comm:
        per_rank = int(num_tokens * share * fp8_bytes), row_bytes[1] // ranks.size
        arrays = [tuple(np.ones((2, ranks.size * size), np.uint8)) for size in per_rank]
        found["bare MPI_Alltoall"] = lambda _: [ranks.comm.Alltoall(source, to) for source, to in arrays]
    return found


def measure(ranks, transports, shape, routings, links=None):
    """`links` maps contenders' names to values of `link=`."""
    routings = [(ids.to(ranks.device), weights.to(ranks.device)) for ids, weights in routings]
    num_tokens, num_experts = len(routings[0][0]), shape.num_experts
    max_tokens = max(128, num_tokens)
    x = torch.randn(num_tokens, shape.hidden, dtype=torch.bfloat16, device=ranks.device)
    y = x.new_empty(num_experts // ranks.size, ranks.size * max_tokens, shape.hidden)
    y[:] = torch.randn_like(y[0])
    y *= torch.linspace(0.5, 1, len(y)).to(y)[:, None, None]
    num_bytes = Buffer.get_low_latency_rdma_size_hint(max_tokens, shape.hidden, ranks.size, num_experts)
    buffers = {
        name: Buffer(dist.group.WORLD, num_rdma_bytes=num_bytes, low_latency_mode=True, device=ranks.device, link=link)
        for name, link in (links or {"deep_ep_py": None}).items()
    }

    def ours(buffer, index, sums_early=False):
        ids, weights = routings[index % len(routings)]
        recv_x, counts, handle, _, _ = buffer.low_latency_dispatch(
            x, ids, max_tokens, num_experts, topk_weights=weights if sums_early else None
        )
        return recv_x, counts, buffer.low_latency_combine(y, ids, weights, handle)[0]

    def zero_copy(buffer, index):
        ids, weights = routings[index % len(routings)]
        handle = buffer.low_latency_dispatch(x, ids, max_tokens, num_experts)[2]
        rows = buffer.get_next_low_latency_combine_buffer(handle)
        if index < 0:
            rows.copy_(y)  # later calls get this memory again
        return buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)[0]

    def theirs(peer):
        def trip(index):
            ids, weights = routings[index % len(routings)]
            recv_x, counts, handle = peer.dispatch(x, ids)
            return recv_x, counts, peer.combine(y, ids, weights, handle)

        for buffer in buffers.values():
            check(ours(buffer, 0), trip(0))
        return trip

    contenders = {name: functools.partial(ours, buffer) for name, buffer in buffers.items()}
    contenders["summing early"] = functools.partial(ours, next(iter(buffers.values())), sums_early=True)
    if not links:
        contenders["zero copy"] = functools.partial(zero_copy, buffers["deep_ep_py"])
        assert contenders["zero copy"](-1).equal(contenders["deep_ep_py"](-1)[2])
    for name, transport in transports.items():
        contenders[name] = theirs(peers.LowLatencyPeer(transport, ranks.rank, ranks.size, shape, max_tokens, x.device))
    return ranks.time(contenders | limits(ranks, shape, routings))


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", nargs="*", choices=workloads.SHAPES, default=list(workloads.SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 128])
    parser.add_argument("--real-routing", action="store_true", help="add Granite's own routing (a 2.5 GB download)")
    args = parser.parse_args()
    ranks = harness.Ranks(args)
    torch.manual_seed(ranks.rank)
    transports, inputs = peers.transports(ranks), {}
    for name in args.shapes:
        for count in args.tokens:
            inputs[name, count] = (
                workloads.SHAPES[name],
                workloads.random_routings(workloads.SHAPES[name], count, NUM_ROUTINGS),
            )
    if args.real_routing:
        ids, weights = workloads.granite_routings()
        for count in args.tokens:
            tokens = (torch.arange(count) + 101 * ranks.rank + 7) % ids.shape[1]
            routings = list(zip(ids[:, tokens], weights[:, tokens], strict=True))
            inputs["granite-1b, real routing", count] = workloads.SHAPES["granite-1b"], routings

    results, targets = {}, []
    for (name, count), (shape, routings) in inputs.items():
        label = f"{name}, T={count}"
        timings = results[label] = measure(ranks, transports, shape, routings)
        if "torch + gloo" in timings and not ranks.comm:
            targets.append((f"{label}, times torch + gloo", harness.speedup(timings, "torch + gloo"), 2))
        if "torch + MPI" in timings:
            targets.append(
                (f"{label}, times torch + MPI", harness.speedup(timings, "torch + MPI"), 8 if count == 128 else 5)
            )
            for ours, least in {1: [("deep_ep_py", 1)], 128: [("deep_ep_py", 1), ("zero copy", 2)]}.get(count, ()):
                ratio = harness.speedup(timings, "bare MPI_Alltoall", ours)
                targets.append((f"{label}, {ours}, times bare MPI_Alltoall", ratio, least))
    ranks.finish(results, targets)
    if ranks.rank == 0:
        print("Each peer's results were checked against ours.")


if __name__ == "__main__":
    main()
