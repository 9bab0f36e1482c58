"""Calls in flight, in any order and of any shape, on one fixed layout."""

import random
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import Buffer
from tests.cases import Case, LowLatencyTrip, high_throughput_trip, low_latency_trip
from tests.ranks import World, on_ranks


@on_ranks(3, backends=["native", "triton", "cuda"])
def test_the_head_stays_put_while_shapes_change_in_flight(world):
    buffer = world.buffer()
    memory = buffer.get_local_buffer_tensor(torch.int64, use_rdma_buffer=True)
    assert memory.data_ptr() % (2 << 20) == 0
    lines = memory[: 2 * world.size * 16].view(2, world.size, 16)  # 128 bytes for each slot and peer
    shapes = [(128, 4, 6), (641, 9, 24), (7, 1, 1), (384, 6, 5)]
    cases = [Case(tokens=(c, 1), hidden=h, max_tokens=c, num_experts=e, seed=h) for h, c, e in shapes]
    for sent in (0, 2):
        trips = [LowLatencyTrip(world, buffer, case, return_recv_hook=True) for case in cases[sent : sent + 2]]
        buffer.synchronize()
        dist.barrier()
        assert lines[:, :, 0].tolist() == [[sent + 2] * world.size, [sent + 1] * world.size]
        dist.barrier()
        for trip in reversed(trips):
            trip.check_dispatch()
    trips = [LowLatencyTrip(world, buffer, case, return_recv_hook=True) for case in cases]
    for trip in [trip.check_dispatch().combine(return_recv_hook=True) for trip in trips]:
        trip.check_combine()


@on_ranks(3)
def test_hooks_run_in_any_order_twice_or_never(world):
    buffer, shared, own = world.buffer(), random.Random(0), random.Random(world.rank)
    for batch in range(20 if world.is_fast else 1):
        trips = []
        for index in range(shared.randint(3, 5)):
            trips.append(LowLatencyTrip(world, buffer, Case.random(10 * batch + index, 4), return_recv_hook=True))
            time.sleep(own.random() * 0.002)
            if own.random() < 0.3:
                own.choice(trips).hook()
            if shared.random() < 0.2:
                high_throughput_trip(world, buffer)
        for trip in own.sample(trips[1:], len(trips) - 1):
            trip.check_dispatch().hook()
        for trip in trips[1:]:
            trip.combine(return_recv_hook=True)
        for trip in own.sample(trips[1:], len(trips) - 1):
            trip.check_combine()


@on_ranks(2)
def test_cleaning_is_safe_at_any_time(world):
    buffer = world.buffer()
    buffer.clean_low_latency_buffer(6, 256, 8)
    trips = [LowLatencyTrip(world, buffer, Case(seed=seed), return_recv_hook=True) for seed in range(3)]
    buffer.clean_low_latency_buffer(6, 256, 8)
    for trip in trips:
        trip.check_dispatch().combine().check_combine()
    buffer.synchronize()
    dist.barrier()
    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).fill_(-3)
    buffer.clean_low_latency_buffer(6, 256, 8)
    low_latency_trip(world, buffer)


@on_ranks(2)
def test_both_buffers_of_a_process_work_and_a_third_follows_them(world):
    first, second = world.buffer(), world.buffer()
    for buffer in (first, second, first):
        low_latency_trip(world, buffer)
    first.destroy()
    low_latency_trip(world, world.buffer())
    low_latency_trip(world, second)


@on_ranks(3)
def test_two_buffers_and_two_groups(world):
    pair = dist.new_group([0, 2])
    first, second = world.buffer(), world.buffer()
    trips = [LowLatencyTrip(world, each, Case(seed=i), return_recv_hook=True) for i, each in enumerate((first, second))]
    if world.rank != 1:
        low_latency_trip(World(world.rank // 2, 2, world.backend), world.buffer(group=pair))
    for trip in reversed(trips):
        trip.check_dispatch().combine().check_combine()
    trips[0].buffer = second
    with pytest.raises(ValueError, match="another buffer"):
        trips[0].combine()


@on_ranks(2)
def test_threads_take_turns_on_one_buffer(world):
    buffer, trips = world.buffer(), {}

    def on_thread(action):
        thread = threading.Thread(target=action)
        thread.start()
        return thread

    for seed in range(2):
        on_thread(
            lambda seed=seed: trips.update(
                {seed: LowLatencyTrip(world, buffer, Case(seed=seed), return_recv_hook=True)}
            )
        ).join()
    for thread in [on_thread(trip.hook) for trip in trips.values()]:
        thread.join()
    for seed in range(2):
        trips[seed].hook = None
        trips[seed].check_dispatch().combine().check_combine()


@on_ranks(8, backends=["native"])
def test_more_ranks_than_cores(world):
    buffer = world.buffer()
    x, ids, weights = Case().inputs(world.rank)
    for _ in range(500):
        recv_x, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 6, 8, use_fp8=False)
        buffer.low_latency_combine(recv_x, ids, weights, handle)
    low_latency_trip(world, buffer)


@on_ranks(2, backends=["native"])
def test_a_rank_that_is_half_a_minute_late(world):
    buffer = world.buffer()
    time.sleep(30 * world.rank)
    start = time.process_time()
    low_latency_trip(world, buffer)
    assert time.process_time() - start < 10  # the early rank slept


@on_ranks(1)
def test_attributes_and_local_tensors(world):
    with world.buffer(1 << 20, 1 << 19) as buffer:
        assert weakref.ref(buffer)() is buffer and isinstance(buffer, Buffer)
        assert (buffer.rank, buffer.group_size, buffer.group) == (0, 1, dist.group.WORLD)
        assert (buffer.num_rdma_bytes, buffer.num_nvl_bytes, buffer.low_latency_mode) == (1 << 20, 1 << 19, True)
        assert buffer.get_comm_stream().device == world.device
        whole = buffer.get_local_buffer_tensor(torch.float32)
        part = buffer.get_local_buffer_tensor(torch.float32, torch.Size([2, 3]), offset=5)
        assert (part.shape, part.data_ptr()) == ((2, 3), whole.data_ptr() + 20)
        with pytest.raises(ValueError, match="elements follow"):
            buffer.get_local_buffer_tensor(torch.float32, [len(whole)], offset=1)
    assert whole.sum() == 0  # a view outlives the buffer
    with pytest.raises(RuntimeError, match="destroyed"):
        low_latency_trip(world, buffer)
