"""Work for the tests of the operation log to record, and ways to read it back."""

import dataclasses
import gzip
import json
import random
from pathlib import Path

import torch
import torch.distributed as dist

from deep_ep_py import Options
from deep_ep_py.cli import main
from deep_ep_py.kv import KVExchange
from tests import kv_cases, placed, ranks
from tests.cases import Case, LowLatencyTrip, high_throughput_trip, low_latency_trip

SAMPLE = Path(__file__).parent / "trace_v1"
"""Written by the first release of the format. It must never change."""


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


def record(body, num_ranks, backend="native", killed=(), **arguments):
    """Runs `body(world, **arguments)`, a function of a test module, on real ranks."""
    ranks._run(body, backend, num_ranks, arguments, killed)


def _coin(seed):
    choose = random.Random(seed)
    return lambda: choose.random() < 0.5


def every_kind_of_call(world, folder, seeds):
    """Random shapes and options, through both kinds of buffer."""
    options = tracing(folder)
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
                route = handle.route._replace(sent=handle.route.sent.clone())
                handle = dataclasses.replace(handle, route=route)
            buffer.combine(
                buffer.dispatch(x, handle=handle)[0], handle, row_weights if flip() else None, x if flip() else None
            )
        buffer.barrier()


def moving_experts(world, folder):
    """Four experts in five slots. Expert 3 takes every pick, before and after a move."""
    old, new = [[0, 1, 3], [2, 3]], [[3, 2, 1], [0, -1]]
    x, ids, weights = world.put(*Case(num_experts=4, only_expert=3, num_topk=1).inputs(world.rank))
    with world.buffer(options=tracing(folder)) as buffer:
        placement = buffer.place_experts(old, 4, layer=7)
        tensors = placed.weights_of(placement.local_experts, "small", world.device)
        for slots in (new, old):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 6, 4, use_fp8=False, placement=placement)
            buffer.low_latency_combine(rows, ids, weights, handle)
            rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, placement=placement)
            buffer.combine(rows, handle)
            buffer.exchange_experts(placement, slots, tensors)
    with world.elastic(options=tracing(folder)) as buffer:
        handle = buffer.dispatch(x, ids, do_expand=True, placement=buffer.place_experts(new, 4))[3]
        buffer.combine(buffer.dispatch(x, handle=handle)[0], handle)


def kv_transfers(world, folder):
    """Rank 0 hands four requests to a job of the other ranks, which split its heads, and then cancels an offer."""
    decode = dist.new_group(list(range(1, world.size)))
    tp = (world.rank - 1, world.size - 1) if world.rank else (0, 1)
    cache = kv_cases.model(device=world.device, tp=tp, null_block=0).cache
    with KVExchange(cache, tp_group=decode if world.rank else None, options=tracing(folder)) as exchange:
        address = kv_cases.tell(exchange.address)
        if world.rank:
            exchange.connect(address)
        dist.barrier()
        for index in range(4):
            table, held = ([5, 2, 9], {"held_tokens": 4 * (index // 2)}) if world.rank else ([1 + index, 7, 8], {})
            is_push = index % 2
            if is_first := bool(world.rank) == is_push:
                transfer = (exchange.reserve if is_push else exchange.offer)(table, 10, request=str(index), **held)
            ticket = kv_cases.tell(transfer.ticket if is_first else None, is_push)
            if not is_first:
                transfer = (exchange.push if is_push else exchange.pull)(ticket, table, **held)
            transfer.wait()
        if not world.rank:
            exchange.offer([1], 3).cancel()
        dist.barrier()
