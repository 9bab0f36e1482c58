"""Repeats and checks low-latency calls."""

import functools
from typing import Any

import numpy as np
import torch

from deep_ep_py.trace.format import CASTS, unpack_ids
from deep_ep_py.trace.reader import Record
from deep_ep_py.trace.replay import samples
from deep_ep_py.trace.replay.samples import Routing
from deep_ep_py.trace.replay.turn import Turn

_LOGFMT_SLACK = 0.01


def dispatch(turn: Turn, routing: Routing) -> Any:
    table, cast, max_tokens = turn.table(), turn.fields.get("cast", "none"), turn.fields["max_tokens"]
    if cast not in CASTS:
        raise ValueError(f"cast is {cast!r}, but must be one of {', '.join(CASTS)}.")
    received, counts, handle, _, hook = turn.run(
        turn.buffer.low_latency_dispatch,
        samples.rows_of(table, turn.seed + routing.mine),
        turn.ids(routing.ids[routing.mine], turn.fields),
        max_tokens,
        routing.num_experts,
        use_fp8=cast != "none",
        round_scale=cast in ("fp8_round_scale", "fp8_ue8m0"),
        use_ue8m0=cast == "fp8_ue8m0",
        async_finish=turn.flag("async"),
        return_recv_hook=turn.flag("hook"),
        topk_weights=turn.floats(routing.weights[routing.mine]) if turn.flag("weights") else None,
    )

    def check() -> dict[str, bool]:
        rows, sent, room = received, table, routing.num_ranks * max_tokens
        places, findings = routing.places(np.array(room)), {}
        if cast != "none":
            (rows, scales), (sent, scale) = received, samples.quantized_table(table.shape[1], cast, table.device)
            experts, positions = (samples.indices(part, table.device) for part in np.divmod(places, room))
            findings["scales"] = bool((scales[experts, positions] == scale).all())
        sources = handle[0].flatten()[samples.indices(places, table.device)]
        return findings | {
            "counts": counts.tolist() == routing.counts.tolist(),
            "rows": samples.holds(rows.flatten(0, 1), places, sent, turn.seed + routing.pair_tokens),
            "sources": np.array_equal(sources.cpu().numpy(), routing.at_source[routing.pair_tokens]),
        }

    turn.then_check(check, hook)
    return handle


def combine(turn: Turn, routing: Routing, handle: Any, origin: Record) -> None:
    table, ids, weights = turn.table(), routing.ids[routing.mine], routing.weights[routing.mine]
    if "ids" in turn.fields and turn.fields["tokens"] == len(ids):
        ids = unpack_ids(turn.fields["ids"], len(ids), ids.shape[1], routing.num_experts)
    room = routing.num_ranks * origin["max_tokens"]
    if turn.flag("zero_copy"):
        rows = turn.buffer.get_next_low_latency_combine_buffer(handle)
    else:
        rows = _expert_rows((len(routing.experts), room, table.shape[1]), table.dtype, table.device)
    made = routing.output_rows(routing.pair_tokens, routing.experts.start + routing.pair_experts)
    samples.fill(rows.flatten(0, 1), routing.places(np.array(room)), table, made)
    combined, _, hook = turn.run(
        turn.buffer.low_latency_combine,
        rows,
        turn.ids(ids, origin),
        turn.floats(weights),
        handle,
        use_logfmt=turn.flag("logfmt"),
        zero_copy=turn.flag("zero_copy"),
        async_finish=turn.flag("async"),
        return_recv_hook=turn.flag("hook"),
    )
    terms = routing.output_rows(routing.mine[:, None], ids), weights * (ids >= 0), _LOGFMT_SLACK * turn.flag("logfmt")
    turn.then_check(lambda: {"sums": samples.is_sum(combined, table, *terms)}, hook)


@functools.lru_cache(maxsize=2)
def _expert_rows(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
