"""Low-latency dispatch and combine against the oracle."""

import random
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import Buffer
from tests import oracle
from tests.cases import Case, LowLatencyTrip, assert_same, low_latency_trip, run_expert
from tests.ranks import on_ranks

CASTS = [{"use_fp8": False}, {}, {"round_scale": True}, {"round_scale": True, "use_ue8m0": True}]


@on_ranks(1, 2, 3, 6)
def test_random_calls(world):
    buffer = world.buffer()
    for seed in range(60 if world.is_fast else 12 // world.size):
        choose = random.Random(seed)
        flags = {name: choose.random() < 0.3 for name in ("use_logfmt", "sums_early", "return_recv_hook")}
        low_latency_trip(world, buffer, Case.random(100 * world.size + seed), **choose.choice(CASTS), **flags)


@on_ranks(2)
def test_every_cast_with_a_short_last_group(world):
    buffer = world.buffer()
    for cast in CASTS:
        low_latency_trip(world, buffer, Case(tokens=(2, 1), hidden=2880), **cast)


@on_ranks(2)
def test_many_picks(world):
    for num_topk, hint_keywords in ((16, {}), (33, {"num_topk": 33})):
        case = Case(tokens=(2,), max_tokens=2, hidden=1024, num_experts=40, num_topk=num_topk)
        buffer = world.buffer(Buffer.get_low_latency_rdma_size_hint(2, 1024, 2, 40, **hint_keywords))
        low_latency_trip(world, buffer, replace(case, spread=0.1), use_logfmt=True)
    with pytest.raises(ValueError, match=r"too small.*num_topk=33"):
        LowLatencyTrip(world, world.buffer(Buffer.get_low_latency_rdma_size_hint(2, 1024, 2, 40)), case)


@on_ranks(3)
def test_extreme_routings(world):
    buffer = world.buffer()
    for case in (
        Case(tokens=(0, 4, 4), only_expert=7),  # rank 0 neither sends nor receives
        Case(tokens=(0,)),
        Case(only_expert=-1),
        Case(tokens=(6,), only_expert=2),  # one expert gets every token, at the limit, three times each
        Case(num_experts=5),
        Case(num_experts=2),
    ):
        low_latency_trip(world, buffer, case)
        low_latency_trip(world, buffer, case, sums_early=True)


def _strided(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def _misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@on_ranks(2)
def test_strides_id_types_and_torch_modes(world):
    buffer = world.buffer()
    with torch.inference_mode():
        low_latency_trip(world, buffer, Case(id_dtype=torch.int32), prepare=_strided)
    trip = low_latency_trip(world, buffer, prepare=_misaligned)
    assert not trip.combined.is_inference()
    torch.use_deterministic_algorithms(True)
    low_latency_trip(world, buffer)


@on_ranks(2)
def test_out_zero_copy_and_many_combines_on_one_handle(world):
    trip = LowLatencyTrip(world, world.buffer(), Case(spread=0.1)).check_dispatch()
    out = world.put(torch.empty_like(trip.xs[world.rank]))
    assert trip.combine(out=out).check_combine().combined is out
    trip.combine(zero_copy=True).check_combine()
    trip.combine(zero_copy=True, return_recv_hook=True).check_combine()
    trip.combine(use_logfmt=True).check_combine()


@on_ranks(2)
def test_out_may_overlap_the_rows(world):
    trip = LowLatencyTrip(world, world.buffer(), Case()).check_dispatch()
    rows, (x, ids, weights) = trip.expert_rows(), trip.case.inputs(world.rank)
    out = rows.view(-1, x.shape[1])[: len(x)]
    trip.buffer.low_latency_combine(rows, *world.put(ids, weights), trip.handle, out=out)
    assert_same(out, oracle.combine([run_expert(x, picks) for picks in ids.T.contiguous()], ids, weights))


@on_ranks(2)
def test_combine_may_drop_and_reorder_picks(world):
    trip = LowLatencyTrip(world, world.buffer(), Case()).check_dispatch()
    x, ids, weights = trip.case.inputs(world.rank)
    ids = ids.flip(1)
    ids[::2, 0] = -1
    combined, _, _ = trip.buffer.low_latency_combine(trip.expert_rows(), *world.put(ids, weights), trip.handle)
    assert_same(combined, oracle.combine([run_expert(x, picks) for picks in ids.T.contiguous()], ids, weights))


@on_ranks(2)
def test_statistics(world):
    buffer = world.buffer()
    counts, waits = world.put(torch.ones(4, dtype=torch.int32), torch.zeros(2, 2, dtype=torch.int64))
    for _ in range(2):
        trip = LowLatencyTrip(world, buffer, Case(), cumulative_local_expert_recv_stats=counts).check_dispatch()
    assert counts.tolist() == (1 + 2 * trip.recv_count).tolist()

    trip.combine().check_combine()
    dist.barrier()
    if world.rank == 1:
        time.sleep(1)
    trip.combine(combine_wait_recv_cost_stats=waits).check_combine()
    if world.rank == 0:
        assert waits[0, 1] > 2e8 > waits[0, 0] and not waits[1].any()


@on_ranks(2)
def test_events_and_hooks_are_there_only_when_asked_for(world):
    buffer = world.buffer()
    trip = LowLatencyTrip(world, buffer, Case())
    assert trip.event.event is None and trip.hook is None
    trip = LowLatencyTrip(world, buffer, Case(), async_finish=True)
    assert trip.event.event is not None
    with trip.check_dispatch().combine(async_finish=True).event:
        Buffer.capture().current_stream_wait()
    trip.check_combine()


@on_ranks(2, backends=["native", "cuda"])
def test_offsets_past_two_gigabytes(world):
    """The last expert's rows, and the second slot, lie past 2^31 bytes. Only the pages in use are touched."""
    case = Case(tokens=(2,), max_tokens=8192, hidden=16384, num_experts=12, num_topk=2, only_expert=11)
    trip = LowLatencyTrip(world, world.buffer(5 << 30), case, use_fp8=False).check_dispatch()
    assert trip.recv_x[-1].data_ptr() - trip.recv_x.data_ptr() > 2**31
    x, ids, weights = case.inputs(world.rank)
    for _ in range(2):
        combined, _, _ = trip.buffer.low_latency_combine(trip.recv_x, *world.put(ids, weights), trip.handle)
        assert_same(combined, oracle.combine([x, x], ids, weights))
