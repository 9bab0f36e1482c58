"""What a buffer records."""

import base64
import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

from deep_ep_py import ExchangeError, RankLostError, nn
from deep_ep_py.trace import span
from deep_ep_py.trace.format import pack_ids, unpack_ids
from tests.cases import Case, high_throughput_trip, low_latency_trip
from tests.ranks import on_ranks
from tests.traced import command, files_of, lines_of, record, records_of, tracing


def ids_of(line, num_experts):
    """As docs/tracing.md describes them."""
    data = base64.b64decode(line["ids"])
    ids = np.frombuffer(data, f"<u{len(data) // (line['tokens'] * line['topk'])}").astype(int)
    return np.where(ids < num_experts, ids, -1).reshape(line["tokens"], -1).tolist()


def _writers():
    return [thread for thread in threading.enumerate() if thread.name == "deep_ep_py trace"]


@on_ranks(2, backends=["native", "cuda"])
def test_a_record_says_what_was_exchanged(world, tmp_path):
    case = Case(num_experts=256, id_dtype=torch.int32)
    with world.buffer(options=tracing(tmp_path)) as buffer:
        low_latency_trip(world, buffer, case)  # on a GPU, this compiles
        buffer.synchronize()
        dist.barrier()
        time.sleep(0.2 * world.rank)
        low_latency_trip(world, buffer, case, prepare=lambda tensor: tensor.mT.contiguous().mT)
        high_throughput_trip(world, buffer, case)
        with pytest.raises(ValueError, match="has 5 tokens"):
            buffer.low_latency_dispatch(*world.put(*case.inputs(0)[:2]), 2, 256)
    _, _, dispatch, combine, big_dispatch, big_combine, refused = records_of(tmp_path, world.rank)

    num_tokens, ids = case.tokens[world.rank], case.inputs(world.rank)[1].tolist()
    shape = {"outcome": "ok", "tokens": num_tokens, "hidden": 256, "dtype": "bfloat16"}
    assert dispatch.items() >= {**shape, "op": "low_latency_dispatch", "cast": "fp8", "max_tokens": 6}.items()
    assert combine.items() >= {**shape, "op": "low_latency_combine", "call": [0, 4], "of": [0, 3]}.items()
    assert big_combine.items() >= {**shape, "op": "combine", "of": big_dispatch["call"], "weights": True}.items()
    assert (dispatch["bytes"], combine["bytes"]) == (num_tokens * (256 + 8), num_tokens * 512)
    assert ids_of(dispatch, 256) == ids_of(big_dispatch, 256) == ids
    assert dispatch["start_ns"] < combine["start_ns"] < big_dispatch["start_ns"]
    assert world.rank or 0.1e9 < dispatch["wait_ns"][1] <= dispatch["ns"]
    assert refused["outcome"] == "ValueError" and "has 5 tokens" in refused["error"] and "call" not in refused


@on_ranks(1, backends=["native"])
def test_activations_and_weights_stay_out_of_the_log(world, tmp_path):
    logs = []
    for spread in (1.0, 50.0):
        with world.buffer(options=tracing(tmp_path / str(spread))) as buffer:
            low_latency_trip(world, buffer, Case(spread=spread), sums_early=True)
            high_throughput_trip(world, buffer, Case(spread=spread))
        lines = records_of(tmp_path / str(spread))
        logs.append([{name: value for name, value in line.items() if not name.endswith("ns")} for line in lines])
    assert logs[0] == logs[1] and len(logs[0]) == 4
    assert all(line.get("weights") in (None, True) for line in logs[0])


@on_ranks(1, backends=["native"])
def test_a_call_that_cannot_be_described_still_works(world, tmp_path):
    with world.buffer(options=tracing(tmp_path)) as buffer:
        buffer.low_latency_dispatch(*Case().inputs(0)[:2], 6, 8, return_recv_hook=[])
        low_latency_trip(world, buffer)
    assert [(line["op"], line.get("call")) for line in records_of(tmp_path)] == [
        ("dropped", None),
        ("low_latency_dispatch", [0, 2]),
        ("low_latency_combine", [0, 3]),
    ]


@on_ranks(2, backends=["native"])
def test_off_is_free_and_ranks_need_not_agree_on_it(world, tmp_path):
    buffer = world.buffer(options=tracing(tmp_path if world.rank else None))
    low_latency_trip(world, buffer)
    assert (buffer.recorder is not None) == ("run" in vars(buffer._session)) == bool(_writers()) == bool(world.rank)
    dist.barrier()

    gc.disable()
    session = weakref.ref(buffer._session)
    del buffer
    assert session() is None and not _writers()
    assert len(records_of(tmp_path, world.rank)) == 2 * world.rank


@on_ranks(2, backends=["native"])
def test_one_ranks_bad_folder_stops_all_at_once(world, tmp_path):
    with pytest.raises(ValueError if world.rank else ExchangeError, match="trace_dir is '/dev/null/logs'"):
        world.buffer(options=tracing("/dev/null/logs" if world.rank else tmp_path))


