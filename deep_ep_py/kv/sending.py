"""The side that has the blocks. It lends them out under a lease, and packs them for peers that cannot read them."""

import collections
import itertools
import secrets
from collections.abc import Sequence
from typing import Any

import torch

from deep_ep_py import _native
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.kv.cache import NO_BLOCK
from deep_ep_py.kv.messages import DATA, READY, Ending, ProtocolError, encode
from deep_ep_py.kv.peers import Peer
from deep_ep_py.kv.transfer import PENDING, Ledger, Transfer, stream_event
from deep_ep_py.links.channel import BOX_BYTES, NUM_BOXES
from deep_ep_py.links.segment import new_segment


class Leases:
    """A word for each lease, which readers on this host can see. It holds the lease's generation until the lease ends.

    Pages are only given out again after that. So a reader that finds the generation there after its read has read
    the bytes that it was offered.
    """

    def __init__(self, count: int) -> None:
        self.words = new_segment(8 * count)
        self._address, self._free = self.words.data_ptr(), list(range(count))
        self._generations = itertools.count(1 + secrets.randbits(61))  # no other process's memory looks like it
        self.unsettled: set[Outgoing] = set()
        """The transfers with layers that a GPU is still computing."""

    def begin(self) -> tuple[int, int]:
        lease, generation = self._free.pop(), next(self._generations)
        _native.store_word(self._address + 8 * lease, generation)
        return lease, generation

    def end(self, lease: int) -> None:
        _native.store_word(self._address + 8 * lease, 0)
        self._free.append(lease)


class Outgoing(Transfer):
    """What `offer` and `push` return."""

    _bytes_counter = "bytes_sent"
    _num_layers = 0  # that can be read
    _num_promised = 0  # that the caller has reported

    def __init__(self, leases: Leases, ledger: Ledger, *terms: Any) -> None:
        super().__init__(ledger, *terms)
        self._leases, self._lease = leases, leases.begin()
        self._events: collections.deque[tuple[torch.cuda.Event, int]] | None = None

    def layer_done(self, layer: int) -> None:
        """With `layerwise`, says that the model's layers up to this one are in the cache; on a GPU, in stream order.

        It does nothing once the transfer has ended, so prefill need not check.
        """
        layer = check_int("layer", layer, 0, self._ledger.cache.num_layers - 1)
        with self._ledger.progress.lock:
            if self.state is PENDING and layer >= self._num_promised:
                self._advance_deadline()
                self._promise(layer + 1)

    def _promise(self, num_layers: int) -> None:
        self._num_promised = num_layers
        if (event := stream_event(self._ledger.cache.device)) is None:
            return self._announce(num_layers)
        self._events = self._events or collections.deque()
        self._events.append((event, num_layers))
        self._leases.unsettled.add(self)
        self._ledger.progress.wake_by(0.0)

    def _settle(self) -> None:
        num_layers = 0
        while self._events and self._events[0][0].query():
            num_layers = self._events.popleft()[1]
        if num_layers:
            self._announce(num_layers)
        if not self._events:
            self._leases.unsettled.discard(self)

    def _announce(self, num_layers: int) -> None:
        self._num_layers = num_layers
        for peer in self._peers:
            self._send_ready(peer)

    def _send_ready(self, peer: Peer) -> None:
        words = [READY, self._key, self.num_tokens, self._num_layers, *self._lease]
        for ids in self._ids:
            words += ids
        peer.send(encode(words))

    def _start(self, job: str | None, peers: Sequence[Peer], is_held_back: bool) -> None:
        super()._start(job, peers, is_held_back)
        if self.state is PENDING and not is_held_back:
            self._promise(self._ledger.cache.num_layers)
        elif self.state is PENDING:
            self._announce(0)  # a receiver that knows its sender notices that sender's death

    def _on_want(self, peer: Peer, words: list[int]) -> None:
        self._join(peer)
        if words[2] != self.num_tokens:
            return self._fail(Ending.MISMATCH, f"{peer} asked for {words[2]} tokens")
        self._advance_deadline()
        self._send_ready(peer)

    def _on_fetch(self, peer: Peer, words: list[int]) -> None:
        """The lease cannot end while this runs, so what it packs needs no check afterwards."""
        box, group, first_layer, stop_layer, begin, end, *positions = words[2:]
        if not (
            0 <= box < NUM_BOXES and 0 <= group < len(self._ids) and 0 <= first_layer < stop_layer <= self._num_layers
        ):
            raise ProtocolError("a request for a box, a group or layers that were not offered")
        offered, layers = self._ids[group], peer.packing().slice(group, first_layer, stop_layer)
        if not positions or min(positions) < 0 or max(positions) >= len(offered) or layers is None:
            raise ProtocolError("a request for blocks that were not offered")
        ids = [offered[position] for position in positions]
        if NO_BLOCK in ids or not 0 <= begin < end <= min(begin + BOX_BYTES, len(ids) * layers.block_bytes):
            raise ProtocolError("a request for bytes that were not offered")
        peer.pack(layers, ids, begin, end, box)
        peer.channel.send(encode([DATA, self._key, box, end - begin]), box, end - begin)
        self._advance_deadline()

    def _on_done(self, peer: Peer, words: list[int]) -> None:
        _, _, num_blocks, num_bytes = words
        is_whole = self._num_layers == self._ledger.cache.num_layers
        if not (is_whole and 0 <= num_blocks <= sum(map(len, self._ids)) and 0 <= num_bytes < 1 << 48):
            raise ProtocolError("a receipt for more than was offered")
        self.num_blocks = max(self.num_blocks, num_blocks)
        self.num_bytes += num_bytes
        self._part_with(peer)

    def _release(self, state: str) -> None:
        self._leases.end(self._lease[0])
        self._leases.unsettled.discard(self)
