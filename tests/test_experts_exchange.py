"""Moving weights, also while ranks die."""

import itertools
import json
import os
import random
import signal
import sys
import threading
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import EvictedError, ExchangeError, MismatchError, Options, RankLostError
from deep_ep_py.experts import schedule
from tests.cases import Case
from tests.placed import check_weights, placed_trip, random_slots, tensors_of, weights_of
from tests.ranks import on_ranks

CASE = Case(hidden=16, tokens=(4, 3, 5), num_experts=5)
OLD, NEW = ((0, 1), (2, 3), (4, 1)), ((3, 4), (0, 0), (1, 2))


def _layer(world, buffer, slots, kind, num_experts=5):
    placement = buffer.place_experts(slots, num_experts)
    return placement, weights_of(placement.local_experts, kind, world.device)


def _at_call(name, number, action):
    """Runs `action` just before this process's call of that number to a function or a method called `name`."""
    calls = itertools.count()

    def profile(frame, event, callee):
        called = frame.f_code.co_name if event == "call" else callee.__name__ if event == "c_call" else None
        if called == name and next(calls) == number:
            sys.setprofile(None)
            action()

    sys.setprofile(profile)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


@on_ranks(4, backends=["native", "network", "cuda"])
def test_the_worked_example_takes_three_transfers(world):
    """On the native backend, the ranks are two hosts of two."""
    buffer = (world.split_into((0, 0, 1, 1)) if world.backend == "native" else world).buffer()
    placement, weights = _layer(world, buffer, [0, 1, 2, 3, 4, 1, 0, 2], "mixed")
    addresses, num_bytes = [each.data_ptr() for each in weights], sum(each[0].nbytes for each in weights)
    moved = buffer.exchange_experts(placement, torch.tensor([1, 0, 0, 0, 4, 0, 3, 2]), weights)
    assert moved == (3, 3 * num_bytes) and placement.by_rank == ((1, 0), (0, 0), (4, 0), (3, 2))
    check_weights(weights, placement.local_experts, "mixed")
    assert addresses == [each.data_ptr() for each in weights]
    assert buffer.exchange_experts(placement, placement.slots, weights) == (0, 0)


@on_ranks(3, backends=["native", "network", "nixl", "cuda"])
def test_layers_move_between_decode_steps(world):
    """The buffers have one lane or the other, and are far smaller than an expert."""
    buffers = world.buffer(256 << 10, 0), world.elastic(256 << 10)
    sizes = (3, 3, 3), (0, 5, 2), (1, 1, 6)
    layers = [_layer(world, buffers[0], random_slots(9, 5, each), "mixed") for each in sizes]
    layers[1][1][0] = layers[1][1][0].view(torch.uint8).mT.contiguous().mT.view(torch.float8_e4m3fn)
    layers[2][1][1] = torch.nn.Parameter(layers[2][1][1].repeat(1, 1, 2)[:, :, :5])
    for step in range(12 if world.backend == "native" else 3):
        placement, weights = layers[step % 3]
        slots = random_slots(step, 5, sizes[step % 3], has_gaps=step % 2)
        buffers[step % 2].exchange_experts(placement, slots, weights)
        assert placement.by_rank == tuple(map(tuple, slots))
        check_weights(weights, slots[world.rank], "mixed")
        for placement, _ in layers:
            placed_trip(world, buffers[0], placement, replace(CASE, seed=step))


@on_ranks(2, backends=["triton"])
def test_the_interpreted_kernels_move_weights(world):
    with torch.inference_mode():
        buffer = world.buffer()
        placement, weights = _layer(world, buffer, [[0, 1], [2]], "small", 3)
        buffer.exchange_experts(placement, [[2, 0], [1]], weights)
    check_weights(weights, placement.local_experts, "small")