@on_ranks(2, backends=["native"])
def test_threads_on_one_buffer_log_in_the_order_of_the_calls(world, tmp_path):
    with world.elastic(options=tracing(tmp_path, trace_flush_records=7)) as buffer:
        threads = [threading.Thread(target=lambda: [buffer.barrier() for _ in range(100)]) for _ in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
    assert [line["call"] for line in records_of(tmp_path, world.rank)] == [[0, index + 1] for index in range(300)]


@on_ranks(2, backends=["native"])
def test_autograd_and_the_profiler(world, tmp_path):
    dispatcher = nn.Dispatcher(options=tracing(tmp_path))
    x, ids, weights = Case(dtype=torch.float32).inputs(world.rank)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, span("step"):
        routed = dispatcher.dispatch(x.requires_grad_(), ids, weights, 8)
        dispatcher.combine(routed.x, routed.handle).sum().backward()
        low_latency_trip(world, world.buffer(), return_recv_hook=True)
    dispatcher.destroy()
    names = {event.name.removeprefix("deep_ep_py.") for event in profile.events()}
    assert names >= {"step", "dispatch", "combine", "low_latency_dispatch", "low_latency_combine's hook"}
    assert [(line["op"], line.get("of")) for line in records_of(tmp_path, world.rank)] == [
        ("dispatch", None),
        ("combine", [0, 1]),
        ("dispatch", [0, 1]),
        ("combine", [0, 1]),
    ]


def _until_killed(world, folder):
    buffer = world.buffer(options=tracing(folder, trace_flush_records=4, trace_flush_secs=100))
    low_latency_trip(world, buffer)
    low_latency_trip(world, buffer)
    if world.rank == 1:
        while not records_of(folder, 1):
            time.sleep(0.01)
    low_latency_trip(world, buffer)
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RankLostError):
        low_latency_trip(world, buffer)


def test_after_a_kill_what_was_flushed_can_be_read_and_replayed(tmp_path, capsys):
    record(_until_killed, 2, killed=[1], folder=tmp_path)
    assert len({lines_of(files_of(tmp_path, rank)[0])[0]["run"] for rank in (0, 1)}) == 1
    assert 3 <= len(records_of(tmp_path, 1)) < 6
    *_, failure = records_of(tmp_path, 0)
    assert failure["outcome"] == "RankLostError" and failure["wait_ns"][1] > 0
    assert ids_of(failure, 8) == Case().inputs(0)[1].tolist()

    status, printed = command(capsys, "trace", "report", tmp_path)
    assert status == 0 and "rank 0, low_latency_dispatch, RankLostError" in printed
    status, printed = command(capsys, "trace", "replay", tmp_path)
    assert status == 0 and "Rank 1 has no record of" in printed and "Checked 12 results: all right" in printed


@on_ranks(2, backends=["native"])
def test_a_rank_that_was_masked_numbers_its_calls_like_the_others(world, tmp_path):
    with world.buffer(options=tracing(tmp_path), enable_shrink=True) as buffer:
        if world.rank == 0:
            buffer.low_latency_update_mask_buffer(1, True)
            buffer.low_latency_dispatch(*Case().inputs(0)[:2], 6, 8)
            buffer.clean_low_latency_buffer(6, 256, 8)
        dist.barrier()
        buffer.low_latency_clean_mask_buffer()
        low_latency_trip(world, buffer)
    dist.barrier()
    ours, theirs = ([line["call"] for line in records_of(tmp_path, rank)] for rank in (0, 1))
    assert ours[-3:] == theirs and ours == sorted(ours)


@pytest.mark.parametrize("num_experts", [1, 255, 256, 257, 65535, 65536])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_ids_come_back_as_they_were(num_experts, dtype):
    generator = np.random.default_rng(num_experts)
    for lowest in (-1, 0):
        ids = generator.integers(lowest, num_experts, (7, 3), dtype)
        ids[0, :2] = lowest, num_experts - 1
        packed = pack_ids(ids.tobytes(), ids.itemsize, num_experts).decode()
        assert unpack_ids(packed, 7, 3, num_experts).tolist() == ids.tolist()


@on_ranks(2, backends=["cuda"])
def test_on_a_gpu_it_adds_no_host_wait_and_spoils_no_graph(world, tmp_path):
    case = Case()
    x, ids, weights = world.put(*case.inputs(world.rank))
    with world.buffer(options=tracing(tmp_path, trace_flush_secs=0.001)) as buffer:

        def trip():
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 6, 8, use_fp8=False)
            return buffer.low_latency_combine(rows, ids, weights, handle)[0]

        expected = trip()
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        torch.cuda.set_sync_debug_mode("error")
        trip()
        torch.cuda.set_sync_debug_mode("default")
        assert not torch.cuda.current_stream().query()

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()  # the writer is still asking about the last trip's events
            combined = trip()
            time.sleep(1)
            graph.capture_end()
        torch.cuda.synchronize()
        for _ in range(3):
            graph.replay()
        assert torch.equal(combined, expected)
    lines = records_of(tmp_path, world.rank)
    assert [line["outcome"] for line in lines] == ["ok"] * 4 + ["captured"] * 2
    assert ids_of(lines[2], 8) == ids.tolist() and "ids" not in lines[4]
