"""The Triton kernels, bound to one buffer: which variant to launch, and with how many programs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from deep_ep_py.kernels.interface import FORWARD, PEEK, RECEIVE, SEND, CombineArgs, CountArgs, DispatchArgs, Site, Step
from deep_ep_py.kernels.triton import spec
from deep_ep_py.kernels.triton.combine_forward import combine_forward
from deep_ep_py.kernels.triton.combine_receive import combine_receive
from deep_ep_py.kernels.triton.combine_send import combine_send
from deep_ep_py.kernels.triton.dispatch_receive import dispatch_peek, dispatch_receive
from deep_ep_py.kernels.triton.dispatch_send import dispatch_send
from deep_ep_py.kernels.triton.launcher import Launcher, launcher_for
from deep_ep_py.kernels.triton.primitives import INTERPRETED
from deep_ep_py.kernels.triton.routing import count_routing
from deep_ep_py.kernels.triton.signals import arrive, await_arrivals
from deep_ep_py.kernels.triton.spec import Launch, Spec
from deep_ep_py.layout import LINE_BYTES, CombineFormat, DispatchFormat, LaneLayout, RouteFormat


class TritonKernels:
    is_synchronous = False

    def __init__(self, site: Site, device: torch.device, timeout_secs: float) -> None:
        if (device.type == "cpu") != INTERPRETED:
            raise ValueError(
                f"device is {device}, and TRITON_INTERPRET is {int(INTERPRETED)}. The Triton kernels take CPU tensors "
                "if it is 1 when Triton is imported, and CUDA tensors if it is not."
            )
        link, self._layout, self._device = site.link, site.layout, device
        self._num_ranks, self._library = site.layout.num_ranks, link.library
        ways = site.topology
        neighbours = ways.neighbours + [-1] * (self._num_ranks - len(ways.neighbours))
        table = [link.addresses, link.staging or link.addresses, ways.via, ways.holder, ways.is_gathered, neighbours]
        self._peers = torch.tensor(table, dtype=torch.int64, device=device)
        self._gathers = any(ways.is_gathered)
        self._common = spec.lane_fields(
            self._num_ranks, bool(link.staging), site.layout.can_shrink, ways.largest_host * ways.has_gateways
        )
        base = link.memory.data_ptr()
        self._launch = Launch(
            rank=site.rank,
            base=base,
            peers=self._peers.data_ptr(),
            control=base + site.layout.control_offset,
            report=site.report.data_ptr(),
            timeout_ns=int(timeout_secs * 1e9),
        )

    def dispatch_step(self, lane: LaneLayout, message: DispatchFormat) -> Step[DispatchArgs]:
        launch, num_ranks, scale_bytes = self._launch_on(lane), self._num_ranks, message.fingerprint.scale_bytes
        variant = self._variants(spec.message_fields(message), DispatchArgs)

        def step(phases: int, ticket: int, round_index: int, args: DispatchArgs) -> int:
            here, most = launch._replace(ticket=ticket, round_index=round_index), args.max_workers
            if phases & SEND:
                variant(
                    dispatch_send,
                    id_bytes=args.id_bytes,
                    alignment=math.gcd(16, message.token_bytes, args.x),
                    scale_alignment=math.gcd(16, scale_bytes, args.scales),
                )(min(most, min(args.num_tokens, args.round_tokens) + num_ranks + 1), here, args)
            if phases & PEEK:
                variant(dispatch_peek)(1, here, args)
            if phases & RECEIVE:
                variant(
                    dispatch_receive,
                    alignment=math.gcd(16, message.payload_bytes),
                    scale_alignment=math.gcd(16, scale_bytes),
                    transposes_scales=args.scale_stride != 0,
                )(min(most, num_ranks * args.round_tokens), here, args)
            return 0

        return step

    def combine_step(self, lane: LaneLayout, message: CombineFormat) -> Step[CombineArgs]:
        launch, num_ranks, fields = self._launch_on(lane), self._num_ranks, spec.message_fields(message)
        variant, num_tiles = self._variants(fields, CombineArgs), fields["num_tiles"]
        staged_token_bytes = message.by_pick * message.route.num_topk * message.record_bytes * bool(self._library)

        def step(phases: int, ticket: int, round_index: int, args: CombineArgs) -> int:
            most, num_tokens = args.max_workers, max(1, min(args.num_tokens, args.round_tokens))
            columns = max(1, min(num_tiles, most // num_tokens))
            here = launch._replace(ticket=ticket, round_index=round_index, num_column_shares=columns)
            if phases & SEND:
                _check_staging(args.round_tokens * staged_token_bytes, launch.staging_bytes - LINE_BYTES)
                variant(combine_send, id_bytes=args.id_bytes, alignment=math.gcd(16, message.token_bytes, args.x))(
                    min(most, num_ranks * args.round_tokens), here, args
                )
            if phases & FORWARD and message.by_host and self._gathers:
                alignment = math.gcd(16, message.token_bytes)
                variant(combine_forward, alignment=alignment)(min(most, args.round_tokens), here, args)
            if phases & RECEIVE:
                alignment = math.gcd(16, message.token_bytes, args.out, args.bias_0, args.bias_1)
                variant(combine_receive, alignment=alignment)(min(most, num_tokens) * columns, here, args)
            return 0

        return step

    def count_step(self, route: RouteFormat) -> Callable[[CountArgs], int]:
        launch, variant = self._launch, self._variants(spec.route_fields(route), CountArgs)

        def step(args: CountArgs) -> int:
            variant(count_routing, id_bytes=args.id_bytes)(route.num_ranks, launch, args)
            return 0

        return step

    def meet(self, phases: int) -> int:
        for phase, kernel in ((SEND, arrive), (RECEIVE, await_arrivals)):
            if phases & phase:
                self._variants({})(kernel)(1, self._launch)
        return 0

    def _launch_on(self, lane: LaneLayout) -> Launch:
        offset, num_bytes = self._layout.staging_of(lane)
        return self._launch._replace(
            lane=lane.offset, part_bytes=lane.part_bytes, staging_offset=offset, staging_bytes=num_bytes
        )

    def _variants(self, fields: dict, *arg_types: type) -> Callable[..., Launcher]:
        """`variant(kernel, **more_fields)` is the launcher for what only the call's own tensors can tell."""
        fields, device, library = self._common | fields, self._device, self._library

        @functools.cache
        def variant(kernel: Any, **more: Any) -> Launcher:
            return launcher_for(kernel, arg_types, Spec(**fields, **more), device, library)

        return variant


def _check_staging(needed_bytes: int, num_bytes: int) -> None:
    if needed_bytes > num_bytes:
        raise ValueError(
            f"A combine may return {needed_bytes} bytes to one remote rank, but its staging holds {num_bytes}. "
            f"Build the buffer with {math.ceil(needed_bytes / num_bytes)} times its num_rdma_bytes."
        )
