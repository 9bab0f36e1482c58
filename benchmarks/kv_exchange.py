"""Times whole hand-offs of scattered KV blocks beside NIXL called directly and gloo, then soaks an exchange.

    python benchmarks/kv_exchange.py [--parts one-host hosts soak] [--cases 256] [--check]

In every contender the receiver first tells the sender where the blocks go, over the same TCP connection, and a
hand-off ends when the receiver knows that it has them. Hosts are network namespaces if those can be made.
"""

import argparse
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import harness
import hosts
import kv_soak
import numpy as np
import torch
import torch.distributed as dist
from kv_models import V4_FLASH

from deep_ep_py import libc
from deep_ep_py.kv import CacheGroup, KVCache, KVExchange, shared_zeros

WITH_TAILS, WITHOUT_TAILS = "V4-Flash, 1,000 tokens", "V4-Flash, 1,000 tokens, no windows"
# Each group's tokens per block, window and page sizes; and the tokens.
CASES = {
    **{f"{count:,} x 64 KiB": ([(1, None, [65536])], count) for count in (1, 4, 16, 256, 16384)},
    "Llama 3 8B, 1,000 tokens": ([(16, None, [32768] * 64)], 1000),
    "320 x 1,728 B": ([(256, None, [1728] * 20)], 4096),
    WITH_TAILS: (V4_FLASH, 1000),
    "V4-Flash, 32,768 tokens": (V4_FLASH, 32768),
    WITHOUT_TAILS: ([(block_tokens, None, sizes) for block_tokens, _, sizes in V4_FLASH], 1000),
}
OURS, TWO_THREADS, PRIVATE, OVER_GLOO = "deep_ep_py", "2 threads", "torch's memory", "deep_ep_py, gloo"
NIXL, HUGE_NIXL, GLOO = "NIXL", "NIXL, huge pages", "gloo"


class Scheduler:
    """The channel on which rank 1 tells rank 0 where a request's blocks go."""

    def __init__(self, rank):
        host, ports = os.environ["MASTER_ADDR"], [None]
        if rank == 0:
            with socket.create_server((host, 0)) as server:
                dist.broadcast_object_list([server.getsockname()[1]])
                self._socket = server.accept()[0]
        else:
            dist.broadcast_object_list(ports)
            self._socket = socket.create_connection((host, ports[0]))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def tell(self, message):
        self._socket.sendall(len(message).to_bytes(4) + message)

    def hear(self):
        data = b""
        while len(data) < 4 + int.from_bytes(data[:4]):
            try:
                data += self._socket.recv(65536, socket.MSG_DONTWAIT)
            except BlockingIOError:
                os.sched_yield()
        return data[4:]


