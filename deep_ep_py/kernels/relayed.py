"""Kernels on a link whose host has to send what they wrote."""

from collections.abc import Callable
from typing import Any

from deep_ep_py import extras
from deep_ep_py.devices.interface import Device
from deep_ep_py.interrupts import Uninterrupted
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
from deep_ep_py.links.relay import Relay


class RelayedKernels:
    def __init__(self, kernels: Kernels, relay: Relay, device: Device) -> None:
        self._kernels, self._relay, self._device = kernels, relay, device
        self.is_synchronous = kernels.is_synchronous

    def count_step(self, route: RouteFormat) -> Callable[[CountArgs], int]:
        return self._kernels.count_step(route)

    def dispatch_step(self, lane: LaneLayout, message: DispatchFormat) -> Step[DispatchArgs]:
        return self._relayed(self._kernels.dispatch_step(lane, message))

    def combine_step(self, lane: LaneLayout, message: CombineFormat) -> Step[CombineArgs]:
        return self._relayed(self._kernels.combine_step(lane, message))

    def meet(self, phases: int) -> int:
        if phases & SEND:
            self._refuse_capture()
            self._kernels.meet(SEND)
            self._device.synchronize()
            with Uninterrupted():
                self._relay.flush_meeting()
        if not self.is_synchronous:
            self._await(self._kernels.meet, RECEIVE)
            self._relay.go_on(False)
            return 0
        with Uninterrupted():
            return self._kernels.meet(RECEIVE)

    def _relayed(self, step: Step[Args]) -> Step[Args]:
        relay = self._relay

        def run(phases: int, ticket: int, round_index: int, args: Args) -> int:
            with Uninterrupted():  # a frame that was half sent or half applied would spoil the wire for good
                for group in (phases & (SEND | FORWARD), phases & (PEEK | RECEIVE)):
                    if group:
                        phases ^= group ^ (left := step(group, ticket, round_index, args))
                        relay.flush()
                        if left:
                            return phases
            relay.go_on(False)
            return 0

        def run_queued(phases: int, ticket: int, round_index: int, args: Args) -> int:
            self._refuse_capture()
            for group in (phases & (SEND | FORWARD), phases & (PEEK | RECEIVE)):
                if group:
                    self._await(step, group, ticket, round_index, args)
                    with Uninterrupted():
                        relay.flush()
            relay.go_on(False)
            return 0

        return run if self.is_synchronous else run_queued

    def _await(self, step: Callable[..., int], *args: Any) -> None:
        """Runs kernels that wait on their own, for frames that the relay's thread has to apply."""
        self._relay.go_on(True)
        step(*args)
        self._device.synchronize()

    def _refuse_capture(self) -> None:
        if self._device.is_capturing():
            raise ValueError(
                "A CUDA graph cannot capture this call, as the host has to send its messages to other hosts. "
                f"Run it outside the graph, or install NVSHMEM: {extras.install_command('nvshmem')}"
            )
