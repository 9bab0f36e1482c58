"""Streams and graphs. These need a GPU."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

from tests import oracle
from tests.cases import Case, Expected, LowLatencyTrip, assert_same, low_latency_trip
from tests.ranks import on_ranks

_BUSY_CYCLES = 200_000_000


def _returned_as_sent(case, rank):
    x, ids, weights = case.inputs(rank)
    return oracle.combine([x] * case.num_topk, ids, weights)


def _captured(run):
    run()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    return graph, result


def _refill(inputs, case, rank):
    for tensor, values in zip(inputs, case.inputs(rank), strict=True):
        tensor.copy_(values)


@pytest.mark.parametrize("options", [{}, {"async_finish": True}, {"return_recv_hook": True}], ids=str)
@on_ranks(2, 4, backends=["cuda"])
def test_graphs_of_three_calls_with_different_token_limits(world, options):
    buffer, graphs = world.buffer(), []

    def finished(*results):
        *outputs, event, hook = results
        event.current_stream_wait()
        if hook:
            hook()
        return outputs

    for case in (Case(), Case(max_tokens=9)):
        x, ids, weights = inputs = world.put(*case.inputs(world.rank))

        def run(case=case, x=x, ids=ids, weights=weights):
            for _ in range(2):
                rows, _, handle = finished(
                    *buffer.low_latency_dispatch(x, ids, case.max_tokens, 8, use_fp8=False, **options)
                )
            return finished(*buffer.low_latency_combine(rows, ids, weights, handle, **options))[0]

        graphs.append((case, inputs, *_captured(run)))
    for seed in range(1, 8):
        case, inputs, graph, combined = graphs[seed % 3 == 0]
        case = dataclasses.replace(case, seed=seed)
        _refill(inputs, case, world.rank)
        graph.replay()
        assert_same(combined, _returned_as_sent(case, world.rank))
        if seed == 4:
            low_latency_trip(world, buffer)
    buffer.synchronize()


@on_ranks(2, backends=["cuda"])
def test_a_high_throughput_graph(world):
    buffer, case = world.elastic(32 << 10, num_max_tokens_per_rank=20), Case(tokens=(20, 7))
    inputs = world.put(*case.inputs(world.rank))
    graph, outputs = _captured(lambda: buffer.dispatch(*inputs, num_experts=8, do_cpu_sync=False))
    for seed in range(1, 4):
        case = dataclasses.replace(case, seed=seed)
        _refill(inputs, case, world.rank)
        graph.replay()
        Expected(world, case).check_by_rank(*outputs[:3])


@on_ranks(1, backends=["cuda"])
def test_what_a_graph_cannot_capture_is_refused(world):
    buffer, (x, ids, _) = world.elastic(), world.put(*Case().inputs(0))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(0)
        with pytest.raises(RuntimeError, match="while a CUDA graph is being captured"):
            world.buffer()
        with pytest.raises(RuntimeError, match="while a CUDA graph is being captured"):
            world.elastic()
        with pytest.raises(ValueError, match="do_cpu_sync=False"):
            buffer.dispatch(x, ids, num_experts=8)
    assert len(buffer.dispatch(x, ids, num_experts=8)[0]) == len(Expected(world, Case()).pairs)


@on_ranks(1, backends=["cuda"])
def test_a_hook_stays_on_its_calls_side_of_a_capture(world):
    buffer, (x, ids, _) = world.buffer(), world.put(*Case().inputs(0))
    *_, outside = buffer.low_latency_dispatch(x, ids, 6, 8, return_recv_hook=True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        *_, inside = buffer.low_latency_dispatch(x, ids, 6, 8, return_recv_hook=True)
        with pytest.raises(ValueError, match="Run the hook before capturing"):
            outside()
    with pytest.raises(ValueError, match="was not run in a capture"):
        inside()
    outside()
    low_latency_trip(world, buffer)


@on_ranks(2, backends=["cuda"])
def test_calls_on_different_streams_are_chained(world):
    buffer, case = world.buffer(), Case()
    x, ids, weights = world.put(*case.inputs(world.rank))
    torch.cuda.synchronize()
    for async_finish in (False, True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_BUSY_CYCLES)
            rows, _, handle, _, _ = buffer.low_latency_dispatch(
                x + 0, ids, 6, 8, use_fp8=False, async_finish=async_finish
            )
        combined, _, _ = buffer.low_latency_combine(rows, ids, weights, handle)
        assert_same(combined, _returned_as_sent(case, world.rank))


@on_ranks(2, backends=["cuda"])
def test_the_gpu_is_idle_while_a_hook_is_pending(world):
    buffer = world.buffer()
    if world.rank == 1:
        dist.barrier()
    trip = LowLatencyTrip(world, buffer, Case(), return_recv_hook=True)
    if world.rank == 0:
        torch.cuda.synchronize()  # rank 1 has not sent yet, so a kernel that waited for it would hang here
        dist.barrier()
    trip.check_dispatch()
