"""Zero-copy combines, in which ranks read each other's rows where the experts wrote them."""

import os
import signal
import time
from dataclasses import replace

import pytest
import torch.distributed as dist

from deep_ep_py import ExchangeTimeoutError
from tests.cases import Case, LowLatencyTrip
from tests.ranks import on_ranks

LARGE = Case(tokens=(12, 16, 0), max_tokens=16, hidden=7168, num_topk=4, num_experts=7)


def _borrowed():
    """The segments that this process maps only for reading."""
    with open("/proc/self/maps") as maps:
        return [line for line in maps if "memfd:deep_ep" in line and " r--s " in line]


@on_ranks(3, backends=["native"])
def test_rows_are_read_in_place_whatever_the_other_ranks_do(world):
    """Rank 2 has too few tokens to take part. Each trip overwrites its rows as soon as the combine returns."""
    buffer = world.buffer(8 << 20)
    for seed in range(12):
        trip = LowLatencyTrip(world, buffer, replace(LARGE, seed=seed), use_fp8=False)
        time.sleep(0.01 * (world.rank == seed % 3))
        is_odd_one = world.rank == seed // 2 % 6
        trip.combine(zero_copy=not (is_odd_one and seed % 2), return_recv_hook=is_odd_one and not seed % 2)
        dist.barrier()  # a pending hook holds up nobody
        trip.check_combine()
    assert bool(_borrowed()) == (world.rank < 2)
    buffer.destroy()
    assert not _borrowed()


@on_ranks(2, backends=["native"])
def test_rows_that_a_failed_rank_has_overwritten_are_never_returned(world):
    pids = [None] * 2
    dist.all_gather_object(pids, os.getpid())
    buffer = world.buffer(8 << 20, timeout=30 if world.rank else 1)
    trip = LowLatencyTrip(world, buffer, LARGE, use_fp8=False)
    rows = trip.expert_rows(buffer.get_next_low_latency_combine_buffer(trip.handle))
    dist.barrier()
    if world.rank == 0:
        time.sleep(0.3)  # rank 1 has made its offer by now
        os.kill(pids[1], signal.SIGSTOP)
    with pytest.raises(ExchangeTimeoutError, match="rank 1 did not take part"):
        buffer.low_latency_combine(rows, *LARGE.inputs(world.rank)[1:], trip.handle, zero_copy=True)
    rows.zero_()
    os.kill(pids[1], signal.SIGCONT)
    buffer.clean_low_latency_buffer(1, 1, 1)
    LowLatencyTrip(world, buffer, LARGE).combine(zero_copy=True).check_combine()
