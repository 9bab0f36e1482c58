"""Ranks that die, stop, are interrupted or disagree."""

import gc
import os
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import Buffer, ExchangeError, ExchangeTimeoutError, MismatchError, RankLostError
from tests.cases import Case, LowLatencyTrip, high_throughput_trip, low_latency_trip
from tests.ranks import BACKENDS, on_ranks


def _dispatch(world, buffer, case=None, **options):
    LowLatencyTrip(world, buffer, case or Case(), **options)
    buffer.synchronize()


def _leftovers():
    """This process's mappings and descriptors of buffers and of other processes."""
    gc.collect()
    with open("/proc/self/maps") as maps:
        found = [line for line in maps if "memfd:deep_ep" in line]
    with os.scandir("/proc/self/fd") as entries:
        targets = [os.readlink(entry) for entry in entries]
    return found + [target for target in targets if "memfd:deep_ep" in target or "pidfd" in target]


@on_ranks(3, backends=BACKENDS, killed=[1])
def test_a_killed_rank_is_named_and_nothing_is_left(world):
    buffer = world.buffer()
    trip = low_latency_trip(world, buffer)
    assert _leftovers()
    dist.barrier()
    if world.rank == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(RankLostError, match=r"low_latency_dispatch: rank 1 (\(pid \d+\) )?died") as caught:
        _dispatch(world, buffer)
    assert caught.value.rank == 1
    assert time.monotonic() - start < 10, "the death was noticed, not the deadline of 100 s"
    with pytest.raises(RankLostError, match=r"failed earlier.*rank 1"):
        trip.combine()
    buffer.destroy()
    assert not _leftovers()


@pytest.mark.parametrize("seed", range(3))
@on_ranks(3, backends=["native", "network"], killed=[2])
def test_a_kill_at_a_random_point(world, seed):
    buffer = world.buffer()
    if world.rank == 2:
        threading.Timer(0.05 + 0.037 * seed, os.kill, (os.getpid(), signal.SIGKILL)).start()
    with pytest.raises(RankLostError) as caught:
        for call in range(10_000):
            low_latency_trip(world, buffer, Case(seed=call), return_recv_hook=call % 2)
            high_throughput_trip(world, buffer, Case(tokens=(900,), seed=call))
    assert caught.value.rank == 2


@on_ranks(2)
def test_a_dropped_buffer_is_freed_and_its_peers_are_told(world):
    buffer = world.buffer()
    handle = low_latency_trip(world, buffer).handle
    if world.rank == 0:
        with pytest.raises(RankLostError, match=r"rank 1 has destroyed its buffer"):
            _dispatch(world, buffer)
    del buffer
    dist.barrier()
    assert handle[2] == 6 and (world.backend == "cuda" or not _leftovers())


@on_ranks(3, backends=["native", "network"])
def test_a_frozen_rank_is_named_even_by_ranks_that_wait_for_another(world):
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    buffer = world.buffer(timeout=2 if world.rank == 1 else 1)
    # Rank 1 waits for rank 2 in the first call. Rank 0 skips that wait, and gets to wait for both in the second.
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        with pytest.raises(ExchangeTimeoutError, match="rank 2") as caught:
            if world.rank == 0:
                LowLatencyTrip(world, buffer, Case(), return_recv_hook=True)
            _dispatch(world, buffer)
        assert caught.value.rank == 2 and "rank 1" not in str(caught.value)
        dist.new_group([0, 1], use_local_synchronization=True).barrier().wait()
        os.kill(pids[2], signal.SIGCONT)
    dist.barrier()
    buffer.clean_low_latency_buffer(6, 256, 8)
    low_latency_trip(world, buffer)


@on_ranks(2, backends=["native", "network"])
def test_time_spent_suspended_does_not_count_against_a_peer(world):
    pids = [None] * 2
    dist.all_gather_object(pids, os.getpid())
    buffer = world.buffer(timeout=3)
    if world.rank == 1:
        time.sleep(0.3)
        os.kill(pids[0], signal.SIGSTOP)
        time.sleep(3.5)
        os.kill(pids[0], signal.SIGCONT)
        time.sleep(0.3)
    low_latency_trip(world, buffer)


@on_ranks(2)
def test_a_deadline(world):
    buffer = world.buffer(timeout=3)
    if world.rank == 0:
        with pytest.raises(ExchangeTimeoutError, match="low_latency_dispatch: rank 1 did not take part within 3 s"):
            _dispatch(world, buffer)
    dist.barrier()


