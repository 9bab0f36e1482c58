"""`deep-ep trace replay`"""

import json
import os
import re
import shutil
import time

import pytest
import torch

from deep_ep_py import Buffer, ElasticBuffer
from deep_ep_py.kv import KVExchange
from deep_ep_py.trace import replay
from tests.cases import Case, low_latency_trip
from tests.traced import (
    SAMPLE,
    command,
    every_kind_of_call,
    files_of,
    kv_transfers,
    lines_of,
    record,
    records_of,
    tracing,
)

_TIMES = ("n", "start_ns", "ns", "wait_ns", "host_ns")
_REQUESTS = [
    {"timestamp": 0, "input_length": 1100, "output_length": 20, "hash_ids": [0, 1, 2]},
    {"timestamp": 10, "input_length": 1500, "output_length": 0, "hash_ids": [0, 1, 3]},
    {"timestamp": 10.5, "input_length": 512.0, "output_length": 5, "hash_ids": [4]},
]
_SMALL_CACHE = "--kv-layers", 2, "--kv-token-bytes", 20, "--kv-cache-tokens", 4096


def _by_run(folder, rank):
    files = sorted((lines_of(path) for path in files_of(folder, rank)), key=lambda lines: lines[0]["unix_ns"])
    return [[{k: v for k, v in line.items() if k not in _TIMES} for line in lines[2:]] for lines in files]


