"""`deep-ep check`: a checked dispatch and combine on all ranks, then the link and the speed of each pair."""

import functools
import socket
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from deep_ep_py import _native, launch
from deep_ep_py.buffer import Buffer
from deep_ep_py.options import Options
from deep_ep_py.text import Table, count, duration, rate
from deep_ep_py.trace.reader import Place
from deep_ep_py.trace.replay import high_throughput, low_latency
from deep_ep_py.trace.replay.samples import Routing
from deep_ep_py.trace.replay.stage import Settings, Stage
from deep_ep_py.trace.replay.turn import Turn

_TOKENS, _HIDDEN, _TOPK, _EXPERTS_PER_RANK = 8, 1024, 4, 4
_ROW_BYTES, _MOST_ROWS = 16 << 10, 2048
_ENOUGH_SECS = 0.02  # for a timing


def check(num_ranks: int | None = None, device: str | None = None, **overrides: Any) -> bool:
    """Prints what it finds, and returns whether every result was right. `overrides` are settings of `Options`."""
    options = Options.load(**{"trace_dir": None, **overrides})
    device = device or ("cuda" if torch.cuda.device_count() else "cpu")
    num_ranks = launch.default_num_ranks() if num_ranks is None else num_ranks
    settings = Settings(options=options, device=device)
    results = launch.on_ranks(_on_rank, (settings,), num_ranks, device, options.timeout_secs)

    hosts = [result["host"] for result in results]
    lines: list[str | Table] = [f"{count(num_ranks, 'rank')} on {count(len(set(hosts)), 'host')}, on {device}."]
    lines += [f"{_ranks(ranks)}: {setup}." for setup, ranks in _grouped(each["setup"] for each in results)]
    wrong = [line.partition(": ")[2] for result in results for line in result["wrong"]]
    lines += wrong or ["Dispatch and combine are right, in low-latency and in high-throughput mode."]
    rows = [
        [f"{rank}-{peer}", " - ".join(dict.fromkeys([hosts[rank], hosts[peer]])), result["links"][peer], *speed]
        for rank, result in enumerate(results)
        for peer, *speed in sorted(result["speeds"])
        if rank < peer
    ]
    if rows:
        lines += ["", Table(["ranks", "hosts", "link", "latency", "bandwidth each way"], rows, 3)]
    for reason, ranks in _grouped(" ".join(sorted(set(each["reasons"]) - {""})) for each in results):
        lines += ["", f"{_ranks(ranks)}: {reason}"] * bool(reason)
    launch.say(*lines)
    return not wrong


def _on_rank(settings: Settings) -> dict[str, Any]:
    stage = Stage(settings)
    with _buffer(launch.world(), stage) as buffer:
        _exchange_and_check(stage, buffer)
        stats = buffer.stats()
        # NVSHMEM starts once in a process, so its pairs cannot have buffers of their own.
        is_shared = any(launch.gather(any("NVSHMEM" in link for link in stats["links"])))
        speeds = list(_speeds(stage, buffer if is_shared else None))
    found = {"host": socket.gethostname(), "setup": _setup(stage), "links": stats["links"], "speeds": speeds}
    return stage.finish() | found | {"reasons": stats["reasons"]}


def _buffer(group: dist.ProcessGroup, stage: Stage) -> Buffer:
    size = group.size()
    low = Buffer.get_low_latency_rdma_size_hint(_TOKENS, _HIDDEN, size, _EXPERTS_PER_RANK * size)
    high = Buffer.get_dispatch_config(size).get_nvl_buffer_size_hint(_ROW_BYTES, size)
    return Buffer(group, high, low, device=stage.device, options=stage.settings.options)


