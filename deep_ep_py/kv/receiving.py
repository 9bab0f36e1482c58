"""The side that wants the blocks. It does all the writing to its own pages."""

from typing import Any

from deep_ep_py.kv.cache import NO_BLOCK, Blocks
from deep_ep_py.kv.ledger import FINISHED, Ledger, Side, Terms
from deep_ep_py.kv.messages import DONE, WANT, Ending, ProtocolError, encode
from deep_ep_py.kv.peers import Peer
from deep_ep_py.kv.readers import Read


class Receiving(Side):
    direction = "received"

    def __init__(self, ledger: Ledger, terms: Terms, blocks: Blocks | None) -> None:
        Side.__init__(self, ledger, terms)
        self.skipped: dict[int, set[int]] = {}  # by group: our blocks for which the sender has the null block
        self._blocks = blocks

    def join(self, peer: Peer) -> None:
        if self.op == "pull":
            peer.send(encode([WANT, self.key, self.num_tokens]))
        self.peers[peer] = Leg(self, peer)
        peer.transfers.add(self)

    def on_ready(self, peer: Peer, words: list[int]) -> None:
        if peer not in self.peers:
            self.join(peer)
        leg = self.peers[peer]
        num_tokens, num_layers, lease, generation = words[2:6]
        if num_tokens != self.num_tokens:
            return self.fail(Ending.MISMATCH, f"{peer} has {num_tokens} tokens for it")
        if not 0 <= num_layers <= peer.layout.num_layers:
            raise ProtocolError(f"word of {num_layers} layers")
        reader = peer.reader()
        if not leg.moves:
            leg.lease = reader.check_lease(lease), generation
            leg.moves = self._pair(peer, words)
        if num_layers > leg.num_layers:
            for group, (positions, from_ids, to_ids) in enumerate(leg.moves):
                if to_ids and (layers := reader.plan.slice(group, leg.num_layers, num_layers)):
                    reader.add(Read(leg, (group, leg.num_layers, num_layers), layers, positions, from_ids, to_ids))
                    leg.num_reads += 1
            leg.num_layers = num_layers
        leg.count(0, False)

    def _pair(self, peer: Peer, words: list[int]) -> list[tuple[Any, list[int], list[int]]]:
        """For each group, the positions that move, the sender's ids there, and ours."""
        moves: list[tuple[Any, list[int], list[int]]] = []
        at, num_blocks = 6, 0
        for group, ours in enumerate(self.ids):
            theirs = words[at : (at := at + len(ours))]
            lowest = min(theirs) if theirs else 0
            if lowest < NO_BLOCK or (theirs and max(theirs) >= peer.num_blocks[group]):
                raise ProtocolError("an offer of a block that its cache does not have")
            positions: Any = range(len(theirs))
            if lowest == NO_BLOCK or NO_BLOCK in ours:
                wanted = [position for position in positions if ours[position] != NO_BLOCK]
                skipped = {ours[position] for position in wanted if theirs[position] == NO_BLOCK}
                self.skipped.setdefault(group, set()).update(skipped)
                positions = [position for position in wanted if theirs[position] != NO_BLOCK]
                theirs, ours = ([ids[position] for position in positions] for ids in (theirs, ours))
            moves.append((positions, theirs, ours))
            num_blocks += len(ours)
        if at != len(words):
            raise ProtocolError(f"an offer of {len(words) - 6} blocks where {at - 6} belong")
        self.num_blocks = num_blocks
        return moves

    def _release(self, state: str) -> None:
        if state is FINISHED and self._blocks is not None:
            filled = {block for ids in self.ids for block in ids}.difference(*self.skipped.values())
            keyed = self._blocks.keyed_pages(self.num_tokens)
            self.ledger.cache.pool.publish((key, page) for key, page in keyed if page in filled)


class Leg:
    """What one of the sender's ranks gives to a transfer."""

    def __init__(self, side: Receiving, peer: Peer) -> None:
        self.side, self._peer = side, peer
        self.lease = 0, 0
        self.moves: list[tuple[Any, list[int], list[int]]] = []
        self.num_layers = self.num_reads = self._num_bytes = 0

    def count(self, num_bytes: int, ends_read: bool) -> None:
        """That much more is in place, and is known to be good."""
        side, peer = self.side, self._peer
        self._num_bytes += num_bytes
        side.num_bytes += num_bytes
        self.num_reads -= ends_read
        if self.num_reads or self.num_layers < peer.layout.num_layers:
            return side.advance_deadline()
        peer.send(encode([DONE, side.key, side.num_blocks, self._num_bytes]))
        side.part_with(peer)

    def fail(self, ending: Ending, why: str) -> None:
        self.side.fail(ending, f"{self._peer} {why}")
