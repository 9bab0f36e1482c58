"""Going on without ranks that are lost, and taking them back."""

import os
import signal
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import EvictedError
from tests import oracle
from tests.cases import (
    Case,
    Expected,
    LowLatencyTrip,
    assert_same,
    dispatch_with_layout,
    high_throughput_trip,
    low_latency_trip,
    run_expert,
)
from tests.ranks import BACKENDS, on_ranks

SMALL = Case(hidden=16, tokens=(3, 2, 4))


def _masked(world, buffer):
    status = world.put(torch.full((world.size,), 7, dtype=torch.int32))
    buffer.low_latency_query_mask_buffer(status)
    return status.nonzero().flatten().tolist()


def _both_modes(world, buffer, case):
    low_latency_trip(world, buffer, case, use_fp8=False)
    high_throughput_trip(world, buffer, case)
    assert _masked(world, buffer) == list(case.lost)


def _recover_as_vllm_does(buffer, dead):
    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()
    for rank in dead:
        buffer.low_latency_update_mask_buffer(rank, True)


def _pids(world):
    pids = [None] * world.size
    dist.all_gather_object(pids, os.getpid())
    return pids


@on_ranks(3, killed=[1])
def test_a_dead_rank_is_masked_and_vllms_recovery_works(world):
    buffer, lost = world.buffer(1 << 20, enable_shrink=True), replace(SMALL, lost=(1,))
    before = LowLatencyTrip(world, buffer, SMALL, use_fp8=False).check_dispatch()
    assert _masked(world, buffer) == []
    dist.barrier()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    before.case = lost  # its rows have arrived, but none come back from it
    before.combine().check_combine()
    _both_modes(world, buffer, lost)
    buffer.clean_low_latency_buffer(6, 16, 8)
    assert _masked(world, buffer) == [1]
    pending = LowLatencyTrip(world, buffer, lost, use_fp8=False, return_recv_hook=True)
    _recover_as_vllm_does(buffer, [1])
    with pytest.raises(ValueError, match="dropped by a reset"):
        pending.hook()
    with pytest.raises(ValueError, match="before a mask reset"):
        before.combine()
    low_latency_trip(world, buffer, lost, sums_early=True, return_recv_hook=True)
    for seed in range(12 * world.is_fast):
        _both_modes(world, buffer, replace(Case.random(seed), lost=(1,)))


@on_ranks(3, backends=BACKENDS)
def test_a_frozen_rank_is_masked_cannot_write_late_and_comes_back(world):
    pids, survivors = _pids(world), dist.new_group([0, 1])
    buffer = world.buffer(1 << 20, enable_shrink=True, timeout=2 if world.is_fast else 5)
    case = replace(SMALL, only_expert=7)  # rank 2 owes the others every row
    trip = LowLatencyTrip(world, buffer, case, use_fp8=False).check_dispatch()
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
        trip.combine(return_recv_hook=True)  # the late write
        buffer.synchronize()
        dist.barrier()
        with pytest.raises(EvictedError, match=r"rank 2 has been masked by rank [01]"):
            trip.hook()
            LowLatencyTrip(world, buffer, case)
            buffer.synchronize()
        with pytest.raises(EvictedError):
            buffer.clean_low_latency_buffer(6, 16, 8)
            buffer.synchronize()
    else:
        trip.case = replace(case, lost=(2,))
        trip.combine().check_combine()
        # Two calls later, rows wait in the same slot while rank 2 wakes and writes.
        waiting = LowLatencyTrip(world, buffer, replace(SMALL, lost=(2,)), use_fp8=False).combine(return_recv_hook=True)
        buffer.synchronize()
        dist.barrier(survivors)
        os.kill(pids[2], signal.SIGCONT)
        dist.barrier()
        time.sleep(0.1)
        waiting.check_combine()
        assert _masked(world, buffer) == [2]
    _recover_as_vllm_does(buffer, [])
    _both_modes(world, buffer, SMALL)


