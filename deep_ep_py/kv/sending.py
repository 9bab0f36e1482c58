"""The side that has the blocks. It lends them out under a lease, and packs them for peers that cannot read them."""

import itertools
import secrets

import torch

from deep_ep_py import _native
from deep_ep_py.kv.cache import NO_BLOCK
from deep_ep_py.kv.ledger import Ledger, Side, Terms
from deep_ep_py.kv.messages import DATA, READY, Ending, ProtocolError, encode
from deep_ep_py.kv.peers import Peer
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
        self.unsettled: set[Sending] = set()
        """The transfers with layers that a GPU is still computing."""

    def begin(self) -> tuple[int, int]:
        lease, generation = self._free.pop(), next(self._generations)
        _native.store_word(self._address + 8 * lease, generation)
        return lease, generation

    def end(self, lease: int) -> None:
        _native.store_word(self._address + 8 * lease, 0)
        self._free.append(lease)


class Sending(Side):
    direction = "sent"

    def __init__(self, ledger: Ledger, terms: Terms, leases: Leases, is_layerwise: bool) -> None:
        Side.__init__(self, ledger, terms)
        self._leases, self._lease = leases, leases.begin()
        self._num_layers = 0  # that can be read
        self._events: list[tuple[torch.cuda.Event, int]] = []  # and the layers that can be read after each
        if not is_layerwise:
            self.promise(ledger.cache.num_layers, self.event)

    def promise(self, num_layers: int, event: torch.cuda.Event | None) -> None:
        if event is not None:
            self._events.append((event, num_layers))
            self._leases.unsettled.add(self)
            self.ledger.progress.wake_by(0.0)
        elif num_layers > self._num_layers:
            self._num_layers = num_layers
            for peer in self.peers:
                self._send_ready(peer)

    def settle(self) -> None:
        num_layers = 0
        while self._events and self._events[0][0].query():
            num_layers = max(num_layers, self._events.pop(0)[1])
        self.promise(num_layers, None)
        if not self._events:
            self._leases.unsettled.discard(self)

    def join(self, peer: Peer) -> None:
        self._send_ready(peer)  # even with no layer done, as a receiver that knows its sender notices its death
        self.peers[peer] = None
        peer.transfers.add(self)

    def on_want(self, peer: Peer, words: list[int]) -> None:
        self.join(peer)
        self.advance_deadline()
        if words[2] != self.num_tokens:
            self.fail(Ending.MISMATCH, f"{peer} asked for {words[2]} tokens")

    def on_fetch(self, peer: Peer, words: list[int]) -> None:
        """The lease cannot end while this runs, so what it packs needs no check afterwards."""
        box, group, first_layer, stop_layer, begin, end, *positions = words[2:]
        if not (
            0 <= box < NUM_BOXES and 0 <= group < len(self.ids) and 0 <= first_layer < stop_layer <= self._num_layers
        ):
            raise ProtocolError("a request for a box, a group or layers that were not offered")
        offered, layers = self.ids[group], peer.packing().slice(group, first_layer, stop_layer)
        if not positions or min(positions) < 0 or max(positions) >= len(offered) or layers is None:
            raise ProtocolError("a request for blocks that were not offered")
        ids = [offered[position] for position in positions]
        if NO_BLOCK in ids or not 0 <= begin < end <= min(begin + BOX_BYTES, len(ids) * layers.block_bytes):
            raise ProtocolError("a request for bytes that were not offered")
        peer.pack(layers, ids, begin, end, box)
        peer.channel.send(encode([DATA, self.key, box, end - begin]), box, end - begin)
        self.advance_deadline()

    def on_done(self, peer: Peer, words: list[int]) -> None:
        _, _, num_blocks, num_bytes = words
        is_whole = self._num_layers == self.ledger.cache.num_layers
        if not (is_whole and 0 <= num_blocks <= sum(map(len, self.ids)) and 0 <= num_bytes < 1 << 48):
            raise ProtocolError("a receipt for more than was offered")
        self.num_blocks = max(self.num_blocks, num_blocks)
        self.num_bytes += num_bytes
        self.part_with(peer)

    def _send_ready(self, peer: Peer) -> None:
        words = [READY, self.key, self.num_tokens, self._num_layers, *self._lease]
        for ids in self.ids:
            words += ids
        peer.send(encode(words))

    def _release(self, state: str) -> None:
        self._leases.end(self._lease[0])
        self._leases.unsettled.discard(self)
