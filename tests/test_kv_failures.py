"""What goes wrong in the field, with real processes that are stopped, killed, misconfigured or wrong."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import ExchangeError, ExchangeTimeoutError, MismatchError, RankLostError
from deep_ep_py.kv import CacheGroup, KVCache, KVExchange, TransferError, messages, readers
from deep_ep_py.kv.address import read_address
from deep_ep_py.kv.peers import Peer
from tests.kv_cases import hand_over, meet, model, soon, tell
from tests.ranks import on_ranks

LINKS = ["auto", "torch", "nixl"]
NATIVE = {"backends": ("native",)}


def fails(transfer, reason, match=None):
    with pytest.raises(TransferError, match=match) as raised:
        transfer.wait()
    assert raised.value.reason in reason.split()
    assert transfer.state == ("cancelled" if raised.value.reason == "cancelled" else "failed")
    with pytest.raises(TransferError):
        transfer.poll()
    assert not transfer.cancel() and not transfer.renew()
    return raised.value


def stop_once(owner, name, is_before):
    """This process stops at the next call of that method, as if it had been swapped out there."""
    method = getattr(owner, name)

    def stopping(*args):
        setattr(owner, name, method)
        result = None if is_before else method(*args)
        signal.raise_signal(signal.SIGSTOP)
        return method(*args) if is_before else result

    setattr(owner, name, stopping)


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] == "T"


@on_ranks(2, **NATIVE)
def test_blocks_read_after_their_lease_are_never_taken_for_good(world):
    reader = tell(os.getpid(), 1)
    for link, is_shared in [*((link, True) for link in LINKS), ("auto", False)]:
        ours = model("apart", blocks=2, shared=is_shared)
        with meet(world, ours.cache, link) as exchange, ours.cache.allocate(list(range(8))) as blocks:
            if world.rank:
                stop_once(readers.Reader, "advance", is_before=True)
                assert fails(hand_over(world, exchange, "pull", blocks), "expired").bad_blocks == [[0, 1]]
                assert ours.cache.prefix_hit(range(8)) == 0
            else:
                transfer = hand_over(world, exchange, "pull", blocks)
                blocks.free()
                soon(lambda: is_stopped(reader))
                transfer.renew(timeout=0.02)
                with ours.cache.allocate(8) as other:  # it waits for the lease to end
                    ours.write(1, other.tables[0])
                    successor = exchange.offer(other)
                    os.kill(reader, signal.SIGCONT)
                    fails(transfer, "expired")
            dist.barrier()
            assert world.rank or successor.cancel()


@on_ranks(2, **NATIVE)
def test_a_late_writer_cannot_touch_pages_that_were_given_out_again(world):
    writer = tell(os.getpid())
    for link in LINKS:
        ours = model("apart", blocks=2)
        with meet(world, ours.cache, link) as exchange:
            if world.rank == 0:
                ours.write(0, [0, 1])
                if link != "auto":
                    stop_once(Peer, "pack", is_before=False)
                transfer = hand_over(world, exchange, "push", [0, 1], sender={"layerwise": True})
                if link == "auto":
                    signal.raise_signal(signal.SIGSTOP)
                transfer.layer_done(1)
                fails(transfer, "expired")
            else:
                with ours.cache.allocate(8) as blocks:
                    transfer = hand_over(world, exchange, "push", blocks)
                soon(lambda: is_stopped(writer))
                transfer.renew(timeout=0.02)
                assert fails(transfer, "expired").bad_blocks == [[0, 1]]
                ours.write(5, sorted(ours.cache.pool.take(2, timeout=0)))
                os.kill(writer, signal.SIGCONT)
            dist.barrier()
            assert hand_over(world, exchange, "pull", [], 0).wait()  # behind the late bytes, on the same channel
            ours.check(5 * world.rank, [0, 1])
            dist.barrier()


@on_ranks(2, **NATIVE)
def test_every_transfer_ends_exactly_once_on_each_side(world):
    for link in LINKS:
        ours = model()
        with meet(world, ours.cache, link) as exchange:
            for mode in ("push", "pull"):
                assert hand_over(world, exchange, mode, [], 0).wait()
                cached = hand_over(world, exchange, mode, [1, 2], 8, receiver={"held_tokens": 8})
                assert cached.wait() and cached.num_bytes == 0 and not cached.cancel()
                for cancellers in ([0], [1], [0, 1]):
                    with ours.cache.allocate(8) as blocks:
                        transfer = hand_over(world, exchange, mode, blocks, sender={"layerwise": True})
                    soon(lambda: transfer._side.peers)  # noqa: B023
                    dist.barrier()
                    if world.rank in cancellers:
                        transfer.cancel()
                    assert fails(transfer, "cancelled").bad_blocks == blocks.tables
            counts = {"pending": 0, "done": 4, "failed": 0, "cancelled": 6}
            assert exchange.stats().items() >= counts.items() and ours.cache.pool.num_free == 12
            dist.barrier()


@on_ranks(4, killed=(1, 2, 3), **NATIVE)
def test_a_dead_peer_gives_back_its_pages(world):
    """Rank 0 has a peer on each link, and is both sending to it and receiving from it. One leaves a forked child."""
    os.environ["UCX_NET_DEVICES"] = "lo"
    ours, transfers = model("apart", blocks=24), []
    keywords = {"link": LINKS[world.rank - 1]} if world.rank else {"network": True, "shared_group": dist.group.WORLD}
    exchange = KVExchange(ours.cache, **keywords)
    for _ in range(3 * (world.rank == 0)):
        with ours.cache.allocate(16) as sent, ours.cache.allocate(16) as received:
            transfers += exchange.offer(sent, layerwise=True), exchange.reserve(received)
    address, tickets = tell((exchange.address, [transfer.ticket for transfer in transfers]))
    if world.rank:
        exchange.connect(address)
        exchange.pull(tickets[2 * world.rank - 2], [0, 1, 2, 3])
        exchange.push(tickets[2 * world.rank - 1], [4, 5, 6, 7], layerwise=True).layer_done(0)
        spare = exchange.offer([8], 1).ticket
    else:
        soon(lambda: all(transfer.num_bytes for transfer in transfers[1::2]))
        assert ours.cache.pool.num_free == 0
    spare = tell(spare if world.rank else None, 1)
    dist.barrier()
    if world.rank:
        if world.rank == 1 and os.fork() == 0:
            time.sleep(3)
            os._exit(0)
        time.sleep(0.1)
        signal.raise_signal(signal.SIGKILL)
    start = time.monotonic()
    assert all(len(fails(transfer, "lost", "has died or left").bad_blocks[0]) == 4 for transfer in transfers)
    assert time.monotonic() - start < 2.5 and ours.cache.pool.num_free == 24 and not exchange.stats()["links"]
    assert fails(exchange.pull(spare, [3]), "lost").bad_blocks == [[3]]


@on_ranks(3, **NATIVE)
def test_aborted_requests_and_spent_tickets(world):
    ours = model()
    with meet(world, ours.cache) as exchange:
        if world.rank == 0:
            with ours.cache.allocate(8) as first, ours.cache.allocate(8) as second:
                forgotten = [exchange.offer(first, timeout=0.05), exchange.reserve(second, timeout=0.05)]
            soon(lambda: ours.cache.pool.num_free == 12)  # with no call on the exchange
            assert all(fails(transfer, "expired") for transfer in forgotten)
            declined, contested, misread = exchange.offer([1], 4), exchange.offer([2], 4), exchange.reserve([3], 4)
            tell([transfer.ticket for transfer in (*forgotten, declined, contested, misread)])
            assert fails(declined, "cancelled") and contested.wait() and fails(misread, "mismatch")
        else:
            offer, reservation, declined, contested, misread = tell()
            fails(exchange.pull(offer, [0, 1]), "unknown", "expired")
            fails(exchange.push(reservation, [0, 1]), "unknown")
            exchange.decline(declined)
            pulled = exchange.pull(contested, [0])
            soon(lambda: pulled.state != "pending")
            fails(exchange.push(misread.removesuffix("4") + "3", [0]), "mismatch unknown")
        states = [None] * 3
        dist.all_gather_object(states, world.rank and pulled.state)
        assert sorted(states[1:]) == ["done", "failed"]


@on_ranks(2, **NATIVE)
def test_a_key_is_not_visible_before_its_bytes(world):
    ours, prompt = model(null_block=0), list(range(13))
    with meet(world, ours.cache) as exchange:
        with ours.cache.allocate(prompt) as blocks:
            table = blocks.tables[0]
            ours.write(0, table, only=None if world.rank == 0 else ())
            transfer = hand_over(
                world, exchange, "push", blocks if world.rank else [*table[:2], 0, table[3]], sender={"layerwise": True}
            )
            if world.rank == 0:
                transfer.layer_done(0)
            else:
                soon(lambda: transfer.num_bytes)
                with ours.cache.allocate(prompt) as twin:
                    assert ours.cache.prefix_hit(prompt) == 0 and not twin.held
            dist.barrier()
            if world.rank == 0:
                transfer.layer_done(1)
            assert transfer.wait()
        assert ours.cache.prefix_hit(prompt) == 8 * world.rank  # the sender had nothing for the third block
        dist.barrier()


@on_ranks(2, **NATIVE)
def test_the_handshake_names_a_difference_of_layout(world):
    def cache_with(layers=(0, 1), shape=(4, 2, 8), dtype=torch.bfloat16, num_groups=1, **keywords):
        tensors = [None if layer is None else torch.zeros(3, *shape, dtype=dtype) for layer in layers]
        return KVCache([CacheGroup(tensors, **{"block_tokens": 4, **keywords})] * num_groups)

    differences = {
        "dtype is float16 here, but bfloat16 there": {"dtype": torch.float16},
        "block_tokens is 8 here, but 4": {"block_tokens": 8},
        "window is 16 here, but None": {"window": 16},
        r"block shape is \[4, 16\] here, but \[4, 8\]": {"shape": (4, 2, 16)},
        "heads over all ranks is 4 here, but 2": {"shape": (4, 4, 8)},
        "number of layers is 3 here, but 2": {"layers": range(3)},
        "tensors in layer 1 of group 0 is 0 here, but 1": {"layers": (0, None)},
        "number of groups is 2 here, but 1": {"num_groups": 2},
    }
    with KVExchange(cache_with()) as exchange:
        address = tell(exchange.address)
        for message, keywords in differences.items() if world.rank else ():
            with KVExchange(cache_with(**keywords)) as other, pytest.raises(MismatchError, match=message):
                other.connect(address)
        dist.barrier()
        assert not exchange.stats()["links"]


@on_ranks(2, **NATIVE)
def test_what_a_peer_says_is_checked_against_the_offer(world):
    """Rank 1 writes its messages by hand. Rank 0 has 12 blocks and 2 layers, and its transfers have 2 blocks."""
    ready, fetch = [messages.READY, 8, 2, 0, 1], [messages.FETCH, 0, 0, 0, 1]
    wrong = [
        ("reserve", [*ready, 0, 12]),
        ("reserve", [*ready, 0, -2]),
        ("reserve", [*ready, 0]),
        ("reserve", [*ready, 0, 1, 2]),
        ("reserve", [messages.READY, 8, 3, 0, 1, 0, 1]),
        ("reserve", [messages.READY, 8, 2, 1 << 40, 1, 0, 1]),
        ("reserve", [messages.DATA, 0, 512]),
        ("offer", [*fetch, 0, 256, 2]),
        ("offer", [*fetch, 0, 256, -1]),
        ("offer", [*fetch, 0, 257, 0]),
        ("offer", [*fetch, -16, 16, 0]),
        ("offer", [messages.FETCH, 0, 0, 0, 2, 0, 16, 0]),  # a layer that is not done
        ("offer", [messages.FETCH, 0, 1, 0, 1, 0, 16, 0]),
        ("offer", [messages.FETCH, 99, 0, 0, 1, 0, 16, 0]),
        ("offer", [messages.DONE, 3, 0]),
        ("offer", [messages.DONE, 2, 0]),  # before the last layer
        ("offer", [messages.END, 99]),
        ("offer", [77, 0]),
        ("offer", [messages.FETCH]),
    ]
    ours = model()
    ours.write(0, list(range(12)), only=None if world.rank else ())
    with KVExchange(ours.cache) as exchange:
        address = tell(exchange.address)
        for call, (kind, *words) in wrong:
            if world.rank == 0:
                transfer = (
                    exchange.reserve([4, 5], 8) if call == "reserve" else exchange.offer([4, 5], 8, layerwise=True)
                )
                call == "offer" and transfer.layer_done(0)
                tell(transfer._side.key)
                assert fails(transfer, "fault", "protocol").bad_blocks == [[4, 5]]
            else:
                key = tell()
                exchange.connect(address)
                with exchange._progress.lock:
                    (peer,) = exchange._directory.peers.values()
                    if kind != messages.READY:
                        opener = [messages.WANT, key, 8] if call == "offer" else [messages.READY, key, 8, 0, 0, 1, 0, 1]
                        peer.send(messages.encode(opener))
                    peer.send(messages.encode([kind, key, *words]))
                soon(lambda: not exchange.stats()["links"])
        if world.rank == 0:
            ours.check(0, [0], moved=[])
        dist.barrier()


@on_ranks(2, **NATIVE)
def test_a_peer_that_misdescribes_its_memory_is_refused(world):
    ours = model()
    with KVExchange(ours.cache) as exchange:
        address, directory = tell(exchange.address), exchange._directory
        if world.rank:
            honest = directory._home
            directory._home = honest._replace(layout=honest.layout._replace(storage_bytes=(100, 100)))
            with pytest.raises(ExchangeError, match="reaches past its storage"):
                exchange.connect(address)
            directory._home = honest
            directory._memory = directory._memory | {"addresses": [4096, 8192], "segments": [None, None]}
            exchange.connect(address)
            fails(exchange.push(tell(), [0]), "lost")
        else:
            transfer = exchange.reserve([0], 4)
            tell(transfer.ticket)
            fails(transfer, "lost", "could not be read")
        dist.barrier()


@on_ranks(2, **NATIVE)
def test_the_link_is_the_first_that_leads_there(world):
    """A socket's name that does not exist here is what a process on another host sees."""
    os.environ["UCX_NET_DEVICES"] = "lo"
    ours, group = model(), {"shared_group": dist.group.WORLD}
    for listener, caller, expected in [
        ({"network": True}, {}, "NIXL"),
        (group, group, "torch"),
        (group, {}, None),
        ({}, {}, "shared boxes"),
    ]:
        with KVExchange(ours.cache, **(caller if world.rank else listener)) as exchange:
            address = read_address(tell(exchange.address))
            if expected != "shared boxes":
                address.contacts[0]["socket"] = "0" * 16
            if expected is None:
                if world.rank:
                    with pytest.raises(RankLostError, match=r"not running on this host.*network=True.*no shared_group"):
                        exchange.connect(str(address))
                continue
            if world.rank:
                with pytest.raises(ExchangeError, match="not this job's"):
                    exchange.connect(str(address._replace(secret="0" * 32)))
                exchange.connect(str(address))
                for peer in exchange._directory.peers.values():
                    peer.channel.pid = 0  # as from another PID namespace
            else:
                ours.write(0, [1, 2])
            assert hand_over(world, exchange, "pull", [1, 2], 8).wait()
            ours.check(0, [1, 2])
            assert list(exchange.stats()["links"].values()) == [expected]
            dist.barrier()


