"""A model of routing under a placement, and layers whose weights say which expert they belong to."""

import random

import torch

from tests import oracle
from tests.cases import assert_same, run_expert

# Small and large, an odd size, a scalar, nothing, and a dtype that torch can barely copy
KINDS = {
    "small": [((4, 24), torch.bfloat16), ((3,), torch.float32)],
    "mixed": [
        ((512, 640), torch.float8_e4m3fn),
        ((4, 5), torch.float32),
        ((270_001,), torch.uint8),
        ((), torch.float64),
        ((0, 3), torch.float16),
        ((70, 700), torch.float4_e2m1fn_x2),
    ],
    "large": [((1 << 20,), torch.bfloat16), ((16,), torch.float32)],
}


def random_slots(seed, num_experts, sizes, has_gaps=False):
    """One list for each rank. Experts repeat, also within a rank."""
    choose = random.Random(seed)
    spare = [choose.randint(-has_gaps, num_experts - 1) for _ in range(sum(sizes) - num_experts)]
    slots = iter(choose.sample([*range(num_experts), *spare], sum(sizes)))
    return [[next(slots) for _ in range(size)] for size in sizes]


def tensors_of(expert, kind):
    generator, tensors = torch.Generator().manual_seed(expert + 1), []
    for shape, dtype in KINDS[kind]:
        num_bytes = torch.Size(shape).numel() * dtype.itemsize
        words = torch.randint(1 << 62, (num_bytes // 8 + 1,), generator=generator)
        tensors.append(words.view(torch.uint8).view(dtype)[: num_bytes // dtype.itemsize].view(shape))
    return tensors


def _bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def weights_of(experts, kind, device):
    each = [tensors_of(expert, kind) for expert in (*experts, 0)]
    stacks = (torch.stack(list(map(_bits, tensors))).view(tensors[0].dtype) for tensors in zip(*each, strict=True))
    return [stack.to(device)[:-1] for stack in stacks]


def check_weights(weights, experts, kind):
    for slot, expert in enumerate(experts):
        for weight, tensor in zip(weights, tensors_of(expert, kind), strict=True):
            assert expert == -1 or torch.equal(_bits(weight)[slot].cpu(), _bits(tensor)), f"slot {slot}"


def slots_picked(ids, rank, by_rank, masked=()):
    """The slot of each pick, counted over all ranks, or -1. An expert's live replicas take its tokens in turn."""
    owners = [(owner, expert) for owner, experts in enumerate(by_rank) for expert in experts]
    picked = torch.full(ids.shape, -1)
    for expert in set(ids.flatten().tolist()) - {-1}:
        replicas = [slot for slot, (owner, held) in enumerate(owners) if held == expert and owner not in masked]
        for turn, token in enumerate((ids == expert).any(1).nonzero().flatten().tolist() if replicas else ()):
            picked[token, ids[token] == expert] = replicas[(rank + expert + turn) % len(replicas)]
    return picked


class Placed:
    """What a dispatch of `case` brings to one rank under a placement."""

    def __init__(self, world, case, by_rank, masked=()):
        self.xs, ids, self.weights = zip(*map(case.inputs, range(world.size)), strict=True)
        self.picked = [slots_picked(ids[rank], rank, by_rank, masked) for rank in range(world.size)]
        for rank in masked:
            self.picked[rank].fill_(-1)
        self.mine = self.xs[world.rank], ids[world.rank], self.weights[world.rank]
        self.experts, self.first = by_rank[world.rank], sum(map(len, by_rank[: world.rank]))
        self.slots = range(self.first, self.first + len(self.experts))
        self.groups = [oracle.arrivals(self.picked, [slot]) for slot in self.slots]
        self.counts = torch.tensor(list(map(len, self.groups)), dtype=torch.int32)
        self.served = torch.where(self.picked[world.rank] >= 0, ids[world.rank], -1)

    def combined(self):
        """What a buffer without a placement gives, bit for bit."""
        x, ids, weights = self.mine
        return oracle.combine([run_expert(x, picks) for picks in ids.T.contiguous()], self.served, weights)


def placed_trip(world, buffer, placement, case, masked=(), zero_copy=False, **options):
    expected = Placed(world, case, placement.by_rank, masked)
    x, ids, weights = world.put(*expected.mine)
    stats = world.put(torch.full((len(expected.experts) + 1,), 5, dtype=torch.int32))
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, case.max_tokens, case.num_experts, stats[:-1], use_fp8=False, placement=placement, **options
    )
    for _ in range(2 * bool(hook)):
        hook()
    assert rows.shape == (len(expected.experts), world.size * case.max_tokens, case.hidden)
    assert_same(counts, expected.counts)
    assert stats.tolist() == [*(expected.counts + 5).tolist(), 5]
    src_info, layout_range, *sizes = handle
    assert sizes == [case.max_tokens, case.hidden, case.num_experts] and len(src_info) == len(layout_range) == len(rows)
    outputs = buffer.get_next_low_latency_combine_buffer(handle) if zero_copy else torch.empty_like(rows)
    for slot, (expert, pairs) in enumerate(zip(expected.experts, expected.groups, strict=True)):
        assert_same(rows[slot, : len(pairs)], oracle.gather(expected.xs, pairs))
        outputs[slot, : len(pairs)] = run_expert(rows[slot, : len(pairs)].cpu(), expert)
    combined, _, _ = buffer.low_latency_combine(outputs, ids, weights, handle, zero_copy=zero_copy)
    assert_same(combined, expected.combined())
    return expected
