"""Measures the expert planner beside EPLB's greedy method, and weight moves beside batch_isend_irecv.

python benchmarks/experts.py --real-routing
"""

import itertools

import balance
import harness
import numpy as np
import torch
import torch.distributed as dist
import workloads

from deep_ep_py import Buffer
from deep_ep_py.experts import rebalance_experts, schedule

FP8 = torch.float8_e4m3fn
# The slots on a rank, and each weight's shape in a slot
LAYERS = {
    "deepseek-v3": (
        4,
        [((4096, 7168), FP8), ((7168, 2048), FP8), ((32, 56), torch.float32), ((56, 16), torch.float32)],
    ),
    "qwen3-30b": (16, [((1536, 2048), torch.bfloat16), ((2048, 768), torch.bfloat16)]),
    "gpt-oss-20b": (
        8,
        [
            ((5760, 1440), torch.uint8),
            ((2880, 1440), torch.uint8),
            ((5760, 90), torch.uint8),
            ((2880, 90), torch.uint8),
            ((5760,), torch.bfloat16),
            ((2880,), torch.bfloat16),
        ],
    ),
    "granite-1b": (16, [((1024, 1024), torch.bfloat16), ((1024, 512), torch.bfloat16)]),
    "tiny": (16, [((256, 128), torch.bfloat16), ((128, 128), torch.bfloat16)]),
}
DRIFTS = 0.1, 0.3, 0.6
ROUNDING = 1e-9


def plans_for(loads, topology, **keywords):
    return rebalance_experts(torch.tensor(loads), *topology[1:], **keywords).slots.numpy()


def heaviest_of(loads, plans, topology):
    return np.array([balance.heaviest(*pair, topology) for pair in zip(loads, plans, strict=True)])


def compare_balance(label, loads, topology):
    """Prints a row, and returns the share of the loads on which our heaviest rank is no heavier than EPLB's."""
    greedy = [balance.greedy_plan(each.tolist(), topology) for each in loads]
    ours, theirs = (heaviest_of(loads, plans, topology) for plans in (plans_for(loads, topology), greedy))
    bounds = np.array([balance.lower_bound(each, topology) for each in loads])
    is_heavier = ours > theirs * (1 + ROUNDING)
    has_twins = np.array([balance.has_twins(plan, topology) for plan in greedy])
    gaps = " | ".join(f"{(each / bounds - 1).mean():.2%}" for each in (ours, theirs))
    counts = " | ".join(str(each.sum()) for each in (has_twins, is_heavier, is_heavier & ~has_twins))
    print(f"| {label} | {len(loads)} | {gaps} | {counts} |")
    return 1 - is_heavier.mean()


def compare_moves(before, after, topology):
    """The experts moved from `before`'s plan: by ours and by a fresh plan. Then the worst ratio of heaviest ranks."""
    current, fresh = plans_for(before, topology), plans_for(after, topology)
    ours = plans_for(after, topology, current=torch.tensor(current))
    moved = [
        sum(balance.num_moved(*pair, topology) for pair in zip(current, new, strict=True)) for new in (ours, fresh)
    ]
    return *moved, (heaviest_of(after, ours, topology) / heaviest_of(after, fresh, topology)).max()


