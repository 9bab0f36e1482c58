"""DeepEP's `ElasticBuffer`. The letters are those of `buffer.py`, and A is `expert_alignment`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_py import layout
from deep_ep_py.config import MAX_SMS
from deep_ep_py.devices import resolve_device
from deep_ep_py.events import Event, EventHandle, EventOverlap
from deep_ep_py.exchange.checks import check_ids, check_int
from deep_ep_py.exchange.high_throughput import MAX_ALIGNMENT, DispatchMode, Room, Route, Tokens
from deep_ep_py.exchange.session import Session, settle_options
from deep_ep_py.expert_access import ExpertAccess
from deep_ep_py.experts.placement import Placement
from deep_ep_py.experts.routing import PlacedIds
from deep_ep_py.layout import MAX_ROWS, Rows
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.options import Options

_DEFAULT_SMS = 32
_DEFAULT_GPU_TIMEOUT_SECS = 100


@dataclass(frozen=True, eq=False)
class EPHandle:
    """What a dispatch did. Its tensors are int32 unless they say otherwise, and valid after the dispatch's event."""

    route: Route
    num_max_tokens_per_rank: int
    num_sms: int
    _id_dtype: torch.dtype
    _event: EventOverlap
    _picks: PlacedIds | None = None

    def with_route(self, route: Route) -> "EPHandle":
        return EPHandle(route, self.num_max_tokens_per_rank, self.num_sms, self._id_dtype, self._event, self._picks)

    @property
    def do_expand(self) -> bool:
        return self.route.format.rows == Rows.PACKED

    @property
    def num_experts(self) -> int:
        return self.route.format.num_experts if self._picks is None else self._picks.placement.num_experts

    @property
    def _num_local(self) -> int:
        return self.route.format.num_local_experts if self._picks is None else self._picks.placement.num_local_slots

    @property
    def expert_alignment(self) -> int:
        return self.route.alignment

    @property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        """Each local expert's count, rounded up to A. Empty if the host did not wait."""
        return self.route.aligned_counts()

    @property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        """[L]"""
        return self.route.table(self.route.format.expert_counts_at, self._num_local)

    @property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """[L]: the inclusive sum of the aligned counts; or, expanded, each expert's first row plus its count."""
        return self.route.table(self.route.format.expert_ends_at, self._num_local)

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        """[R]: the tokens received from ranks 0 to i."""
        return self.route.table(self.route.format.rank_ends_at, self.route.format.num_ranks)

    @property
    def topk_idx(self) -> Tensor:
        """[T, K]: a copy of the ids that were dispatched, in their dtype."""
        self._event.current_stream_wait()
        ids = self.route.ids() if self._picks is None else self._picks.given()
        return ids.to(self._id_dtype, memory_format=torch.contiguous_format, copy=True)

    @property
    def recv_src_metadata(self) -> Tensor:
        """[tokens received, 2 + K]: `source rank * C + token`, the source rank, and each pick's row or -1."""
        self._event.current_stream_wait()
        entries, ends = self.route.received, self.psum_num_recv_tokens_per_scaleup_rank
        numbers = torch.arange(len(entries), dtype=torch.int32, device=entries.device)
        source = torch.searchsorted(ends, numbers, right=True, out_int32=True)[:, None]
        rows = entries[:, layout.Entry.PICKS :][:, : self.route.format.num_topk].clamp(min=-1)
        token = source * self.num_max_tokens_per_rank + entries[:, layout.Entry.TOKEN, None]
        return torch.cat([token, source, rows], dim=1).masked_fill_(source == len(ends), -1)