def _exchange_and_check(stage: Stage, buffer: Buffer) -> None:
    num_experts, generator = _EXPERTS_PER_RANK * stage.num_ranks, np.random.default_rng(0)
    ids = list(generator.integers(-1, num_experts, (stage.num_ranks, _TOKENS, _TOPK)))
    routing = Routing(ids, num_experts, stage.rank, 0)
    shape = {"hidden": _HIDDEN, "dtype": "bfloat16", "max_tokens": _TOKENS, "cast": "fp8", "sms": Buffer.num_sms}

    def turn(op: str) -> Turn:
        return Turn(stage, buffer, {"op": op, "at": Place(Path("check"), 0), **shape}, 0, (0, 0), False)

    handle = low_latency.dispatch(turn("low_latency_dispatch"), routing)
    low_latency.combine(turn("low_latency_combine"), routing, handle, shape)
    high_throughput.combine(turn("combine"), routing, high_throughput.dispatch(turn("dispatch"), routing), shape)
    buffer.synchronize()


def _speeds(stage: Stage, shared: Buffer | None) -> Iterator[tuple[int, str, str]]:
    """Each peer, with its latency and bandwidth. Pairs that have no rank in common are timed at once."""
    for turn in range(stage.num_ranks):
        peer = (turn - stage.rank) % stage.num_ranks
        if shared is not None:
            speed = _measure(shared, peer)
        else:
            pairs = [(rank, (turn - rank) % stage.num_ranks) for rank in range(stage.num_ranks)]
            groups: dict[int, Any] = {one: dist.new_group([one, other]) for one, other in pairs if one < other}
            if peer != stage.rank:
                with _buffer(groups[min(stage.rank, peer)], stage) as buffer:
                    speed = _measure(buffer, 1 - buffer.rank)
                dist.destroy_process_group(buffer.group)
        dist.barrier()
        if peer != stage.rank:
            yield peer, *speed


def _measure(buffer: Buffer, peer: int) -> tuple[str, str]:
    """The time in which two ranks swap one short token, and the rate at which they swap many long ones."""
    size, device = buffer.group_size, buffer.device
    token, pick = torch.zeros(1, 128, dtype=torch.bfloat16, device=device), torch.full((1, 1), peer, device=device)
    latency = _median_secs(buffer, lambda: buffer.low_latency_dispatch(token, pick, 1, size, use_fp8=False))
    num_rows, per_expert = 2, torch.zeros(size, dtype=torch.int32, device=device)
    while True:
        x, ids = torch.ones(num_rows, _ROW_BYTES, dtype=torch.uint8, device=device), pick.repeat(num_rows, 1)
        secs = _median_secs(
            buffer, functools.partial(buffer.dispatch, x, num_tokens_per_expert=per_expert, topk_idx=ids)
        )
        if num_rows >= _MOST_ROWS or secs > _ENOUGH_SECS:
            return duration(1e9 * latency), rate(x.nbytes, 1e9 * secs)
        num_rows *= 4


def _median_secs(buffer: Buffer, call: Callable[[], object]) -> float:
    """Calls until the slowest rank has had enough. The first calls touch their memory, and are not counted."""
    repeats = 2
    while True:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            call()
            if buffer.device.type == "cuda":
                buffer.synchronize()
            times.append(time.perf_counter() - start)
        slowest = torch.tensor([sum(times), statistics.median(times)], dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX, buffer.group)
        if repeats > 2 and slowest[0] > _ENOUGH_SECS:
            return float(slowest[1])
        repeats *= 2


def _setup(stage: Stage) -> str:
    options = stage.settings.options
    if stage.device.type == "cuda":
        kernels = f"Triton {metadata.version('triton')} on {torch.cuda.get_device_name(stage.device)}"
    elif options.kernels == "triton":
        kernels = f"Triton {metadata.version('triton')}'s interpreter"
    else:
        chosen = _native.instruction_sets()[0] if options.instruction_set == "auto" else options.instruction_set
        kernels = f"native {chosen} kernels"
    return f"torch {torch.__version__}, {kernels}"


def _grouped(texts: Iterable[str]) -> list[tuple[str, list[int]]]:
    """Each text, with the ranks that gave it."""
    groups: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        groups.setdefault(text, []).append(rank)
    return list(groups.items())


def _ranks(ranks: list[int]) -> str:
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"Ranks {ranks[0]} to {ranks[-1]}"
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
