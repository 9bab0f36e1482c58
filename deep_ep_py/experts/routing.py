"""Dispatch and combine under a placement: ids are translated first, and results are cut to the rank's slots."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deep_ep_py.devices.interface import Block, View
from deep_ep_py.exchange import faults
from deep_ep_py.exchange.checks import ID_DTYPES, address_of, check_ids, check_tensor
from deep_ep_py.exchange.high_throughput import Dispatched, DispatchMode, Route, Tokens
from deep_ep_py.exchange.lane import Receipt
from deep_ep_py.exchange.low_latency import LowLatencyHandle
from deep_ep_py.exchange.session import Session
from deep_ep_py.experts.placement import Placement, check_placement
from deep_ep_py.kernels.placement import NATIVE_PLACER, PlaceArgs, Placer
from deep_ep_py.layout import Cast

_MAX_CACHED = 4096
_STATS = "cumulative_local_expert_recv_stats"


class PlacedIds(NamedTuple):
    """One dispatch's picks."""

    placement: Placement
    ids: Tensor  # int32 [T, K]: the slots' ids. Each combine overwrites them with its own.
    memory: torch.UntypedStorage  # `ids`, then `PlaceArgs.saved`

    def given(self) -> Tensor:
        """int32 [T, K], not contiguous: the experts' ids."""
        return View(torch.int32, (*self.ids.shape, 2), self.ids.nbytes).of(self.memory)[:, :, 0]


class PlacedHandle:
    """A `LowLatencyHandle` under a placement. It unpacks likewise."""

    __slots__ = ("inner", "picks")

    def __init__(self, inner: LowLatencyHandle, picks: PlacedIds) -> None:
        self.inner, self.picks = inner, picks

    @property
    def memory(self) -> tuple:
        return self.inner, self.picks

    def __iter__(self) -> Iterator[Any]:
        return iter((*self.inner[:-1], self.picks.placement.num_experts))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return len(self.inner)


class PlacedCalls:
    """The calls of `exchange/`, each with a placement. They run inside `Session.run`."""

    def __init__(self, session: Session) -> None:
        self._session, self._device = session, session.device
        self._site = session.rank, session.num_ranks, session.torch_device
        self._placer, self._mask = _open_placer(session), session.mask.data_ptr()
        self._blocks: dict[tuple, Block] = {}
        self._cut_plans: dict[tuple, Any] = {}

    def place(self, placement: Placement, topk_idx: Tensor, num_experts: int | None) -> PlacedIds:
        check_placement(placement, *self._site)
        if num_experts is not None and num_experts != placement.num_experts:
            raise ValueError(f"num_experts is {num_experts}, but the placement has {placement.num_experts} experts.")
        memory, (ids,) = self._device.take(self._block_for(topk_idx))
        picks = PlacedIds(placement, ids, memory)
        tables = *placement.addresses, self._mask, placement.rank
        _run(self._placer.place, picks, topk_idx, tables)
        return picks

    def count(self, placement: Placement, topk_idx: Tensor, num_experts: int) -> tuple:
        """As `RoutingCounter.count`, but with a count for each slot."""
        ids = self.place(placement, topk_idx, num_experts).ids
        per_rank, per_host, per_id, in_rank = self._session.routing.count(ids, placement.num_ids)
        is_even = len(per_id) == len(placement.slot_ids)
        return per_rank, per_host, per_id if is_even else per_id[placement.slot_ids], in_rank

    def low_latency_dispatch(
        self,
        placement: Placement,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None,
        max_tokens: int,
        num_experts: int,
        cast: Cast,
        stats: Tensor | None,
        wait_stats: Tensor | None,
        defers_receive: bool,
    ) -> tuple[Any, Tensor, PlacedHandle, Receipt | None]:
        picks = self.place(placement, topk_idx, num_experts)
        recv_x, counts, handle, receipt = self._session.low_latency.dispatch(
            x,
            picks.ids,
            topk_weights,
            max_tokens,
            placement.num_ids,
            cast,
            self._for_kernel(placement, stats),
            wait_stats,
            defers_receive,
            placement.layer,
        )
        if placement.has_unused_ids:
            size = placement.num_local_slots
            recv_x = recv_x[:size] if isinstance(recv_x, Tensor) else tuple(each[:size] for each in recv_x)
            counts, handle.plan = counts[:size], self._cut_plan(handle.plan, size)
            if stats is not None:
                _add_when_received(stats, counts, receipt)
        return recv_x, counts, PlacedHandle(handle, picks), receipt

    def low_latency_combine(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, handle: PlacedHandle, *rest: Any
    ) -> tuple[Tensor, Receipt | None]:
        picks = handle.picks
        if self._block_for(topk_idx).views[0].shape != picks.ids.shape or picks.placement.device != self._site[2]:
            check_tensor("topk_idx", topk_idx, picks.placement.device, ID_DTYPES, picks.ids.shape)
        _run(self._placer.place_again, picks, topk_idx, ())
        return self._session.low_latency.combine(x, picks.ids, topk_weights, handle.inner, *rest)

    def dispatch(
        self,
        placement: Placement,
        tokens: Tokens,
        topk_idx: Tensor,
        topk_weights: Tensor | None,
        num_experts: int | None,
        mode: DispatchMode,
        stats: Tensor | None = None,
    ) -> tuple[Dispatched, PlacedIds]:
        picks = self.place(placement, topk_idx, num_experts)
        done = self._session.high_throughput.dispatch(
            tokens,
            picks.ids,
            topk_weights,
            placement.num_ids,
            mode,
            self._for_kernel(placement, stats),
            layer=placement.layer,
        )
        return _cut(done, placement, stats), picks

    def repeat(
        self,
        placement: Placement,
        tokens: Tokens,
        route: Route,
        topk_weights: Tensor | None,
        mode: DispatchMode,
        stats: Tensor | None,
    ) -> Dispatched:
        exchange = self._session.high_throughput
        done = exchange.repeat(tokens, route, topk_weights, mode, self._for_kernel(placement, stats))
        return _cut(done, placement, stats)

    def _block_for(self, topk_idx: Tensor) -> Block:
        try:
            return self._blocks[topk_idx.shape, topk_idx.dtype, topk_idx.device]
        except (AttributeError, KeyError):
            check_ids(topk_idx, "num_tokens", 1, self._device.device)
        if len(self._blocks) >= _MAX_CACHED:
            self._blocks.clear()
        ids = View(torch.int32, tuple(topk_idx.shape))
        block = self._blocks[topk_idx.shape, topk_idx.dtype, topk_idx.device] = Block(
            3 * ids.end_bytes, ids, is_dense=False
        )
        return block

    def _for_kernel(self, placement: Placement, stats: Tensor | None) -> Tensor | None:
        """A kernel would add to the unused ids' counts too, past the end of `stats`."""
        if stats is None or not placement.has_unused_ids:
            return stats
        check_tensor(_STATS, stats, placement.device, (torch.int32,), (placement.num_local_slots,), is_written=True)
        return None

    def _cut_plan(self, plan: Any, size: int) -> Any:
        """A handle's plan for rows of only `size` experts. The combine kernels read no row past its `num_rows`."""
        key = plan.shape, plan.num_tokens, size
        if key not in self._cut_plans:
            if len(self._cut_plans) >= _MAX_CACHED:
                self._cut_plans.clear()
            views = {name: getattr(plan.shape, name) for name in ("rows", "src_info", "layout_range")}
            cut = {name: view._replace(shape=(size, *view.shape[1:])) for name, view in views.items()}
            zero_copy = copy.copy(plan.shape.zero_copy)
            zero_copy.num_bytes, zero_copy.views = cut["rows"].end_bytes, (cut["rows"],)
            shape = dataclasses.replace(plan.shape, zero_copy=zero_copy, **cut)
            self._cut_plans[key] = plan._replace(shape=shape, num_rows=size * plan.num_entries, combines={})
        return self._cut_plans[key]