@on_ranks(2, backends=["native", "network"])
def test_ctrl_c_ends_a_wait_and_peers_are_told(world):
    buffer = world.buffer()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if world.rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()  # it can only fire if the GIL is free
        with pytest.raises(KeyboardInterrupt):
            _dispatch(world, buffer)
    dist.barrier()
    if world.rank == 1:
        with pytest.raises(RankLostError, match="rank 0 was interrupted by KeyboardInterrupt"):
            low_latency_trip(world, buffer)
    buffer.clean_low_latency_buffer(6, 256, 8)
    low_latency_trip(world, buffer)


@on_ranks(2)
def test_ranks_that_disagree_learn_both_values_and_can_reset(world):
    buffer, case = world.buffer(), Case()
    for change, options, message in (
        ({"hidden": 128}, {}, "hidden size.*(256.*128|128.*256)"),
        ({"max_tokens": 7}, {}, "num_max_dispatch_tokens_per_rank.*(6.*7|7.*6)"),
        ({"num_experts": 12}, {}, "num_experts.*(8.*12|12.*8)"),
        ({"num_topk": 2}, {}, "num_topk"),
        ({"dtype": torch.float16}, {}, "dtype.*torch.float16"),
        ({}, {"use_fp8": False}, "quantisation.*use_fp8=False"),
    ):
        with pytest.raises(MismatchError, match=message):
            _dispatch(world, buffer, replace(case, **change), **options) if world.rank else _dispatch(world, buffer)
        buffer.clean_low_latency_buffer(6, 256, 8)
    trips = [LowLatencyTrip(world, buffer, case) for _ in range(2)]
    with pytest.raises(MismatchError, match="the dispatch that the handle is from"):
        trips[world.rank].combine().buffer.synchronize()
    buffer.clean_low_latency_buffer(6, 256, 8)
    with pytest.raises(MismatchError, match=r"the call.*low_latency_combine"):
        trips[0].combine().buffer.synchronize() if world.rank else _dispatch(world, buffer)
    buffer.clean_low_latency_buffer(6, 256, 8)
    low_latency_trip(world, buffer)


@on_ranks(2)
def test_a_hook_that_a_reset_dropped_says_so(world):
    buffer = world.buffer()
    early = LowLatencyTrip(world, buffer, Case(), return_recv_hook=True)
    with pytest.raises(MismatchError):
        _dispatch(world, buffer, Case(num_topk=1 + world.rank))
    buffer.clean_low_latency_buffer(6, 256, 8)
    with pytest.raises(ValueError, match="dropped by a reset"):
        early.hook()


@on_ranks(2, backends=["native", "network"])
def test_building_fails_on_all_ranks_or_none(world):
    with pytest.raises(MismatchError, match=r"num_rdma_bytes: .*(1048576.*2097152|2097152.*1048576)"):
        world.buffer((1 + world.rank) << 20)
    assert not _leftovers()
    if world.rank == 0:
        with pytest.raises(ExchangeError, match="Not every rank came"):
            Buffer(dist.group.WORLD, device="cpu", timeout=0.5)
    else:
        time.sleep(1.5)


@on_ranks(2)
def test_garbage_from_a_peer_is_never_used_as_an_offset(world):
    """Both ranks overwrite their slots, where messages wait. A wild write would end the process."""
    buffer = world.buffer(1 << 16)
    slots = buffer.get_local_buffer_tensor(torch.int32, use_rdma_buffer=True)[1024:]
    num_errors = 0
    for seed in range(40 if world.is_fast else 6):
        generator = torch.Generator().manual_seed(seed)
        trip = LowLatencyTrip(world, buffer, Case(hidden=8), return_recv_hook=True)
        buffer.synchronize()
        dist.barrier()
        garbage = torch.tensor([-(2**31), -7, 2**31 - 1, 2**24, 5])[torch.randint(5, slots.shape, generator=generator)]
        is_hit = torch.rand(slots.shape, generator=generator) < 0.4 / (1 + seed)
        slots.copy_(torch.where(is_hit, garbage, slots.cpu()))
        try:
            trip.hook()
            trip.combine().buffer.synchronize()
        except ExchangeError as error:
            num_errors += "make no sense" in str(error)
        buffer.clean_low_latency_buffer(6, 256, 8)
    assert num_errors
    low_latency_trip(world, buffer)