@on_ranks(2, backends=["native", "cuda"])
def test_staging_is_one_layer_at_most(world):
    def used_bytes():
        if world.backend == "cuda":
            return torch.cuda.max_memory_allocated()
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    buffer, slots = world.buffer(), torch.arange(16)
    layers = [(buffer.place_experts(slots, 16), [world.put(torch.ones(8, 4 << 20, dtype=torch.uint8))]) for _ in "abc"]
    before = used_bytes()
    for shift, (placement, weights) in zip((3, 8, 5), layers, strict=True):
        buffer.exchange_experts(placement, slots.roll(shift), weights)
    assert used_bytes() - before < 1.3 * weights[0].nbytes


@on_ranks(3, backends=["native", "cuda"])
def test_bad_placements_are_refused_on_every_rank_before_anything_moves(world):
    buffer = world.buffer()
    with torch.inference_mode():
        placement, weights = _layer(world, buffer, OLD, "small")
    other, odd = buffer.place_experts(OLD, 5), world.rank == 1
    omitting, swapped = ((3, 4), (0, 0), (1, 1)), (NEW[1], NEW[0], NEW[2])
    for slots, tensors, error, message in [
        (omitting, weights, ValueError, "slots omits expert 2. Every expert needs a slot"),
        ([0, 1, 2, 3, 4], weights, ValueError, "slots has 5 entries, but the placement has 6 slots"),
        ([[0, 1, 2], [3], [4, 0]], weights, ValueError, "gives rank 0 3 slots, but it has 2"),
        ([0, 1, 2, 3, 4, 5], weights, ValueError, "is 5, but must be from -1 to 4"),
        (torch.zeros(6), weights, TypeError, "is 0.0, but must be an integer"),
        (None, weights, TypeError, "slots has a NoneType"),
        (NEW, weights[0], TypeError, "must be a list of the layer's tensors"),
        (NEW, [weights[0][:1]], ValueError, r"weights\[0\] has shape \[1, 4, 24\], but must start with .* 2 slots"),
        (NEW, [weights[0][:1].expand(2, -1, -1)], ValueError, "its elements overlap"),
        (NEW, [weights[0].to("meta")], (TypeError, ValueError), r"weights\[0\] is"),
    ]:
        with pytest.raises(error, match=message):
            buffer.exchange_experts(placement, slots, tensors)
    for arguments, message in [
        ((placement, swapped, weights), "in the new placement"),
        ((other, NEW, weights), "in the layer"),
        ((placement, NEW, weights[:1]), "in the weights' dtypes and shapes"),
        ((placement, omitting, weights), "omits expert 2" if odd else "rank 1 refused its arguments"),
    ]:
        with pytest.raises(ValueError if "omits" in message else MismatchError, match=message):
            buffer.exchange_experts(*arguments if odd else (placement, NEW, weights))
    with pytest.raises(MismatchError, match=r"place_experts: rank \d differs from rank \d in the placement"):
        buffer.place_experts(NEW if odd else OLD, 5)
    with pytest.raises(ValueError, match="omits expert 2"):
        buffer.place_experts(omitting, 5)
    assert placement.by_rank == OLD
    check_weights(weights, OLD[world.rank], "small")

    def interrupt():
        raise KeyboardInterrupt

    placed_trip(world, buffer, placement, CASE)
    if odd:
        _at_call("_finish", 0, lambda: _at_call("copy_", 1, interrupt))
    try:
        buffer.exchange_experts(placement, NEW, weights)
        assert not odd
    except KeyboardInterrupt:
        assert odd
    assert placement.by_rank == NEW
    check_weights(weights, NEW[world.rank], "small")


# Rank 2 dies as the ranks agree, between two dispatches, before it votes, and while it writes.
DEATHS = {"agreeing": ("agree", 0), "sending": ("_rows_of", 1), "voting": ("cast", 0), "writing": ("_finish", 0)}


