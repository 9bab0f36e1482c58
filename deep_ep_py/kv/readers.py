"""The two ways in which a receiver gets a peer's bytes: straight from its memory, or through a channel's boxes."""

import collections
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from deep_ep_py import _native
from deep_ep_py.kv.messages import FETCH, Ending, ProtocolError, encode
from deep_ep_py.kv.plan import Plan, Slice
from deep_ep_py.layout import align
from deep_ep_py.links.channel import NUM_BOXES, Channel
from deep_ep_py.links.exports import Imported

if TYPE_CHECKING:
    from deep_ep_py.kv.receiving import Leg

_LEAST_PART_BYTES = 256 << 10
_LEAST_SHARED_BYTES = 2 << 20  # waking a thread for less takes longer than it saves
_MAX_THREADS = 8  # more add nothing to a copy


class Read:
    """Some layers of a group's blocks, as a stream of bytes that is taken from the front."""

    def __init__(
        self,
        leg: "Leg",
        terms: tuple[int, int, int],
        layers: Slice,
        positions: Sequence[int],
        from_ids: list[int],
        to_ids: list[int],
    ) -> None:
        self.leg, self.layers, self.positions, self.from_ids, self.to_ids = leg, layers, positions, from_ids, to_ids
        self.terms = terms  # the group, its first layer, and one past its last
        self.at, self.size = 0, len(to_ids) * layers.block_bytes
        self.num_missing = self.size

    def next_part(self, most_bytes: int) -> tuple[slice, int, int]:
        """The blocks that the next bytes are in, and their range in the stream of just those blocks."""
        block_bytes, end = self.layers.block_bytes, min(self.at + most_bytes, self.size)
        first = self.at // block_bytes
        return slice(first, -(-end // block_bytes)), self.at - first * block_bytes, end - first * block_bytes


class Reader:
    """Works through one peer's reads in order. `busy` is the set of the exchange's readers that have some."""

    name: str

    def __init__(self, plan: Plan, busy: set["Reader"]) -> None:
        self.plan, self._busy = plan, busy
        self._reads: collections.deque[Read] = collections.deque()

    def add(self, read: Read) -> None:
        self._reads.append(read)
        self._busy.add(self)

    def advance(self, most_bytes: int) -> bool:
        """Returns whether it got anywhere."""
        reads, left = self._reads, most_bytes
        while reads and left > 0:
            read = reads[0]
            if not read.leg.side.has_ended():
                event = read.leg.side.event  # the pages' last user may still be queued on the GPU
                if (event is not None and not event.query()) or not (num_bytes := self._take(read, left)):
                    break
                left -= num_bytes
                if read.at < read.size:
                    continue
            reads.popleft()
        if not reads:
            self._busy.discard(self)
        return left < most_bytes

    def check_lease(self, lease: int) -> int:
        return lease

    def on_data(self, words: list[int]) -> None:
        raise ProtocolError("bytes that were not asked for")

    def close(self) -> None:
        self._reads.clear()
        self._busy.discard(self)

    def _take(self, read: Read, most_bytes: int) -> int:
        raise NotImplementedError


class DirectReader(Reader):
    """Copies once, from the sender's pages to ours, then looks whether the lease still stands."""

    def __init__(self, plan: Plan, busy: set[Reader], memory: Imported) -> None:
        super().__init__(plan, busy)
        self.name, self._memory = memory.name, memory

    def check_lease(self, lease: int) -> int:
        if not 0 <= lease < self._memory.num_words:
            raise ProtocolError(f"lease {lease} of {self._memory.num_words}")
        return self._memory.words_address + 8 * lease

    def close(self) -> None:
        super().close()
        self._memory.close()
        del self._memory, self.plan  # an ended transfer may still refer to this

    def _take(self, read: Read, most_bytes: int) -> int:
        blocks, begin, end = read.next_part(most_bytes)
        leg, (lease, generation) = read.leg, read.leg.lease
        try:
            threads = min(torch.get_num_threads(), _MAX_THREADS) if end - begin > _LEAST_SHARED_BYTES else 1
            read.layers.copy(read.from_ids[blocks], read.to_ids[blocks], begin, end, 0, 0, threads)
            is_good = _native.load_word(self._memory.pid, lease) == generation
        except OSError as error:
            leg.fail(Ending.LOST, f"could not be read: {error.strerror}")
            return end - begin
        if is_good:
            read.at += end - begin
            leg.count(end - begin, read.at == read.size)
        else:
            leg.fail(Ending.EXPIRED, "ended its lease before the blocks had been read")
        return end - begin


class BoxReader(Reader):
    """Asks the sender to fill each free box, and empties it into our pages when it comes."""

    def __init__(self, plan: Plan, busy: set[Reader], channel: Channel, unpack: Callable[..., None]) -> None:
        super().__init__(plan, busy)
        self.name, self._channel, self._unpack = channel.name, channel, unpack
        self._free = list(range(NUM_BOXES))
        self._asked: dict[int, tuple[Read, slice, int, int]] = {}

    def on_data(self, words: list[int]) -> None:
        _, key, box, num_bytes = words
        if box not in self._asked or self._asked[box][0].leg.side.key != key:
            raise ProtocolError("bytes that were not asked for")
        read, blocks, begin, end = self._asked[box]
        if num_bytes not in (0, end - begin):
            raise ProtocolError(f"{num_bytes} bytes where {end - begin} were asked for")
        if not read.leg.side.has_ended():
            if num_bytes:
                self._unpack(read.layers, read.to_ids[blocks], begin, end, box)
                read.num_missing -= num_bytes
                read.leg.count(num_bytes, not read.num_missing)
            else:
                read.leg.fail(Ending.EXPIRED, "ended its lease before the blocks had been read")
        del self._asked[box]
        self._free.append(box)

    def _take(self, read: Read, most_bytes: int) -> int:
        if not self._free:
            return 0
        # Even a short read goes in a few parts, so that packing, sending and unpacking overlap.
        part_bytes = min(self._channel.part_bytes, align(read.size // 2 + 1, _LEAST_PART_BYTES))
        box, (blocks, begin, end) = self._free.pop(), read.next_part(part_bytes)
        self._asked[box] = read, blocks, begin, end
        self._channel.send(encode([FETCH, read.leg.side.key, box, *read.terms, begin, end, *read.positions[blocks]]))
        read.at += end - begin
        return 1  # asking takes no time, whatever the size