def _open_placer(session: Session) -> Placer:
    if session.torch_device.type == "cpu" and session.options.kernels != "triton":
        return NATIVE_PLACER
    from deep_ep_py.kernels.triton.placement import triton_placer

    control = session.link.memory.data_ptr() + session.layout.control_offset
    report = np.frombuffer(session.watch.report, np.int64).ctypes.data
    return triton_placer(session.torch_device, control, report, session.device.max_workers(0))


def _run(step: Any, picks: PlacedIds, topk_idx: Tensor, tables: tuple[int, ...]) -> None:
    topk_idx, (num_tokens, num_topk) = topk_idx.contiguous(), topk_idx.shape
    placed, num_experts = picks.memory.data_ptr(), picks.placement.num_experts
    saved = placed + 4 * num_tokens * num_topk
    given = address_of("topk_idx", topk_idx), topk_idx.itemsize
    if refusal := step(PlaceArgs(num_tokens, num_topk, *given, placed, saved, num_experts, *tables)):
        raise faults.refusal(refusal[0], (*refusal[1:], num_experts))


def _cut(done: Dispatched, placement: Placement, stats: Tensor | None) -> Dispatched:
    if not placement.has_unused_ids:
        return done
    route, size = done.route, placement.num_local_slots
    if stats is not None:
        _add_when_received(stats, route.table(route.format.expert_counts_at, size), None)
    counts = route.expert_counts and route.expert_counts[:size]
    return done._replace(route=route._replace(expert_counts=counts))


def _add_when_received(stats: Tensor, counts: Tensor, receipt: Receipt | None) -> None:
    """A later call may complete the receive in its hook's place, so this rides on the step."""
    if receipt is None:
        with torch.inference_mode():  # `stats` may have been made in it
            stats.add_(counts)
    else:
        receipt.step = functools.partial(_step_then_add, receipt.step, stats, counts)


def _step_then_add(step: Any, stats: Tensor, counts: Tensor, *args: Any) -> int:
    if not (left := step(*args)):
        _add_when_received(stats, counts, None)
    return left
