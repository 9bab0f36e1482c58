"""How much the buffer takes, and when outputs are reused."""

import random
import resource
import weakref

import torch

from deep_ep_py import Buffer, layout
from deep_ep_py.devices.interface import Block, View
from deep_ep_py.devices.recycler import Recycler
from tests.cases import Case, LowLatencyTrip, low_latency_trip
from tests.ranks import on_ranks


def _resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def test_the_hint_is_a_sixteenth_of_deepeps():
    assert Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) <= 1.88e9 / 16


def test_a_hint_has_room_for_every_call_of_its_shape():
    choose = random.Random(0)
    for _ in range(500):
        c, h, r, e, k = (choose.randint(1, choose.choice([4, top])) for top in (300, 9000, 300, 999, 40))
        dtype = choose.choice(layout.FLOAT_DTYPES)
        hint = Buffer.get_low_latency_rdma_size_hint(c, h, r, e, num_topk=k, dtype=dtype)
        lane = layout.BufferLayout(r, hint, 0, False).low_latency
        route = layout.RouteFormat.of(r - 1, r, e, choose.randint(1, k), layout.Rows.PADDED)
        messages = [layout.DispatchFormat.of(route, dtype, h, cast=cast, has_weights=True) for cast in layout.Cast]
        messages += [layout.CombineFormat.of(route, dtype, h, has_weights=w, use_logfmt=True) for w in (False, True)]
        assert all(layout.round_tokens_in(lane, message) >= c for message in messages)
        assert lane.head_bytes + 2 * lane.slot_bytes <= lane.num_bytes


@on_ranks(1, backends=["native"])
def test_no_more_than_the_hint_is_mapped(world):
    hint = Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256)
    with world.buffer(hint, 0), open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:deep_ep" in line]
        assert hint / 2 < sum(int(end, 16) - int(start, 16) for start, end in spans) <= hint


@on_ranks(2, backends=["native"])
def test_memory_is_flat_over_100000_calls(world):
    buffer = world.buffer()
    inputs = [Case(tokens=(seed % 7,), seed=seed).inputs(world.rank) for seed in range(50)]
    for call in range(51_000):
        if call == 1000:
            before = _resident_bytes()
        x, ids, weights = inputs[call % 50]
        rows, _, handle, _, hook = buffer.low_latency_dispatch(x, ids, 6, 8, use_fp8=False, return_recv_hook=True)
        hook()
        buffer.low_latency_combine(rows, ids, weights, handle)
    assert _resident_bytes() - before < 1 << 20


@on_ranks(2)
def test_results_that_are_held_are_never_overwritten(world):
    buffer = world.buffer()
    trips = [low_latency_trip(world, buffer, Case(seed=seed)) for seed in range(150 if world.is_fast else 3)]
    for trip in trips:
        trip.check_dispatch().check_combine()


@on_ranks(1, backends=["native"])
def test_a_handle_survives_what_callers_do_to_recv_count(world):
    trip = LowLatencyTrip(world, world.buffer(), Case())
    trip.recv_count.share_memory_().zero_()
    trip.combine().check_combine()


def test_a_storage_is_reused_only_when_nothing_holds_it():
    block = Block(4096, View(torch.float32, (1024,)), is_dense=True)
    holders = [
        lambda tensor: tensor,
        lambda tensor: tensor[3:5],
        lambda tensor: tensor.numpy(),
        lambda tensor: tensor.untyped_storage(),
        lambda tensor: tensor.__dlpack__(),
        lambda tensor: (tensor * torch.ones(1, requires_grad=True)).sum(),
    ]
    for hold in holders:
        recycler = Recycler()
        tensor = recycler.take(block)[1][0]
        address, holder = tensor.data_ptr(), hold(tensor)
        del tensor
        assert recycler.take(block)[0].data_ptr() != address
        del holder
        assert recycler.take(block)[0].data_ptr() == address


def test_a_storage_that_was_resized_or_shared_is_let_go():
    block, recycler = Block(4096, View(torch.float32, (1024,)), is_dense=True), Recycler()
    recycler.take(block)[0].resize_(0)
    assert recycler.take(block)[0].nbytes() >= 4096
    recycler.take(block)[1][0].share_memory_()
    assert not recycler.take(block)[1][0].is_shared()
    recycler.take(block)[1][0].requires_grad_()
    assert not recycler.take(block)[1][0].requires_grad


def test_storages_from_a_burst_are_freed_later():
    recycler, block = Recycler(), Block(4096, View(torch.uint8, (4096,)), is_dense=True)
    burst = [weakref.ref(storage) for storage, _ in [recycler.take(block) for _ in range(20)]]
    for _ in range(3000):
        recycler.take(block)
    assert sum(storage() is not None for storage in burst) == 1


def test_changing_sizes_keep_a_bounded_cache():
    recycler, choose, before = Recycler(), random.Random(0), _resident_bytes()
    for _ in range(1000):
        size = choose.randint(1 << 16, 1 << 23)
        recycler.take(Block(size, View(torch.uint8, (size,)), is_dense=True))[1][0].fill_(1)
    assert _resident_bytes() - before < 8 << 23