def granite_loads():
    """[layers, E] on the first half of a text, and on its second half."""
    ids, _ = workloads.granite_routings()
    once = ids[:, : ids.shape[1] // 3]  # the text is there three times
    count = workloads.SHAPES["granite-1b"].num_experts
    return [torch.nn.functional.one_hot(half, count).sum((1, 2)).double().numpy() for half in once.chunk(2, dim=1)]


def judge_plans(args):
    """Prints the tables of balance and of moves, and returns their targets."""
    example = np.array(balance.EXAMPLE_LOADS, float)
    assert [balance.greedy_plan(each, balance.EXAMPLE) for each in balance.EXAMPLE_LOADS] == balance.EXAMPLE_SLOTS
    ours = heaviest_of(example, plans_for(example, balance.EXAMPLE), balance.EXAMPLE)
    print(f"EPLB's published example: the heaviest ranks are {ours.tolist()}\n")
    targets = [("published example, EPLB's heaviest rank over ours", min(np.array([156, 179.5]) / ours), 1)]
    random, each = np.random.default_rng(args.seed), max(1, args.loads // len(balance.TOPOLOGIES))
    inputs = {
        name: (topology, np.array([balance.skewed_loads(random, topology.num_experts) for _ in range(each)]))
        for name, topology in balance.TOPOLOGIES.items()
    }
    drifts = {
        name: (
            topology,
            [(loads, np.array([balance.drifted(random, one, spread) for one in loads])) for spread in DRIFTS],
        )
        for name, (topology, loads) in inputs.items()
    }
    if args.real_routing:
        halves = granite_loads()
        for name, topology in balance.TOPOLOGIES.items():
            if name.startswith("Granite"):
                inputs[f"{name}, real routing"] = topology, sum(halves)
                drifts[f"{name}, real routing"] = topology, [halves]

    print("| Shape | Loads | Above the bound | EPLB | EPLB has twins | Ours is heavier | and EPLB has no twins |")
    for name, (topology, loads) in inputs.items():
        targets.append((f"{name}, share of plans no heavier than EPLB's", compare_balance(name, loads, topology), 1))
    print(f"\n| Shape | Experts moved, as a share of a fresh plan's, after drifts of {DRIFTS} | Worst balance |")
    for name, (topology, pairs) in drifts.items():
        ours, fresh, worst = np.array([compare_moves(*pair, topology) for pair in pairs]).T
        print(f"| {name} | {' | '.join(f'{share:.0%}' for share in ours / fresh)} | +{worst.max() - 1:.2%} |")
        targets.append((f"{name}, a fresh plan's moves over ours", min(fresh / np.maximum(ours, 1)), 2))
        targets.append((f"{name}, 1.02 times a fresh plan's heaviest rank over ours", 1.02 / worst.max(), 1))
    print()
    return targets


def planners(topology, seed):
    random = np.random.default_rng(seed)
    loads = np.array([balance.skewed_loads(random, topology.num_experts) for _ in range(58)])
    weight, lists = torch.tensor(np.array([balance.drifted(random, each, 0.3) for each in loads])), loads.tolist()
    current = torch.tensor(plans_for(loads, topology))
    return {
        "deep_ep_py": lambda _: rebalance_experts(weight, *topology[1:]),
        "with current=": lambda _: rebalance_experts(weight, *topology[1:], current=current),
        "greedy, in Python": lambda _: [balance.greedy_plan(each, topology) for each in lists],
    }


def isend_irecv(ranks, group, old, new, weights, staging):
    """Follows a schedule that is worked out beforehand. It stages an expert only if its slot is being sent from."""
    sends = schedule.plan_sends(old, new, dict.fromkeys(range(ranks.size), 0))
    busy, operations, copies = {send.slot for send in sends if send.source == ranks.rank}, [], []
    for source, slot, expert, targets in sends:
        for weight, spare in zip(weights, staging, strict=True):
            if source == ranks.rank:
                operations += [dist.P2POp(dist.isend, weight[slot], target, group) for target in targets]
            elif ranks.rank in targets:
                at = new[ranks.rank].index(expert)
                operations.append(dist.P2POp(dist.irecv, (spare if at in busy else weight)[at], source, group))
                copies += [(weight[at], spare[at])] * (at in busy)

    def move():
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for target, source in copies:
            target.copy_(source)

    return move


def movers(ranks, buffer, group, name, num_moved):
    """Each rank's first `num_moved` experts go to the next rank. The call after that brings them back."""
    num_slots, kinds = LAYERS[name]
    home = torch.arange(ranks.size * num_slots).view(ranks.size, num_slots)
    away = torch.cat([home[:, :num_moved].roll(1, 0), home[:, num_moved:]], dim=1)
    home, away = home.tolist(), away.tolist()

    def new_layer():
        marks = torch.tensor(home[ranks.rank], device=ranks.device).to(torch.uint8)[:, None]
        return [marks.repeat(1, torch.Size(shape).numel() * dtype.itemsize) for shape, dtype in kinds]

    ours, theirs, staging = new_layer(), new_layer(), new_layer()
    typed = [each.view(dtype).view(num_slots, *shape) for each, (shape, dtype) in zip(ours, kinds, strict=True)]
    placement, targets = buffer.place_experts(home, ranks.size * num_slots), itertools.cycle((away, home))
    moves = itertools.cycle([isend_irecv(ranks, group, *way, theirs, staging) for way in ((home, away), (away, home))])
    found = {
        "deep_ep_py": lambda _: buffer.exchange_experts(placement, next(targets), typed),
        "batch_isend_irecv": lambda _: next(moves)(),
    }
    for contender in found.values():
        contender(0)
    assert all(map(torch.equal, ours, theirs)) and ours[0][0, 0] == away[ranks.rank][0] % 256
    return found


def round_trips(ranks, num_tokens):
    """A low-latency dispatch and combine of DeepSeek-V3's shape, with and without 32 spare replicas."""
    shape, room = workloads.SHAPES["deepseek-v3"], 128
    num_slots = shape.num_experts + 32
    num_bytes = Buffer.get_low_latency_rdma_size_hint(room, shape.hidden, ranks.size, num_slots)
    buffer = Buffer(dist.group.WORLD, 0, num_bytes, True, device=ranks.device)
    x = torch.randn(num_tokens, shape.hidden, dtype=torch.bfloat16, device=ranks.device)
    routings = [(i.to(x.device), w.to(x.device)) for i, w in workloads.random_routings(shape, num_tokens, 16)]

    def trip_with(placement):
        def trip(index):
            ids, weights = routings[index % len(routings)]
            rows, _, handle, _, _ = buffer.low_latency_dispatch(
                x, ids, room, shape.num_experts, use_fp8=False, placement=placement
            )
            buffer.low_latency_combine(rows, ids, weights, handle)

        return trip

    placement = buffer.place_experts(torch.arange(num_slots) % shape.num_experts, shape.num_experts)
    return {"deep_ep_py": trip_with(placement), "no placement": trip_with(None)}


def main():
    parser = harness.parser(__doc__)
    parts = ["balance", "planning", "weights", "routing"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--loads", type=int, default=1000, help="seeded loads, divided among the shapes")
    parser.add_argument("--shrink", action="store_true", help="move weights on a buffer with enable_shrink")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--real-routing", action="store_true", help="add Granite's own routing (a 2.5 GB download)")
    args = parser.parse_args()
    ranks, results = harness.Ranks(args), {}
    targets = judge_plans(args) if "balance" in args.parts and ranks.rank == 0 else []
    for name in ("DeepSeek-V3, 32 ranks", "DeepSeek-V3, 32 ranks in groups") if "planning" in args.parts else ():
        timings = results[f"planning 58 layers of {name}"] = ranks.time(planners(balance.TOPOLOGIES[name], args.seed))
        slowest = max(timings[each]["median_us"] for each in ("deep_ep_py", "with current="))
        targets.append((f"{name}, 100 ms over the time to plan", 1e5 / slowest, 1))
    if "weights" in args.parts:
        group = dist.new_group(backend="nccl") if ranks.device.type == "cuda" else None
        num_bytes = Buffer.get_dispatch_config(ranks.size).get_nvl_buffer_size_hint(2 * 7168, ranks.size)
        buffer = Buffer(dist.group.WORLD, num_bytes, enable_shrink=args.shrink, device=ranks.device)
        for name in args.layers:
            for count in (1, LAYERS[name][0]):
                timings = results[f"{name}, {count} moved"] = ranks.time(movers(ranks, buffer, group, name, count))
                speedup = harness.speedup(timings, "batch_isend_irecv")
                targets.append((f"{name}, {count} moved from each rank, times batch_isend_irecv", speedup, 2))
    for count in (1, 128) if "routing" in args.parts else ():
        results[f"round trip, T={count}"] = ranks.time(round_trips(ranks, count))
    ranks.finish(results, targets)


if __name__ == "__main__":
    main()
