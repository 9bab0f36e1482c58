"""The order of sends and receives on two slots."""

from typing import Any, NoReturn

from deep_ep_py.devices.interface import Device
from deep_ep_py.exchange.watch import Watch
from deep_ep_py.kernels.interface import FORWARD, PEEK, RECEIVE, SEND, Args, Report, Step
from deep_ep_py.layout import LaneLayout


class Receipt:
    """A round that is sent but not yet received. `memory` holds the tensors that `args` points into."""

    __slots__ = ("args", "memory", "round_index", "step", "ticket")

    def __init__(self, step: Step, args: Any, round_index: int, ticket: int, memory: Any) -> None:
        self.step, self.args, self.round_index, self.ticket = step, args, round_index, ticket
        self.memory = memory


class Lane:
    """Send n reuses the slot of send n - 2, so it needs every rank's credit for that call. This rank gives its own
    by first completing that receive, if its hook has not. So hooks may run in any order, twice, or never.
    """

    def __init__(self, layout: LaneLayout, watch: Watch, device: Device) -> None:
        self.layout = layout
        self._watch, self._device = watch, device
        self._pending: list[Receipt | None] = [None, None]
        self._turn = 0

    def exchange(self, step: Step[Args], args: Args, phases: int = SEND | RECEIVE) -> None:
        """Sends and receives one round."""
        self._start(step, phases, 0, args)

    def send(self, step: Step[Args], args: Args, round_index: int, memory: Any) -> Receipt:
        ticket = self._start(step, SEND | FORWARD, round_index, args)
        receipt = self._pending[ticket & 1] = Receipt(step, args, round_index, ticket, memory)
        return receipt

    def peek(self, receipt: Receipt) -> None:
        self._resume(receipt, PEEK)

    def receive(self, receipt: Receipt) -> None:
        if self._pending[receipt.ticket & 1] is receipt:
            if receipt.ticket >> 1 != self._device.is_capturing():
                self._refuse_across_capture(receipt)
            self._resume(receipt, RECEIVE)
            self._device.retain(receipt.memory)
            self._pending[receipt.ticket & 1] = receipt.memory = None
        elif receipt.args is None:
            raise ValueError("This hook's call was dropped by a reset, so its results never came.")

    def settle(self) -> None:
        """Completes the pending receives, oldest first."""
        for receipt in (self._pending[self._turn], self._pending[1 - self._turn]):
            if receipt is not None:
                self.receive(receipt)

    def await_device(self) -> None:
        """Waits until the steps so far have run, so that the host can read what they wrote."""
        self._device.synchronize()
        if self._watch.report[Report.FAULT]:
            self._watch.raise_reported()

    def cancel(self) -> None:
        for receipt in self._pending:
            if receipt is not None:
                receipt.args = receipt.memory = None
        self._pending = [None, None]

    def _refuse_across_capture(self, receipt: Receipt) -> NoReturn:
        """A graph with only one half of a call would fall out of step with the other ranks on its second replay."""
        if self._device.is_capturing():
            raise ValueError("A call from before this capture has a hook pending. Run the hook before capturing.")
        self._pending[receipt.ticket & 1] = None  # its send has only been captured, so nothing is in flight
        raise ValueError("A captured call's hook was not run in a capture. Capture both, and do not replay that graph.")

    def _start(self, step: Step[Args], phases: int, round_index: int, args: Args) -> int:
        watch, turn = self._watch, self._turn
        if (earlier := self._pending[turn]) is not None:
            self.receive(earlier)
        # Graphs have tickets of their own, so a replay leaves alone the ticket of a hook that is pending outside it.
        ticket = turn + 2 * self._device.is_capturing()
        watch.is_mid_call = True
        if left := step(phases, ticket, round_index, args):
            watch.finish(step, left, ticket, round_index, args)
        self._turn = 1 - turn
        return ticket

    def _resume(self, receipt: Receipt, phases: int) -> None:
        self._watch.is_mid_call = True
        args = receipt.ticket, receipt.round_index, receipt.args
        if left := receipt.step(phases, *args):
            self._watch.finish(receipt.step, left, *args)
