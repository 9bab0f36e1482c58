"""A bad argument is named, nothing is sent, and the buffer still works."""

import pytest
import torch.distributed as dist

from deep_ep_py import Buffer, Config
from tests.cases import Case, LowLatencyTrip, dispatch_with_layout, high_throughput_trip, low_latency_trip
from tests.ranks import on_ranks


def _refuses(call, good, table):
    for change, error, message in table:
        with pytest.raises(error, match=message):
            call(**{**good, **change})


@on_ranks(2)
def test_low_latency_arguments(world):
    buffer = world.buffer()
    trip = low_latency_trip(world, buffer)
    x, ids, weights = world.put(*Case().inputs(0))
    limit = "num_max_dispatch_tokens_per_rank"
    if world.rank == 0:  # were anything sent, the ranks would be out of step afterwards
        _refuses(
            buffer.low_latency_dispatch,
            {"x": x, "topk_idx": ids, limit: 6, "num_experts": 8},
            [
                ({limit: 4}, ValueError, f"x has 5 tokens, but {limit} is 4"),
                ({limit: 10**6}, ValueError, r"too small.*1000000.*num_rdma_bytes=\d+"),
                ({limit: 10**12}, ValueError, f"{limit} is 1000000000000, but must be from 1 to"),
                ({limit: 6.5}, TypeError, "must be an integer"),
                ({"num_experts": 0}, ValueError, "num_experts is 0"),
                ({"num_experts": [8]}, TypeError, "num_experts is"),
                ({"x": x.double()}, TypeError, "x has dtype torch.float64"),
                ({"x": x.to("meta")}, ValueError, "x is on meta"),
                ({"x": x[0]}, ValueError, r"x has shape \[256\]"),
                ({"x": x[:, :0]}, ValueError, "hidden size is 0"),
                ({"x": (x, x)}, TypeError, "x is a tuple"),
                ({"topk_idx": ids[:4]}, ValueError, r"topk_idx has shape \[4, 3\], but must have \[5, num_topk\]"),
                ({"topk_idx": ids.float()}, TypeError, "topk_idx has dtype"),
                ({"topk_idx": None}, TypeError, "topk_idx is a NoneType"),
                ({"topk_weights": weights.half()}, TypeError, "topk_weights has dtype"),
                ({"use_ue8m0": True}, ValueError, "needs round_scale"),
                ({"cumulative_local_expert_recv_stats": ids[0].int()}, ValueError, r"must have \[4\]"),
                ({"dispatch_wait_recv_cost_stats": ids[:2, :2]}, ValueError, "must be contiguous"),
            ],
        )
        rows = trip.expert_rows()
        _refuses(
            buffer.low_latency_combine,
            {"x": rows, "topk_idx": ids, "topk_weights": weights, "handle": trip.handle},
            [
                ({"x": rows[:, :5]}, ValueError, r"must have \[4, 12, 256\]"),
                ({"x": trip.recv_x[0]}, TypeError, "x has dtype torch.float8_e4m3fn"),
                ({"topk_idx": ids[:2]}, ValueError, "topk_idx has shape"),
                ({"topk_weights": weights.double()}, TypeError, "topk_weights has dtype"),
                ({"handle": tuple(trip.handle)}, TypeError, "handle is a tuple"),
                ({"out": x[:4]}, ValueError, "out has shape"),
                ({"out": x.T.contiguous().T}, ValueError, "must be contiguous"),
                ({"zero_copy": True}, ValueError, "get_next_low_latency_combine_buffer"),
            ],
        )
    low_latency_trip(world, buffer)


@on_ranks(2)
def test_bad_ids(world):
    """The C++ kernels refuse the call. The Triton kernels skip the pick, and the next call raises."""
    buffer = world.buffer()
    x, ids, weights = world.put(*Case(tokens=(5,), only_expert=1).inputs(0))
    for bad in (8, -2, 2**32 + 1):
        wrong = ids.clone()
        wrong[3, 1] = bad
        with pytest.raises(ValueError, match=f"id {bad} for token 3, but num_experts is 8"):
            buffer.low_latency_dispatch(x, wrong, 6, 8)
            buffer.synchronize()
        with pytest.raises(ValueError, match=f"id {bad} for token 3, but num_experts is 8"):
            dispatch_with_layout(buffer, x, wrong, weights, 8)
            buffer.synchronize()
    for early, message in ((None, "id 2 for token 0, but the handle's dispatch"), (weights, r"at \[0, 2\] differs")):
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 6, 8, use_fp8=False, topk_weights=early)
        wrong = ids.clone()
        wrong[0, 2] = 2
        with pytest.raises(ValueError, match=message):
            buffer.low_latency_combine(rows, wrong, weights, handle)
            buffer.synchronize()
    low_latency_trip(world, buffer)