class ElasticBuffer(ExpertAccess):
    """High-throughput dispatch and combine, onto one row per token or one per (token, expert).

    Give `num_bytes`, or `hidden` for the size hint. Ranks may differ in size and in `num_max_tokens_per_rank`: all
    take the largest. The keyword-only arguments are those of `Buffer`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = _DEFAULT_GPU_TIMEOUT_SECS,
        explicitly_destroy: bool = False,
        *,
        device: torch.device | str | int | None = None,
        timeout: float | None = None,
        link: str | None = None,
        options: Options | None = None,
    ) -> None:
        if timeout is None and num_gpu_timeout_secs != _DEFAULT_GPU_TIMEOUT_SECS:
            timeout = num_gpu_timeout_secs
        device = resolve_device(device)
        options = settle_options(options, timeout, link)
        bootstrap = Bootstrap(group, None, options.timeout_secs)
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        sizes = bootstrap.gather(
            [
                check_int("num_bytes", num_bytes, 1, layout.MAX_BUFFER_BYTES),
                check_int("num_max_tokens_per_rank", num_max_tokens_per_rank, 0, MAX_ROWS),
            ]
        )
        self.num_bytes = check_int("The largest num_bytes", max(size for size, _ in sizes), 1, layout.MAX_BUFFER_BYTES)
        self.num_max_tokens_per_rank = max(int(tokens) for _, tokens in sizes)
        session = Session(bootstrap, 0, self.num_bytes, device, options)
        super().__init__(
            session, bootstrap, num_bytes=self.num_bytes, num_max_tokens_per_rank=self.num_max_tokens_per_rank
        )
        self.group = group
        self.num_ranks = bootstrap.num_ranks
        self.deterministic = deterministic
        self._prefers_overlap = prefer_overlap_with_compute

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Bytes for `num_bytes`. It depends on R and `hidden` alone, as any number of tokens fits, in rounds."""
        token_bytes = 2 * check_int("hidden", hidden, 1, layout.MAX_HIDDEN)
        return layout.high_throughput_bytes(token_bytes, group.size(), layout.default_round_tokens(group.size()))

    @staticmethod
    def capture() -> EventHandle:
        """An event for the work that is queued on the current stream now."""
        return EventHandle()

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *args: Any, **keywords: Any) -> int:
        """The cap on SMs of a call with `num_sms=0`. It leaves most to compute, with `prefer_overlap_with_compute`."""
        return _DEFAULT_SMS if self._prefers_overlap else self._session.device.num_sms

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of hosts, and of ranks on this one."""
        on_host = len(self._session.local_ranks)
        return layout.ceil_div(self.num_ranks, on_host), on_host

    def get_logical_domain_size(self) -> tuple[int, int]:
        """(1, R): every rank sends straight to every other."""
        return 1, self.num_ranks

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False) -> None:
        """Work queued after it starts once every rank has done the work queued before it."""
        self._session.run("barrier", self._session.meet)
        if with_cpu_sync:
            self.synchronize()

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event | None = None,
        previous_event_before_epilogue: Event | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        *,
        placement: Placement | None = None,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Sends `x` ([T, H], or a pair of quantised rows and scales) by `topk_idx` [T, K], or as `handle`'s went.

        Returns the rows received, their local ids and weights, a handle and an event. With `do_expand` there is a row
        per (token, expert), each expert's starting at a multiple of A; the ids are then None and the weights 1-D. With
        `do_cpu_sync=False` the outputs have room for the worst case, and the host does not wait. With `placement`,
        `topk_idx` goes to replicas, and the local experts are this rank's slots.
        """
        session, stats = self._session, cumulative_local_expert_recv_stats
        timing = async_with_compute_stream, (previous_event, previous_event_before_epilogue)
        mode = DispatchMode(
            zero_padding=do_zero_padding,
            column_major_scales=use_tma_aligned_col_major_sf,
            num_sms=self._sms(num_sms, handle),
        )
        if handle is not None:
            _check_repeat(handle, topk_idx, num_experts, expert_alignment, do_expand)
            args: tuple = x, handle.route, topk_weights, mode, stats
            repeat: Callable = session.high_throughput.repeat
            if handle._picks is not None:
                repeat = functools.partial(self._placed.repeat, handle._picks.placement)
            done, event = session.run("dispatch", repeat, args, *timing)
            return done.x, done.topk_idx, done.topk_weights, handle, event

        num_tokens = session.high_throughput.check_tokens(x)[0].shape[0]
        max_tokens = self._max_tokens(num_max_tokens_per_rank, num_tokens, do_cpu_sync is False)
        alignment = 1 if expert_alignment is None else check_int("expert_alignment", expert_alignment, 1, MAX_ALIGNMENT)
        room = None
        if do_cpu_sync is False:
            num_topk, num_ids = check_ids(topk_idx, num_tokens, getattr(placement, "num_ids", num_experts), self.device)
            rows = entries = self.num_ranks * max_tokens
            if do_expand:
                local = len(layout.experts_of(self.rank, self.num_ranks, num_ids))
                local = getattr(placement, "num_local_slots", local)
                rows = layout.align(entries * min(num_topk, local) + (alignment - 1) * local, alignment)
            room = Room(max(max_tokens, self.num_max_tokens_per_rank), entries, rows)
        mode = DispatchMode(Rows.PACKED if do_expand else Rows.BY_RANK, alignment, room, *mode[3:])
        args = x, topk_idx, topk_weights, num_experts, mode, stats
        if placement is None:
            (done, event), picks = session.run("dispatch", session.high_throughput.dispatch, args, *timing), None
        else:
            placed, event = session.run("dispatch", self._placed.dispatch, (placement, *args), *timing)
            done, picks = placed
        assert topk_idx is not None
        handle = EPHandle(done.route, max_tokens, mode.num_sms, topk_idx.dtype, event, picks)
        return done.x, done.topk_idx, done.topk_weights, handle, event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event | None = None,
        previous_event_before_epilogue: Event | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns the rows `x` to their tokens and sums them, without weights, onto up to two biases [T, H].

        `topk_weights`, shaped as the dispatch returned them, come back as float32 [T, K]. Returns both and an event.
        """
        _check_handle(handle)
        session, args = self._session, (x, handle.route, topk_weights, bias, self._sms(num_sms, handle))
        after = previous_event, previous_event_before_epilogue
        result, event = session.run("combine", session.high_throughput.combine, args, async_with_compute_stream, after)
        return *result, event

    def _sms(self, num_sms: int, handle: EPHandle | None) -> int:
        if check_int("num_sms", num_sms, 0, MAX_SMS):
            return num_sms
        return handle.num_sms if isinstance(handle, EPHandle) else self.get_theoretical_num_sms(0, 0)

    def _max_tokens(self, given: int | None, num_tokens: int, is_needed: bool) -> int:
        limit = check_int("num_max_tokens_per_rank", given or self.num_max_tokens_per_rank, 0, MAX_ROWS)
        if not limit and not is_needed:
            return num_tokens
        if num_tokens > limit:
            raise ValueError(f"x has {num_tokens} tokens, but num_max_tokens_per_rank is {limit}. Raise it.")
        return limit


def _check_handle(handle: EPHandle) -> None:
    if not isinstance(handle, EPHandle):
        raise TypeError(f"handle is a {type(handle).__name__}, but must be the EPHandle that dispatch returned.")


def _check_repeat(
    handle: EPHandle, topk_idx: Tensor | None, num_experts: int | None, alignment: int | None, do_expand: bool
) -> None:
    _check_handle(handle)
    if topk_idx is not None:
        raise ValueError("handle repeats an earlier routing, so topk_idx must be None.")
    for name, given in (("num_experts", num_experts), ("expert_alignment", alignment), ("do_expand", do_expand)):
        if given and given != getattr(handle, name):
            raise ValueError(f"{name} is {given}, but the handle's dispatch had {getattr(handle, name)}.")
