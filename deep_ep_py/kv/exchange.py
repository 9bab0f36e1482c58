"""The face of the KV exchange."""

import hashlib
import random
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch.distributed as dist

from deep_ep_py import extras
from deep_ep_py.errors import ExchangeTimeoutError
from deep_ep_py.exchange.checks import check_int
from deep_ep_py.exchange.session import settle_options
from deep_ep_py.kv.address import OFFER, RESERVATION, Address, read_address, read_ticket, write_ticket
from deep_ep_py.kv.cache import NO_BLOCK, Blocks, KVCache, Tables
from deep_ep_py.kv.engine import Engine
from deep_ep_py.kv.groups import MAX_TOKENS
from deep_ep_py.kv.ledger import Side, stream_event
from deep_ep_py.kv.messages import END, Ending, encode
from deep_ep_py.kv.peers import Peer
from deep_ep_py.kv.pool import check_secs
from deep_ep_py.kv.receiving import Receiving
from deep_ep_py.kv.regions import CacheLayout, describe
from deep_ep_py.kv.sending import Sending
from deep_ep_py.kv.transfer import Incoming, Outgoing
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.options import Options
from deep_ep_py.trace import open_recorder, span

_KEY_BITS = 60


class KVExchange:
    """Moves requests' blocks between `cache` and the caches of other jobs. Any thread may call it.

        pull:  sent = prefill.offer(blocks);    got = decode.pull(sent.ticket, blocks)
        push:  got = decode.reserve(blocks);    sent = prefill.push(got.ticket, blocks)

    `tp_group` has the ranks that split each request's heads. They build the exchange together, share one address, and
    each make every call. Without it, this rank is a job of its own.

    It reaches the processes of this host. With `network`, other hosts can connect too, through NIXL. With
    `shared_group`, so can that group's ranks, through torch.distributed. `link` forces "nixl" or "torch".

    `timeout` is how long a transfer may go without progress, which makes it the length of a lease. A call that would
    begin more than `max_transfers` waits for one to end. `options` defaults to `Options.load()`.
    """

    def __init__(
        self,
        cache: KVCache,
        *,
        tp_group: dist.ProcessGroup | None = None,
        network: bool = False,
        shared_group: dist.ProcessGroup | None = None,
        timeout: float | None = None,
        link: str | None = None,
        max_transfers: int = 4096,
        options: Options | None = None,
    ) -> None:
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache is a {type(cache).__name__}, but must be a deep_ep_py.kv.KVCache.")
        for name, group in (("tp_group", tp_group), ("shared_group", shared_group)):
            if not isinstance(group, dist.ProcessGroup | None):
                raise TypeError(
                    f"{name} is {group!r}, but must be a torch.distributed.ProcessGroup that has this rank."
                )
        self.cache, self._options = cache, settle_options(options, timeout, link)
        self._link = self._options.link if self._options.link in ("nixl", "torch") else "auto"
        self._timeout_secs = self._options.timeout_secs
        self._max_transfers = check_int("max_transfers", max_transfers, 1, 1 << 20)
        if self._link == "torch" and shared_group is None:
            shared_group = dist.group.WORLD
            if shared_group is None:
                raise ValueError("link is 'torch', which needs a shared_group that has both sides.")
        has_nixl = self._link == "nixl" or (network and (shared_group is None or extras.is_installed("nixl")))
        self._new_key, self._connecting = random.Random(secrets.randbits(128)).getrandbits, threading.Lock()

        bootstrap = None if tp_group is None else Bootstrap(tp_group, None, self._timeout_secs)
        self.rank, self.num_ranks = (bootstrap.rank, bootstrap.num_ranks) if bootstrap else (0, 1)
        names = [secrets.token_hex(8), secrets.token_hex(16)]
        self.job, secret = map(str, bootstrap.gather(names)[0] if bootstrap else names)
        if bootstrap is None:
            contacts = [self._start(secret, has_nixl, shared_group)]
        else:
            contacts = bootstrap.gather(bootstrap.together(lambda: self._start(secret, has_nixl, shared_group)))
        self.address = str(Address(self.job, secret, contacts))
        """What another job passes to `connect`. Whoever has it can read this cache."""

    def connect(self, address: str, timeout: float | None = None) -> None:
        """Meets another job, and compares the two caches. Either side may call it, and again does no harm."""
        found = read_address(address)
        if found.job == self.job:
            raise ValueError("The address is this exchange's own. Pass the other job's.")
        with span("kv_connect"), self._connecting:
            self._directory.connect(found, self._link, self._secs(timeout))

    def disconnect(self, address: str) -> None:
        """Cancels the transfers with that job, and lets go of its memory."""
        job = read_address(address).job
        with self._progress.lock:
            for peer in [peer for peer in self._directory.peers.values() if peer.job == job]:
                self._directory.drop(peer.channel, "was disconnected", Ending.CANCELLED)

    def offer(
        self,
        blocks: Blocks | Tables,
        num_tokens: int | None = None,
        *,
        request: str | None = None,
        layerwise: bool = False,
        timeout: float | None = None,
    ) -> Outgoing:
        """Lends out the blocks that hold the first `num_tokens`, to the first job that pulls the result's `ticket`.

        `blocks` is from `cache.allocate`, or is a block table for each group. With `layerwise`, a layer only moves
        after `layer_done`. Tensor-parallel ranks pass the same `request`, a name that no other transfer has had.
        """
        with span("kv_offer"):
            num_tokens = self._count(blocks, num_tokens)
            ids = self._select(blocks, num_tokens)
            key = self._key_of(request)
            side = self._begin("offer", None, key, num_tokens, ids, timeout, Sending, self._leases, layerwise)
            return Outgoing(side, write_ticket(OFFER, self.job, key, num_tokens))

    def pull(
        self, ticket: str, blocks: Blocks | Tables, *, held_tokens: int = 0, timeout: float | None = None
    ) -> Incoming:
        """Reads an offer into `blocks`, but for those that `allocate` found, or that the first `held_tokens` fill."""
        with span("kv_pull"):
            ticket, job, key, num_tokens = read_ticket(ticket, OFFER)
            ids, own = self._select_missing(blocks, num_tokens, held_tokens)
            return Incoming(self._begin("pull", job, key, num_tokens, ids, timeout, Receiving, own), ticket)

    def reserve(
        self,
        blocks: Blocks | Tables,
        num_tokens: int | None = None,
        *,
        request: str | None = None,
        held_tokens: int = 0,
        timeout: float | None = None,
    ) -> Incoming:
        """Sets `blocks` aside for the first job that pushes to the result's `ticket`. See `offer` and `pull`."""
        with span("kv_reserve"):
            num_tokens = self._count(blocks, num_tokens)
            ids, own = self._select_missing(blocks, num_tokens, held_tokens)
            key = self._key_of(request)
            side = self._begin("reserve", None, key, num_tokens, ids, timeout, Receiving, own)
            return Incoming(side, write_ticket(RESERVATION, self.job, key, num_tokens))

    def push(
        self, ticket: str, blocks: Blocks | Tables, *, layerwise: bool = False, timeout: float | None = None
    ) -> Outgoing:
        """Fills a reservation with those of `blocks` that its side lacks. See `offer`."""
        with span("kv_push"):
            ticket, job, key, num_tokens = read_ticket(ticket, RESERVATION)
            ids = self._select(blocks, num_tokens)
            side = self._begin("push", job, key, num_tokens, ids, timeout, Sending, self._leases, layerwise)
            return Outgoing(side, ticket)

    def decline(self, ticket: str) -> None:
        """Cancels the other side's offer or reservation, for a request that was aborted before its pull or push."""
        _, job, key, _ = read_ticket(ticket, None)
        with self._progress.lock:
            if (transfer := self._ledger.pending.get(key)) is not None:
                return transfer.fail(Ending.CANCELLED, "decline() was called")
            for peer in self._partners(job):
                peer.send(encode([END, key, Ending.CANCELLED]))

    def stats(self) -> dict[str, Any]:
        """The transfers in each state, the bytes of those that have ended, and the link to each (job, rank)."""
        with self._progress.lock:
            links = {(peer.job, peer.layout.rank): peer.link for peer in self._directory.peers.values()}
            moved = {f"bytes_{direction}": count for direction, count in self._ledger.bytes_moved.items()}
            return {"pending": len(self._ledger.pending), **self._ledger.counts, **moved, "links": links}

    def close(self) -> None:
        """Cancels the transfers that are pending, and leaves. It also happens when the last reference goes."""
        self._progress.close(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, secret: str, has_nixl: bool, shared_group: dist.ProcessGroup | None) -> dict[str, str]:
        layout, storages = describe(self.cache.groups, self.rank, self.num_ranks)
        place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if recorder := open_recorder(self._options, *place):
            recorder.declare("kv_cache", job=self.job, **_outline(self.cache, layout))
        engine = self._engine = Engine(self.cache, layout, storages, self._options, self._max_transfers, recorder)
        self._progress, self._ledger = engine.progress, engine.ledger
        self._leases, self._directory = engine.leases, engine.directory
        self._directory.job, self._directory.secret = self.job, secret
        self._progress.start(engine, self._directory.sockets.fileno())
        weakref.finalize(self, self._progress.close, False).atexit = False
        if has_nixl:
            self._directory.open_nixl()
        if shared_group is not None:
            self._directory.open_gloo(shared_group)
        return self._directory.contacts()

    def _begin(
        self,
        op: str,
        job: str | None,
        key: int,
        num_tokens: int,
        ids: list[list[int]],
        timeout: float | None,
        make: Callable[..., Side],
        *more: Any,
    ) -> Side:
        """`job` is None for a ticket of our own."""
        ledger, progress, secs = self._ledger, self._progress, self._secs(timeout)
        terms = op, key, num_tokens, ids, secs, stream_event(self.cache)
        while True:
            with progress.lock:
                progress.check_open()
                peers = () if job is None else self._partners(job)
                if key in ledger.pending or (ledger.ended and key in ledger.ended):
                    what = "request's name" if job is None else "ticket"
                    raise ValueError(f"The {what} has been used here already. Each attempt needs one of its own.")
                if len(ledger.pending) < self._max_transfers:
                    side = make(ledger, terms, *more)
                    if job is not None:
                        side.call(job, peers)
                    if self._engine.early:
                        self._engine.catch_up(key)
                    return side
            if not progress.wait(lambda: len(ledger.pending) < self._max_transfers, secs):
                raise ExchangeTimeoutError(f"{op}: max_transfers is {self._max_transfers}, and none ended in {secs} s.")

    def _partners(self, job: str) -> list[Peer]:
        """Empty if the job has gone."""
        if (peers := self._directory.partners.get(job)) is not None:
            return peers
        if job in self._directory.departed:
            return []
        whose = "this exchange itself" if job == self.job else f"job {job}, which is not connected"
        raise ValueError(
            f"The ticket is from {whose}. Pass the other job's address to connect(), then its ticket here."
        )

    def _key_of(self, request: str | None) -> int:
        if self.num_ranks == 1:
            return self._new_key(_KEY_BITS)
        if not isinstance(request, str):
            raise TypeError(f"request is {request!r}, but tensor-parallel ranks must pass a name, the same on each.")
        return int.from_bytes(hashlib.sha256(f"{self.job} {request}".encode()).digest()) % (1 << _KEY_BITS)

    def _count(self, blocks: Blocks | Tables, num_tokens: int | None) -> int:
        if num_tokens is None and isinstance(blocks, Blocks):
            return blocks.num_tokens
        return check_int("num_tokens", num_tokens, 0, MAX_TOKENS)

    def _select(self, blocks: Blocks | Tables, num_tokens: int) -> list[list[int]]:
        tables = blocks.tables_for(self.cache, num_tokens) if isinstance(blocks, Blocks) else blocks
        return self.cache.select(tables, num_tokens)

    def _select_missing(
        self, blocks: Blocks | Tables, num_tokens: int, held_tokens: int
    ) -> tuple[list[list[int]], Blocks | None]:
        selected, own = self._select(blocks, num_tokens), blocks if isinstance(blocks, Blocks) else None
        self.cache.check_distinct(selected)
        if held_tokens:
            for ids, missing in zip(selected, self.cache.spans(num_tokens, held_tokens), strict=True):
                ids[: len(ids) - len(missing)] = [NO_BLOCK] * (len(ids) - len(missing))
        if own is not None and own.held:
            selected = [[NO_BLOCK if block in own.held else block for block in ids] for ids in selected]
        return selected, own

    def _secs(self, timeout: float | None) -> float:
        return self._timeout_secs if timeout is None else check_secs("timeout", timeout)


def _outline(cache: KVCache, layout: CacheLayout) -> dict[str, Any]:
    """Enough to build a cache of the same sizes."""
    groups = [
        {
            **group.geometry._asdict(),
            "num_blocks": group.num_blocks,
            "tensors": [[region.layer, region.dtype, region.shape[1:]] for region in group.regions],
        }
        for group in layout.groups
    ]
    return {"rank": layout.rank, "num_ranks": layout.num_ranks, "device": cache.device.type, "groups": groups}
