"""What is particular to the Triton kernels, as far as the interpreter can show it."""

import dataclasses
import os
import random

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import Config, ExchangeError, ExchangeTimeoutError, Options, links
from tests.cases import Case, LowLatencyTrip, dispatch_with_layout, high_throughput_trip, low_latency_trip
from tests.ranks import on_ranks
from tests.test_low_latency import CASTS


def _record_launches():
    """A list that gains (kernel, spec, programs, *arguments) with each launch. The kernels still run."""
    from deep_ep_py.kernels.triton import launcher

    launches, interpret = [], launcher._interpret
    launcher._interpret = lambda *launch: (launches.append(launch), interpret(*launch))
    return launches, interpret


@on_ranks(3, backends=["triton"])
def test_triton_and_native_ranks_in_one_group(world):
    world = world.split_into((0, 0, 1))
    buffer = world.buffer(num_nvl_bytes=96 << 10, options=Options(kernels="triton" if world.rank == 1 else "native"))
    for seed, cast in enumerate(CASTS * 2):
        case = dataclasses.replace(Case.random(seed + 20), spread=0.1)
        low_latency_trip(world, buffer, case, use_logfmt=seed % 2, sums_early=seed % 3 == 0, **cast)
    high_throughput_trip(world, buffer, Case(tokens=(30, 20), hidden=641))
    buffer.clean_low_latency_buffer(6, 256, 8)
    low_latency_trip(world, buffer)


@on_ranks(1, backends=["triton"])
def test_two_launches_a_call_and_one_build_for_any_token_count(world):
    launches, _ = _record_launches()
    buffer = world.buffer()
    for num_tokens in (0, 1, 16):
        low_latency_trip(world, buffer, Case(tokens=(num_tokens,), max_tokens=num_tokens + 1))
    assert len(launches) == 3 * 2 * 2
    assert len({launch[:2] for launch in launches}) == 4


@on_ranks(2, backends=["triton"])
def test_num_sms_caps_the_programs(world):
    launches, _ = _record_launches()
    buffer = world.buffer()
    for num_sms in (1, 3):
        launches.clear()
        high_throughput_trip(world, buffer, config=Config(num_sms))
        assert max(programs for _, _, programs, *_ in launches[1:]) == num_sms  # the first counts the routing


@on_ranks(2, backends=["triton"])
def test_launches_replay_as_a_graph_would(world):
    """A graph repeats launches with the same arguments. An odd number of calls swaps the slots each time."""
    launches, interpret = _record_launches()
    buffer, graphs = world.buffer(), []
    for max_tokens in (6, 9):
        case = Case(max_tokens=max_tokens)
        trip = LowLatencyTrip(world, buffer, case, return_recv_hook=True).check_dispatch()
        x, ids, _ = case.inputs(world.rank)
        kernel, spec, num_programs, launch, args = launches[-2]
        send = kernel, spec, num_programs, launch, args._replace(x=x.data_ptr(), topk_idx=ids.data_ptr())
        graphs.append((trip, x, ids, [send, launches[-1]]))
    for seed, (trip, x, ids, recorded) in enumerate(graphs + graphs[:1], start=1):
        trip.case = dataclasses.replace(trip.case, seed=seed)
        trip.xs, trip.ids, trip.weights = zip(*map(trip.case.inputs, range(2)), strict=True)
        x.copy_(trip.xs[world.rank]), ids.copy_(trip.ids[world.rank])
        for launch in recorded:
            interpret(*launch)
        trip.check_dispatch()
    trip.combine().check_combine()


@on_ranks(2, backends=["triton", "cuda"])
def test_a_failed_call_gives_empty_results(world):
    buffer = world.buffer(timeout=5)
    trip = LowLatencyTrip(world, buffer, Case()).check_dispatch()
    assert trip.recv_count.any()
    del trip
    if world.rank == 0:
        trip = LowLatencyTrip(world, buffer, Case())  # no host wait, so it does not raise yet
        assert not trip.recv_count.any() and not trip.handle[1].any()
        with pytest.raises(ExchangeTimeoutError, match="low_latency_dispatch: rank 1"):
            trip.combine()
    dist.barrier()


@on_ranks(2, backends=["triton", "cuda"])
def test_more_tokens_than_a_rank_without_a_host_wait_allowed_for(world):
    buffer, case = world.buffer(), Case(tokens=(2, 9), only_expert=7)
    with pytest.raises(ExchangeError, match="sends 9 tokens, but without a host wait rank 0 allows for 4"):
        for _ in range(3):
            dispatch_with_layout(buffer, *world.put(*case.inputs(world.rank)), 8, num_worst_tokens=(4, 18)[world.rank])
            buffer.synchronize()


def _treat_as_remote(far_ranks, rank):
    """Makes new buffers stage their messages for `far_ranks`, as on NVSHMEM. Its four calls become plain copies."""
    import ctypes

    from deep_ep_py.kernels.triton import remote

    connect, buffers, puts = links.connect, [], []

    def staged_connect(bootstrap, presence, device, layout, choice):
        link = connect(bootstrap, presence, device, layout, choice)
        buffers[:] = link.addresses
        staging = torch.full((len(buffers), layout.staging_bytes), 0xAB, dtype=torch.uint8)
        return dataclasses.replace(
            link,
            addresses=[0 if peer in far_ranks else address for peer, address in enumerate(buffers)],
            staging=[row.data_ptr() * (peer in far_ranks) for peer, row in enumerate(staging)],
            host_of=[0, 0, 1],
            resources=(link, staging),
        )

    def number(value):
        return int(value.handle.data.item()) if hasattr(value, "handle") else int(value)

    def there(address, peer):
        assert number(peer) in far_ranks
        return number(address) - buffers[rank] + buffers[number(peer)]

    def put(to, source, num_bytes, peer):
        puts.append(number(peer))
        ctypes.memmove(there(to, peer), number(source), number(num_bytes))

    def signal(word, value, peer):
        ctypes.c_int64.from_address(there(word, peer)).value = number(value)

    def put_signal(to, source, num_bytes, word, value, peer):
        put(to, source, num_bytes, peer)
        signal(word, value, peer)

    links.connect, remote.put, remote.signal, remote.put_signal = staged_connect, put, signal, put_signal
    remote.fence = lambda: None
    return puts


@on_ranks(3, backends=["triton"])
def test_staging_for_ranks_that_are_not_mapped(world):
    far_ranks = [2] if world.rank < 2 else [0, 1]
    puts, world = _treat_as_remote(far_ranks, world.rank), dataclasses.replace(world, host_of=(0, 0, 1))
    buffer = world.buffer(num_nvl_bytes=96 << 10)
    LowLatencyTrip(world, buffer, Case()).check_dispatch()
    assert sorted(puts) == sorted(2 * far_ranks), "one put for the message, and one with the signal"
    for seed in range(4):
        flags = {"use_logfmt": seed == 1, "sums_early": seed == 2, "return_recv_hook": seed == 3}
        low_latency_trip(world, buffer, Case.random(seed + 40), **random.Random(seed).choice(CASTS), **flags)
    low_latency_trip(world, buffer, Case(tokens=(6,), only_expert=7))
    buffer.clean_low_latency_buffer(6, 256, 8)
    high_throughput_trip(world, buffer, Case(tokens=(25, 3), hidden=641))


@on_ranks(1, backends=["native"])
def test_triton_on_cpu_tensors_needs_the_interpreter(world):
    os.environ.pop("TRITON_INTERPRET", None)
    with pytest.raises(ValueError, match="TRITON_INTERPRET is 0"):
        world.buffer(options=Options(kernels="triton"))
