"""`Buffer.dispatch` and `Buffer.combine` against the oracle."""

import random

import pytest
import torch

from deep_ep_py import Buffer, Config, ExchangeError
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
from tests.ranks import on_ranks

SMALL_BYTES = 96 << 10  # a few tokens a round


def payloads(rank, num_tokens):
    """FP8 with float, column-major and packed scales; MXFP8; FP4."""
    generator = torch.Generator().manual_seed(rank)

    def noise(width, dtype):
        shape = num_tokens, width * dtype.itemsize
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(dtype)

    return [
        (noise(384, torch.float8_e4m3fn), noise(3, torch.float32)),
        (noise(384, torch.float8_e4m3fn), noise(3, torch.float32).T.contiguous().T),
        (noise(512, torch.float8_e4m3fn), noise(1, torch.int32)),
        (noise(96, torch.float8_e4m3fn), noise(3, torch.float8_e8m0fnu)),
        (noise(80, torch.float4_e2m1fn_x2)[:, :40], noise(5, torch.float8_e4m3fn)),
    ]


@on_ranks(1, 2, 3, 6)
def test_random_calls_in_rounds(world):
    buffer = world.buffer(0, SMALL_BYTES)
    for seed in range(40 if world.is_fast else 12 // world.size):
        choose = random.Random(seed)
        case = Case.random(100 * world.size + seed, 60 if world.is_fast else 14)
        high_throughput_trip(
            world,
            buffer,
            case,
            expert_alignment=choose.choice([1, 4, 128]),
            num_worst_tokens=choose.choice([0, world.size * case.max_tokens]),
            async_finish=choose.random() < 0.5,
            config=choose.choice([None, Config(1), Config(num_sms=3, num_max_nvl_chunked_send_tokens=8)]),
        )


@on_ranks(3)
def test_the_layout_and_the_prefix_matrix(world):
    buffer = world.buffer()
    expected, handle = high_throughput_trip(world, buffer, Case(num_experts=5))
    experts = [oracle.local_experts(rank, 3, 5) for rank in range(3)]
    sent = torch.tensor([[len(oracle.arrivals([ids], there)) for there in experts] for ids in expected.ids])
    assert_same(handle[0], sent.cumsum(0).int())

    ids = expected.mine[1]
    per_rank, per_host, per_expert, in_rank, event = buffer.get_dispatch_layout(world.put(ids), 5)
    assert event.event is None
    assert per_host.equal(per_rank) if world.backend == "network" else per_host is None
    assert_same(per_rank, sent[world.rank].int())
    assert_same(per_expert, torch.stack([(ids == expert).any(1).sum() for expert in range(5)]).int())
    assert_same(in_rank, torch.stack([torch.isin(ids, torch.tensor(there)).any(1) for there in experts], dim=1))

    # The same routing, without ids
    recv_x, recv_ids, recv_weights, counts, handle, _ = buffer.dispatch(
        world.put(expected.mine[0]), None, per_rank, None, in_rank, per_expert, expert_alignment=2
    )
    assert (recv_ids, recv_weights, counts) == (None, None, Expected(world, expected.case, 2).aligned)
    assert_same(recv_x, oracle.gather(expected.xs, expected.pairs))
    combined, _, _ = buffer.combine(world.put(run_expert(recv_x.cpu(), world.rank)), handle)
    assert_same(combined, expected.combined_by_rank())


@on_ranks(2)
def test_cached_handles_move_quantised_payloads_as_bytes(world):
    buffer = world.buffer(0, 20 << 10)
    expected, handle = high_throughput_trip(world, buffer, Case(tokens=(11, 3)))
    for by_rank in zip(*(payloads(rank, len(x)) for rank, x in enumerate(expected.xs)), strict=True):
        received, *rest, _ = buffer.dispatch(world.put(*by_rank[world.rank]), handle=handle)
        assert rest == [None] * 4
        for output, sent in zip(received, zip(*by_rank, strict=True), strict=True):
            assert output.is_contiguous()
            assert_same(output, oracle.gather(sent, expected.pairs))


def test_the_default_configs_follow_set_num_sms(monkeypatch):
    monkeypatch.setattr(Buffer, "num_sms", Buffer.num_sms)
    Buffer.set_num_sms(24)
    assert Buffer.num_sms == Buffer.get_dispatch_config(8).num_sms == Buffer.get_combine_config(8).num_sms == 24
    assert Buffer.is_sm90_compiled()


@on_ranks(2)
def test_biases(world):
    buffer = world.buffer(0, 24 << 10)
    expected, handle = high_throughput_trip(world, buffer, Case(tokens=(11, 3)))
    rows = world.put(run_expert(oracle.gather(expected.xs, expected.pairs), world.rank))
    first, second = (Case(tokens=(11, 3), seed=seed).inputs(world.rank)[0] for seed in (1, 2))
    assert_same(buffer.combine(rows, handle, bias=world.put(first))[0], expected.combined_by_rank([first]))
    assert_same(
        buffer.combine(rows, handle, bias=world.put(first, second))[0], expected.combined_by_rank([first, second])
    )


@on_ranks(2)
def test_spare_rows_are_never_stale(world):
    buffer, large = world.buffer(), 4000 if world.is_fast else 8
    for tokens in (large, 1, 0):
        high_throughput_trip(world, buffer, Case(tokens=(tokens,), hidden=16), num_worst_tokens=2 * large)


@on_ranks(2)
def test_too_few_worst_case_rows(world):
    buffer, case = world.buffer(), Case(tokens=(5,), only_expert=0)
    with pytest.raises(ExchangeError, match="rank 0 needs 10 rows for what it receives, but its outputs have 6"):
        for _ in range(3):
            dispatch_with_layout(buffer, *world.put(*case.inputs(world.rank)), 8, num_worst_tokens=6)
            buffer.synchronize()


@pytest.mark.parametrize("num_nvl_bytes", [0, SMALL_BYTES])
@on_ranks(2)
def test_both_modes_mix_on_one_buffer(world, num_nvl_bytes):
    buffer = world.buffer(SMALL_BYTES, num_nvl_bytes)
    trips = [LowLatencyTrip(world, buffer, Case(seed=seed), return_recv_hook=True) for seed in range(2)]
    high_throughput_trip(world, buffer, Case(tokens=(20, 2), hidden=1024))
    for trip in trips:
        trip.check_dispatch().combine().check_combine()
    high_throughput_trip(world, buffer, Case(tokens=(0, 4), only_expert=7, num_topk=33))
    low_latency_trip(world, buffer)


@on_ranks(2, backends=["native", "cuda"])
def test_many_tokens_through_the_hinted_buffer(world):
    config = Buffer.get_dispatch_config(2)
    buffer = world.buffer(config.get_rdma_buffer_size_hint(5760, 2), config.get_nvl_buffer_size_hint(5760, 2))
    high_throughput_trip(world, buffer, Case(tokens=(5000, 1300), hidden=2880, num_experts=64, num_topk=16))


@on_ranks(2, backends=["native", "cuda"])
def test_offsets_past_two_gigabytes(world):
    buffer, hidden, num_tokens = world.buffer(0, 16 << 20), 1 << 16, (17_000, 0)[world.rank]
    x = (
        torch.arange(num_tokens, dtype=torch.int16, device=world.device)
        .view(torch.bfloat16)[:, None]
        .expand(-1, hidden)
    )
    ids = torch.ones(num_tokens, 1, dtype=torch.int64, device=world.device)
    recv_x, _, _, _, handle, _ = dispatch_with_layout(buffer, x, ids, None, 2)
    assert recv_x[:, -1].view(torch.int16).tolist() == list(range((0, 17_000)[world.rank]))
    assert_same(buffer.combine(recv_x, handle)[0][:, -1], x[:, -1].cpu())
