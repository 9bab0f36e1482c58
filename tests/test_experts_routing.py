"""Dispatch and combine under a placement."""

import random
from dataclasses import replace

import pytest
import torch

from deep_ep_py import MismatchError
from tests import oracle
from tests.cases import Case, assert_same, run_expert
from tests.placed import Placed, placed_trip, random_slots, slots_picked
from tests.ranks import on_ranks

SMALL = Case(hidden=16, tokens=(4, 3), num_experts=4)
UNEVEN = [[3, 1], [0, 1, 2, 1]]


def _by_rank_trip(world, buffer, placement, case, **options):
    expected = Placed(world, case, placement.by_rank)
    x, ids, weights = world.put(*expected.mine)
    per_rank, _, per_slot, in_rank, _ = buffer.get_dispatch_layout(ids, case.num_experts, placement=placement)
    picked = expected.picked[world.rank]
    assert per_slot.tolist() == [int((picked == slot).any(1).sum()) for slot in range(len(placement.slots))]
    recv_x, recv_ids, recv_weights, counts, handle, _ = buffer.dispatch(
        x, None, per_rank, None, in_rank, per_slot, ids, weights, placement=placement, **options
    )
    pairs = oracle.arrivals(expected.picked, expected.slots)
    local = oracle.gather(expected.picked, pairs) - expected.first
    assert_same(recv_x[: len(pairs)], oracle.gather(expected.xs, pairs))
    assert_same(recv_ids[: len(pairs)], torch.where((local >= 0) & (local < len(expected.slots)), local, -1))
    assert counts == ([] if options else expected.counts.tolist())
    _, returned, _ = buffer.combine(recv_x, handle, recv_weights)
    assert_same(returned, torch.where(picked >= 0, expected.mine[2], 0))


def _expanded_trip(world, buffer, placement, case, **options):
    expected = Placed(world, case, placement.by_rank)
    x, ids, weights = world.put(*expected.mine)
    stats = world.put(torch.zeros(len(expected.slots), dtype=torch.int32))
    rows, _, _, handle, _ = buffer.dispatch(x, ids, weights, stats, do_expand=True, placement=placement, **options)
    again = buffer.dispatch(x, None, None, stats, handle=handle)[0]
    sent = oracle.gather(expected.xs, [pair for group in expected.groups for pair in group])
    assert_same(rows[: len(sent)], sent)
    assert_same(again[: len(sent)], sent)
    assert_same(stats, 2 * expected.counts)
    assert_same(handle.num_unaligned_recv_tokens_per_expert, expected.counts)
    assert_same(handle.psum_num_recv_tokens_per_expert, expected.counts.cumsum(0).int())
    assert_same(handle.topk_idx, expected.mine[1])
    assert handle.num_experts == case.num_experts
    assert handle.num_recv_tokens_per_expert_list == ([] if options else expected.counts.tolist())
    ones = world.put(torch.ones(len(rows), 1))
    distinct = [len(set(picks) - {-1}) for picks in expected.mine[1].tolist()]
    assert buffer.combine(ones, handle)[0].flatten().tolist() == distinct


