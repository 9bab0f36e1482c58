"""Kernels on a link whose host has to send what they wrote."""

from collections.abc import Callable

from deep_ep_py.kernels.interface import (
    FORWARD,
    PEEK,
    RECEIVE,
    SEND,
    Args,
    CombineArgs,
    CountArgs,
    DispatchArgs,
    Kernels,
    Step,
)
from deep_ep_py.layout import CombineFormat, DispatchFormat, LaneLayout, RouteFormat
from deep_ep_py.links.interface import Relay


class RelayedKernels:
    def __init__(self, kernels: Kernels, relay: Relay) -> None:
        self._kernels, self._relay = kernels, relay
        self.is_synchronous = kernels.is_synchronous

    def count_step(self, route: RouteFormat) -> Callable[[CountArgs], int]:
        return self._kernels.count_step(route)

    def dispatch_step(self, lane: LaneLayout, message: DispatchFormat) -> Step[DispatchArgs]:
        return self._relayed(self._kernels.dispatch_step(lane, message))

    def combine_step(self, lane: LaneLayout, message: CombineFormat) -> Step[CombineArgs]:
        return self._relayed(self._kernels.combine_step(lane, message))

    def meet(self, phases: int) -> int:
        if phases & SEND:
            self._kernels.meet(SEND)
            self._relay.flush_meeting()
        return self._kernels.meet(RECEIVE)

    def _relayed(self, step: Step[Args]) -> Step[Args]:
        flush = self._relay.flush

        def run(phases: int, ticket: int, round_index: int, args: Args) -> int:
            for group in (phases & (SEND | FORWARD), phases & (PEEK | RECEIVE)):
                if group:
                    left = step(group, ticket, round_index, args)
                    flush()
                    phases = phases & ~group | left
                    if left:
                        break
            return phases

        return run
