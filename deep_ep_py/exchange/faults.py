"""Puts what a kernel reported into words."""

from collections.abc import Sequence

import torch

from deep_ep_py.errors import ExchangeError, MismatchError
from deep_ep_py.kernels.interface import Fault
from deep_ep_py.layout import DTYPES, LINE_BYTES, Call, Cast, Fingerprint, Line

_CASTS = ("use_fp8=False", "use_fp8", "use_fp8 and round_scale", "use_fp8, round_scale and use_ue8m0")
_LABELS = {
    "call": "the call",
    "hidden": "the hidden size",
    "has_weights": "whether topk_weights is passed",
    "cast": "the quantisation",
    "scale_bytes": "the bytes of scales per token",
    "round_tokens": "num_max_dispatch_tokens_per_rank",
    "origin": "the dispatch that the handle is from",
    "layer": "the placement",
}


def refusal(fault: int, values: Sequence[int]) -> ValueError:
    token, value, num_experts = values
    if fault == Fault.BAD_ID:
        return ValueError(
            f"topk_idx has id {value} for token {token}, but num_experts is {num_experts}. "
            f"An id must be from 0 to {num_experts - 1}, or -1 for no expert."
        )
    if fault == Fault.NOT_DISPATCHED:
        return ValueError(
            f"topk_idx has id {value} for token {token}, but the handle's dispatch did not send it to that expert."
        )
    return ValueError(
        f"topk_idx or topk_weights at [{token}, {value}] differs from the dispatch's. "
        "When weights go out with the dispatch, the combine must have the same ids and weights."
    )


def failure(call: str, fault: int, values: Sequence[int], rank: int, memory: torch.Tensor) -> ExchangeError:
    first, second, _ = values
    if fault == Fault.MISMATCH:
        # The slot has no credit yet, so both lines still stand.
        mine, theirs = (_terms(memory[second + sender * LINE_BYTES :][:LINE_BYTES]) for sender in (rank, first))
        name = next((name for name in mine if mine[name] != theirs[name]), "call")
        return MismatchError(
            f"{call}: ranks disagree on {_LABELS.get(name, name)}. "
            f"Rank {rank} has {mine[name]}, but rank {first} has {theirs[name]}.",
            first,
        )
    if fault == Fault.TOO_MANY_ROWS:
        return ExchangeError(
            f"{call}: rank {rank} needs {first} rows for what it receives, but its outputs have {second}. "
            "Raise num_worst_tokens or num_max_tokens_per_rank.",
            rank,
        )
    if fault == Fault.TOO_MANY_TOKENS:
        return ExchangeError(
            f"{call}: another rank sends {first} tokens, but without a host wait rank {rank} allows for {second}. "
            "Raise num_worst_tokens or num_max_tokens_per_rank.",
            rank,
        )
    return ExchangeError(
        f"{call}: the message or the handle's entries from rank {first} make no sense. Was the buffer written to?",
        first,
    )


def _terms(line: torch.Tensor) -> dict[str, object]:
    words = line.view(torch.int64).tolist()
    fingerprint = Fingerprint(*words[Line.FINGERPRINT :][: len(Fingerprint._fields)])
    origin = words[Line.ORIGIN]
    return {
        **fingerprint._asdict(),
        "call": {int(call): call.name.lower() for call in Call}.get(fingerprint.call),
        "dtype": dict(enumerate(DTYPES)).get(fingerprint.dtype),
        "cast": dict(zip(map(int, Cast), _CASTS, strict=True)).get(fingerprint.cast),
        "has_weights": bool(fingerprint.has_weights),
        "use_logfmt": bool(fingerprint.use_logfmt),
        "round_tokens": words[Line.ROUND_TOKENS],
        "origin": f"message {origin}" if origin > 0 else "no handle",
        "layer": f"that of layer {-1 - origin}" if origin < 0 else "none",
    }
