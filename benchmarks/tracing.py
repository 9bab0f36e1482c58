"""Times what the operation log adds to a dispatch and a combine, with its writer's work counted in.

python benchmarks/tracing.py
python benchmarks/tracing.py --shapes deepseek-v3 --tokens 1 128

Stretches of calls on a traced and an untraced buffer take turns. A traced stretch ends when its records are on the disk
and compressed, and a stretch's time is its mean, so nothing that the writer does is left out.
"""

import statistics
import tempfile
import time

import harness
import torch
import torch.distributed as dist
import workloads

from deep_ep_py import Buffer, ElasticBuffer, Options

NUM_ROUTINGS = 48
STRETCH_SECS = 0.1
MOST_US, MOST_PERCENT = 5, 5


def trips(ranks, kind, shape, num_tokens, all_options):
    """A buffer and a round trip for each of `all_options`, on the same tensors."""
    routings = workloads.random_routings(shape, num_tokens, NUM_ROUTINGS)
    routings = [(ids.to(ranks.device), weights.to(ranks.device)) for ids, weights in routings]
    x = torch.randn(num_tokens, shape.hidden, dtype=torch.bfloat16, device=ranks.device)
    max_tokens, num_experts = max(128, num_tokens), shape.num_experts
    if kind == "low latency":
        y = x.new_ones(num_experts // ranks.size, ranks.size * max_tokens, shape.hidden)
        num_bytes = Buffer.get_low_latency_rdma_size_hint(max_tokens, shape.hidden, ranks.size, num_experts)

    def low_latency(options):
        buffer = Buffer(dist.group.WORLD, 0, num_bytes, True, device=ranks.device, options=options)

        def trip(index):
            ids, weights = routings[index % NUM_ROUTINGS]
            buffer.low_latency_combine(y, ids, weights, buffer.low_latency_dispatch(x, ids, max_tokens, num_experts)[2])

        return buffer, trip

    def high_throughput(options):
        buffer = ElasticBuffer(dist.group.WORLD, hidden=shape.hidden, device=ranks.device, options=options)

        def trip(index):
            rows, _, _, handle, _ = buffer.dispatch(x, *routings[index % NUM_ROUTINGS], num_experts=num_experts)
            buffer.combine(rows, handle)

        return buffer, trip

    return [(low_latency if kind == "low latency" else high_throughput)(options) for options in all_options]


def stretch(buffer, trip, count):
    """Microseconds for a trip, on the slowest rank."""
    dist.barrier()
    trip(0)
    start = time.perf_counter()
    for index in range(count):
        trip(index)
    buffer.synchronize()
    if buffer.recorder is not None:
        buffer.recorder.flush()
    secs = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(secs, dist.ReduceOp.MAX)
    return 1e6 * secs.item() / count


def measure(ranks, kind, shape, num_tokens):
    with tempfile.TemporaryDirectory() as folder:
        # Small files, so that every stretch pays for compression. Each costs more than its share of a large one.
        traced = Options.load(trace_dir=folder, trace_file_bytes=256 << 10)
        off, on = trips(ranks, kind, shape, num_tokens, [Options.load(trace_dir=None), traced])
        with off[0], on[0]:
            stretch(*on, NUM_ROUTINGS // 8)
            count = max(4, int(1e6 * STRETCH_SECS / min(stretch(*off, 10) for _ in range(2))))
            turns = max(3, int(ranks.args.seconds / STRETCH_SECS))
            pairs = [(stretch(*off, count), stretch(*on, count)) for _ in range(turns)]
    return statistics.median(off for off, _ in pairs), statistics.median(on - off for off, on in pairs)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=workloads.SHAPES, default=list(workloads.SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 128])
    parser.add_argument("--kinds", nargs="+", default=["low latency", "high throughput"])
    args = parser.parse_args()
    ranks = harness.Ranks(args)
    torch.manual_seed(ranks.rank)
    targets = []
    for kind in args.kinds:
        for name in args.shapes:
            for count in args.tokens:
                label = f"{kind}, {name}, T={count}"
                off, added = measure(ranks, kind, workloads.SHAPES[name], count)
                if ranks.rank == 0:
                    print(f"{label}: {off:,.1f} us a trip, {added / 2:+.1f} us a call, {100 * added / off:+.1f}%")
                if count == 1:
                    targets.append((f"{label}, us to spare of {MOST_US} a call", MOST_US - added / 2, 0))
                elif count == 128:
                    targets.append(
                        (f"{label}, percent to spare of {MOST_PERCENT}", MOST_PERCENT - 100 * added / off, 0)
                    )
    ranks.finish({}, targets)


if __name__ == "__main__":
    main()
