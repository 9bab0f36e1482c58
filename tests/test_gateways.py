"""Tokens cross to another host once, and their rows are summed there before they return."""

import random

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import MismatchError
from deep_ep_py.topology import Topology
from tests.cases import Case, Expected, LowLatencyTrip, assert_same, high_throughput_trip, low_latency_trip
from tests.ranks import on_ranks


def test_both_ends_agree_on_each_gateway_and_the_load_is_even():
    choose = random.Random(0)
    for _ in range(100):
        host_of = [choose.randrange(choose.randint(1, 4)) for _ in range(choose.randint(1, 14))]
        views = [Topology.of(rank, host_of, False) for rank in range(len(host_of))]
        for source, view in enumerate(views):
            for peer, gateway in enumerate(view.via):
                assert host_of[gateway] == host_of[peer] and views[peer].holder[source] == gateway
            served = [
                sum(host_of[s] != host_of[source] and view.holder[s] == rank for s in range(len(views)))
                for rank in view.neighbours
            ]
            assert max(served) - min(served) <= 1
    assert Topology.of(5, [0] * 4 + [1] * 4 + [2] * 4, False).via == [1] * 4 + [4, 5, 6, 7] + [9] * 4


@pytest.mark.parametrize("host_of", [(0, 0, 1, 1), (0, 1, 0, 0), (0, 1, 1, 2)], ids=str)
@on_ranks(4, backends=["native"])
def test_random_calls_across_hosts(world, host_of):
    world = world.split_into(host_of)
    buffer = world.buffer(num_nvl_bytes=256 << 10)
    for seed in range(8):
        low_latency_trip(world, buffer, Case.random(seed), return_recv_hook=seed % 2, sums_early=seed % 3 == 0)
        high_throughput_trip(world, buffer, Case.random(seed, 90))
    ids = Case(tokens=(50,)).inputs(world.rank)[1]
    hosts = [{host_of[pick // 2] for pick in picks if pick >= 0} for picks in ids.tolist()]
    per_host = [sum(host in each for each in hosts) for host in range(max(host_of) + 1)]
    assert_same(buffer.get_dispatch_layout(ids, 8)[1], torch.tensor(per_host, dtype=torch.int32))

    with pytest.raises(MismatchError):
        expected, handle = high_throughput_trip(world, buffer)
        rows = torch.zeros(len(expected.pairs), 8)
        buffer.combine(rows, handle) if world.rank else buffer.dispatch(expected.mine[0], handle)
    buffer.clean_low_latency_buffer(6, 256, 8)
    high_throughput_trip(world, buffer)


@on_ranks(3, backends=["native", "triton", "cuda"])
def test_gateways_on_each_kernel_set(world):
    world = world.split_into((0, 1, 1))
    buffer = world.elastic(48 << 10)
    expected = Expected(world, Case(tokens=(11, 3), hidden=200, dtype=torch.float32, spread=0))
    ones = torch.ones_like(expected.mine[0])
    rows, _, weights, handle, _ = buffer.dispatch(*world.put(ones, *expected.mine[1:]), num_experts=8, do_expand=True)
    expected.check_expanded(rows, [torch.ones_like(x) for x in expected.xs], weights)
    picked = torch.tensor([len({*picks} - {-1}) for picks in expected.mine[1].tolist()])
    assert_same(buffer.combine(rows, handle)[0], ones * picked[:, None])

    buffer = world.buffer(num_nvl_bytes=48 << 10)
    low_latency_trip(world, buffer)
    high_throughput_trip(world, buffer, Case(tokens=(11, 3), hidden=200))


@on_ranks(4, backends=["native"])
def test_a_token_crosses_once_each_way(world):
    world = world.split_into((0, 0, 1, 1))
    buffer, case = world.buffer(), Case(tokens=(6,), hidden=7168, num_topk=8)
    _, ids, _ = case.inputs(world.rank)
    crossing = torch.tensor([((ids >= 0) & (ids // 4 != world.rank // 2)).any(1).sum()])
    dist.all_reduce(crossing)

    def rows_sent():
        stats = buffer.stats()
        total = torch.tensor(
            [sum(sent for sent, link in zip(stats["bytes"], stats["links"], strict=True) if link != "shared memory")]
        )
        dist.all_reduce(total)
        return total // (2 * case.hidden)

    LowLatencyTrip(world, buffer, case, use_fp8=False).check_dispatch()
    assert rows_sent() == crossing
    high_throughput_trip(world, buffer, case)
    assert rows_sent() - 3 * crossing in (0, 1), "all the heads and lines together are less than two rows"