class Case:
    """A cache with a tensor for each layer, cut from `memory`, and some requests' blocks in it."""

    def __init__(self, name, memory, rank):
        specs, self.num_tokens = CASES[name]
        self.num_blocks = min(len(memory) // sum(sum(sizes) for _, _, sizes in specs), 1 << 15)
        sizes = [size * self.num_blocks for _, _, sizes in specs for size in sizes]
        parts = iter(memory[: sum(sizes)].split(sizes))
        self.groups = [
            CacheGroup([next(parts).view(self.num_blocks, -1) for _ in sizes], block_tokens, window=window)
            for block_tokens, window, sizes in specs
        ]
        self.cache, self.memory, self.rank = KVCache(self.groups), memory, rank
        self.counts = [len(span) for span in self.cache.spans(self.num_tokens)]
        self.num_bytes = sum(count * sum(sizes) for count, (_, _, sizes) in zip(self.counts, specs, strict=True))
        dice = np.random.default_rng(rank)
        self.requests = [  # enough that their pages do not stay in the processor's cache
            [dice.choice(self.num_blocks, count, replace=False) for count in self.counts]
            for _ in range(max(4, min(2048, (256 << 20) // self.num_bytes)))
        ]

    def check(self, contender):
        """The sender's memory holds each word's own index."""
        tables = [None, None]
        dist.all_gather_object(tables, self.requests[0])
        pages = [
            (layer.view(torch.int64), *map(torch.from_numpy, ids))
            for group, *ids in zip(self.groups, *tables, strict=True)
            for layer in group.layers
        ]
        for layer, _, targets in pages * self.rank:
            layer[targets, 0] = layer[targets, -1] = -1
        dist.barrier()
        contender(0)
        for layer, sources, targets in pages * self.rank:
            first = (layer.data_ptr() - self.memory.data_ptr()) // 8 + sources * layer.shape[1]
            assert layer[targets, 0].equal(first) and layer[targets, -1].equal(first + layer.shape[1] - 1)


def with_exchange(case, scheduler, exchange, num_threads=1):
    requests = [[table.tolist() for table in request] for request in case.requests]

    def hand_off(index):
        tables = requests[index % len(requests)]
        if case.rank == 0:
            exchange.push(scheduler.hear(), tables).wait()
        else:
            transfer = exchange.reserve(tables, case.num_tokens)
            scheduler.tell(transfer.ticket.encode())
            transfer.wait()

    def with_threads(index):
        torch.set_num_threads(num_threads)
        hand_off(index)
        torch.set_num_threads(1)

    return hand_off if num_threads == 1 else with_threads


def connected(case, link):
    exchange = KVExchange(case.cache, link=link)
    addresses = [exchange.address]
    dist.broadcast_object_list(addresses)
    if case.rank:
        exchange.connect(addresses[0])
    dist.barrier()
    return exchange


class Nixl:
    """Prepared descriptor lists, one write a request, and no progress thread: the fastest way that was found."""

    def __init__(self, rank, memories):
        import nixl

        self.agent = nixl.nixl_agent(f"rank {rank}", nixl.nixl_agent_config(enable_prog_thread=False))
        for memory in memories:
            self.agent.register_memory([(memory.data_ptr(), len(memory), 0, "")], "DRAM")
        metadata = [None, None]
        dist.all_gather_object(metadata, self.agent.get_agent_metadata())
        self.agent.add_remote_agent(metadata[1 - rank])

    def contender(self, case, scheduler):
        agent, layers = self.agent, [layer for group in case.groups for layer in group.layers]
        sizes = np.repeat([layer.shape[1] for layer in layers], case.num_blocks)
        rows = np.stack([case.memory.data_ptr() + sizes.cumsum() - sizes, sizes, 0 * sizes], 1).astype(np.uint64)
        sides = [None, None]
        dist.all_gather_object(sides, rows)
        lists = [
            agent.prep_xfer_dlist(name, side, "DRAM")
            for name, side in zip(("", "rank 1"), sides, strict=True)
            if case.rank == 0
        ]
        ends = np.cumsum([len(group.layers) for group in case.groups])
        starts = [
            np.arange(end - len(group.layers), end)[:, None] * case.num_blocks
            for end, group in zip(ends, case.groups, strict=True)
        ]
        offsets = np.concatenate(
            [start.repeat(count) for start, count in zip(starts, case.counts, strict=True)]
        ).astype(np.int32)
        firsts = np.cumsum([0, *case.counts])
        picks = np.concatenate(
            [
                np.tile(np.arange(first, first + count), len(start))
                for first, count, start in zip(firsts, case.counts, starts, strict=False)
            ]
        )
        requests = [np.concatenate(request).astype(np.int32) for request in case.requests]

        def hand_off(index):
            ids = requests[index % len(requests)]
            if case.rank:
                scheduler.tell(ids.tobytes())
                while not agent.get_new_notifs():
                    pass
                return
            ours, theirs = ids, np.frombuffer(scheduler.hear(), np.int32)
            if len(layers) > 1:
                ours, theirs = offsets + ours[picks], offsets + theirs[picks]
            write = agent.make_prepped_xfer("WRITE", lists[0], ours, lists[1], theirs, b"done")
            state = agent.transfer(write)
            while state == "PROC":
                state = agent.check_xfer_state(write)
            write.release()

        return hand_off


def with_gloo(case, scheduler, staging):
    """Gathers, sends one message, and scatters. A single page goes straight from cache to cache."""
    layers = [(index, layer.view(torch.int64)) for index, group in enumerate(case.groups) for layer in group.layers]
    message = staging[: case.num_bytes // 8]
    parts = message.split([case.counts[index] * layer.shape[1] for index, layer in layers])
    parts = [part.view(-1, layer.shape[1]) for part, (_, layer) in zip(parts, layers, strict=True)]
    requests = [[torch.from_numpy(table) for table in request] for request in case.requests]

    def hand_off(index):
        tables = requests[index % len(requests)]
        scheduler.tell(b"go") if case.rank else scheduler.hear()
        if len(parts) == len(parts[0]) == 1:
            (dist.recv if case.rank else dist.send)(layers[0][1][int(tables[0])], 1 - case.rank)
        elif case.rank:
            dist.recv(message, 0)
            for part, (group, layer) in zip(parts, layers, strict=True):
                layer.index_copy_(0, tables[group], part)
        else:
            for part, (group, layer) in zip(parts, layers, strict=True):
                torch.index_select(layer, 0, tables[group], out=part)
            dist.send(message, 1)

    return hand_off


def time_cases(args, is_one_host):
    os.environ["UCX_NET_DEVICES"] = os.environ["GLOO_SOCKET_IFNAME"]
    os.environ["UCX_TLS"] = "all" if is_one_host else "tcp"  # UCX would find the memory that namespaces share
    ranks = harness.Ranks(args)
    torch.set_num_threads(1)
    names = [name for name in CASES if any(word in name for word in args.cases)]
    names = [name for name in names if not (is_one_host and name == WITHOUT_TAILS)]
    num_bytes = args.mebibytes << 20
    memories = {"plain": torch.empty(num_bytes, dtype=torch.uint8)}
    if is_one_host:
        memories |= {"huge": torch.empty_like(memories["plain"]), "shared": shared_zeros([num_bytes], device="cpu")}
        libc.prefer_huge_pages(memories["huge"].data_ptr(), num_bytes)
    else:
        memories["ours"] = torch.empty_like(memories["plain"])
    for memory in memories.values():
        torch.arange(num_bytes // 8, out=memory.view(torch.int64))
    scheduler, staging = Scheduler(ranks.rank), torch.empty(num_bytes // 8, dtype=torch.int64)
    nixl = Nixl(ranks.rank, [memory for kind, memory in memories.items() if kind in ("plain", "huge")])

    results, targets = {}, []
    for name in names:
        cases = {kind: Case(name, memory, ranks.rank) for kind, memory in memories.items()}
        if is_one_host:
            ours = {OURS: ("shared", "auto", 1), TWO_THREADS: ("shared", "auto", 2), PRIVATE: ("huge", "auto", 1)}
        else:
            ours = {OURS: ("ours", "nixl", 1), OVER_GLOO: ("ours", "torch", 1)}
        exchanges = {label: connected(cases[kind], link) for label, (kind, link, _) in ours.items()}
        contenders = {
            label: (cases[kind], with_exchange(cases[kind], scheduler, exchanges[label], num_threads))
            for label, (kind, _, num_threads) in ours.items()
        }
        for label, kind in {NIXL: "plain", HUGE_NIXL: "huge"}.items():
            if kind in cases:
                contenders[label] = cases[kind], nixl.contender(cases[kind], scheduler)
        contenders[GLOO] = cases["plain"], with_gloo(cases["plain"], scheduler, staging)
        for case, contender in contenders.values():
            case.check(contender)
        timings = ranks.time({label: contender for label, (_, contender) in contenders.items()})
        results[f"{name} ({cases['plain'].num_bytes / 1e6:,.1f} MB)"] = timings
        for exchange in exchanges.values():
            exchange.close()
        if name != WITHOUT_TAILS:
            where, least = ("one host", 2) if is_one_host else ("between hosts", 0.9)
            targets.append((f"{where}, {name}, against NIXL", harness.speedup(timings, NIXL), least))
    ranks.finish(results, targets)
    tails = [timings[OURS]["median_us"] / 1000 for label, timings in results.items() if label.startswith(WITH_TAILS)]
    if ranks.rank == 0 and len(tails) == 2:
        print(f"Sending only the windows' tails takes {tails[0]:.1f} ms in place of {tails[1]:.1f} ms.")


def run_part(part, args, folder):
    """Returns its figures, with "targets" among them."""
    if part == "soak":
        figures = kv_soak.soak(args.requests, args.requests // 200)
        print(f"{args.requests:,} requests, {args.requests // 200} kills: {figures}")
        is_flat = figures["memory growth, MiB"] < 2 and figures["descriptor growth"] <= 0
        targets = [("the pools end full", int(not figures["pages missing"]), 1), ("memory is flat", int(is_flat), 1)]
        return {"results": figures, "targets": targets}
    use_namespaces, path = part == "hosts" and hosts.can_make_namespaces(), folder / f"{part}.json"
    command = [__file__, "--parts", part, "--cases", *args.cases, "--seconds", str(args.seconds)]
    command += ["--mebibytes", str(args.mebibytes), "--json", str(path)]
    if any(hosts.run_on_hosts([1, 1] if part == "hosts" else [2], command, 1800, use_namespaces)):
        sys.exit(f"The ranks of {part} failed.")
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--parts", nargs="+", choices=["one-host", "hosts", "soak"], default=["one-host", "hosts", "soak"]
    )
    parser.add_argument("--cases", nargs="+", default=[""], help="only the cases with one of these in their name")
    parser.add_argument("--seconds", type=float, default=0.5, help="time for each contender on each case")
    parser.add_argument("--mebibytes", type=int, default=1280, help="of each cache; the largest cases need the default")
    parser.add_argument("--requests", type=int, default=10000, help="in the soak")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--check", action="store_true", help="exit non-zero if a target is missed")
    parser.set_defaults(device="cpu")
    args = parser.parse_args()
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    if "RANK" in os.environ:
        return time_cases(args, args.parts == ["one-host"])
    with tempfile.TemporaryDirectory() as folder:
        figures = {part: run_part(part, args, Path(folder)) for part in args.parts}
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2))
    missed = [what for part in figures.values() for what, measured, least in part["targets"] if measured < least]
    print(f"Missed: {'; '.join(missed)}." if missed else "Every target is met.")
    sys.exit(args.check and bool(missed))


if __name__ == "__main__":
    main()
