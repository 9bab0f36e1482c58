"""Dispatch and combine for any number of tokens, in as many rounds as the buffer needs.

Round r moves tokens `r * C` to `(r + 1) * C` of every rank. The first round's headers carry the counts of the whole
call, so a call that fits one round costs one message.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep_py import layout
from deep_ep_py.devices.interface import Device
from deep_ep_py.exchange.checks import address_of, check_hidden, check_ids, check_int, check_tensor
from deep_ep_py.exchange.lane import Lane
from deep_ep_py.kernels.interface import FORWARD, RECEIVE, SEND, Args, CombineArgs, DispatchArgs, Kernels, Step
from deep_ep_py.layout import DTYPES, FLOAT_DTYPES, MAX_ROWS, CombineFormat, DispatchFormat, RouteFormat, Rows, align

MAX_ALIGNMENT = 1 << 12
_MIN_ROUND_TOKENS = 16  # below this a round's own cost outweighs what the cache saves

Tokens = Tensor | tuple[Tensor, Tensor]


class Room(NamedTuple):
    """Sizes for a dispatch that does not wait to learn them."""

    max_tokens: int  # of any one rank
    num_entries: int
    num_rows: int


class Route(NamedTuple):
    """What a dispatch did: enough to undo it, or to do it again."""

    lane: Lane
    format: RouteFormat
    sent: Tensor
    received: Tensor
    num_tokens: int
    alignment: int
    room: Room
    expert_counts: list[int] | None  # None if the host did not wait

    @property
    def memory(self) -> tuple[Tensor, Tensor]:
        return self.sent, self.received

    def table(self, at: int, size: int) -> Tensor:
        return self.sent[at : at + size]

    def ids(self) -> Tensor:
        """int32 [T, K], not contiguous."""
        return self.sent[self.format.tokens_at :].view(self.num_tokens, 2, self.format.num_topk)[:, 0]

    def aligned_counts(self) -> list[int]:
        return _aligned(self.expert_counts or [], self.alignment)


class Dispatched(NamedTuple):
    x: Tokens
    topk_idx: Tensor | None
    topk_weights: Tensor | None
    route: Route


class DispatchMode(NamedTuple):
    rows: Rows = Rows.BY_RANK
    alignment: int = 1
    room: Room | None = None  # None makes the host wait for the counts
    zero_padding: bool = False
    column_major_scales: bool = False
    num_sms: int = 0


class HighThroughput:
    def __init__(
        self, rank: int, lane: Lane, kernels: Kernels, device: Device, round_bytes: int, by_host: bool
    ) -> None:
        """`round_bytes` is the most that a round should put in a slot."""
        self._rank, self._num_ranks = rank, lane.layout.num_ranks
        self._lane, self._device, self._is_synchronous = lane, device, kernels.is_synchronous
        # A rank that is masked in the middle of a call leaves rows unwritten.
        self._new = functools.partial(_zeros, device) if lane.layout.can_shrink else device.empty
        cached = functools.lru_cache(maxsize=64)
        self._dispatch_step = cached(functools.partial(_dispatch_step, kernels, lane.layout, round_bytes))
        self._combine_step = cached(functools.partial(_combine_step, kernels, lane.layout, round_bytes, by_host))
        self._route_format = cached(functools.partial(RouteFormat.of, rank, self._num_ranks))

    def dispatch(
        self,
        tokens: Tokens,
        topk_idx: Tensor,
        topk_weights: Tensor | None,
        num_experts: int,
        mode: DispatchMode,
        expert_stats: Tensor | None = None,
        origin: Route | None = None,
        layer: int = -1,
    ) -> Dispatched:
        device = self._device
        x, scales = self.check_tokens(tokens)
        num_tokens = x.shape[0]
        num_topk, num_experts = check_ids(topk_idx, num_tokens, num_experts, device.device)
        alignment = check_int("expert_alignment", mode.alignment, 1, MAX_ALIGNMENT)
        route = self._route_format(num_experts, num_topk, mode.rows)
        if topk_weights is not None:
            check_tensor("topk_weights", topk_weights, device.device, (torch.float32,), topk_idx.shape)
            topk_weights = topk_weights.contiguous()
        if expert_stats is not None:
            name, shape = "cumulative_local_expert_recv_stats", (route.num_local_experts,)
            check_tensor(name, expert_stats, device.device, (torch.int32,), shape, is_written=True)
        if mode.room is None:
            device.check_host_wait()
        elif max(mode.room) > MAX_ROWS:
            raise ValueError(f"The outputs would have {max(mode.room)} rows, but the limit is {MAX_ROWS}.")
        scale_bytes = 0 if scales is None else scales.shape[1] * scales.itemsize
        step, round_tokens = self._dispatch_step(route, x.dtype, x.shape[1], scale_bytes, topk_weights is not None)

        x, topk_idx, scales = _contiguous(x), topk_idx.contiguous(), None if scales is None else _contiguous(scales)
        sent = device.empty((route.sent_words(num_tokens),), torch.int32)
        args = DispatchArgs(
            num_tokens=num_tokens,
            round_tokens=round_tokens,
            max_workers=device.max_workers(mode.num_sms),
            in_place=True,
            x=address_of("x", x),
            topk_idx=address_of("topk_idx", topk_idx),
            id_bytes=topk_idx.itemsize,
            topk_weights=address_of("topk_weights", topk_weights),
            sent=sent.data_ptr(),
            scales=address_of("x's scales", scales),
            origin=0 if origin is None else origin.sent.data_ptr(),
            expert_stats=address_of("cumulative_local_expert_recv_stats", expert_stats),
            layer=layer,
            alignment=alignment,
            token_bound=0 if mode.room is None else max(mode.room.max_tokens, 1),
        )
        if self._lane.layout.can_shrink:
            args = args._replace(agreed=args.origin or self._agree_on_rounds(step, args))
        first = self._lane.send(step, args, 0, None)
        self._lane.peek(first)
        room, expert_counts = self._learn_room(route, sent, alignment, mode.room)

        received = self._new((room.num_entries, route.entry_words), torch.int32)
        recv_x = self._new((room.num_rows, x.shape[1]), x.dtype)
        recv_scales, scale_stride = self._new_scales(scales, room.num_rows, mode.column_major_scales)
        recv_idx, recv_weights = self._new_picks(route, room, topk_weights is not None, mode.room is not None)
        first.args = args = args._replace(
            received=received.data_ptr(),
            num_entries=room.num_entries,
            num_rows=room.num_rows,
            recv_x=recv_x.data_ptr(),
            recv_scales=address_of("recv_scales", recv_scales),
            scale_stride=scale_stride,
            recv_topk_idx=address_of("recv_topk_idx", recv_idx),
            recv_topk_weights=address_of("recv_topk_weights", recv_weights),
            zero_padding=mode.zero_padding and mode.rows == Rows.PACKED,
        )
        self._run_rounds(step, args, 1, room.max_tokens)
        if recv_scales is not None and mode.column_major_scales and not scale_stride:
            recv_scales = self._column_major(recv_scales.shape, recv_scales.dtype).copy_(recv_scales)
        done = Route(self._lane, route, sent, received, num_tokens, alignment, room, expert_counts)
        return Dispatched(recv_x if recv_scales is None else (recv_x, recv_scales), recv_idx, recv_weights, done)

    def repeat(
        self, tokens: Tokens, route: Route, topk_weights: Tensor | None, mode: DispatchMode, stats: Tensor | None = None
    ) -> Dispatched:
        """Sends other tokens the same way. The rows, alignment and room are the route's, whatever `mode` says."""
        self._check_route(route)
        x, _ = self.check_tokens(tokens)
        if x.shape[0] != route.num_tokens:
            raise ValueError(f"x has {x.shape[0]} tokens, but the handle's dispatch had {route.num_tokens}.")
        mode = mode._replace(rows=Rows(route.format.rows), alignment=route.alignment, room=route.room)
        return self.dispatch(tokens, route.ids(), topk_weights, route.format.num_experts, mode, stats, route)

    def combine(
        self, x: Tensor, route: Route, weights: Tensor | None, bias: Tensor | tuple | None, num_sms: int
    ) -> tuple[Tensor, Tensor | None]:
        self._check_route(route)
        device, room, num_topk = self._device, route.room, route.format.num_topk
        check_tensor("x", x, device.device, FLOAT_DTYPES, (room.num_rows, "hidden"))
        out_shape = route.num_tokens, check_hidden(x)
        biases = [one for one in (bias if isinstance(bias, tuple | list) else (bias,)) if one is not None]
        if len(biases) > 2:
            raise ValueError(f"bias has {len(biases)} tensors, but at most 2 can be added.")
        for one in biases:
            check_tensor("bias", one, device.device, (x.dtype,), out_shape)
        if weights is not None:
            shape = (room.num_rows,) if route.format.rows == Rows.PACKED else (room.num_rows, num_topk)
            check_tensor("topk_weights", weights, device.device, (torch.float32,), shape)
            weights = weights.contiguous()
        step, round_tokens = self._combine_step(route.format, x.dtype, x.shape[1], weights is not None)

        x, biases = x.contiguous(), [one.contiguous() for one in biases]
        bias_0, bias_1, *_ = *(address_of("bias", one) for one in biases), 0, 0
        out = device.empty(out_shape, x.dtype)
        out_weights = None if weights is None else device.empty((route.num_tokens, num_topk), torch.float32)
        args = CombineArgs(
            num_tokens=route.num_tokens,
            round_tokens=round_tokens,
            max_workers=device.max_workers(num_sms),
            in_place=True,
            x=address_of("x", x),
            num_rows=room.num_rows,
            sent=route.sent.data_ptr(),
            received=route.received.data_ptr(),
            num_entries=room.num_entries,
            out=out.data_ptr(),
            row_weights=address_of("topk_weights", weights),
            out_weights=address_of("out_weights", out_weights),
            bias_0=bias_0,
            bias_1=bias_1,
        )
        self._run_rounds(step, args, 0, max(room.max_tokens, 1))
        return out, out_weights

    def check_tokens(self, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        """Returns the tokens, and their scales if they have any."""
        x, scales = tokens if isinstance(tokens, tuple | list) and len(tokens) == 2 else (tokens, None)
        check_tensor("x", x, self._device.device, DTYPES, ("num_tokens", "hidden"))
        assert isinstance(x, Tensor)
        check_hidden(x)
        check_int("x's number of tokens", x.shape[0], 0, MAX_ROWS // self._num_ranks)
        if scales is not None:
            check_tensor("x's scales", scales, self._device.device, DTYPES, (x.shape[0], "num_scales"))
            check_int("The number of scales per token", scales.shape[1], 1, layout.MAX_HIDDEN)
        return x, scales

    def _check_route(self, route: Route) -> None:
        if route.lane is not self._lane:
            raise ValueError("handle is from another buffer's dispatch, or from before a mask reset.")

    def _agree_on_rounds(self, step: Step[DispatchArgs], args: DispatchArgs) -> int:
        """The rank with the most tokens may be lost when only some ranks have its header. So headers go round twice,
        and the second time each announces the most that its rank saw. Returns the block that holds that number.
        """
        receipt = self._lane.send(step, args._replace(only_counts=True), 0, None)
        self._lane.peek(receipt)
        self._lane.receive(receipt)
        return args.sent

    def _run_rounds(self, step: Step[Args], args: Args, first_round: int, max_tokens: int) -> None:
        # Each send first receives the round before last, so one round is always on its way.
        if not first_round and max_tokens <= args.round_tokens:
            self._lane.exchange(step, args, SEND | FORWARD | RECEIVE)
            return
        for round_index in range(first_round, layout.ceil_div(max_tokens, args.round_tokens)):
            self._lane.send(step, args, round_index, None)
        self._lane.settle()

    def _learn_room(
        self, route: RouteFormat, sent: Tensor, alignment: int, given: Room | None
    ) -> tuple[Room, list[int] | None]:
        """Reads the counts that the first round brought, unless that would be a wait which the caller has ruled out."""
        if given is not None and not self._is_synchronous:
            return given, None
        self._lane.await_device()
        words = (sent.numpy() if sent.is_cpu else sent)[: route.expert_ends_at].tolist()
        max_tokens = words[route.max_tokens_at]
        if given is not None:
            return given._replace(max_tokens=max_tokens), None
        num_entries = words[route.rank_ends_at + self._num_ranks - 1]
        counts = words[route.expert_counts_at : route.expert_counts_at + route.num_local_experts]
        num_rows = num_entries if route.rows == Rows.BY_RANK else sum(_aligned(counts, alignment))
        return Room(max_tokens, num_entries, num_rows), counts

    def _new_scales(self, scales: Tensor | None, num_rows: int, column_major: bool) -> tuple[Tensor | None, int]:
        """The kernels transpose words of 4 bytes. They leave other scales row-major, which a stride of 0 stands for."""
        if scales is None:
            return None, 0
        shape = num_rows, scales.shape[1]
        if column_major and scales.itemsize == 4:
            return self._column_major(shape, scales.dtype), align(num_rows, 4)
        return self._new(shape, scales.dtype), 0

    def _column_major(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        stride = align(shape[0], 4)
        return self._new((shape[1], stride), dtype).as_strided(shape, (1, stride))

    def _new_picks(
        self, route: RouteFormat, room: Room, has_weights: bool, has_spare_rows: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        if route.rows == Rows.PACKED:
            return None, self._device.empty((room.num_rows,), torch.float32).zero_() if has_weights else None
        ids = self._device.empty((room.num_rows, route.num_topk), torch.int64)
        weights = self._device.empty((room.num_rows, route.num_topk), torch.float32) if has_weights else None
        if has_spare_rows or self._lane.layout.can_shrink:
            return ids.fill_(-1), None if weights is None else weights.zero_()
        return ids, weights


def _aligned(counts: list[int], alignment: int) -> list[int]:
    return counts.copy() if alignment == 1 else [count + -count % alignment for count in counts]


def _zeros(device: Device, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = device.empty(shape, dtype)
    tensor.view(-1).view(torch.uint8).zero_()
    return tensor


def _contiguous(tensor: Tensor) -> Tensor:
    """torch cannot copy every one-byte dtype."""
    if tensor.itemsize == 1 and not tensor.is_contiguous():
        return tensor.view(torch.uint8).contiguous().view(tensor.dtype)
    return tensor.contiguous()


def _dispatch_step(
    kernels: Kernels,
    lane: layout.LaneLayout,
    round_bytes: int,
    route: RouteFormat,
    dtype: torch.dtype,
    hidden: int,
    scale_bytes: int,
    has_weights: bool,
) -> tuple[Step[DispatchArgs], int]:
    message = DispatchFormat.of(route, dtype, hidden, scale_bytes=scale_bytes, has_weights=has_weights)
    return kernels.dispatch_step(lane, message), _round_tokens(lane, message, round_bytes)


def _combine_step(
    kernels: Kernels,
    lane: layout.LaneLayout,
    round_bytes: int,
    by_host: bool,
    route: RouteFormat,
    dtype: torch.dtype,
    hidden: int,
    has_weights: bool,
) -> tuple[Step[CombineArgs], int]:
    message = CombineFormat.of(route, dtype, hidden, has_weights=has_weights, by_host=by_host)
    return kernels.combine_step(lane, message), _round_tokens(lane, message, round_bytes)


def _round_tokens(lane: layout.LaneLayout, message: DispatchFormat | CombineFormat, round_bytes: int) -> int:
    most = layout.round_tokens_in(lane, message)
    if not most:
        raise ValueError(
            f"The buffer is too small for one token of {message.token_bytes} bytes from each rank. Build it with "
            f"{layout.LaneLayout.bytes_for(lane.num_ranks, message.slot_bytes(1))} bytes or more as num_nvl_bytes or "
            "num_bytes; the size hints give a faster size."
        )
    return min(most, max(_MIN_ROUND_TOKENS, round_bytes // (lane.num_ranks * message.record_bytes)))