@on_ranks(3, backends=["native", "network", "cuda"])
def test_any_placement_gives_the_same_bits_in_every_kind_of_call(world):
    buffer, elastic = world.buffer(), world.elastic(num_max_tokens_per_rank=12)
    for seed in range(25 if world.backend == "native" else 4):
        case, choose = Case.random(seed), random.Random(seed)
        sizes = [choose.randint(0, case.num_experts + 1) for _ in range(world.size)]
        sizes[seed % world.size] += max(0, case.num_experts - sum(sizes))
        sizes = sizes if seed % 4 else [case.num_experts // 2 + 1] * world.size
        placement = buffer.place_experts(random_slots(seed, case.num_experts, sizes, seed % 2), case.num_experts)
        placed_trip(world, buffer, placement, case, zero_copy=seed % 3 == 1, return_recv_hook=seed % 2)
        _by_rank_trip(world, buffer, placement, case, **{"num_worst_tokens": 40} if seed % 2 else {})
        _expanded_trip(world, elastic, placement, case, **{"do_cpu_sync": False} if seed % 3 else {})


@on_ranks(2, backends=["triton"])
def test_the_interpreted_kernels_follow_a_placement(world):
    buffer = world.buffer()
    placement = buffer.place_experts(UNEVEN, 4)
    placed_trip(world, buffer, placement, SMALL, return_recv_hook=True)
    _by_rank_trip(world, buffer, placement, replace(SMALL, id_dtype=torch.int32))


@on_ranks(4, backends=["native", "cuda"])
def test_attention_and_experts_on_different_ranks(world):
    buffer, case = world.buffer(), Case(tokens=(6, 5, 0, 0), num_experts=5)
    placement = buffer.place_experts([[], [], [0, 1, 2], [3, 4, 0]], 5)
    expected = placed_trip(world, buffer, placement, case)
    assert (len(expected.mine[0]) > 0, expected.counts.sum() > 0) == (world.rank < 2, world.rank >= 2)
    _by_rank_trip(world, buffer, placement, case)
    for tokens in (case.tokens, (6,)):  # rows this large are read where they lie
        placed_trip(
            world, world.buffer(16 << 20), placement, replace(case, tokens=tokens, hidden=20_000), zero_copy=True
        )
    x, ids, _ = world.put(*expected.mine)
    (rows, scales), *_ = buffer.low_latency_dispatch(x, ids, 6, 5, placement=placement)
    assert len(rows) == len(scales) == placement.num_local_slots
    load = buffer.gather_expert_load(placement, world.put(expected.counts))
    all_ids = torch.cat([case.inputs(rank)[1] for rank in range(world.size)])
    assert load.tolist() == [int((all_ids == expert).any(1).sum()) for expert in range(5)]


@on_ranks(1, backends=["native", "triton", "cuda"])
def test_replicas_take_turns_and_bad_ids_are_named(world):
    buffer, slots = world.buffer(), [[2, 0, 2, 1, 2, 0]]
    placement = buffer.place_experts(slots, 3)
    # More tokens than a Triton program looks at together. Only every third picks expert 2.
    ids = torch.tensor([[2, 0, 2] * 6, [1, 0, -1] * 6, [0, 1, 1] * 6] * 15)
    per_slot = buffer.get_dispatch_layout(world.put(ids), 3, placement=placement)[2]
    assert per_slot.tolist() == [5, 23, 5, 30, 5, 22]
    assert per_slot.tolist() == [int((slots_picked(ids, 0, slots) == slot).any(1).sum()) for slot in range(6)]

    x, weights = world.put(torch.randn(2, 8), torch.rand(2, 2))
    for bad in (3, -2, 1 << 40):
        with pytest.raises(ValueError, match=f"id {bad} for token 1, but num_experts is 3"):
            buffer.low_latency_dispatch(x, world.put(torch.tensor([[0, 1], [2, bad]])), 2, 3, placement=placement)
            buffer.synchronize()
    ids = world.put(torch.tensor([[0, 1], [2, 0]]))
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 2, 3, use_fp8=False, placement=placement)
    with pytest.raises(ValueError, match="id 1 for token 1, but the handle's dispatch did not send it"):
        buffer.low_latency_combine(rows, world.put(torch.tensor([[0, 1], [1, 0]])), weights, handle)
        buffer.synchronize()
    fewer = torch.tensor([[1, 0], [0, -1]])
    combined, _, _ = buffer.low_latency_combine(rows, world.put(fewer), weights, handle)
    assert_same(combined, oracle.combine([x.cpu()] * 2, fewer, weights.cpu()))