@on_ranks(2)
def test_high_throughput_arguments(world):
    buffer, elastic = world.buffer(), world.elastic(num_max_tokens_per_rank=6)
    _, handle = high_throughput_trip(world, buffer)
    x, ids, weights = world.put(*Case().inputs(world.rank))
    rows, _, _, ep_handle, _ = elastic.dispatch(x, ids, num_experts=8)
    if world.rank == 0:
        _refuses(
            buffer.dispatch,
            {"x": x, "topk_idx": ids, "num_tokens_per_expert": ids.new_zeros(8)},
            [
                ({"x": (x, weights[:2])}, ValueError, "x's scales has shape"),
                ({"x": x.new_zeros(5, 1 << 20)}, ValueError, r"too small for one token.* \d+ bytes or more"),
                ({"num_tokens_per_expert": None}, TypeError, "num_tokens_per_expert is a NoneType"),
                ({"topk_idx": None}, TypeError, "is_token_in_rank is a NoneType"),
                ({"expert_alignment": 0}, ValueError, "expert_alignment is 0"),
                ({"num_worst_tokens": 4}, ValueError, "5 tokens, but num_worst_tokens is 4"),
                ({"handle": handle}, ValueError, "must be None"),
                ({"handle": handle, "topk_idx": None, "x": x[:2]}, ValueError, "the handle's dispatch had 5"),
                ({"config": 20}, TypeError, "must be a Config"),
            ],
        )
        _refuses(
            buffer.combine,
            {"x": rows, "handle": handle},
            [
                ({"x": rows[1:]}, ValueError, "x has shape"),
                ({"bias": (x, x, x)}, ValueError, "at most 2"),
                ({"bias": x.float()}, TypeError, "bias has dtype"),
                ({"topk_weights": weights[:1]}, ValueError, "topk_weights has shape"),
                ({"handle": ep_handle}, TypeError, "handle is a EPHandle"),
            ],
        )
        _refuses(
            elastic.dispatch,
            {"x": x, "topk_idx": ids, "num_experts": 8},
            [
                ({"num_max_tokens_per_rank": 4}, ValueError, "5 tokens, but num_max_tokens_per_rank is 4"),
                ({"num_experts": None}, TypeError, "num_experts is None"),
                ({"handle": ep_handle, "topk_idx": None, "do_expand": True}, ValueError, "do_expand is True"),
            ],
        )
    high_throughput_trip(world, buffer)
    assert len(elastic.combine(rows, ep_handle)[0]) == len(x)


@on_ranks(1, backends=["native"])
def test_constructor_arguments(world):
    _refuses(
        Buffer,
        {"group": dist.group.WORLD, "device": "cpu"},
        [
            ({"group": None}, TypeError, "Pass a process group"),
            ({"group": "world"}, TypeError, "must be a torch.distributed.ProcessGroup"),
            ({"num_rdma_bytes": -1}, ValueError, "num_rdma_bytes is -1"),
            ({"num_nvl_bytes": 1 << 50}, ValueError, "num_nvl_bytes is"),
            ({"device": "meta"}, ValueError, "CPU or a CUDA device"),
            ({"timeout": float("inf")}, ValueError, "timeout_secs is inf"),
            ({"link": "smoke"}, ValueError, "link is 'smoke'"),
            ({"link": "nvshmem"}, ValueError, "does not carry tensors on cpu"),
        ],
    )
    with pytest.raises(ValueError, match="num_sms is 0"):
        Config(0)
    with pytest.raises(ValueError, match="too small"):
        LowLatencyTrip(world, Buffer(dist.group.WORLD, device="cpu"), Case())
