"""Serves many requests, in both directions, to peers that cancel, abandon them and are killed at random.

    python benchmarks/kv_soak.py REQUESTS KILLS [LINK]

The survivor's pool must end full, and its memory and file descriptors flat. Every block that arrives is checked.
"""

import collections
import json
import multiprocessing
import os
import random
import sys
import time

import torch

from deep_ep_py import ExchangeError
from deep_ep_py.kv import CacheGroup, KVCache, KVExchange, PagePool

NUM_PEERS, IN_FLIGHT, NUM_PAGES, PAGE_BYTES, MOST_TOKENS = 3, 12, 512, 8192, 200
ABANDONED_SECS = 0.02


def new_exchange(link):
    pool = PagePool(NUM_PAGES * PAGE_BYTES, PAGE_BYTES, "cpu")
    pool.memory.fill_(1)
    shapes = [(PAGE_BYTES // 16,)] * 2
    groups = [
        CacheGroup(pool.views(shapes, torch.int64), 16),
        CacheGroup(pool.views(shapes, torch.int64), 8, window=20),
    ]
    return KVExchange(KVCache(groups, pool=pool), link=link, timeout=30)


class Request:
    """One side of it. A sender's pages hold the request's number, and their place in it."""

    def __init__(self, exchange, number, num_tokens, is_sender):
        self.blocks, self.is_sender = exchange.cache.allocate(num_tokens), is_sender
        self.words = exchange.cache.pool.memory.view(torch.int64).numpy()
        self.pages = [page for table in self.blocks.tables for page in table if page >= 0]
        self.marks = [[1000 * number + place] for place in range(len(self.pages))]
        if is_sender and self.pages:
            self.words[self.pages] = self.marks

    def begin(self, transfer):
        self.transfer = transfer
        if self.is_sender:
            self.blocks.free()  # the lease keeps them

    def finish(self):
        try:
            self.transfer.wait()
        except ExchangeError:
            pass
        else:
            assert self.is_sender or not self.pages or (self.words[self.pages] == self.marks).all(), "wrong bytes"
        if not self.is_sender:
            self.blocks.free()
        return self.transfer.state


def peer(pipe, address, link):
    torch.set_num_threads(1)
    exchange, requests = new_exchange(link), collections.deque()
    exchange.connect(address)
    pipe.send("connected")
    while (order := pipe.recv()) is not None:
        number, num_tokens, is_sender, ticket, fate = order
        request = Request(exchange, number, num_tokens, is_sender)
        request.begin((exchange.push if is_sender else exchange.pull)(ticket, request.blocks))
        if fate == "peer cancels":
            request.transfer.cancel()
        requests.append(request)
        if len(requests) > IN_FLIGHT:
            requests.popleft().finish()
    for request in requests:
        request.finish()
    pipe.send(exchange.cache.pool.num_free)
    exchange.close()


def usage():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd"))


def soak(num_requests, num_kills, link="auto", seed=0):
    """Returns the figures. Growth is from the end of the first fifth of the requests to the end of them all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "deep_ep_py.kv"])
    exchange, dice, requests = new_exchange(link), random.Random(seed), collections.deque()
    outcomes, kills, peers = collections.Counter(), set(dice.sample(range(num_requests), num_kills)), []

    def start_peer():
        pipe, far_end = context.Pipe()
        process = context.Process(target=peer, args=(far_end, exchange.address, link), daemon=True)
        process.start()
        far_end.close()
        assert pipe.recv() == "connected"
        return process, pipe

    def settle():
        while requests:
            outcomes[requests.popleft().finish()] += 1
        deadline = time.monotonic() + 5
        while len(exchange.stats()["links"]) > NUM_PEERS and time.monotonic() < deadline:
            time.sleep(0.01)
        return usage()

    try:
        peers += [start_peer() for _ in range(NUM_PEERS)]
        for number in range(num_requests):
            if number == num_requests // 5:
                before = settle()
            fate = dice.choices(["completes", "cancels", "peer cancels", "abandoned"], [80, 9, 9, 2])[0]
            request = Request(exchange, number, dice.randrange(MOST_TOKENS), dice.random() < 0.5)
            issue = exchange.offer if request.is_sender else exchange.reserve
            request.begin(issue(request.blocks, timeout=ABANDONED_SECS if fate == "abandoned" else 5))
            request.peer = dice.randrange(NUM_PEERS)
            process, pipe = peers[request.peer]
            if fate != "abandoned":
                pipe.send((number, request.blocks.num_tokens, not request.is_sender, request.transfer.ticket, fate))
            requests.append(request)
            if fate == "cancels":
                dice.choice(requests).transfer.cancel()
            if number in kills:
                time.sleep(dice.random() * 0.001)
                process.kill()
                process.join()
                process.close()
                pipe.close()
                peers[request.peer] = start_peer()
                for lost in requests:  # a ticket that the peer never showed would wait out its deadline
                    if lost.peer == request.peer:
                        lost.transfer.cancel()
            if len(requests) > IN_FLIGHT:
                outcomes[requests.popleft().finish()] += 1
        after, free = settle(), [exchange.cache.pool.num_free]
        for process, pipe in peers:
            pipe.send(None)
            free.append(pipe.recv())
            process.join()
        stats = exchange.stats()
        assert all(stats[state] == count for state, count in outcomes.items()), "a transfer did not end exactly once"
    finally:
        for process, _ in peers:
            process.kill()
        exchange.close()
    return {
        **outcomes,
        "pages missing": sum(NUM_PAGES - count for count in free),
        "memory growth, MiB": (after[0] - before[0]) / 2**20,
        "descriptor growth": after[1] - before[1],
    }


if __name__ == "__main__":
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    print(json.dumps(soak(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])))
