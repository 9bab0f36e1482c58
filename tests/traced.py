"""Work for the tests of the operation log to record, and ways to read it back."""

import dataclasses
import gzip
import json
import random
from pathlib import Path

import torch

from deep_ep_py import Options
from deep_ep_py.cli import main
from tests.cases import Case, LowLatencyTrip, high_throughput_trip, low_latency_trip


def tracing(folder, **settings):
    return Options.load(trace_dir=folder, **settings)


def lines_of(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file]


def files_of(folder, rank=0):
    return sorted(Path(folder).glob(f"deep-ep-*-rank{rank}-*"))


def records_of(folder, rank=0):
    """Read with nothing of the library's, as another program would."""
    return [line for path in files_of(folder, rank) for line in lines_of(path)[1:] if line["op"] != "state"]


def command(capsys, *words):
    """The exit status of `deep-ep`, and what it printed."""
    status = main([str(word) for word in words])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def _coin(seed):
    choose = random.Random(seed)
    return lambda: choose.random() < 0.5


def every_kind_of_call(world, options, seeds):
    """Random shapes and options, through both kinds of buffer."""
    with world.buffer(options=options) as buffer:
        for seed in seeds:
            case, flip = Case.random(seed), _coin(seed)
            use_fp8, round_scale = flip(), flip()
            manner = {"use_fp8": use_fp8, "round_scale": round_scale, "use_ue8m0": round_scale and flip()}
            low_latency_trip(world, buffer, case, flip(), sums_early=flip(), return_recv_hook=flip(), **manner)
            high_throughput_trip(world, buffer, case, 1 + 3 * flip(), 40 * flip(), async_finish=flip())
        buffer.clean_low_latency_buffer(6, 256, 8)
        # More handles than a replay holds, with hooks out of order and never run.
        trips = [LowLatencyTrip(world, buffer, Case(seed=seed), return_recv_hook=True) for seed in range(6)]
        for trip in trips[:1:-1]:
            trip.check_dispatch().combine(zero_copy=True).check_combine()
        x, ids, weights = world.put(*Case(seed=0).inputs(world.rank))
        buffer.low_latency_combine(
            trips[0].expert_rows(), ids.flip(1).masked_fill(ids == 2, -1), weights, trips[0].handle
        )
        _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 8)
        handle = buffer.dispatch(x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert)[4]
        buffer.combine(buffer.dispatch(x.half(), handle)[0], handle, bias=(x.half(), x.half()))

    with world.elastic(options=options, num_max_tokens_per_rank=12) as buffer:
        for seed in seeds:
            case, flip = Case.random(seed), _coin(1000 + seed)
            x, ids, weights = world.put(
                *dataclasses.replace(case, num_experts=case.num_experts * 61).inputs(world.rank)
            )
            sent = (x.to(torch.float8_e4m3fn), weights) if flip() else x
            manner = {"do_expand": flip(), "do_cpu_sync": flip(), "use_tma_aligned_col_major_sf": flip()}
            manner |= {
                "num_experts": 61 * case.num_experts,
                "expert_alignment": 1 + 7 * flip(),
                "do_zero_padding": flip(),
            }
            _, _, row_weights, handle, _ = buffer.dispatch(sent, ids, weights, **manner)
            if flip():  # as autograd does when it offloads what it has saved
                route = dataclasses.replace(handle.route, sent=handle.route.sent.clone())
                handle = dataclasses.replace(handle, route=route)
            buffer.combine(
                buffer.dispatch(x, handle=handle)[0], handle, row_weights if flip() else None, x if flip() else None
            )
        buffer.barrier()
