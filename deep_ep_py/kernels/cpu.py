"""The C++ kernels of `csrc/`."""

from collections.abc import Callable, Iterator

from deep_ep_py import _native
from deep_ep_py.kernels.interface import CombineArgs, CountArgs, DispatchArgs, Site, Step
from deep_ep_py.layout import CombineFormat, DispatchFormat, LaneLayout, RouteFormat

_BUSY_NS = 2_000_000  # waking from sleep costs tens of microseconds, which a wait this long does not notice


class CpuKernels:
    is_synchronous = True

    def __init__(self, site: Site, instruction_set: str) -> None:
        available = _native.instruction_sets()
        if instruction_set not in ("auto", *available):
            raise ValueError(f"instruction_set is {instruction_set!r}, but this processor has {', '.join(available)}.")
        self._instruction_set = 0 if instruction_set == "auto" else available.index(instruction_set)
        relay = site.link.relay
        self._peers = _native.Peers(
            site.rank,
            site.link.addresses,
            site.sleepers,
            list(zip(site.topology.via, site.topology.holder, site.topology.is_gathered, strict=True)),
            site.report.data_ptr(),
            site.layout.control_offset,
            site.layout.can_shrink,
            _BUSY_NS if site.has_own_core and relay is None else 0,  # or a relay's threads need the core
            None if relay is None else relay.poll,
            None if site.link.loans is None else site.link.loans.borrow,
        )

    def dispatch_step(self, lane: LaneLayout, message: DispatchFormat) -> Step[DispatchArgs]:
        return _native.DispatchStep(self._peers, _lane_words(lane), self._instruction_set, tuple(_flat(message))).run

    def combine_step(self, lane: LaneLayout, message: CombineFormat) -> Step[CombineArgs]:
        return _native.CombineStep(self._peers, _lane_words(lane), self._instruction_set, tuple(_flat(message))).run

    def count_step(self, route: RouteFormat) -> Callable[[CountArgs], int]:
        return _native.Router(self._peers, route).count

    def meet(self, phases: int) -> int:
        return self._peers.meet(phases)


def _lane_words(lane: LaneLayout) -> tuple[int, ...]:
    return lane.offset, lane.credits_offset, lane.counters_offset, lane.head_bytes, lane.part_bytes, lane.slot_bytes


def _flat(fields: tuple) -> Iterator[int]:
    for field in fields:
        yield from _flat(field) if isinstance(field, tuple) else (field,)