@pytest.mark.parametrize("can_shrink", [False, True])
@pytest.mark.parametrize("moment", DEATHS)
@on_ranks(3, backends=["native"], killed=[2])
def test_a_death_leaves_each_layer_wholly_old_or_new(world, moment, can_shrink):
    buffer, survivors = world.buffer(enable_shrink=can_shrink), dist.new_group([0, 1])
    layers = [_layer(world, buffer, OLD, "large") for _ in range(3)]
    buffer.exchange_experts(layers[0][0], NEW, layers[0][1])
    if world.rank == 2:
        _at_call(*DEATHS[moment], _die)
    with pytest.raises((RankLostError, ValueError, MismatchError) if can_shrink else RankLostError):
        for placement, weights in layers[1:]:
            buffer.exchange_experts(placement, NEW, weights)
    outcomes, both = [placement.by_rank for placement, _ in layers], [None, None]
    dist.all_gather_object(both, outcomes, survivors)
    assert both[0] == both[1] and outcomes[::2] == [NEW, OLD]
    assert outcomes[1] in {"voting": (OLD, NEW), "writing": (NEW,)}.get(moment, (OLD,))
    for placement, weights in layers:
        check_weights(weights, placement.local_experts, "large")
        if can_shrink:
            placed_trip(world, buffer, placement, CASE, masked=[2])


@pytest.mark.parametrize("can_shrink", [False, True])
@on_ranks(3, backends=["native", "network", "cuda"], killed=[2])
def test_survivors_agree_after_a_kill_at_a_random_point(world, can_shrink):
    buffer, survivors = world.buffer(enable_shrink=can_shrink), dist.new_group([0, 1])
    placement, weights = _layer(world, buffer, OLD, "small")
    if world.rank == 2:
        threading.Timer(0.03, _die).start()
    # Once rank 2 is masked, a placement soon has an expert on it alone.
    with pytest.raises((RankLostError, ValueError, MismatchError) if can_shrink else RankLostError):
        for step in itertools.count():
            buffer.exchange_experts(placement, random_slots(step, 5, (2, 2, 2)), weights)
    assert placement.doubt is None
    both = [None, None]
    dist.all_gather_object(both, placement.by_rank, survivors)
    assert both[0] == both[1]
    check_weights(weights, placement.local_experts, "small")


@on_ranks(3, backends=["native", "triton", "cuda"], killed=[2])
def test_a_masked_ranks_experts_go_to_other_replicas_or_are_reported(world):
    buffer = world.buffer(enable_shrink=True)
    placement, weights = _layer(world, buffer, [[0, 1, 2], [3, -1, 1], [4, 1, 3]], "small")
    assert buffer.lost_experts(placement) == []
    dist.barrier()
    if world.rank == 2:
        _die()
    buffer.low_latency_update_mask_buffer(2, True)
    assert buffer.lost_experts(placement) == [4]
    placed_trip(world, buffer, placement, replace(CASE, tokens=(3,)), masked=[2])
    if world.backend == "triton":
        return

    with pytest.raises(ValueError, match=r"omits expert 3\. Every expert needs a slot on a rank that is not masked"):
        buffer.exchange_experts(placement, [[0, 1, 2], [0, 1, 2], [4, 1, 3]], weights)
    buffer.exchange_experts(placement, [[0, 3, 2], [3, 0, 1], [-1, -1, -1]], weights)
    assert buffer.lost_experts(placement) == [4] and placement.by_rank[2] == (4, 1, 3)
    whole = [[0, 3, 2], [4, 0, 1], [-1, -1, -1]]
    with pytest.raises(ValueError if world.rank else MismatchError, match=r"no rank can send it|rank 1 refused"):
        buffer.exchange_experts(placement, whole, weights)
    buffer.exchange_experts(placement, whole, weights, restored={4: tensors_of(4, "small")})
    assert buffer.lost_experts(placement) == []
    check_weights(weights, whole[world.rank], "small")
    assert placed_trip(world, buffer, placement, CASE, masked=[2]).served.equal(CASE.inputs(world.rank)[1])


