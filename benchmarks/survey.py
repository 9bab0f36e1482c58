"""Times every kind of dispatch and combine on small, usual and large inputs, and ranks them by how far they fall short.

Each is held against a copy of its own input and output bytes, and against the plain job in torch + MPI.

python benchmarks/survey.py
python benchmarks/survey.py --ranks 8 --sizes small usual --only fp8 "by rank"      more ranks than cores
python benchmarks/survey.py --ranks 1 --only fp8 "by rank"                          a rank with several threads
"""

import functools
import statistics

import harness
import high_throughput
import peers
import torch
import torch.distributed as dist
import workloads

from deep_ep_py import Buffer, ElasticBuffer, Options, nn

SIZES = {"small": (1, 16), "usual": (128, 2048), "large": (1280, 20480)}  # tokens: low latency, high throughput
NUM_ROUTINGS = 8
MOST_ROW_BYTES = 1 << 30  # of one tensor, so that a small machine holds them all
PEER, COPY = "torch + MPI", "memory copy"


def low_latency_trips(ranks, shape, count):
    """Yields each call's name, and a function that builds its trip and says how many bytes that reads and writes."""
    routings, max_tokens = workloads.random_routings(shape, count, NUM_ROUTINGS), max(count, 128)
    num_rows = count * shape.num_topk

    def build(dtype=torch.bfloat16, fp8=True, hooks=False, early=False, combine=None, dispatch=None, **settings):
        x = (torch.randn(count, shape.hidden) / 8).to(dtype)
        hint = Buffer.get_low_latency_rdma_size_hint(
            max_tokens, shape.hidden, ranks.size, shape.num_experts, dtype=dtype
        )
        buffer = Buffer(dist.group.WORLD, 0, hint, True, device="cpu", **settings)
        combine, dispatch = combine or {}, dispatch or {}

        def send(ids, weights):
            return buffer.low_latency_dispatch(
                x,
                ids,
                max_tokens,
                shape.num_experts,
                use_fp8=fp8,
                return_recv_hook=hooks,
                topk_weights=weights if early else None,
                **dispatch,
            )

        y = buffer.get_next_low_latency_combine_buffer(send(*routings[0])[2])
        if not combine.get("zero_copy"):
            y = torch.empty_like(y)
        y[:, : 8 + 2 * num_rows * ranks.size // shape.num_experts] = x[0]  # the rows that any routing fills
        if combine.get("zero_copy"):
            y = None  # later calls get its memory again

        def trip(index):
            ids, weights = routings[index % NUM_ROUTINGS]
            _, _, handle, _, hook = send(ids, weights)
            hook and hook()
            rows = buffer.get_next_low_latency_combine_buffer(handle) if y is None else y
            _, _, hook = buffer.low_latency_combine(rows, ids, weights, handle, return_recv_hook=hooks, **combine)
            hook and hook()

        return trip, 2 * x.nbytes + num_rows * shape.hidden * (dtype.itemsize + (1 if fp8 else dtype.itemsize))

    def peer():
        job = peers.LowLatencyPeer(peers.MpiTransport(ranks.comm), ranks.rank, ranks.size, shape, max_tokens, "cpu")
        x = torch.randn(count, shape.hidden, dtype=torch.bfloat16)
        y = x.new_empty(job.num_local, job.room, shape.hidden)
        y[:, : 8 + 2 * num_rows * ranks.size // shape.num_experts] = x[0]

        def trip(index):
            ids, weights = routings[index % NUM_ROUTINGS]
            job.combine(y, ids, weights, job.dispatch(x, ids)[2])

        return trip, 0

    yield PEER, peer
    for name, keywords in {
        "fp8": {},
        "ue8m0": {"dispatch": {"round_scale": True, "use_ue8m0": True}},
        "bfloat16": {"fp8": False},
        "float16": {"dtype": torch.float16},
        "float32": {"dtype": torch.float32, "fp8": False},
        "hooks": {"hooks": True},
        "LogFMT": {"combine": {"use_logfmt": True}},
        "summing early": {"early": True},
        "zero copy": {"combine": {"zero_copy": True}},
        "enable_shrink": {"enable_shrink": True},
        "AVX2": {"options": Options(instruction_set="avx2")},
        "baseline": {"options": Options(instruction_set="baseline")},
    }.items():
        yield name, functools.partial(build, **keywords)


def high_throughput_trips(ranks, shape, count):
    routings, num_experts = workloads.random_routings(shape, count, NUM_ROUTINGS), shape.num_experts
    x = torch.randn(count, shape.hidden, dtype=torch.bfloat16)
    quantized = peers.quantize(x)

    def bytes_of(tokens, num_rows):
        return (count + num_rows) * ((tokens[0] if tokens is quantized else tokens)[0].nbytes + x[0].nbytes)

    def by_rank(tokens=x, bias=None, worst=0, **settings):
        hint = Buffer.get_dispatch_config(ranks.size).get_nvl_buffer_size_hint(2 * shape.hidden, ranks.size)
        buffer, spare = Buffer(dist.group.WORLD, hint, device="cpu", **settings), None
        if tokens is quantized:
            spare = x.repeat(ranks.size, 1)

        def trip(index):
            ids, weights = routings[index % NUM_ROUTINGS]
            per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
            rows, *_, handle, _ = buffer.dispatch(
                tokens, None, per_rank, None, in_rank, per_expert, ids, weights, 1, worst
            )
            buffer.combine(rows if spare is None else spare[: len(rows[0])], handle, bias=bias)
            return per_rank

        return trip, bytes_of(tokens, int(trip(0).sum())) + (2 * x.nbytes if bias else 0)

    def elastic(tokens=x, **keywords):
        buffer, spare = ElasticBuffer(dist.group.WORLD, hidden=shape.hidden, device="cpu"), None
        if tokens is quantized:
            spare = x[0].repeat(count * shape.num_topk * 5 // 4 + 160 * num_experts // ranks.size, 1)

        def trip(index):
            rows, _, _, handle, _ = buffer.dispatch(
                tokens, *routings[index % NUM_ROUTINGS], None, num_experts, **keywords
            )
            rows = rows if spare is None else spare[: len(rows[0])]
            buffer.combine(rows, handle)
            return len(rows)

        # The combine does not read the padding that the dispatch writes.
        num_rows, real_rows = trip(0), count * shape.num_topk
        return trip, bytes_of(tokens, min(num_rows, real_rows)) + max(0, num_rows - real_rows) * shape.hidden

    def autograd(is_compiled):
        dispatcher, leaf = nn.Dispatcher(), x.clone().requires_grad_()

        def forward(tokens, ids, weights):
            rows, _, _, handle = dispatcher.dispatch(tokens, ids, weights, num_experts)
            return dispatcher.combine(rows, handle)

        run = torch.compile(forward, fullgraph=True, dynamic=False) if is_compiled else forward

        def trip(index):
            torch.autograd.grad(run(leaf, *routings[index % NUM_ROUTINGS]), leaf, x)

        torch.compiler.reset()
        return trip, 2 * bytes_of(x, count * shape.num_topk)

    def peer():
        job = peers.HighThroughputPeer(peers.MpiTransport(ranks.comm), ranks.rank, ranks.size, shape)

        def trip(index):
            rows, *_, handle = job.dispatch(x, *routings[index % NUM_ROUTINGS])
            job.combine(rows, handle)

        return trip, 0

    yield PEER, peer
    yield "by rank", by_rank
    yield "fp8 and scales", functools.partial(by_rank, quantized)
    yield "two biases", functools.partial(by_rank, bias=(x + 1, x + 2))
    yield "num_worst_tokens", functools.partial(by_rank, worst=ranks.size * count)
    yield "enable_shrink", functools.partial(by_rank, enable_shrink=True)
    yield "ElasticBuffer", elastic
    if x.nbytes * shape.num_topk <= MOST_ROW_BYTES:
        yield "expanded", functools.partial(elastic, do_expand=True)
        padded = {"expert_alignment": 128, "do_zero_padding": True, "use_tma_aligned_col_major_sf": True}
        yield "expanded fp8, padded", functools.partial(elastic, quantized, do_expand=True, **padded)
        yield "autograd, with backward", functools.partial(autograd, False)
        yield "compiled, with backward", functools.partial(autograd, True)


def measure(ranks, trips, only):
    """One at a time, as all of them together would not fit in memory. Each takes turns with its copy."""
    timings = {}
    for name, build in trips:
        if name == PEER:
            timings |= ranks.time({PEER: build()[0]})
        elif not only or name in only:
            trip, num_bytes = build()
            both = ranks.time({name: trip, COPY: high_throughput.memory_copy(num_bytes, ranks.device)})
            timings[name] = both[name] | {"copy_us": both[COPY]["median_us"]}
            del trip
    return timings


def print_ranking(results):
    """Geometric means over the shapes, worst first."""
    ratios = {}
    for label, timings in results.items():
        mode, size, _ = label.split(", ")
        for name, timing in timings.items():
            if name != PEER:
                pair = timings[PEER]["median_us"] / timing["median_us"], timing["copy_us"] / timing["median_us"]
                ratios.setdefault((mode, name), {}).setdefault(size, []).append(pair)
    means = {
        call: {
            size: [statistics.geometric_mean(each) for each in zip(*pairs, strict=True)]
            for size, pairs in by_size.items()
        }
        for call, by_size in ratios.items()
    }
    sizes = list(next(iter(means.values())))
    rows = [["times torch + MPI (share of the copy's rate)", *sizes]]
    for (mode, name), by_size in sorted(means.items(), key=lambda item: (item[0][0], list(item[1].values())[-1][1])):
        rows.append(
            [
                f"{mode}: {name}",
                *("{:.1f} ({:.0%})".format(*by_size[size]) if size in by_size else "" for size in sizes),
            ]
        )
    harness.print_rows(rows)


def main():
    parser = harness.parser(__doc__)
    parser.set_defaults(seconds=0.15, device="cpu")
    parser.add_argument(
        "--shapes",
        nargs="+",
        choices=workloads.SHAPES,
        default=["gpt-oss-120b", "qwen3-235b", "mixtral-8x7b", "kimi-k2"],
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument(
        "--modes", nargs="+", choices=["low latency", "high throughput"], default=["low latency", "high throughput"]
    )
    parser.add_argument("--only", nargs="+", help="the names of the calls to time")
    args = parser.parse_args()
    ranks, results = harness.Ranks(args), {}
    torch.manual_seed(ranks.rank)
    for mode in args.modes:
        trips = high_throughput_trips if mode == "high throughput" else low_latency_trips
        for size in args.sizes:
            for name in args.shapes:
                count = SIZES[size][mode == "high throughput"]
                results[f"{mode}, {size}, {name}"] = measure(
                    ranks, trips(ranks, workloads.SHAPES[name], count), args.only
                )
    ranks.finish(results, [], print_ranking)


if __name__ == "__main__":
    main()
