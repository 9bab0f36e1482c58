"""DeepEP's `Buffer`. R ranks, E experts, L experts on this rank, K picks, H hidden size, T tokens, C their limit."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from deep_ep_py import layout
from deep_ep_py.config import MAX_SMS, Config
from deep_ep_py.events import Event, EventHandle, EventOverlap
from deep_ep_py.exchange.checks import ID_DTYPES, check_int, check_tensor
from deep_ep_py.exchange.high_throughput import DispatchMode, Room, Route, Tokens
from deep_ep_py.exchange.lane import Receipt
from deep_ep_py.exchange.low_latency import LowLatencyHandle
from deep_ep_py.exchange.session import Session, settle_options
from deep_ep_py.expert_access import ExpertAccess
from deep_ep_py.experts.placement import Placement
from deep_ep_py.experts.routing import PlacedHandle
from deep_ep_py.kv_access import KVAccess
from deep_ep_py.layout import Cast
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.masking import Masking
from deep_ep_py.options import Options

Hook = Callable[[], None]
Handle = LowLatencyHandle | PlacedHandle
_NO_CAST, _FP8, _FP8_ROUND_SCALE, _FP8_UE8M0 = Cast  # an enum's attributes are slow to look up


class DispatchHandle(NamedTuple):
    rank_prefix_matrix: Tensor
    """int32 [R, R]: entry `[i, j]` counts the tokens that ranks 0 to i sent to rank j."""
    route: Route


class Buffer(Masking, ExpertAccess, KVAccess):
    """Moves tokens to their experts' ranks and back. Every rank of the group makes the same calls in the same order.

    `num_rdma_bytes` holds low-latency calls and `num_nvl_bytes` high-throughput calls, whatever link carries them.
    With `enable_shrink`, a lost rank is masked and the others go on.
    `comm` is an mpi4py communicator, used if `group` is None. `device` defaults to the current CUDA device if there
    is one, else the CPU. `timeout` (seconds) and `link` override `options`, which defaults to `Options.load()`.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        device: torch.device | str | int | None = None,
        timeout: float | None = None,
        link: str | None = None,
        options: Options | None = None,
        use_fabric: bool = False,
    ) -> None:
        self.num_nvl_bytes = check_int("num_nvl_bytes", num_nvl_bytes, 0, layout.MAX_BUFFER_BYTES)
        self.num_rdma_bytes = check_int("num_rdma_bytes", num_rdma_bytes, 0, layout.MAX_BUFFER_BYTES)
        options = settle_options(options, timeout, link)
        bootstrap = Bootstrap(group, comm, options.timeout_secs)
        session = Session(bootstrap, self.num_rdma_bytes, self.num_nvl_bytes, device, options, bool(enable_shrink))
        super().__init__(session, bootstrap, num_rdma_bytes=self.num_rdma_bytes, num_nvl_bytes=self.num_nvl_bytes)
        self.group = comm if group is None else group
        self.group_size = bootstrap.num_ranks
        self.low_latency_mode = low_latency_mode

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the cap on SMs of high-throughput calls that pass no `config`."""
        Buffer.num_sms = check_int("new_num_sms", new_num_sms, 1, MAX_SMS)

    @staticmethod
    def capture() -> EventOverlap:
        """An event for the work that is queued on the current stream now."""
        return EventOverlap(EventHandle())

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this before they use FP8, which works on every device."""
        return True

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        check_int("num_ranks", num_ranks, 1, layout.MAX_RANKS)
        return Config(Buffer.num_sms, num_max_nvl_chunked_recv_tokens=layout.default_round_tokens(num_ranks))

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int,
        hidden: int,
        num_ranks: int,
        num_experts: int,
        *,
        num_topk: int = layout.DEFAULT_TOPK,
        dtype: torch.dtype = torch.bfloat16,
    ) -> int:
        """Bytes for `num_rdma_bytes`: about `2 * C * max(R, num_topk)` rows of `dtype`."""
        if dtype not in layout.FLOAT_DTYPES:
            raise TypeError(f"dtype is {dtype}, but must be {' or '.join(map(str, layout.FLOAT_DTYPES))}.")
        return layout.low_latency_bytes(
            check_int("num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank, 1, layout.MAX_ROWS),
            check_int("hidden", hidden, 1, layout.MAX_HIDDEN),
            check_int("num_ranks", num_ranks, 1, layout.MAX_RANKS),
            check_int("num_experts", num_experts, 1, layout.MAX_EXPERTS),
            check_int("num_topk", num_topk, 1, layout.MAX_TOPK),
            dtype,
        )

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: Sequence[int] | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """This rank's low-latency region, or its high-throughput one, from element `offset` on.

        After writing to it, call `clean_low_latency_buffer` on every rank.
        """
        session = self._session
        lane = session.layout.low_latency if use_rdma_buffer else session.layout.high_throughput
        tensor = session.memory_of(lane).view(dtype)
        tensor = tensor[check_int("offset", offset, 0, len(tensor)) :]
        if size is None:
            return tensor
        if math.prod(size) > len(tensor):
            raise ValueError(f"size is {list(size)}, but only {len(tensor)} elements follow offset {offset}.")
        return tensor[: math.prod(size)].view(*size)

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Resets the buffer on all ranks. Shapes may change without it. It also makes a failed buffer work again."""
        self._session.reset("clean_low_latency_buffer")

    def low_latency_clean_mask_buffer(self) -> None:
        """As in `Masking`. A rank that comes back also learns the placements that changed while it was out."""
        super().low_latency_clean_mask_buffer()
        self._placements.sync_all("low_latency_clean_mask_buffer")

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        topk_weights: Tensor | None = None,
        placement: Placement | None = None,
    ) -> tuple[Any, Tensor, Handle, EventOverlap, Hook | None]:
        """Sends each token of `x` [T, H] to the experts in its row of `topk_idx` [T, K], where -1 is no expert.

        Returns `recv_x` [L, R*C, H] (with `use_fp8`, a pair of e4m3 rows and their scales), `recv_count` int32 [L], a
        handle, an event and a hook. Each expert's first `recv_count` rows are valid, sorted by (source rank, token).
        With `return_recv_hook`, they are valid once the hook has run.

        Passing `topk_weights` (float32 [T, K]) makes the combine sum on each expert's rank first. That moves fewer
        rows, but rounds twice, so the result depends on R. With `placement`, each pick goes to one replica of its
        expert, and L is this rank's number of slots.
        """
        cast = (_FP8_ROUND_SCALE if round_scale else _FP8) if use_fp8 else _NO_CAST
        if use_ue8m0 and use_fp8:
            if not round_scale:
                raise ValueError("use_ue8m0 stores only a scale's exponent, so it needs round_scale=True.")
            cast = _FP8_UE8M0
        session = self._session
        args: tuple = (
            x,
            topk_idx,
            topk_weights,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cast,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            return_recv_hook,
        )
        body: Callable = session.low_latency.dispatch
        if placement is not None:
            body, args = self._placed.low_latency_dispatch, (placement, *args)
        (recv_x, recv_count, handle, receipt), event = session.run("low_latency_dispatch", body, args, async_finish)
        return recv_x, recv_count, handle, event, self._hook("low_latency_dispatch", receipt) if receipt else None

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Returns the experts' rows `x` [L, R*C, H] to their tokens, summed with `topk_weights` (float32 [T, K]).

        Returns `combined_x` [T, H], an event and a hook. With `zero_copy`, the rows are read from
        `get_next_low_latency_combine_buffer(handle)` and `x` is ignored.
        """
        session = self._session
        if zero_copy:
            x = session.low_latency.filled_rows(_inner(handle))
        args = x, topk_idx, topk_weights, handle, use_logfmt, out, combine_wait_recv_cost_stats, return_recv_hook
        body: Callable = (
            self._placed.low_latency_combine if type(handle) is PlacedHandle else session.low_latency.combine
        )
        (combined_x, receipt), event = session.run("low_latency_combine", body, args, async_finish)
        return combined_x, event, self._hook("low_latency_combine", receipt) if receipt else None

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """[L, R*C, H] in the tokens' dtype, for the experts to write to before a combine with `zero_copy`."""
        session, args = self._session, (_inner(handle),)
        return session.run("get_next_low_latency_combine_buffer", session.low_latency.zero_copy_rows, args)[0]

    def _hook(self, call: str, receipt: Receipt) -> Hook:
        return functools.partial(self._session.receive, f"{call}'s hook", receipt)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        placement: Placement | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Counts this rank's tokens. Nothing is sent.

        Returns tokens per rank (int32 [R]), per host (int32, or None on one host), per expert (int32 [E]),
        `is_token_in_rank` (bool [T, R]) and an event. With `placement`, the third has a count for each slot.
        """
        session = self._session
        body: Callable = session.routing.count
        if placement is not None:
            body = functools.partial(self._placed.count, placement)
        args = topk_idx, num_experts
        (per_rank, per_host, per_expert, in_rank), event = session.run(
            "get_dispatch_layout", body, args, async_finish, (previous_event,)
        )
        return per_rank, per_host, per_expert, in_rank, event

    def dispatch(
        self,
        x: Tokens,
        handle: DispatchHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        placement: Placement | None = None,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, DispatchHandle | None, EventOverlap]:
        """Sends each token of `x` ([T, H], or a pair of quantised rows and scales) once to each rank that it picked.

        The routing is `handle`'s, or `topk_idx`'s, or else `is_token_in_rank`'s. Returns the N rows received, sorted
        by (source rank, token); their local ids (int64 [N, K], -1 for other ranks' experts) and weights; each local
        expert's count, rounded up to `expert_alignment`; a handle; and an event. With `num_worst_tokens`, N is that
        number, the list is empty, and the host does not wait. With `placement`, `topk_idx` goes to replicas, and local
        ids and counts are those of this rank's slots.
        """
        session, after = self._session, (previous_event,)
        worst = check_int("num_worst_tokens", num_worst_tokens, 0, layout.MAX_ROWS)
        mode = DispatchMode(
            alignment=expert_alignment, room=Room(worst, worst, worst) if worst else None, num_sms=_sms_of(config)
        )
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("handle repeats an earlier routing, so topk_idx and topk_weights must be None.")
            again, event = session.run(
                "dispatch", session.high_throughput.repeat, (x, _route_of(handle), None, mode), async_finish, after
            )
            return again.x, None, None, None, None, event
        args = x, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert, mode, placement
        result, event = session.run("dispatch", self._dispatch, args, async_finish, after)
        return *result, event

    def _dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        is_token_in_rank: Any,
        per_expert: Any,
        mode: DispatchMode,
        placement: Placement | None,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int], DispatchHandle]:
        exchange, num_ranks = self._session.high_throughput, self.group_size
        if placement is None:
            check_tensor("num_tokens_per_expert", per_expert, self.device, ID_DTYPES, ("num_experts",))
            num_experts = check_int("The length of num_tokens_per_expert", per_expert.shape[0], 1, layout.MAX_EXPERTS)
        num_tokens = exchange.check_tokens(x)[0].shape[0]
        if mode.room is not None and num_tokens > mode.room.max_tokens:
            raise ValueError(f"x has {num_tokens} tokens, but num_worst_tokens is {mode.room.max_tokens}. Raise it.")
        if placement is not None:
            if topk_idx is None:
                raise ValueError("placement is given, so topk_idx must be too: is_token_in_rank names no expert.")
            done, _ = self._placed.dispatch(placement, x, topk_idx, topk_weights, None, mode)
            (recv_x, recv_idx, recv_weights, route), counts = done, done.route.aligned_counts()
        elif topk_idx is not None:
            recv_x, recv_idx, recv_weights, route = exchange.dispatch(x, topk_idx, topk_weights, num_experts, mode)
            counts = route.aligned_counts()
        else:
            if topk_weights is not None:
                raise ValueError("topk_weights is given, so topk_idx must be too.")
            check_tensor("is_token_in_rank", is_token_in_rank, self.device, (torch.bool,), (num_tokens, num_ranks))
            # Each rank stands in as one expert. The experts' counts then follow as a token for each rank.
            ranks = torch.arange(num_ranks, device=self.device)
            recv_x, _, _, route = exchange.dispatch(x, torch.where(is_token_in_rank, ranks, -1), None, num_ranks, mode)
            recv_idx, recv_weights, counts = None, None, []
            if mode.room is None:
                rows = exchange.dispatch(
                    per_expert.int().expand(num_ranks, -1), ranks[:, None], None, num_ranks, mode
                ).x
                assert isinstance(rows, Tensor)
                totals, mine = rows.sum(0).tolist(), layout.experts_of(self.rank, num_ranks, num_experts)
                counts = [layout.align(totals[expert], route.alignment) for expert in mine]
        matrix = route.sent.as_strided((num_ranks, num_ranks), (num_ranks, 1), route.format.matrix_at)
        return recv_x, recv_idx, recv_weights, counts, DispatchHandle(matrix, route)

    def combine(
        self,
        x: Tensor,
        handle: DispatchHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: Event | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns the rows `x` [N, H] to their tokens and sums them, without weights, onto up to two biases [T, H].

        `topk_weights` (float32 [N, K]) are summed back the same way. Returns both sums and an event.
        """
        session, args = self._session, (x, _route_of(handle), topk_weights, bias, _sms_of(config))
        result, event = session.run("combine", session.high_throughput.combine, args, async_finish, (previous_event,))
        return *result, event


def _inner(handle: Handle) -> LowLatencyHandle:
    return handle.inner if isinstance(handle, PlacedHandle) else handle


def _sms_of(config: Config | None) -> int:
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config is a {type(config).__name__}, but must be a Config.")
    return Buffer.num_sms if config is None else config.num_sms


def _route_of(handle: DispatchHandle) -> Route:
    if not isinstance(handle, DispatchHandle):
        raise TypeError(f"handle is a {type(handle).__name__}, but must be what dispatch returned.")
    return handle.route