@on_ranks(2, backends=["native", "cuda"])
def test_bad_arguments_and_old_handles(world):
    buffer, expected = world.buffer(), Placed(world, SMALL, UNEVEN)
    placement, (x, ids, weights) = buffer.place_experts(UNEVEN, 4), world.put(*expected.mine)
    with pytest.raises(TypeError, match="placement is a list, but must be what place_experts returned"):
        buffer.low_latency_dispatch(x, ids, 6, 4, placement=UNEVEN)
    with pytest.raises(ValueError, match="num_experts is 6, but the placement has 4 experts"):
        buffer.low_latency_dispatch(x, ids, 6, 6, placement=placement)
    with pytest.raises(TypeError, match=r"topk_idx has dtype torch\.float32"):
        buffer.low_latency_dispatch(x, weights, 6, 4, placement=placement)
    with pytest.raises(ValueError, match=r"recv_stats has shape \[3\]"):
        buffer.low_latency_dispatch(x, ids, 6, 4, ids.new_zeros(3).int(), placement=placement)
    with pytest.raises(ValueError, match="placement is given, so topk_idx must be too"):
        buffer.dispatch(x, placement=placement)

    rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, 6, 4, use_fp8=False, placement=placement)
    with pytest.raises(ValueError, match=r"topk_idx has shape \[\d, 2\]"):
        buffer.low_latency_combine(rows, ids[:, :2], weights, handle)
    with pytest.raises(ValueError, match=r"x has shape \[1, 12, 16\]"):
        buffer.low_latency_combine(rows[:1], ids, weights, handle)
    for slot, expert in enumerate(placement.local_experts):
        rows[slot, : counts[slot]] = run_expert(rows[slot, : counts[slot]].cpu(), expert)
    buffer.exchange_experts(placement, [[0, 2], [1, 3, 3, 0]], [x.new_zeros(len(rows), 1)])
    assert_same(buffer.low_latency_combine(rows, ids, weights, handle)[0], expected.combined())


@on_ranks(2, backends=["native", "triton", "cuda"])
def test_ranks_that_pass_different_layers_placements_are_told(world):
    buffer = world.buffer()
    mine = [buffer.place_experts(slots, 4) for slots in ([0, 1, 2, 3], [3, 2, 1, 0])][world.rank]
    x, ids, _ = world.put(*SMALL.inputs(world.rank))
    for call in (
        lambda: buffer.low_latency_dispatch(x, ids, 6, 4, placement=mine),
        lambda: buffer.dispatch(x, topk_idx=ids, placement=mine),
    ):
        with pytest.raises(MismatchError, match=f"the placement.*layer {world.rank}.*layer {1 - world.rank}"):
            call()
            buffer.synchronize()
        buffer.clean_low_latency_buffer(1, 1, 1)


@on_ranks(2, backends=["cuda"])
def test_a_graph_follows_a_change_of_placement(world):
    buffer, (x, ids, _) = world.buffer(), world.put(*SMALL.inputs(world.rank))
    placement, graph = buffer.place_experts(UNEVEN, 4), torch.cuda.CUDAGraph()
    buffer.low_latency_dispatch(x, ids, 6, 4, placement=placement)
    with torch.cuda.graph(graph):
        counts = buffer.low_latency_dispatch(x, ids, 6, 4, placement=placement)[1]
    for seed in range(3):
        slots = random_slots(seed, 4, (2, 4))
        buffer.exchange_experts(placement, slots, [x.new_zeros(len(counts), 1)])
        graph.replay()
        assert_same(counts, Placed(world, SMALL, slots).counts)


@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_kernels_compile(capability):
    from deep_ep_py.kernels.placement import PlaceArgs
    from deep_ep_py.kernels.triton import placement
    from tests import gpu_compile

    shape = {80: (1, 1, 4), 90: (256, 8, 8), 100: (100, 33, 8)}[capability]
    for kernel in (placement.place_ids, placement.place_ids_again):
        compiled = gpu_compile.compile_for(capability, (kernel, (PlaceArgs,), placement.spec_for(*shape)))
        assert gpu_compile.resources(compiled)["STACK"] == 0
        assert "ld.global.nc" not in compiled.asm["ptx"], "the tables and the mask change between launches"
