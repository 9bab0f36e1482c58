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

KINDS = ["low-latency", "high-throughput"]
NUM_ROUTINGS = 48
STRETCH_SECS = 0.3
MOST_US, MOST_PERCENT = 5, 5


def trip_maker(ranks, kind, shape, num_tokens):
    """Returns what builds a buffer and its round trip from `Options`. All such trips use the same tensors."""
    routings = workloads.random_routings(shape, num_tokens, NUM_ROUTINGS)
    routings = [(ids.to(ranks.device), weights.to(ranks.device)) for ids, weights in routings]
    x = torch.randn(num_tokens, shape.hidden, dtype=torch.bfloat16, device=ranks.device)
    max_tokens, num_experts = max(128, num_tokens), shape.num_experts

    def low_latency(options):
        num_bytes = Buffer.get_low_latency_rdma_size_hint(max_tokens, shape.hidden, ranks.size, num_experts)
        buffer = Buffer(dist.group.WORLD, 0, num_bytes, True, device=ranks.device, options=options)

        def trip(index):
            ids, weights = routings[index % NUM_ROUTINGS]
            buffer.low_latency_combine(y, ids, weights, buffer.low_latency_dispatch(x, ids, max_tokens, num_experts)[2])

        return buffer, trip

    def high_throughput(options):
        buffer = ElasticBuffer(dist.group.WORLD, hidden=shape.hidden, device=ranks.device, options=options)

        def trip(index):
            ids, weights = routings[index % NUM_ROUTINGS]
            rows, _, _, handle, _ = buffer.dispatch(x, ids, weights, num_experts=num_experts, do_expand=True)
            buffer.combine(rows, handle)

        return buffer, trip

    if kind == "high-throughput":
        return high_throughput
    y = x.new_ones(num_experts // ranks.size, ranks.size * max_tokens, shape.hidden)
    return low_latency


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
    """Microseconds for a trip without the log, and what the log adds."""
    make = trip_maker(ranks, kind, shape, num_tokens)
    off = make(Options.load(trace_dir=None))
    stretch(*off, NUM_ROUTINGS)
    count = max(2, int(1e6 * STRETCH_SECS / stretch(*off, 10)))
    least_bytes = count * (350 + num_tokens * shape.num_topk * 4 // 3)  # so that each stretch fills a file
    with tempfile.TemporaryDirectory() as folder, off[0]:
        on = make(Options.load(trace_dir=folder, trace_file_bytes=least_bytes))
        with on[0]:
            stretch(*on, NUM_ROUTINGS)
            turns = max(3, int(ranks.args.seconds / STRETCH_SECS))
            pairs = [(stretch(*off, count), stretch(*on, count)) for _ in range(turns)]
    return statistics.median(off for off, _ in pairs), statistics.median(on - off for off, on in pairs)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=workloads.SHAPES, default=list(workloads.SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 128])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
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
