"""One rank's side of a buffer, from its making to its end."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from deep_ep_py import links
from deep_ep_py.devices import open_device, resolve_device
from deep_ep_py.devices.interface import Device, Result
from deep_ep_py.errors import ExchangeError, RankLostError
from deep_ep_py.events import Event, EventOverlap
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.exchange.high_throughput import HighThroughput
from deep_ep_py.exchange.lane import Lane, Receipt
from deep_ep_py.exchange.low_latency import LowLatency
from deep_ep_py.exchange.routing import RoutingCounter
from deep_ep_py.exchange.watch import Watch
from deep_ep_py.kernels import open_kernels
from deep_ep_py.kernels.interface import RECEIVE, SEND, Column, Report, Site
from deep_ep_py.layout import MAX_RANKS, BufferLayout, Control, LaneLayout
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.interface import Link
from deep_ep_py.links.presence import Presence
from deep_ep_py.options import Options
from deep_ep_py.topology import Topology

_FAULT, _REFUSAL = int(Report.FAULT), int(Report.REFUSAL)
_postponed: list[tuple] = []  # buffers that ended during a graph capture


def settle_options(options: Options | None, timeout: float | None, link: str | None) -> Options:
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"options is a {type(options).__name__}, but must be a deep_ep_py.Options.")
    keywords: dict[str, Any] = {"timeout_secs": timeout, "link": link}
    return dataclasses.replace(options or Options.load(), **{k: v for k, v in keywords.items() if v is not None})


class Session:
    """Lets one call in at a time, and remembers a failure until the ranks reset."""

    def __init__(
        self,
        bootstrap: Bootstrap,
        low_latency_bytes: int,
        high_throughput_bytes: int,
        device: torch.device | str | int | None,
        options: Options,
        can_shrink: bool = False,
    ) -> None:
        self.options = options
        self.rank, self.num_ranks = bootstrap.rank, check_int("The number of ranks", bootstrap.num_ranks, 1, MAX_RANKS)
        self.torch_device = place = resolve_device(device)
        for _ in range(len(_postponed)):
            _leave(*_postponed.pop())
        bootstrap.agree(
            num_rdma_bytes=low_latency_bytes,
            num_nvl_bytes=high_throughput_bytes,
            device=place.type,
            link=options.link,
            enable_shrink=can_shrink,
        )
        self.layout = layout = BufferLayout(self.num_ranks, low_latency_bytes, high_throughput_bytes, can_shrink)
        presence = Presence(bootstrap, is_alone=options.link in links.RELAYED_CHOICES)
        link = links.connect(bootstrap, presence, place, layout, options.link)
        self.device = open_device(place, presence.num_cores, options.kernels)
        report = self.device.host_words(Report.COLUMNS + len(Column) * self.num_ranks)
        self.topology = Topology.of(self.rank, link.host_of, can_shrink)
        site = Site(
            self.rank, layout, link, self.topology, presence.sleeper_addresses(), report, presence.num_cores > 0
        )
        try:
            self._kernels = bootstrap.together(lambda: open_kernels(site, self.device, options))
        except BaseException:
            link.close()
            presence.leave()
            link.free()
            raise
        self.watch = Watch(presence, site, options.timeout_secs, not self._kernels.is_synchronous)
        self.waited_ns = self.watch.columns[Column.WAITED_NS]
        """For each rank, how long this one has waited for it in all. GPU kernels add to it as they run."""
        self.routing = RoutingCounter(self.rank, link.host_of, self._kernels, self.device, self.watch)
        self._links = [link]  # emptied at the end, when nothing here may hold the buffer any longer
        self._open_lanes()
        self._lock = threading.RLock()
        self._failure: tuple[type[ExchangeError], str, int | None] | None = None
        self._leave = weakref.finalize(self, _leave, os.getpid(), self.watch, self.device, self._links)
        # Peers see the process end, but a relay may still hold messages for them.
        self._leave.atexit = any(presence.host_of)

    @property
    def local_ranks(self) -> list[int]:
        return self.topology.neighbours

    def _open_lanes(self) -> None:
        """Handles belong to their lanes, so new lanes refuse the old ones."""
        self._lanes = [Lane(lane, self.watch, self.device) for lane in self.layout.lanes]
        self.low_latency = LowLatency(self.rank, self._lanes[0], self._kernels, self.device, self.link.loans)
        # With no bytes of their own, high-throughput calls take turns on the other lane.
        lane = self._lanes[bool(self.layout.high_throughput.num_bytes)]
        # A round over a relay costs trips across the network, which outweigh what the cache would save.
        round_bytes = self.device.round_bytes if self.link.relay is None else lane.layout.slot_bytes
        self.high_throughput = HighThroughput(
            self.rank, lane, self._kernels, self.device, round_bytes, self.topology.has_gateways
        )

    def run(
        self,
        call: str,
        body: Callable[..., Result],
        args: tuple[Any, ...] = (),
        is_async: bool = False,
        after: tuple[Event | None, ...] = (),
    ) -> tuple[Result, EventOverlap]:
        with self._lock:
            if self._failure is not None:
                raise self._failure[0](f"{call}: {self._failure[1]}", self._failure[2])
            watch = self.watch
            watch.is_mid_call = False
            try:
                if watch.report[_FAULT] or watch.report[_REFUSAL]:  # from a GPU kernel of an earlier call
                    watch.raise_reported()
                watch.call = call
                if profiler._is_profiler_enabled:
                    with profiler.record_function(f"deep_ep_py.{call}"):
                        return self.device.run(body, args, is_async, after)
                return self.device.run(body, args, is_async, after)
            except ExchangeError as error:
                self._fail(error)
                raise
            except BaseException as error:
                # Kernels refuse arguments with a ValueError, and have then sent nothing. Anything else, such as
                # Ctrl-C, has left the call half done.
                if watch.is_mid_call and not isinstance(error, ValueError):
                    message = f"{call}: rank {self.rank} was interrupted by {type(error).__name__}."
                    self._fail(RankLostError(message, self.rank))
                raise

    def receive(self, call: str, receipt: Receipt) -> None:
        self.run(call, self._lanes[0].receive, (receipt,))

    def memory_of(self, lane: LaneLayout) -> torch.Tensor:
        return self.link.memory[lane.offset :][: lane.num_bytes]

    @property
    def link(self) -> Link:
        if not self._links:
            raise ExchangeError("The buffer has been destroyed.")
        return self._links[0]

    def stats(self) -> dict[str, Any]:
        link = self.link
        sent = link.memory[self.layout.bytes_sent_offset :].view(torch.int64)[: self.num_ranks].tolist()
        sent[self.rank] = 0
        return {"hosts": list(link.host_of), "links": list(link.names), "reasons": list(link.reasons), "bytes": sent}

    def synchronize(self) -> None:
        self.run("synchronize", self._lanes[0].await_device)
        self.run("synchronize", lambda: None)

    def meet(self) -> None:
        self.watch.is_mid_call = True
        if left := self._kernels.meet(SEND | RECEIVE):
            self.watch.finish(self._kernels.meet, left)

    def reset(self, call: str) -> None:
        """Returns every rank's lanes to the clean state. After a failure, it drops the calls that were in flight."""
        with self._lock:
            if not self._leave.alive:
                self.run(call, lambda: None)
            if self._failure is None and not self.watch.report[_FAULT]:
                self.run(call, self._settle)
            else:
                self._forget_failure()
            try:
                self.run(call, self._clean)
            except BaseException:
                # The ranks may now count their meetings differently, which only a mask reset can mend.
                if self._failure is not None and not self.layout.can_shrink:
                    self._leave()
                raise

    def reset_mask(self, call: str) -> None:
        """A reset that drops the calls in flight, and takes back the masked ranks that come to it."""
        with self._lock:
            if self._leave.alive:
                self.device.check_host_wait()
                self._forget_failure()
            self.run(call, self._regroup)
            self.synchronize()

    @property
    def mask(self) -> torch.Tensor:
        """int64 [R], on the device: 1 for a masked rank."""
        return self.link.memory[self.layout.mask_offset :].view(torch.int64)[: self.num_ranks]

    def destroy(self) -> None:
        """Waits for no other rank's call. Tensors that callers hold stay valid."""
        with self._lock:
            self._failure = ExchangeError, "the buffer has been destroyed.", None
            self._leave()
            for lane in self._lanes:
                lane.cancel()

    def _settle(self) -> None:
        for lane in self._lanes:
            lane.settle()

    def _regroup(self) -> None:
        self.watch.is_mid_call = True
        self._open_lanes()
        self.watch.regroup()
        self._control_word(Control.MEETINGS).fill_(self.watch.presence.num_resets)  # above any count from before
        self._clean()

    def _clean(self) -> None:
        self.watch.presence.num_resets += 1  # from here on, a rank that failed before is waited for again
        self._control_word(Control.RESETS).fill_(self.watch.presence.num_resets)
        self._control_word(Control.SENDS).zero_()
        self.meet()  # every rank has stopped writing to the lines
        for lane in self._lanes:
            self.memory_of(lane.layout)[: lane.layout.head_bytes].zero_()
        if (relay := self.link.relay) is not None:
            relay.clean()
        self.meet()  # every rank has zeroed its own

    def _fail(self, error: ExchangeError) -> None:
        self._failure = type(error), f"the buffer failed earlier. {error}", error.rank
        self.watch.publish(error)

    def _forget_failure(self) -> None:
        self.device.synchronize()
        for lane in self._lanes:
            lane.cancel()
        self._control_word(Control.FAILED).zero_()
        self.watch.report[_FAULT] = self.watch.report[_REFUSAL] = 0
        self._failure = None

    def _control_word(self, word: Control) -> torch.Tensor:
        return self.link.memory[self.layout.control_offset :].view(torch.int64)[word]


def _leave(pid: int, watch: Watch, device: Device, links: list[Link]) -> None:
    if os.getpid() != pid:  # a forked child does not speak for the rank
        return
    if device.is_capturing():  # the garbage collector may run now, but waiting or freeing would spoil the graph
        _postponed.append((pid, watch, device, links))
        return
    device.close()
    link = links.pop()
    close, free = link.close, link.free
    del link
    close()
    watch.leave()
    free()
