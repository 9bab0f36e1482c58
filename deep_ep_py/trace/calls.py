"""The fields that follow from the shapes and options of each kind of dispatch and combine.

A `*_key` function takes the arguments that its call passes to `Session.run`. It returns a function and its arguments,
which give the fields. A key is cheap to make and to look up, so the fields of one shape are encoded only once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deep_ep_py.exchange.high_throughput import DispatchMode, Route
from deep_ep_py.layout import RouteFormat, Rows, ceil_div
from deep_ep_py.trace.format import CASTS

Fields = dict[str, Any]


def fields_of(key: tuple) -> Fields:
    return key[0](*key[1:])


def low_latency_dispatch_key(args: tuple) -> tuple:
    x, ids, weights, max_tokens, experts, cast, _, _, hook = args
    return (
        _low_latency_dispatch,
        x.shape,
        x.dtype,
        ids.shape,
        ids.dtype,
        weights is None,
        max_tokens,
        experts,
        cast,
        hook,
    )


def _low_latency_dispatch(
    shape: torch.Size,
    dtype: torch.dtype,
    picks: torch.Size,
    id_dtype: torch.dtype,
    lacks_weights: bool,
    max_tokens: int,
    num_experts: int,
    cast: int,
    hook: bool,
) -> Fields:
    fields = _tokens("low_latency_dispatch", shape, dtype) | _picks(picks[1], id_dtype, num_experts)
    if cast:
        scale_bytes = 4 * ceil_div(shape[1], 512 if CASTS[cast] == "fp8_ue8m0" else 128)
        fields |= {"bytes": shape[0] * (shape[1] + scale_bytes), "cast": CASTS[cast]}
    return fields | {"max_tokens": int(max_tokens)} | _flags(weights=not lacks_weights, hook=hook)


def low_latency_combine_key(args: tuple) -> tuple:
    x, ids, _, handle, use_logfmt, _, _, hook = args
    return _low_latency_combine, x.shape, x.dtype, ids.shape, use_logfmt, x is handle.zero_copy_rows, hook


def _low_latency_combine(
    rows: torch.Size, dtype: torch.dtype, picks: torch.Size, logfmt: bool, zero_copy: bool, hook: bool
) -> Fields:
    fields = _tokens("low_latency_combine", (picks[0], rows[2]), dtype)
    return fields | _flags(logfmt=logfmt, zero_copy=zero_copy, hook=hook)


def dispatch_key(args: tuple) -> tuple:
    """Takes the arguments of `HighThroughput.dispatch`, of its `repeat`, or of `Buffer._dispatch`."""
    x, ids, weights = args[:3]
    scales = None
    if type(x) in (tuple, list):
        x, scales = x[0], None if x[1] is None else (x[1].shape[1], x[1].dtype)
    if type(ids) is Route:
        return _dispatch, x.shape, x.dtype, scales, weights is None, args[3]
    if type(args[4]) is DispatchMode:
        return _dispatch, x.shape, x.dtype, scales, weights is None, args[4], ids.shape, ids.dtype, args[3]
    if ids is not None:
        return _dispatch, x.shape, x.dtype, scales, weights is None, args[5], ids.shape, ids.dtype, args[4].shape[0]
    return _dispatch, x.shape, x.dtype, scales, True, args[5], args[3].shape, None, args[3].shape[1]


def _dispatch(
    shape: torch.Size,
    dtype: torch.dtype,
    scales: tuple[int, torch.dtype] | None,
    lacks_weights: bool,
    mode: DispatchMode,
    picks: torch.Size | None = None,
    id_dtype: torch.dtype | None = None,
    num_experts: int = 0,
) -> Fields:
    fields = _tokens("dispatch", shape, dtype)
    if scales is not None:
        fields["bytes"] += shape[0] * scales[0] * scales[1].itemsize
        fields |= {"scales": scales[0], "scale_dtype": scales[1]}
    if picks is not None:
        fields |= _picks(picks[1], id_dtype or torch.int64, num_experts) | _layout(mode.rows, mode.alignment)
        fields |= _flags(by_rank=id_dtype is None) | ({"worst_tokens": mode.room.num_entries} if mode.room else {})
    fields |= _flags(repeat=picks is None, weights=not lacks_weights)
    return (
        fields
        | _flags(zero_padding=mode.zero_padding, column_major=mode.column_major_scales)
        | {"sms": int(mode.num_sms)}
    )


def rank_ids(is_token_in_rank: Tensor) -> Tensor:
    """A routing by rank as ids, where each rank stands in as one expert."""
    return torch.where(is_token_in_rank, torch.arange(is_token_in_rank.shape[1], device=is_token_in_rank.device), -1)


def combine_key(args: tuple) -> tuple:
    x, route, weights, bias, num_sms = args
    biases = 0 if bias is None else sum(one is not None for one in bias) if isinstance(bias, tuple | list) else 1
    return _combine, route.num_tokens, x.shape[1], x.dtype, weights is None, biases, num_sms


def _combine(num_tokens: int, hidden: int, dtype: torch.dtype, lacks_weights: bool, biases: int, sms: int) -> Fields:
    fields = _tokens("combine", (num_tokens, hidden), dtype) | _flags(weights=not lacks_weights)
    fields["sms"] = int(sms)
    return fields | {"biases": biases} if biases else fields


def routed_key(key: tuple, route: Route) -> tuple:
    """For a call whose dispatch is not known, as when autograd has moved its tables to the host and back."""
    return _routed, key, route.format, route.alignment


def _routed(key: tuple, route: RouteFormat, alignment: int) -> Fields:
    return fields_of(key) | _picks(route.num_topk, torch.int64, route.num_experts) | _layout(route.rows, alignment)


HOOK, BARRIER = (lambda: {"op": "hook"},), (lambda: {"op": "barrier"},)
KEYS: dict[str, Callable[[tuple], tuple]] = {
    "low_latency_dispatch": low_latency_dispatch_key,
    "low_latency_combine": low_latency_combine_key,
    "dispatch": dispatch_key,
    "combine": combine_key,
}


def _tokens(op: str, shape: tuple[int, ...], dtype: torch.dtype) -> Fields:
    tokens, hidden = shape
    return {"op": op, "tokens": tokens, "hidden": hidden, "dtype": dtype, "bytes": tokens * hidden * dtype.itemsize}


def _picks(num_topk: int, dtype: torch.dtype, num_experts: int) -> Fields:
    return {"topk": num_topk, "experts": int(num_experts)} | ({} if dtype == torch.int64 else {"id_dtype": dtype})


def _layout(rows: int, alignment: int) -> Fields:
    return _flags(expand=rows == Rows.PACKED) | ({"alignment": int(alignment)} if alignment != 1 else {})


def _flags(**flags: object) -> Fields:
    return {name: True for name, value in flags.items() if value}
