"""The step of `kernels/placement.py` in Triton."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from deep_ep_py.kernels.placement import PlaceArgs, Placer, PlaceStep
from deep_ep_py.kernels.triton import reports, routing, spec
from deep_ep_py.kernels.triton.launcher import Launcher, launcher_for
from deep_ep_py.kernels.triton.primitives import any_of, pointer
from deep_ep_py.kernels.triton.spec import Launch, Spec

_TILE_PICKS = 1024


@triton.jit
def _tile(a: PlaceArgs, start: tl.tensor, F: tl.constexpr) -> tuple:
    """The next tokens' picks: where they are, which of them exist, and their ids."""
    tokens, picks = start + tl.arange(0, F.scan_tokens)[:, None], tl.arange(0, F.KP)[None, :]
    at, is_pick = tokens * F.K + picks, (tokens < a.num_tokens) & (picks < F.K)
    return at, is_pick, routing.load_given_ids(a.topk_idx, at, is_pick, F)


@triton.jit
def _refuse_first(
    s: Launch, code: tl.constexpr, at: tl.tensor, ids: tl.tensor, is_bad: tl.tensor, F: tl.constexpr
) -> None:
    if any_of(is_bad):
        first = tl.min(tl.where(is_bad, at, 1 << 62))
        reports.refuse(s, code, first // F.K, tl.sum(tl.where(is_bad & (at == first), ids, 0)), F)


@triton.jit
def _live_replica(a: PlaceArgs, index: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The id of replica `index`, or -1 if its rank is masked."""
    entry = pointer(a.replicas, tl.int32) + 2 * index
    rank = tl.load(entry + 1, mask=exists, other=0)
    is_masked = tl.load(pointer(a.mask, tl.int64) + rank) != 0
    return tl.where(is_masked, -1, tl.load(entry, mask=exists, other=-1))


@triton.jit
def _store(a: PlaceArgs, at: tl.tensor, placed: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer(a.placed, tl.int32) + at, placed, mask=mask)
    tl.store(pointer(a.saved, tl.int32) + 2 * at + 1, placed, mask=mask)


@triton.jit
def _place_without_choice(s: Launch, a: PlaceArgs, F: tl.constexpr) -> None:
    """Saves the ids, and places all picks but those of experts with several replicas."""
    start = tl.zeros((), tl.int64)
    while start < a.num_tokens:
        at, is_pick, given = _tile(a, start, F)
        ids = routing.valid_ids(given, F)
        _refuse_first(s, F.BAD_ID, at, given, given != ids, F)
        tl.store(pointer(a.saved, tl.int32) + 2 * at, ids, mask=is_pick)
        starts = pointer(a.starts, tl.int32) + ids
        first, end = tl.load(starts, mask=ids >= 0, other=0), tl.load(starts + 1, mask=ids >= 0, other=0)
        _store(a, at, _live_replica(a, first, end > first), is_pick & (end - first <= 1))
        start += F.scan_tokens


@triton.jit
def _take_turns(a: PlaceArgs, expert: tl.tensor, first: tl.tensor, end: tl.tensor, F: tl.constexpr) -> None:
    num_live, index = tl.zeros((), tl.int32), first
    while index < end:
        num_live += (_live_replica(a, index, index < end) >= 0).to(tl.int32)
        index += 1
    start, next_turn = tl.zeros((), tl.int64), a.rank + expert
    while start < a.num_tokens:
        at, _, ids = _tile(a, start, F)
        has_picked = tl.max((ids == expert).to(tl.int32), axis=1)
        turns = (next_turn + tl.cumsum(has_picked, 0) - has_picked).to(tl.int32) % tl.maximum(num_live, 1)
        placed, index = tl.full([F.scan_tokens], -1, tl.int32), first
        while index < end:
            replica = _live_replica(a, index, index < end)
            placed = tl.where(turns == 0, replica, placed)
            turns -= (replica >= 0).to(tl.int32)
            index += 1
        _store(a, at, tl.broadcast_to(placed[:, None], [F.scan_tokens, F.KP]), ids == expert)
        next_turn += tl.sum(has_picked)
        start += F.scan_tokens


@triton.jit
def _allow_next_refusal(s: Launch, F: tl.constexpr) -> None:
    tl.debug_barrier()
    tl.store(pointer(s.control, tl.int64) + F.REFUSED, 0)


@triton.jit
def place_ids(s: Launch, a: PlaceArgs, F: tl.constexpr) -> None:
    """An expert's turns depend on all earlier tokens, so the programs share out experts, not tokens."""
    if tl.program_id(0) == 0:
        _place_without_choice(s, a, F)
        _allow_next_refusal(s, F)
    expert = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    while expert < F.E:
        starts = pointer(a.starts, tl.int32) + expert
        first, end = tl.load(starts), tl.load(starts + 1)
        if end - first > 1:
            _take_turns(a, expert, first, end, F)
        expert += tl.num_programs(0)


@triton.jit
def place_ids_again(s: Launch, a: PlaceArgs, F: tl.constexpr) -> None:
    start = tl.zeros((), tl.int64)
    while start < a.num_tokens:
        at, is_pick, given = _tile(a, start, F)
        tokens = start + tl.arange(0, F.scan_tokens)[:, None]
        placed = tl.where(given == -1, -1, -2)
        for pick in range(F.K):
            pair, is_token = pointer(a.saved, tl.int32) + 2 * (tokens * F.K + pick), tokens < a.num_tokens
            saved_id = tl.load(pair, mask=is_token, other=-1)
            placed = tl.where(given == saved_id, tl.load(pair + 1, mask=is_token, other=-1), placed)
        _refuse_first(s, F.NOT_DISPATCHED, at, given, placed == -2, F)
        tl.store(pointer(a.placed, tl.int32) + at, tl.maximum(placed, -1), mask=is_pick)
        start += F.scan_tokens
    _allow_next_refusal(s, F)


def spec_for(num_experts: int, num_topk: int, id_bytes: int) -> Spec:
    picks = triton.next_power_of_2(num_topk)
    fields = spec.lane_fields(1)  # no lane is touched
    return Spec(**fields, E=num_experts, K=num_topk, KP=picks, scan_tokens=_TILE_PICKS // picks, id_bytes=id_bytes)


def triton_placer(device: torch.device, control: int, report: int, max_programs: int) -> Placer:
    """`control` and `report` are the addresses of a buffer's words, through which a bad id is refused."""
    launch = Launch._make([0] * len(Launch._fields))._replace(control=control, report=report)

    def step_of(kernel: Any, most: int) -> PlaceStep:
        @functools.cache
        def variant(*shape: int) -> Launcher:
            return launcher_for(kernel, (PlaceArgs,), spec_for(*shape), device, None)

        return lambda a: variant(a.num_experts, a.num_topk, a.id_bytes)(min(most, a.num_experts), launch, a)

    return Placer(step_of(place_ids, max_programs), step_of(place_ids_again, 1))