@on_ranks(3, backends=["native", "cuda"])
def test_a_rank_that_comes_back_learns_what_moved(world):
    buffer = world.buffer(enable_shrink=True)
    placement, weights = _layer(world, buffer, OLD, "small")
    dist.barrier()
    if world.rank < 2:
        buffer.low_latency_update_mask_buffer(2, True)
        buffer.exchange_experts(placement, [[3, 2], [1, 0], [0, 0]], weights)
        missed = buffer.place_experts(NEW, 5)
    dist.barrier()
    if world.rank == 2:
        with pytest.raises(EvictedError):
            buffer.exchange_experts(placement, NEW, weights)
    buffer.low_latency_clean_mask_buffer()
    assert placement.by_rank == ((3, 2), (1, 0), (4, 1)) and buffer.place_experts(OLD, 5).layer == 2
    assert world.rank == 2 or buffer.lost_experts(missed) == [1, 2]
    check_weights(weights, placement.local_experts, "small")
    placed_trip(world, buffer, placement, CASE)


@on_ranks(2, backends=["native"])
def test_ranks_that_a_late_vote_has_split_are_stopped_and_mended(world):
    buffer = world.buffer(timeout=0.3)
    placement, weights = _layer(world, buffer, [[0, 1, 2], [3, 4, 0]], "small")
    if world.rank == 1:
        _at_call("cast", 0, dist.barrier)
        buffer.exchange_experts(placement, [[0, 1, 3], [3, 4, 2]], weights)
    else:
        with pytest.raises(ExchangeError, match="rank 1 did not take part"):
            buffer.exchange_experts(placement, [[0, 1, 3], [3, 4, 2]], weights)
        dist.barrier()
    dist.barrier()
    buffer.clean_low_latency_buffer(0, 0, 0)
    if world.rank == 0:
        with pytest.raises(ValueError, match=r"may disagree on the placement of layer 0.* Call sync_placement"):
            placed_trip(world, buffer, placement, CASE)
    dist.barrier()
    buffer.sync_placement(placement)
    assert placement.by_rank == ((0, 1, 2), (3, 4, 2))
    check_weights(weights, placement.local_experts, "small")
    placed_trip(world, buffer, placement, CASE)


@on_ranks(2, backends=["native"])
def test_moves_are_logged(world, tmp_path):
    with world.buffer(options=Options(trace_dir=str(tmp_path))) as buffer:
        placement, weights = _layer(world, buffer, [[0, 1, 2], [3, 4]], "small")
        placed_trip(world, buffer, placement, CASE)
        buffer.exchange_experts(placement, [[0, 3, 2], [1, 4]], weights)
        with pytest.raises(ValueError):
            buffer.exchange_experts(placement, [0] * 5, weights)
    (log,) = tmp_path.glob(f"*rank{world.rank}*")
    done, refused = (each for each in map(json.loads, log.read_text().splitlines()) if "tensor_bytes" in each)
    assert (done["op"], done["outcome"], refused["outcome"]) == ("exchange_experts", "ok", "ValueError")
    assert (done["layer"], done["old"], done["new"]) == (0, [[0, 1, 2], [3, 4]], [[0, 3, 2], [1, 4]])
    assert (done["tensor_bytes"], done["bytes"], refused["bytes"]) == ([192, 12], 204, 0)


@pytest.mark.native
def test_a_schedule_sends_each_missing_expert_once_from_near_by():
    for seed in range(200):
        choose = random.Random(seed)
        sizes, num_experts = [choose.randint(1, 5) for _ in range(choose.randint(3, 12))], 3
        old, new = (random_slots(seed + offset, num_experts, sizes, True) for offset in (0, 999))
        hosts = {rank: rank // 4 for rank in range(len(sizes))}
        sends = schedule.plan_sends(old, new, hosts)
        arrivals = sorted((rank, send.expert) for send in sends for rank in send.targets)
        assert arrivals == [(rank, each) for rank in hosts for each in sorted({*new[rank]} - {-1, *old[rank]})]
        for source, slot, expert, targets in sends:
            assert old[source][slot] == expert
            near = {hosts[rank] for rank in hosts if expert in old[rank]} - {hosts[source]}
            assert near.isdisjoint(hosts[rank] for rank in targets)
        for wave in schedule.one_at_a_time(sends):
            sources, targets = [send.source for send in wave], [rank for send in wave for rank in send.targets]
            assert len(set(sources)) == len(sources) and len(set(targets)) == len(targets)
        assert sorted(itertools.chain(*schedule.all_at_once(sends))) == sends
