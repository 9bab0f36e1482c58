"""The work of an exchange, a turn at a time: hear the peers, copy some blocks, and keep the deadlines."""

import time

import torch

from deep_ep_py.kernels.pages import PageKernels
from deep_ep_py.kv.cache import KVCache
from deep_ep_py.kv.directory import Directory
from deep_ep_py.kv.ledger import Ledger
from deep_ep_py.kv.messages import AS_TOLD, DATA, DONE, END, FETCH, READY, WANT, Ending, ProtocolError, decode, encode
from deep_ep_py.kv.peers import Home, Peer
from deep_ep_py.kv.progress import Progress
from deep_ep_py.kv.readers import Reader
from deep_ep_py.kv.receiving import Receiving
from deep_ep_py.kv.regions import CacheLayout
from deep_ep_py.kv.sending import Leases, Sending
from deep_ep_py.links.channel import Channel
from deep_ep_py.links.exports import export
from deep_ep_py.options import Options
from deep_ep_py.trace import Recorder

# What a turn copies from a peer, and so how long another call may wait for the lock: about a millisecond.
_TURN_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}
_BRIEF_BYTES = 1 << 20
_OPENERS = {"offer": WANT, "reserve": READY}
_MAX_EARLY = 1 << 16
_LIVELY_SECS = 5e-3  # NIXL only advances while it is polled, so it is polled eagerly for this long after a message
_SHORT_NAP_SECS, _NIXL_IDLE_SECS, _LONG_NAP_SECS = 200e-6, 5e-3, 1.0


class Engine:
    def __init__(
        self,
        cache: KVCache,
        layout: CacheLayout,
        storages: list[torch.UntypedStorage],
        options: Options,
        max_transfers: int,
        recorder: Recorder | None,
    ) -> None:
        self._storages, self._timeout_secs = storages, options.timeout_secs
        self._busy: set[Reader] = set()
        self._turn_bytes = _TURN_BYTES[cache.device.type]
        addresses = [storage.data_ptr() for storage in storages]
        home = Home(layout, addresses, PageKernels(cache.device, options.kernels), self._busy)
        self.progress, self.leases = Progress(), Leases(max_transfers)
        self.ledger = Ledger(cache, self.progress, recorder, remembers=layout.num_ranks > 1)
        self.directory = Directory(home, export(storages, self.leases.words), self.progress, options.timeout_secs)
        # A ticket from one rank of a job can get around before another rank has made its own.
        self.early: dict[int, list[tuple[float, Peer, list[int]]]] = {}
        self._heard_at = 0.0

    def begin(self) -> None:
        if self.ledger.cache.is_cuda:  # a new thread starts on GPU 0, and UCX uses whichever context is current
            torch.cuda.set_device(self.ledger.cache.device)

    def turn(self, is_brief: bool) -> bool:
        has_worked = False
        for post in self.directory.posts.values():
            for channel, message in post.poll():
                has_worked = True
                self._hear(channel, message)
        if self.leases.unsettled:
            for transfer in list(self.leases.unsettled):
                transfer.settle()
        if self._busy:
            for reader in list(self._busy):
                has_worked |= reader.advance(_BRIEF_BYTES if is_brief else self._turn_bytes)
            if self._busy:
                self.progress.wake_by(0.0)
        now = time.monotonic()
        if has_worked:
            self._heard_at = now
        if now >= self.ledger.next_deadline:
            self.ledger.expire(now)
        while self.early and now > next(iter(self.early.values()))[0][0]:
            for _, peer, words in self.early.pop(next(iter(self.early))):
                self._refuse(peer, words)
        return has_worked

    def nap_secs(self) -> float:
        now = time.monotonic()
        secs = _SHORT_NAP_SECS if self._busy or self.leases.unsettled else _LONG_NAP_SECS
        if "nixl" in self.directory.posts:
            if now < self._heard_at + _LIVELY_SECS and self.ledger.pending:
                return 0.0
            secs = min(secs, _SHORT_NAP_SECS if self.ledger.pending else _NIXL_IDLE_SECS)
        return max(0.0, min(secs, self.ledger.next_deadline - now))

    def shut_down(self, error: BaseException | None) -> None:
        for transfer in list(self.ledger.pending.values()):
            if error is None:
                transfer.fail(Ending.CANCELLED, "the exchange was closed")
            else:
                transfer.fail(Ending.FAULT, f"the exchange closed after {type(error).__name__}: {error}")
        self.directory.close()
        self.early.clear()
        if self.ledger.recorder is not None:
            self.ledger.recorder.close()

    def catch_up(self, key: int) -> None:
        """Hears what came for a ticket before this rank had made it."""
        for _, peer, words in self.early.pop(key, ()):
            if peer.channel in self.directory.peers:
                self._hear(peer.channel, encode(words))

    def _hear(self, channel: Channel, message: bytes | None) -> None:
        peer = self.directory.peers.get(channel)
        if message is None:
            self.directory.drop(channel, "has died or left")
        elif peer is None:
            self.directory.on_greeting(channel, message)
        else:
            try:
                self._act(peer, decode(message))
            except (ValueError, TypeError, KeyError, IndexError) as error:
                self.directory.drop(channel, f"sent what the protocol does not allow ({error})", Ending.FAULT)

    def _act(self, peer: Peer, words: list[int]) -> None:
        kind, transfer = words[0], self.ledger.pending.get(words[1])
        if kind == DATA:
            return peer.reader().on_data(words)
        if transfer is None:
            return self._keep_or_refuse(peer, words)
        if transfer not in peer.transfers:  # so this must be its first word about a ticket of ours
            opener = _OPENERS.get(transfer.op)
            if opener is None or kind not in (opener, END) or not transfer.admits(peer):
                return self._refuse(peer, words)

        if kind == READY and isinstance(transfer, Receiving):
            transfer.on_ready(peer, words)
        elif kind == DONE and isinstance(transfer, Sending):
            transfer.on_done(peer, words)
        elif kind == WANT and isinstance(transfer, Sending):
            transfer.on_want(peer, words)
        elif kind == FETCH and isinstance(transfer, Sending):
            transfer.on_fetch(peer, words)
        elif kind == END:
            transfer.fail(Ending(words[2]), f"{peer} {AS_TOLD[Ending(words[2])]}", peer)
        else:
            raise ProtocolError(f"a message of kind {kind} about a {transfer.op}")

    def _keep_or_refuse(self, peer: Peer, words: list[int]) -> None:
        kind, key, ended = words[0], words[1], self.ledger.ended
        if ended is None or key in ended or kind not in (WANT, READY, END) or len(self.early) >= _MAX_EARLY:
            return self._refuse(peer, words)
        kept = self.early.setdefault(key, [])
        deadline = kept[0][0] if kept else time.monotonic() + self._timeout_secs
        twins = [each for each in kept if each[1] is peer and each[2][0] == kind]  # a READY for each layer
        if all(each[2][3:4] < words[3:4] for each in twins):
            kept[:] = [each for each in kept if each not in twins]
            kept.append((deadline, peer, words))

    def _refuse(self, peer: Peer, words: list[int]) -> None:
        """An END or a DONE gets no answer, as the transfer is over for whoever sent it."""
        if peer.channel not in self.directory.peers:
            return
        if words[0] in (WANT, READY):
            peer.send(encode([END, words[1], Ending.UNKNOWN]))
        elif words[0] == FETCH:
            peer.send(encode([DATA, words[1], words[2], 0]))
        elif words[0] not in (DONE, END):
            raise ProtocolError(f"a message of kind {words[0]}")
