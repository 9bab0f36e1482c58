"""Dispatch and combine in one round each, onto rows padded by expert.

A call of one token takes microseconds, so whatever follows from its shapes alone is checked and worked out once, and
kept as a plan.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep_py import layout
from deep_ep_py.devices.interface import Block, Device, View
from deep_ep_py.exchange.checks import ID_DTYPES, address_of, check_hidden, check_ids, check_int, check_tensor
from deep_ep_py.exchange.lane import Lane, Receipt
from deep_ep_py.kernels.interface import RECEIVE, RECLAIM, SEND, CombineArgs, DispatchArgs, Kernels, Step
from deep_ep_py.layout import FLOAT_DTYPES, MAX_ROWS, Cast, CombineFormat, DispatchFormat, RouteFormat, Rows, align
from deep_ep_py.links.loans import Loans

_MAX_PLANS = 4096
_MAX_SHAPES = 64
_LEAST_LENT_BYTES = 512 << 10  # less is copied sooner than ranks agree on a loan


class _CombinePlan(NamedTuple):
    step: Step[CombineArgs]
    id_bytes: int
    out: Block
    is_worth_a_loan: bool


@dataclass(frozen=True, eq=False)
class _Shape:
    """What the dispatches of one kind share, whatever their token counts."""

    lane: Lane
    message: DispatchFormat
    step: Step[DispatchArgs]
    max_tokens: int
    rows: View  # recv_x, in the dtype of the tokens
    zero_copy: Block  # those rows
    outputs: Block  # recv_x, then its scales
    scales_offset: int
    tables: Block  # the route's sent block, which holds recv_count; its received block; src_info; layout_range
    received_offset: int
    src_info: View
    layout_range: View
    combine_steps: dict[CombineFormat, Step[CombineArgs]] = field(default_factory=dict)


class _Plan(NamedTuple):
    shape: _Shape
    num_tokens: int
    id_bytes: int
    num_entries: int
    num_rows: int
    combines: dict[tuple, _CombinePlan]


class LowLatencyHandle:
    """What a combine needs to undo a dispatch. It unpacks as `(src_info, layout_range, C, H, E)`."""

    __slots__ = ("memory", "plan", "zero_copy_rows")

    def __init__(self, plan: _Plan, memory: torch.UntypedStorage) -> None:
        self.plan, self.memory = plan, memory
        self.zero_copy_rows: Tensor | None = None

    def __iter__(self) -> Iterator[Any]:
        shape = self.plan.shape
        tables = shape.src_info.of(self.memory), shape.layout_range.of(self.memory)
        return iter((*tables, shape.max_tokens, shape.message.fingerprint.hidden, shape.message.route.num_experts))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return 5


class LowLatency:
    def __init__(self, rank: int, lane: Lane, kernels: Kernels, device: Device, loans: Loans | None) -> None:
        self._loans = loans if kernels.is_synchronous else None
        self._rank, self._num_ranks = rank, lane.layout.num_ranks
        self._lane, self._kernels, self._device = lane, kernels, device
        self._plans: dict[tuple, _Plan] = {}
        self._shapes: dict[tuple[DispatchFormat, int], _Shape] = {}

    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None,
        max_tokens: int,
        num_experts: int,
        cast: Cast,
        expert_stats: Tensor | None,
        wait_stats: Tensor | None,
        defers_receive: bool,
        layer: int = -1,
    ) -> tuple[Tensor | tuple[Tensor, ...], Tensor, LowLatencyHandle, Receipt | None]:
        try:
            key = (x.shape, x.dtype, x.device, topk_idx.shape, topk_idx.dtype, topk_idx.device)
            plan = self._plans[key, max_tokens, num_experts, cast, topk_weights is None]
        except (AttributeError, KeyError, TypeError):
            plan = self._plan(x, topk_idx, max_tokens, num_experts, cast, topk_weights is not None)
            self._plans[key, max_tokens, num_experts, cast, topk_weights is None] = plan
        shape, num_tokens, id_bytes, num_entries, num_rows, _ = plan
        device = self._device
        if topk_weights is not None:
            check_tensor("topk_weights", topk_weights, device.device, (torch.float32,), topk_idx.shape)
            topk_weights = topk_weights.contiguous()
        if expert_stats is not None:
            name = "cumulative_local_expert_recv_stats"
            check_tensor(name, expert_stats, device.device, (torch.int32,), shape.rows.shape[:1], is_written=True)
        x, topk_idx = x.contiguous(), topk_idx.contiguous()

        output_memory, outputs = device.take(shape.outputs)
        table_memory, (recv_count,) = device.take(shape.tables)
        recv_x, tables = output_memory.data_ptr(), table_memory.data_ptr()
        args = DispatchArgs(
            num_tokens,
            shape.max_tokens,
            device.max_workers(0),
            not defers_receive,
            x.data_ptr() or address_of("x", x),
            topk_idx.data_ptr() or address_of("topk_idx", topk_idx),
            id_bytes,
            0 if topk_weights is None else address_of("topk_weights", topk_weights),
            tables,
            tables + shape.received_offset,
            num_entries,
            num_rows,
            recv_x,
            recv_x + shape.scales_offset,
            num_entries if cast else 0,
            0 if expert_stats is None else address_of("cumulative_local_expert_recv_stats", expert_stats),
            0 if wait_stats is None else self._wait_stats("dispatch_wait_recv_cost_stats", wait_stats),
            layer,
            tables + shape.src_info.offset_bytes,
            tables + shape.layout_range.offset_bytes,
        )
        receipt = None
        if defers_receive:
            receipt = self._lane.send(shape.step, args, 0, (output_memory, table_memory, expert_stats, wait_stats))
        else:
            self._lane.exchange(shape.step, args)
        return tuple(outputs) if cast else outputs[0], recv_count, LowLatencyHandle(plan, table_memory), receipt

    def combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool,
        out: Tensor | None,
        wait_stats: Tensor | None,
        defers_receive: bool,
    ) -> tuple[Tensor, Receipt | None]:
        shape, num_tokens, _, num_entries, num_rows, combines = self._plan_of(handle)
        try:
            key = (x.shape, x.dtype, x.device, topk_idx.shape, topk_idx.dtype, topk_idx.device, use_logfmt)
            plan = combines[key, topk_weights.shape, topk_weights.dtype, topk_weights.device]
        except (AttributeError, KeyError):
            plan = self._plan_combine(x, topk_idx, topk_weights, handle.plan, bool(use_logfmt))
            combines[key, topk_weights.shape, topk_weights.dtype, topk_weights.device] = plan
        step, id_bytes, out_block, is_worth_a_loan = plan
        device = self._device
        x, topk_idx, topk_weights = x.contiguous(), topk_idx.contiguous(), topk_weights.contiguous()
        in_place = not defers_receive
        if out is None:
            _, (out,) = device.take(out_block)
        else:
            check_tensor("out", out, device.device, (x.dtype,), out_block.views[0].shape, is_written=True)
            in_place &= not -out.nbytes < out.data_ptr() - x.data_ptr() < x.nbytes

        tables = handle.memory.data_ptr()
        args = CombineArgs(
            num_tokens,
            shape.max_tokens,
            device.max_workers(0),
            in_place,
            x.data_ptr() or address_of("x", x),
            num_rows,
            tables,
            tables + shape.received_offset,
            num_entries,
            out.data_ptr() or address_of("out", out),
            topk_idx.data_ptr() or address_of("topk_idx", topk_idx),
            id_bytes,
            topk_weights.data_ptr() or address_of("topk_weights", topk_weights),
            0 if wait_stats is None else self._wait_stats("combine_wait_recv_cost_stats", wait_stats),
        )
        if defers_receive:
            return out, self._lane.send(step, args, 0, (out.untyped_storage(), handle.memory, wait_stats))
        if is_worth_a_loan and in_place and self._loans and (loan := self._loans.offer(args.x)):
            self._lane.exchange(step, args._replace(loan=loan), SEND | RECEIVE | RECLAIM)
        else:
            self._lane.exchange(step, args)
        return out, None

    def zero_copy_rows(self, handle: LowLatencyHandle) -> Tensor:
        block = self._plan_of(handle).shape.zero_copy
        if handle.zero_copy_rows is None:
            _, (handle.zero_copy_rows,) = self._device.take(block)
        return handle.zero_copy_rows

    def filled_rows(self, handle: LowLatencyHandle) -> Tensor:
        self._plan_of(handle)
        if handle.zero_copy_rows is None:
            raise ValueError(
                "zero_copy reads get_next_low_latency_combine_buffer(handle). Call that and fill it first."
            )
        return handle.zero_copy_rows

    def _plan_of(self, handle: LowLatencyHandle) -> _Plan:
        if type(handle) is not LowLatencyHandle:
            raise TypeError(f"handle is a {type(handle).__name__}, but must be what low_latency_dispatch returned.")
        if handle.plan.shape.lane is not self._lane:
            raise ValueError("handle is from another buffer's dispatch, or from before a mask reset.")
        return handle.plan

    def _wait_stats(self, name: str, stats: Tensor) -> int:
        check_tensor(name, stats, self._device.device, (torch.int64,), (self._num_ranks,) * 2, is_written=True)
        return address_of(name, stats)

    def _plan(
        self, x: Tensor, topk_idx: Tensor, max_tokens: int, num_experts: int, cast: Cast, has_weights: bool
    ) -> _Plan:
        check_tensor("x", x, self._device.device, FLOAT_DTYPES, ("num_tokens", "hidden"))
        num_tokens, hidden = x.shape[0], check_hidden(x)
        num_topk, num_experts = check_ids(topk_idx, num_tokens, num_experts, self._device.device)
        most = MAX_ROWS // max(align(num_experts, self._num_ranks), num_topk)
        max_tokens = check_int("num_max_dispatch_tokens_per_rank", max_tokens, 1, most)
        if num_tokens > max_tokens:
            raise ValueError(
                f"x has {num_tokens} tokens, but num_max_dispatch_tokens_per_rank is {max_tokens}. "
                "Raise it on every rank, or use dispatch()."
            )
        route = RouteFormat.of(self._rank, self._num_ranks, num_experts, num_topk, Rows.PADDED)
        message = DispatchFormat.of(route, x.dtype, hidden, cast=cast, has_weights=has_weights)
        # Refuse now what could be sent but never returned.
        self._check_room(message, max_tokens)
        self._check_room(CombineFormat.of(route, x.dtype, hidden, has_weights=has_weights), max_tokens)

        if len(self._plans) >= _MAX_PLANS or len(self._shapes) >= _MAX_SHAPES:
            self._plans.clear()
            self._shapes.clear()
        if (message, max_tokens) not in self._shapes:
            self._shapes[message, max_tokens] = self._shape(message, max_tokens, x.dtype)
        num_entries = self._num_ranks * max_tokens
        num_rows = route.num_local_experts * num_entries
        return _Plan(self._shapes[message, max_tokens], num_tokens, topk_idx.itemsize, num_entries, num_rows, {})

    def _shape(self, message: DispatchFormat, max_tokens: int, dtype: torch.dtype) -> _Shape:
        route, kind = message.route, message.fingerprint
        local, room = route.num_local_experts, self._num_ranks * max_tokens
        rows = View(dtype, (local, room, kind.hidden))
        outputs = [rows]
        if kind.cast:
            outputs = [rows._replace(dtype=torch.float8_e4m3fn)]
            words, scale_dtype = kind.scale_bytes // 4, torch.int32 if kind.cast == Cast.FP8_UE8M0 else torch.float32
            outputs.append(View(scale_dtype, (local, room, words), _after(outputs[0]), (room * words, 1, room)))
        received = View(torch.int32, (room, route.entry_words), align(4 * route.sent_words(max_tokens), 128))
        src_info = View(torch.int32, (local, room), _after(received))
        layout_range = View(torch.int64, (local, self._num_ranks), _after(src_info))
        recv_count = View(torch.int32, (local,), 4 * route.expert_counts_at)
        return _Shape(
            lane=self._lane,
            message=message,
            step=self._kernels.dispatch_step(self._lane.layout, message),
            max_tokens=max_tokens,
            rows=rows,
            zero_copy=Block(rows.end_bytes, rows, is_dense=False, is_shared=self._loans is not None),
            outputs=Block(outputs[-1].end_bytes, *outputs, is_dense=False),
            scales_offset=outputs[-1].offset_bytes,
            tables=Block(layout_range.end_bytes, recv_count, is_dense=False),
            received_offset=received.offset_bytes,
            src_info=src_info,
            layout_range=layout_range,
        )

    def _plan_combine(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, plan: _Plan, use_logfmt: bool
    ) -> _CombinePlan:
        shape, device = plan.shape, self._device.device
        route, kind = shape.message.route, shape.message.fingerprint
        check_tensor("x", x, device, FLOAT_DTYPES, shape.rows.shape)
        check_tensor("topk_idx", topk_idx, device, ID_DTYPES, (plan.num_tokens, route.num_topk))
        check_tensor("topk_weights", topk_weights, device, (torch.float32,), topk_idx.shape)
        message = CombineFormat.of(
            route, x.dtype, kind.hidden, has_weights=bool(kind.has_weights), use_logfmt=use_logfmt
        )
        self._check_room(message, shape.max_tokens)
        if message not in shape.combine_steps:
            shape.combine_steps[message] = self._kernels.combine_step(self._lane.layout, message)
        out = View(x.dtype, (plan.num_tokens, kind.hidden))
        is_worth_a_loan = (
            bool(message.by_pick) and not use_logfmt and out.end_bytes * route.num_topk >= _LEAST_LENT_BYTES
        )
        return _CombinePlan(
            shape.combine_steps[message], topk_idx.itemsize, Block(out.end_bytes, out, is_dense=True), is_worth_a_loan
        )

    def _check_room(self, message: DispatchFormat | CombineFormat, max_tokens: int) -> None:
        if layout.round_tokens_in(self._lane.layout, message) >= max_tokens:
            return
        kind = message.fingerprint
        dtype = FLOAT_DTYPES[kind.dtype]
        needed = layout.low_latency_bytes(
            max_tokens, kind.hidden, self._num_ranks, kind.num_experts, kind.num_topk, dtype
        )
        if self._lane.layout.can_shrink:
            needed *= layout.ceil_div(min(kind.num_topk, self._num_ranks), layout.DEFAULT_TOPK)
        raise ValueError(
            f"The buffer is too small: num_max_dispatch_tokens_per_rank is {max_tokens}, but it has room for "
            f"{layout.round_tokens_in(self._lane.layout, message)} tokens of this kind. Build it with num_rdma_bytes="
            f"{needed} or more, from Buffer.get_low_latency_rdma_size_hint({max_tokens}, {kind.hidden}, "
            f"{self._num_ranks}, {kind.num_experts}, num_topk={kind.num_topk}, dtype={dtype})."
        )


def _after(view: View) -> int:
    return align(view.end_bytes, layout.LINE_BYTES)