@on_ranks(3, backends=["native", "triton", "cuda"])
def test_a_rank_that_waits_for_the_frozen_one_is_not_masked(world):
    """Rank 0 has masked rank 2 at once, and waits longer than its own deadline for rank 1, which waits for rank 2."""
    secs = 1 if world.is_fast else 3
    buffer = world.buffer(1 << 20, enable_shrink=True, timeout=secs * (1 + world.rank))
    if world.rank == 0:
        buffer.low_latency_update_mask_buffer(2, True)
    if world.rank < 2:
        low_latency_trip(world, buffer, replace(SMALL, lost=(2,)), use_fp8=False)
        assert _masked(world, buffer) == [2]
    dist.barrier()


@on_ranks(3, killed=[0])
def test_a_repeated_routing_keeps_the_rows_of_a_lost_rank(world):
    buffer = world.buffer(0, 24 << 10, enable_shrink=True)
    case = replace(SMALL, tokens=(9, 2, 3), hidden=512)  # several rounds
    expected, handle = high_throughput_trip(world, buffer, case)
    dist.barrier()
    if world.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    rows = buffer.dispatch(world.put(expected.mine[0]), handle)[0]
    assert_same(rows, oracle.gather([torch.zeros_like(expected.xs[0]), *expected.xs[1:]], expected.pairs))
    combined = buffer.combine(world.put(run_expert(rows.cpu(), world.rank)), handle)[0]
    assert_same(combined, Expected(world, replace(case, lost=(0,))).combined_by_rank())


@on_ranks(3, backends=["native", "triton", "cuda"])
def test_ranks_agree_on_the_rounds_when_only_one_has_masked_the_longest(world):
    buffer = world.buffer(0, 24 << 10, enable_shrink=True)
    case = replace(SMALL, tokens=(2, 3, 9), hidden=512)
    if world.rank == 0:
        buffer.low_latency_update_mask_buffer(2, True)
    dist.barrier()
    if world.rank == 2:
        with pytest.raises(EvictedError):
            dispatch_with_layout(buffer, *world.put(*case.inputs(2)), case.num_experts)
    else:
        for _ in range(2):
            high_throughput_trip(world, buffer, replace(case, lost=(2,)))
    dist.barrier()


@on_ranks(2, backends=["native"])
def test_a_masked_rank_waits_for_the_others_to_reset(world):
    buffer = world.buffer(enable_shrink=True, timeout=0.5 if world.rank else 1)
    if world.rank == 0:
        buffer.low_latency_clean_mask_buffer()
        low_latency_trip(world, buffer, Case(lost=(1,)))
    dist.barrier()
    if world.rank == 1:
        with pytest.raises(EvictedError, match=r"still masked by rank 0.*Call it again"):
            buffer.low_latency_clean_mask_buffer()
    dist.barrier()
    buffer.low_latency_clean_mask_buffer()
    _both_modes(world, buffer, Case())


@on_ranks(2, backends=["native"])
def test_bad_mask_calls(world):
    with pytest.raises(ValueError, match="needs a buffer that was built with enable_shrink=True"):
        world.buffer().low_latency_clean_mask_buffer()
    buffer, other = world.buffer(enable_shrink=True), 1 - world.rank
    buffer.low_latency_update_mask_buffer(other)
    for call, error, message in (
        (lambda: buffer.low_latency_update_mask_buffer(2, True), ValueError, "rank_to_mask is 2"),
        (lambda: buffer.low_latency_update_mask_buffer(world.rank, True), ValueError, "which is this rank"),
        (lambda: buffer.low_latency_query_mask_buffer(torch.zeros(2)), TypeError, "mask_status"),
    ):
        with pytest.raises(error, match=message):
            call()
    _both_modes(world, buffer, Case())
    if world.rank == 0:
        buffer.low_latency_update_mask_buffer(1, True)
        with pytest.raises(ValueError, match="cannot take it back"):
            buffer.low_latency_update_mask_buffer(1, False)
