"""Seeded inputs for all ranks, and calls on them that are checked against the oracle."""

import dataclasses
import functools
import random

import torch

from tests import oracle


def assert_same(actual, expected):
    """Bit for bit, except that any NaN equals any other."""
    actual = actual.cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    is_same = actual.view(bits) == expected.view(bits)
    if actual.is_floating_point() and not is_same.all():
        is_same |= actual.float().isnan() & expected.float().isnan()
    where = (~is_same).nonzero()
    assert not len(where), f"{len(where)} differ, first at {where[0].tolist()}: " + " != ".join(
        str(tensor[tuple(where[0])].item()) for tensor in (actual, expected)
    )


def run_expert(rows, expert):
    """A stand-in for experts. `expert` is one id, or one per row."""
    return (rows.float() * (torch.as_tensor(expert).view(-1, 1) % 7 * 0.25 - 0.625)).to(rows.dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: tuple = (5, 3)  # per rank, repeating
    hidden: int = 256
    num_experts: int = 8
    num_topk: int = 3
    max_tokens: int = 6
    dtype: torch.dtype = torch.bfloat16
    id_dtype: torch.dtype = torch.int64
    spread: float = 1.0
    only_expert: int | None = None
    lost: tuple = ()  # masked ranks
    seed: int = 0

    @staticmethod
    def random(seed, most_tokens=9):
        choose = random.Random(seed)
        tokens = tuple(choose.choice([0, 1, choose.randint(0, most_tokens), most_tokens]) for _ in range(3))
        return Case(
            tokens=tokens,
            hidden=choose.choice([1, 7, 64, 128, 200, 384, 641]),
            num_experts=choose.choice([1, 2, 5, 8, 24]),
            num_topk=choose.choice([1, 2, 3, 8]),
            max_tokens=most_tokens + choose.randint(0, 2),
            dtype=choose.choice([torch.bfloat16, torch.float16, torch.float32]),
            id_dtype=choose.choice([torch.int64, torch.int32]),
            spread=choose.choice([0.01, 0.3, 50]),
            seed=seed,
        )

    def inputs(self, rank):
        """x, ids and weights. Ids include -1 and repeats."""
        generator = torch.Generator().manual_seed(1000 * self.seed + rank)
        shape = self.tokens[rank % len(self.tokens)] * (rank not in self.lost), self.num_topk
        x = (torch.randn(shape[0], self.hidden, generator=generator) * self.spread).to(self.dtype)
        ids = torch.randint(-1, self.num_experts, shape, generator=generator, dtype=self.id_dtype)
        if self.only_expert is not None:
            ids.fill_(self.only_expert)
        return x, ids, torch.randn(shape, generator=generator)

    def served(self, ids, num_ranks):
        """`ids`, less the picks of lost ranks' experts."""
        gone = [expert for rank in self.lost for expert in oracle.local_experts(rank, num_ranks, self.num_experts)]
        return ids.masked_fill(torch.isin(ids, torch.tensor(gone, dtype=ids.dtype)), -1)


class LowLatencyTrip:
    """A dispatch, which starts at once, and its combine. With hooks, each `check` runs the hook first."""

    def __init__(
        self, world, buffer, case, *, use_fp8=True, sums_early=False, prepare=lambda tensor: tensor, **options
    ):
        self.world, self.buffer, self.case, self.sums_early, self.prepare = world, buffer, case, sums_early, prepare
        self.quantize = use_fp8 and functools.partial(
            oracle.quantize, round_scale=options.get("round_scale"), use_ue8m0=options.get("use_ue8m0")
        )
        self.xs, self.ids, self.weights = zip(*map(case.inputs, range(world.size)), strict=True)
        self.experts = oracle.local_experts(world.rank, world.size, case.num_experts)
        x, ids, weights = self._mine()
        self.recv_x, self.recv_count, self.handle, self.event, self.hook = buffer.low_latency_dispatch(
            x,
            ids,
            case.max_tokens,
            case.num_experts,
            use_fp8=use_fp8,
            topk_weights=weights if sums_early else None,
            **options,
        )
        self._spoil(x, ids, weights)

    def _mine(self):
        return [
            self.prepare(self.world.put(each[self.world.rank].clone())) for each in (self.xs, self.ids, self.weights)
        ]

    def _spoil(self, *inputs):
        """Inputs may change once a call returns."""
        self.event.current_stream_wait()
        for tensor in inputs:
            tensor.fill_(0)

    def check_dispatch(self):
        if self.hook:
            self.hook()
        case, room = self.case, self.world.size * self.case.max_tokens
        src_info, layout_range, *sizes = self.handle
        assert sizes == [case.max_tokens, case.hidden, case.num_experts]
        outputs = self.recv_x if self.quantize else (self.recv_x,)
        sent = list(zip(*map(self.quantize, self.xs), strict=True)) if self.quantize else [self.xs]
        assert outputs[0].shape == (len(self.experts), room, case.hidden) and outputs[0].is_contiguous()
        if self.quantize:
            assert outputs[1].stride() == (room * outputs[1].shape[2], 1, room)
        arrivals = [oracle.arrivals(self.ids, [expert]) for expert in self.experts]
        assert_same(self.recv_count, torch.tensor(list(map(len, arrivals)), dtype=torch.int32))
        for local, pairs in enumerate(arrivals):
            for output, by_rank in zip(outputs, sent, strict=True):
                assert_same(output[local, : len(pairs)], oracle.gather(by_rank, pairs))
            assert src_info[local, : len(pairs)].tolist() == [token for _, token in pairs]
            sources = [source for source, _ in pairs]
            assert layout_range[local].tolist() == [
                sum(source < rank for source in sources) << 32 | sources.count(rank) for rank in range(self.world.size)
            ]
        return self

    def expert_rows(self, rows=None):
        if rows is None:
            shape = len(self.experts), self.world.size * self.case.max_tokens, self.case.hidden
            rows = torch.full(shape, torch.nan, dtype=self.case.dtype, device=self.world.device)
        for local, expert in enumerate(self.experts):
            pairs = oracle.arrivals(self.ids, [expert])
            rows[local, : len(pairs)] = run_expert(oracle.gather(self.xs, pairs), expert)
        return rows

    def combine(self, use_logfmt=False, zero_copy=False, **options):
        self.use_logfmt = use_logfmt
        rows = self.expert_rows(self.buffer.get_next_low_latency_combine_buffer(self.handle) if zero_copy else None)
        rows, (_, ids, weights) = rows if zero_copy else self.prepare(rows), self._mine()
        self.combined, self.event, self.hook = self.buffer.low_latency_combine(
            rows, ids, weights, self.handle, use_logfmt, zero_copy, **options
        )
        self._spoil(rows, ids, weights)
        return self

    def check_combine(self):
        if self.hook:
            self.hook()
        x, ids, weights = (each[self.world.rank] for each in (self.xs, self.ids, self.weights))
        outputs = [run_expert(x, picks) for picks in ids.T.contiguous()]
        ids = self.case.served(ids, self.world.size)
        wire = oracle.logfmt if self.use_logfmt else lambda rows: rows
        if self.sums_early:
            expected = oracle.combine_by_rank(outputs, ids, weights, self.world.size, self.case.num_experts, wire)
        else:
            expected = oracle.combine(outputs, ids, weights, wire)
        assert_same(self.combined, expected)
        return self


def low_latency_trip(world, buffer, case=None, use_logfmt=False, **options):
    trip = LowLatencyTrip(world, buffer, case or Case(), **options).check_dispatch()
    return trip.combine(use_logfmt, return_recv_hook=options.get("return_recv_hook", False)).check_combine()


class Expected:
    """What a high-throughput dispatch of `case` brings to one rank."""

    def __init__(self, world, case, alignment=1):
        self.world, self.case, self.alignment = world, case, alignment
        self.xs, self.ids, self.weights = zip(*map(case.inputs, range(world.size)), strict=True)
        self.mine = [each[world.rank] for each in (self.xs, self.ids, self.weights)]
        self.experts = oracle.local_experts(world.rank, world.size, case.num_experts)
        self.pairs = oracle.arrivals(self.ids, self.experts)
        self.groups = [oracle.arrivals(self.ids, [expert]) for expert in self.experts]
        self.aligned = [-(-len(group) // alignment) * alignment for group in self.groups]
        self.starts = [sum(self.aligned[:local]) for local in range(len(self.experts))]

    def check_by_rank(self, recv_x, recv_ids, recv_weights):
        count = len(self.pairs)
        assert_same(recv_x[:count], oracle.gather(self.xs, self.pairs))
        ids = oracle.gather(self.ids, self.pairs).long()
        is_here = torch.isin(ids, torch.tensor(self.experts, dtype=torch.long))
        assert_same(recv_ids[:count], torch.where(is_here, ids - min(self.experts, default=0), -1))
        assert_same(recv_weights[:count], torch.where(is_here, oracle.gather(self.weights, self.pairs), 0))
        assert (recv_ids[count:] == -1).all() and (recv_weights[count:] == 0).all()

    def check_expanded(self, recv_x, sent_by_rank, recv_weights=None):
        for expert, start, pairs in zip(self.experts, self.starts, self.groups, strict=True):
            assert_same(recv_x[start : start + len(pairs)], oracle.gather(sent_by_rank, pairs))
            if recv_weights is not None:
                ids, weights = oracle.gather(self.ids, pairs), oracle.gather(self.weights, pairs)
                total = functools.reduce(torch.add, torch.where(ids == expert, weights, 0).T)
                assert_same(recv_weights[start : start + len(pairs)], total)

    def combined_by_rank(self, biases=()):
        """The sum, if each rank r returns `run_expert(rows, r)`."""
        x, ids, _ = self.mine
        ones, ids = torch.ones(len(x)), self.case.served(ids, self.world.size)
        terms = []
        for rank in range(self.world.size):
            experts = torch.tensor(oracle.local_experts(rank, self.world.size, self.case.num_experts), dtype=ids.dtype)
            terms.append((run_expert(x, rank), ones, torch.isin(ids, experts).any(1)))
        if self.world.host_of:
            terms = oracle.sum_on_other_hosts(terms, self.world.host_of, self.world.rank)
        return oracle.ordered_sum([(bias, ones, ones > 0) for bias in biases] + terms, x)


def dispatch_with_layout(buffer, x, ids, weights, num_experts, **options):
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
    return buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids, weights, **options)


def high_throughput_trip(world, buffer, case=None, expert_alignment=1, num_worst_tokens=0, **options):
    expected = Expected(world, case or Case(), expert_alignment)
    recv_x, recv_ids, recv_weights, counts, handle, event = dispatch_with_layout(
        buffer,
        *world.put(*expected.mine),
        expected.case.num_experts,
        expert_alignment=expert_alignment,
        num_worst_tokens=num_worst_tokens,
        **options,
    )
    event.current_stream_wait()
    assert len(recv_x) == (num_worst_tokens or len(expected.pairs))
    assert counts == ([] if num_worst_tokens else expected.aligned)
    expected.check_by_rank(recv_x, recv_ids, recv_weights)
    rows = world.put(run_expert(recv_x.cpu(), world.rank))
    combined, weights, event = buffer.combine(rows, handle, recv_weights, **options)
    event.current_stream_wait()
    assert_same(combined, expected.combined_by_rank())
    assert_same(weights, torch.where(expected.case.served(expected.mine[1], world.size) >= 0, expected.mine[2], 0))
    return expected, handle
