"""Repeats and checks the high-throughput calls of `Buffer` and of `ElasticBuffer`."""

from typing import Any

import numpy as np
from torch import Tensor

from deep_ep_py.config import Config
from deep_ep_py.elastic import ElasticBuffer
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.trace.reader import Record
from deep_ep_py.trace.replay import samples
from deep_ep_py.trace.replay.samples import Routing
from deep_ep_py.trace.replay.turn import Turn


def dispatch(turn: Turn, routing: Routing) -> Any:
    fields, buffer, ids = turn.fields, turn.buffer, turn.ids(routing.ids[routing.mine], turn.fields)
    worst, keywords = fields.get("worst_tokens"), {"expert_alignment": fields.get("alignment", 1), "topk_idx": ids}
    if isinstance(buffer, ElasticBuffer):
        keywords |= {"num_experts": routing.num_experts, "do_expand": turn.flag("expand"), "do_cpu_sync": worst is None}
        keywords["num_max_tokens_per_rank"] = len(ids) if worst is None else worst // routing.num_ranks
    else:
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, routing.num_experts)
        keywords |= {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert, "is_token_in_rank": in_rank}
        keywords |= {"num_worst_tokens": worst or 0, "topk_idx": None if turn.flag("by_rank") else ids}
    return _send(turn, routing, fields, keywords)


def repeat(turn: Turn, routing: Routing, handle: Any, origin: Record) -> None:
    _send(turn, routing, origin, {"handle": handle})


def _send(turn: Turn, routing: Routing, origin: Record, keywords: dict[str, Any]) -> Any:
    tables = [turn.table(), *([turn.table("scales", "scale_dtype")] if "scales" in turn.fields else [])]
    x = tuple(samples.rows_of(table, turn.seed + routing.mine) for table in tables)
    if turn.flag("weights"):
        keywords["topk_weights"] = turn.floats(routing.weights[routing.mine])
    if isinstance(turn.buffer, ElasticBuffer):
        keywords |= {"do_zero_padding": turn.flag("zero_padding")}
        keywords |= {"use_tma_aligned_col_major_sf": turn.flag("column_major")}
    result = turn.run(turn.buffer.dispatch, x if len(x) > 1 else x[0], **keywords, **_manner(turn))
    received, ids, weights, *_, handle, _ = result

    def check() -> dict[str, bool]:
        tokens, places = _rows(routing, origin)
        outputs = zip(("rows", "scales"), received if len(x) > 1 else (received,), tables, strict=False)
        findings = {name: samples.holds(rows, places, table, turn.seed + tokens) for name, rows, table in outputs}
        if ids is not None:
            local = np.where(routing.is_here, routing.ids - routing.experts.start, -1)
            findings["ids"] = _has(ids, places, local[tokens])
        if weights is not None:
            findings["weights"] = _has(weights, places, _row_weights(routing, origin))
        counts = handle.num_recv_tokens_per_expert_list if isinstance(turn.buffer, ElasticBuffer) else result[3]
        if counts:
            findings["counts"] = counts == _aligned_counts(routing, origin).tolist()
        return findings

    turn.then_check(check)
    return handle


def combine(turn: Turn, routing: Routing, handle: Any, origin: Record) -> None:
    table, ids, is_expanded = turn.table(), routing.ids[routing.mine], bool(origin.get("expand"))
    (tokens, places), num_rows = _rows(routing, origin), handle.route.room.num_rows
    makers = routing.experts.start + routing.pair_experts if is_expanded else turn.stage.rank
    rows = table.new_empty(num_rows, table.shape[1])
    samples.fill(rows, places, table, routing.output_rows(tokens, makers))
    row_weights = None
    if turn.flag("weights"):
        values = np.zeros((num_rows,) if is_expanded else (num_rows, ids.shape[1]))
        values[places] = _row_weights(routing, origin)
        row_weights = turn.floats(values)
    bias_rows = turn.seed + routing.mine[:, None] + np.arange(check_int("biases", turn.fields.get("biases", 0), 0, 2))
    biases = tuple(samples.rows_of(table, column) for column in bias_rows.T)
    combined, weights, _ = turn.run(turn.buffer.combine, rows, handle, row_weights, biases or None, **_manner(turn))

    def check() -> dict[str, bool]:
        makers = np.sort(ids if is_expanded else routing.owners(ids))
        is_first = np.diff(makers, prepend=-1) > 0  # each expert, or each rank, returns a token once
        terms = np.hstack([bias_rows, routing.output_rows(routing.mine[:, None], makers)])
        findings = {"sums": samples.is_sum(combined, table, terms, np.hstack([np.ones_like(bias_rows), is_first]))}
        if weights is not None:
            # A row's weight is the sum of a token's picks of that expert, so those tokens get other weights back.
            plain = np.flatnonzero((is_first.sum(1) == (ids >= 0).sum(1)) | (not is_expanded))
            findings["weights"] = _has(weights, plain, (routing.weights[routing.mine] * (ids >= 0))[plain])
        return findings

    turn.then_check(check)


def _manner(turn: Turn) -> dict[str, Any]:
    if isinstance(turn.buffer, ElasticBuffer):
        return {"num_sms": turn.fields["sms"], "async_with_compute_stream": turn.flag("async")}
    return {"config": Config(turn.fields["sms"]), "async_finish": turn.flag("async")}


def _rows(routing: Routing, origin: Record) -> tuple[np.ndarray, np.ndarray]:
    """The token of each row that arrives, and where the row is."""
    if origin.get("expand"):
        return routing.pair_tokens, routing.places(_aligned_counts(routing, origin))
    return routing.arrivals, np.arange(len(routing.arrivals))


def _aligned_counts(routing: Routing, origin: Record) -> np.ndarray:
    return routing.counts + -routing.counts % origin.get("alignment", 1)


def _row_weights(routing: Routing, origin: Record) -> np.ndarray:
    if not origin.get("expand"):
        return (routing.weights * routing.is_here)[routing.arrivals]
    is_pick = routing.ids[routing.pair_tokens] == routing.experts.start + routing.pair_experts[:, None]
    return (routing.weights[routing.pair_tokens] * is_pick).sum(1)


def _has(actual: Tensor, places: np.ndarray, expected: np.ndarray) -> bool:
    return places.max(initial=-1) < len(actual) and np.array_equal(actual.cpu().numpy()[places], expected)