@pytest.mark.parametrize("backend", ["native", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_replay_makes_the_recorded_calls_and_gets_them_right(tmp_path, capsys, backend):
    record(every_kind_of_call, 3, backend, folder=tmp_path / "first", seeds=range(16))
    status, printed = command(capsys, "trace", "replay", tmp_path / "first", "--record", tmp_path / "again")
    assert status == 0 and printed.count(": all right.") == 2 and "Left out" not in printed
    assert re.search(r"\nlow_latency_dispatch +66 .* \d+\.\d\d\n", printed)
    for rank in range(3):
        for first, again in zip(_by_run(tmp_path / "first", rank), _by_run(tmp_path / "again", rank), strict=True):
            # A replay may dispatch again in place of holding a handle, which shifts the numbers.
            remaining = iter([{k: v for k, v in line.items() if k not in ("call", "of")} for line in again])
            for line in first:
                if line["op"] != "hook" and ("of" in line or "ids" not in line or line["op"].endswith("dispatch")):
                    wanted = {k: v for k, v in line.items() if k not in ("call", "of")}
                    assert ("repeat" in line and "ids" in line) or wanted in remaining, line


def test_version_1_replays_on_another_link(capsys):
    status, printed = command(capsys, "trace", "replay", SAMPLE, "--link", "torch")
    assert status == 0 and "over torch" in printed and "shared memory" not in printed and "socket" not in printed
    for op, count in {"low_latency_combine": 14, "exchange_experts": 4, "kv_pull": 2, "kv_reserve": 2}.items():
        assert re.search(rf"\n{op} +{count} ", printed)


def _two_trips(world, folder, pause=0.0):
    with world.buffer(options=tracing(folder)) as buffer:
        low_latency_trip(world, buffer, Case(hidden=16))
        if pause:
            time.sleep(pause * world.rank)
            low_latency_trip(world, buffer, Case(hidden=16))


def test_the_recorded_pace_brings_back_a_late_rank(tmp_path, capsys):
    record(_two_trips, 2, folder=tmp_path / "first", pause=0.5)
    arguments = "--pace", "recorded", "--no-check", "--record", tmp_path / "again"
    status, printed = command(capsys, "trace", "replay", tmp_path / "first", *arguments)
    assert status == 0 and "No result was checked" in printed
    late = records_of(tmp_path / "again", 1)
    assert late[2]["start_ns"] - late[0]["start_ns"] > 0.4e9


@pytest.mark.triton
def test_on_the_other_kernel_set(tmp_path, capsys):
    record(_two_trips, 1, folder=tmp_path)
    status, printed = command(capsys, "trace", "replay", tmp_path, "--kernels", "triton")
    assert status == 0 and "Triton kernels" in printed and "Checked 2 results: all right" in printed


def test_gaps_are_bridged_and_a_wrong_field_is_named(tmp_path, capsys):
    record(_two_trips, 2, folder=tmp_path, pause=0.001)
    for path in (*files_of(tmp_path, 0), *files_of(tmp_path, 1)):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(lines[:2] + lines[3:]))
    status, printed = command(capsys, "trace", "replay", tmp_path)
    assert status == 0 and f"{path}:3: gap: records 1 to 1 are missing" in printed
    assert "Left out: 2 low_latency_combine whose dispatch is not in the log" in printed
    assert "Checked 4 results: all right" in printed

    path.write_text(path.read_text().replace('"hidden":16', '"hidden":-16'))
    status, printed = command(capsys, "trace", "replay", tmp_path)
    assert status == 2 and f"{path}:4: cannot repeat this low_latency_dispatch: hidden is -16" in printed


def test_kv_transfers_with_either_log_or_both(tmp_path, capsys):
    record(kv_transfers, 3, folder=tmp_path / "both")
    status, printed = command(capsys, "trace", "replay", tmp_path / "both", "--record", tmp_path / "again")
    assert status == 0 and "3 ranks" in printed and "Checked 8 results: all right" in printed
    for rank in range(3):
        first, again = (records_of(tmp_path / name, rank)[:4] for name in ("both", "again"))
        for name in ("op", "num_tokens", "blocks", "bytes"):
            assert [line[name] for line in first] == [line[name] for line in again]

    (tmp_path / "sender").mkdir()
    shutil.copy(files_of(tmp_path / "both")[0], tmp_path / "sender")
    status, printed = command(capsys, "trace", "replay", tmp_path / "sender", "--record", tmp_path / "alone")
    assert status == 0 and "Checked 4 results: all right" in printed
    assert [line["bytes"] for line in records_of(tmp_path / "alone")] == [1536, 1536, 1024, 1024]


def test_a_mooncake_trace(tmp_path, capsys):
    lines = [*map(json.dumps, _REQUESTS), "", json.dumps(_REQUESTS[0] | {"hash_ids": [0]}), '{"timestamp": 1']
    path = tmp_path / "requests.jsonl"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    status, printed = command(capsys, "trace", "replay", path, *_SMALL_CACHE, "--record", tmp_path / "log")
    assert status == 0 and "3 requests had 3,112 prompt tokens. The decode job held 1,024 of them" in printed
    assert f"{path}:5: the request is left out: it has 1 hash_ids" in printed and f"{path}:6: the last line" in printed
    assert [line["bytes"] // (64 * 40) for line in records_of(tmp_path / "log", 1)] == [18, 8, 8]


def _replay_with_a_fault(world, source, call, requests):
    """One bit of each result of `call` is flipped on rank 1."""
    owner, name = {"Buffer": Buffer, "ElasticBuffer": ElasticBuffer, "KVExchange": KVExchange}[call[0]], call[1]
    real = getattr(owner, name)

    def faulty(self, *args, **keywords):
        result = real(self, *args, **keywords)
        if name == "pull":
            result.wait()
            tensor = self.cache.groups[0].layers[1][0][args[1].tables[0][-1]]
        else:
            tensor = args[2][0] if name == "exchange_experts" else result[0]
        tensor = tensor[0] if isinstance(tensor, tuple) else tensor
        if world.rank == 1 and (tensor.is_floating_point() or name in ("pull", "exchange_experts")):
            tensor.view(torch.uint8)[..., 0] ^= 1
        return result

    setattr(owner, name, faulty)
    os.environ.update(RANK=str(world.rank), WORLD_SIZE="2", MASTER_ADDR="localhost", UCX_NET_DEVICES="lo")
    shape = replay.mooncake.CacheShape(layers=2, token_bytes=20, cache_tokens=4096)
    assert not replay.replay(
        requests if name == "pull" else source, None if name == "pull" else "Z-", cache_shape=shape
    )


@pytest.mark.parametrize(
    "call",
    [
        ("Buffer", "low_latency_dispatch"),
        ("Buffer", "low_latency_combine"),
        ("Buffer", "combine"),
        ("ElasticBuffer", "dispatch"),
        ("Buffer", "exchange_experts"),
        ("KVExchange", "pull"),
    ],
    ids=".".join,
)
def test_a_wrong_bit_is_found(tmp_path, call):
    (tmp_path / "requests").write_text(json.dumps(_REQUESTS[0]))
    record(_replay_with_a_fault, 2, source=SAMPLE, call=call, requests=tmp_path / "requests")
