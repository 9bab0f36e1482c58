"""One rank of another job, as this rank knows it."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from deep_ep_py.kernels.pages import PageKernels
from deep_ep_py.kv.plan import Plan, Slice, partners
from deep_ep_py.kv.readers import BoxReader, DirectReader, Reader
from deep_ep_py.kv.regions import CacheLayout
from deep_ep_py.links.channel import BOX_BYTES, Channel
from deep_ep_py.links.exports import open_export

if TYPE_CHECKING:
    from deep_ep_py.kv.ledger import Side


class Home(NamedTuple):
    """What a peer needs of this rank."""

    layout: CacheLayout
    addresses: list[int]
    kernels: PageKernels
    busy: set[Reader]


class Peer:
    """What it takes to move bytes is made on first use, as a peer is usually only a sender or only a receiver."""

    def __init__(self, home: Home, channel: Channel, job: str, layout: CacheLayout, memory: dict[str, Any]) -> None:
        self.channel, self.job, self.layout = channel, job, layout
        self.send: Callable[[bytes], None] = channel.send
        self.num_blocks = [group.num_blocks for group in layout.groups]
        self.num_partners = len(partners(home.layout.rank, home.layout.num_ranks, layout.num_ranks))
        """How many of its job's ranks take part in a transfer with this rank."""
        self.transfers: set[Side] = set()
        self._home, self._memory = home, memory
        self._reader: Reader | None = None
        self._packing: Plan | None = None
        self._bounce: torch.Tensor | None = None

    def __str__(self) -> str:
        return f"rank {self.layout.rank} of job {self.job}"

    @property
    def link(self) -> str:
        """What carries its blocks here. Until it has sent any, what carries its messages."""
        return (self._reader or self.channel).name

    def reader(self) -> Reader:
        if self._reader is None:
            home, sizes = self._home, list(self.layout.storage_bytes)
            try:
                memory = open_export(self._memory, sizes, self.channel.pid, home.kernels.device)
            except OSError:  # out of descriptors or addresses
                memory = None
            if memory is None:
                plan = Plan(self.layout, home.layout, (None, home.addresses), home.kernels.bind)
                self._reader = BoxReader(plan, home.busy, self.channel, self._unpack)
            else:
                addresses = memory.addresses, home.addresses
                plan = Plan(
                    self.layout, home.layout, addresses, functools.partial(home.kernels.bind, from_pid=memory.pid)
                )
                self._reader = DirectReader(plan, home.busy, memory)
        return self._reader

    def packing(self) -> Plan:
        if self._packing is None:
            bind = functools.partial(self._home.kernels.bind, is_read_soon=True)
            self._packing = Plan(self._home.layout, self.layout, (self._home.addresses, None), bind)
        return self._packing

    def pack(self, layers: Slice, ids: list[int], begin: int, end: int, box: int) -> None:
        boxes = self.channel.outboxes
        near = self._near(boxes)
        address = boxes.data_ptr() + box * BOX_BYTES if near is None else near.data_ptr()
        layers.copy(ids, list(range(len(ids))), begin, end, 0, address - begin, 1)
        if near is not None:
            self._home.kernels.move(boxes[box, : end - begin], near[: end - begin])

    def close_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = self._packing = self._bounce = None

    def _unpack(self, layers: Slice, ids: list[int], begin: int, end: int, box: int) -> None:
        boxes = self.channel.inboxes
        near = self._near(boxes)
        if near is not None:
            self._home.kernels.move(near[: end - begin], boxes[box, : end - begin])
        address = boxes.data_ptr() + box * BOX_BYTES if near is None else near.data_ptr()
        layers.copy(list(range(len(ids))), ids, begin, end, address - begin, 0, 1)

    def _near(self, boxes: torch.Tensor) -> torch.Tensor | None:
        """A box on the cache's GPU, if the channel's are in host memory."""
        if self._bounce is None and boxes.device != self._home.kernels.device:
            self._bounce = self._home.kernels.empty(BOX_BYTES)
        return self._bounce
