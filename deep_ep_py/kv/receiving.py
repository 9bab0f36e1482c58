"""The side that wants the blocks. It does all the writing to its own pages."""

from collections.abc import Sequence
from typing import Any

from deep_ep_py.kv.cache import NO_BLOCK, Blocks
from deep_ep_py.kv.messages import DONE, WANT, Ending, ProtocolError, encode
from deep_ep_py.kv.peers import Peer
from deep_ep_py.kv.readers import Read
from deep_ep_py.kv.transfer import DONE as IS_DONE
from deep_ep_py.kv.transfer import PENDING, Ledger, Transfer, stream_event


class Incoming(Transfer):
    """What `reserve` and `pull` return."""

    _bytes_counter = "bytes_received"

    def __init__(self, blocks: Blocks | None, ledger: Ledger, *terms: Any) -> None:
        super().__init__(ledger, *terms)
        self.skipped_blocks: list[list[int]] = [[] for _ in self._ids]
        """For each group, the blocks that were left as they were, because the sender had the null block there."""
        self._blocks = blocks
        self._event = stream_event(ledger.cache.device)  # the pages' last user may still be queued

    def _start(self, job: str | None, peers: Sequence[Peer], is_held_back: bool) -> None:
        super()._start(job, peers, is_held_back)
        for peer in peers:
            peer.send(encode([WANT, self._key, self.num_tokens]))

    def _join(self, peer: Peer) -> None:
        self._peers[peer] = Leg(self, peer)
        peer.transfers.add(self)

    def _on_ready(self, peer: Peer, words: list[int]) -> None:
        if peer not in self._peers:
            self._join(peer)
        leg = self._peers[peer]
        num_tokens, num_layers, lease, generation = words[2:6]
        if num_tokens != self.num_tokens:
            return self._fail(Ending.MISMATCH, f"{peer} has {num_tokens} tokens for it")
        if not 0 <= num_layers <= peer.layout.num_layers:
            raise ProtocolError(f"word of {num_layers} layers")
        reader = peer.reader()
        if not leg.moves:
            leg.lease = reader.check_lease(lease), generation
            leg.moves = self._pair(peer, words)
        self._advance_deadline()
        if num_layers > leg.num_layers:
            for group, (positions, from_ids, to_ids) in enumerate(leg.moves):
                if to_ids and (layers := reader.plan.slice(group, leg.num_layers, num_layers)):
                    reader.add(Read(leg, (group, leg.num_layers, num_layers), layers, positions, from_ids, to_ids))
                    leg.num_reads += 1
            leg.num_layers = num_layers
            leg.finish_if_read()

    def _pair(self, peer: Peer, words: list[int]) -> list[tuple[Any, list[int], list[int]]]:
        """For each group, the positions that move, the sender's ids there, and ours."""
        moves: list[tuple[Any, list[int], list[int]]] = []
        at, num_blocks = 6, 0
        for group, ours in enumerate(self._ids):
            theirs = words[at : (at := at + len(ours))]
            lowest = min(theirs) if theirs else 0
            if lowest < NO_BLOCK or (theirs and max(theirs) >= peer.num_blocks[group]):
                raise ProtocolError("an offer of a block that its cache does not have")
            positions: Any = range(len(theirs))
            if lowest == NO_BLOCK or NO_BLOCK in ours:
                wanted = [position for position in positions if ours[position] != NO_BLOCK]
                skipped = {ours[position] for position in wanted if theirs[position] == NO_BLOCK}
                self.skipped_blocks[group] = sorted({*self.skipped_blocks[group], *skipped})
                positions = [position for position in wanted if theirs[position] != NO_BLOCK]
                theirs, ours = ([ids[position] for position in positions] for ids in (theirs, ours))
            moves.append((positions, theirs, ours))
            num_blocks += len(ours)
        if at != len(words):
            raise ProtocolError(f"an offer of {len(words) - 6} blocks where {at - 6} belong")
        self.num_blocks = num_blocks
        return moves

    def _release(self, state: str) -> None:
        if state is not IS_DONE:
            self.num_blocks = 0
        elif self._blocks is not None:
            filled = {block for ids in self._ids for block in ids}.difference(*self.skipped_blocks)
            keyed = self._blocks.keyed_pages(self.num_tokens)
            self._ledger.cache.pool.publish((key, page) for key, page in keyed if page in filled)


class Leg:
    """What one of the sender's ranks gives to a transfer."""

    lease = 0, 0
    num_layers = num_reads = num_bytes = 0

    def __init__(self, transfer: Incoming, peer: Peer) -> None:
        self._transfer, self._peer, self.key = transfer, peer, transfer._key
        self.moves: list[tuple[Any, list[int], list[int]]] = []

    def is_over(self) -> bool:
        return self._transfer.state is not PENDING

    def may_write(self) -> bool:
        event = self._transfer._event
        return event is None or event.query()

    def count(self, num_bytes: int, ends_read: bool) -> None:
        """That much more is in place, and is known to be good."""
        self.num_bytes += num_bytes
        self._transfer.num_bytes += num_bytes
        self.num_reads -= ends_read
        if not self.finish_if_read():
            self._transfer._advance_deadline()

    def finish_if_read(self) -> bool:
        if self.num_reads or self.num_layers < self._peer.layout.num_layers:
            return False
        self._peer.send(encode([DONE, self.key, self._transfer.num_blocks, self.num_bytes]))
        self._transfer._part_with(self._peer)
        return True

    def fail(self, ending: Ending, why: str) -> None:
        self._transfer._fail(ending, f"{self._peer} {why}")