@on_ranks(2, **NATIVE)
def test_a_stopped_job_times_a_connection_out_and_a_wait_answers_ctrl_c(world):
    with KVExchange(model().cache) as exchange:
        address, pid = tell((exchange.address, os.getpid()))
        if world.rank:
            os.kill(pid, signal.SIGSTOP)
            soon(lambda: is_stopped(pid))
            with pytest.raises(ExchangeTimeoutError, match="did not answer"):
                exchange.connect(address, timeout=0.05)
            os.kill(pid, signal.SIGCONT)
            exchange.connect(address)
            transfer = exchange.reserve([0], 1)
            signal.signal(signal.SIGINT, signal.default_int_handler)

            def interrupt():
                soon(lambda: exchange._progress._num_sleepers)
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                transfer.wait()
            assert transfer.cancel()
        dist.barrier()


@on_ranks(1, **NATIVE)
def test_threads_share_an_exchange_and_leaving_frees_everything(world):
    def resources():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:deep_ep_py"), threading.active_count()

    def serve(seed):
        for _ in range(50):
            with sides[0].cache.allocate(12) as sent, sides[1].cache.allocate(12) as received:
                sides[0].write(seed, sent.tables[0])
                assert decode.pull(prefill.offer(sent).ticket, received).wait()
                assert sides[1].parts[3][received.tables[0]].equal(sides[1].truth(seed, 3)[3].bfloat16())

    before, sides = resources(), [model(blocks=7), model(blocks=7)]
    prefill, decode = (KVExchange(side.cache) for side in sides)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(KVExchange.connect, (prefill, decode), (decode.address, prefill.address)))
        list(threads.map(serve, range(4)))

    offer = prefill.offer([0], 1, layerwise=True)
    pull = decode.pull(offer.ticket, [0])
    soon(lambda: offer._side.peers)
    decode.disconnect(prefill.address)
    assert fails(pull, "cancelled") and fails(offer, "cancelled")
    offer, pull = prefill.offer([0], 1), decode.reserve([0], 1)
    prefill.close()
    with pytest.raises(ExchangeError, match="is closed"):
        prefill.offer([0], 1)
    prefill = decode = None
    assert fails(offer, "cancelled", "closed") and fails(pull, "cancelled", "closed")
    sides = offer = pull = None
    soon(lambda: resources() == before)
