"""One rank of a soak episode: it makes checked calls until told to stop, and says how that ended."""

import ctypes
import gc
import itertools
import os
import random
import resource
import signal
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from deep_ep_py import Buffer, ExchangeError

NUM_RANKS, EXPERTS_PER_RANK, NUM_TOPK, HIDDEN, MAX_TOKENS, NUM_INPUTS = 3, 2, 2, 64, 4, 13
NUM_EXPERTS = NUM_RANKS * EXPERTS_PER_RANK
MANY_TOKENS = 150  # several rounds
_CLONE_NEWNET = 0x40000000


class Episode(NamedTuple):
    seed: int
    fault: str
    victim: int
    link: str
    can_shrink: bool
    num_trips: int  # before the fault
    timeout_secs: float


def inputs(seed, rank, most_tokens):
    """Small whole numbers, so that every sum is exact. A row names its rank, and is never zero."""
    generator = torch.Generator().manual_seed(seed * NUM_RANKS + rank)
    count = int(torch.randint(most_tokens + 1, (), generator=generator))
    x = torch.randint(1, 1000, (count, HIDDEN), generator=generator).float()
    x[:, 0] = rank + 1
    ids = torch.rand(count, NUM_EXPERTS, generator=generator).argsort()[:, :NUM_TOPK].contiguous()
    return x, ids, torch.randint(1, 9, ids.shape, generator=generator).float()


class Trips:
    """Calls whose results are checked, whichever ranks are masked by the time they return."""

    def __init__(self, buffer, episode):
        self.buffer, self.rank, self.episode, self.num_calls = buffer, buffer.rank, episode, 0
        self._status = torch.zeros(NUM_RANKS, dtype=torch.int32)
        self._inputs = {
            most: [[inputs(seed, rank, most) for rank in range(NUM_RANKS)] for seed in range(NUM_INPUTS)]
            for most in (MAX_TOKENS, MANY_TOKENS)
        }

    def present(self):
        if self.episode.can_shrink:
            self.buffer.low_latency_query_mask_buffer(self._status)
        return (self._status == 0).tolist()

    def low_latency(self, index, hidden=HIDDEN):
        everyone = self._inputs[MAX_TOKENS][index % NUM_INPUTS]
        x, ids, weights = everyone[self.rank]
        rows, counts, handle, _, hook = self.buffer.low_latency_dispatch(
            x[:, :hidden], ids, MAX_TOKENS, NUM_EXPERTS, use_fp8=False, return_recv_hook=index % 2
        )
        hook and hook()
        senders = list(itertools.compress(everyone, self.present()))
        for local, count in enumerate(counts.tolist()):
            expert = self.rank * EXPERTS_PER_RANK + local
            assert rows[local, :count].equal(torch.cat([x[(ids == expert).any(1)] for x, ids, _ in senders]))
        self.last_combine = rows, ids, weights, handle
        combined, _, _ = self.buffer.low_latency_combine(*self.last_combine)
        is_served = torch.tensor(self.present())[ids // EXPERTS_PER_RANK]
        assert combined.equal(x * (weights * is_served).sum(1, keepdim=True))
        self.num_calls += 2

    def high_throughput(self, index):
        everyone = self._inputs[MANY_TOKENS][index % NUM_INPUTS]
        x, ids, _ = everyone[self.rank]
        per_rank, _, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(ids, NUM_EXPERTS)
        rows, _, _, _, handle, _ = self.buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids)
        for source, is_present in enumerate(self.present()):
            their_x, their_ids, _ = everyone[source]
            got, due = rows[rows[:, 0] == source + 1], their_x[(their_ids // EXPERTS_PER_RANK == self.rank).any(1)]
            assert got.equal(due if is_present else due[: len(got)])  # a rank may be masked between rounds
        before = torch.tensor(self.present())
        combined, _, _ = self.buffer.combine(rows, handle)
        fewest, most = (x * (in_rank & mask).sum(1, keepdim=True) for mask in (torch.tensor(self.present()), before))
        assert ((combined == fewest).all(1) | (combined == most).all(1)).all()
        self.num_calls += 2

    def have_all_masked(self):
        """Each rank that has not masked anyone sends a token to every rank."""
        ids = torch.arange(0, NUM_EXPERTS, EXPERTS_PER_RANK).expand(int(all(self.present())), -1)
        x = torch.zeros(len(ids), 1)
        return not self.buffer.low_latency_dispatch(x, ids, 1, NUM_EXPERTS, use_fp8=False)[1].any()

    def run(self, index):
        self.high_throughput(index) if index % 16 == 15 else self.low_latency(index)


def _holdings():
    gc.collect()
    with open("/proc/self/maps") as maps:
        num_mappings = sum("memfd:deep_ep" in line for line in maps)
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "maps": num_mappings,
    }


def _resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def _enter(namespace):
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0


def _go_through_the_fault(trips, episode, pipe, report):
    """The supervisor's faults come while the trips after `num_trips` run."""
    is_victim, delay = trips.rank == episode.victim, random.Random(episode.seed)
    for index in range(episode.num_trips):
        if index == episode.num_trips // 2:
            before = _resident_bytes()
        trips.run(index)
    report["growth_bytes"] = _resident_bytes() - before
    pipe.send("ready")
    if is_victim and episode.fault == "other shape":
        trips.low_latency(0, HIDDEN // 2)
    if is_victim and episode.fault == "other call":
        trips.buffer.low_latency_combine(*trips.last_combine)
    # Survivors may mask the victim some trips apart, so they go on until all have.
    for index in itertools.count():
        if is_victim and episode.fault == "slow" and index < 4:
            time.sleep(delay.uniform(0, episode.timeout_secs / 8))
        trips.run(index)
        if index % 16 == 15 and (episode.fault == "slow" or trips.have_all_masked()):
            return


def main(rank, episode, folder, namespace, pipe):
    if namespace:
        _enter(namespace)
    interface = "eth0" if namespace else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, UCX_NET_DEVICES=interface, UCX_TLS="tcp")
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=NUM_RANKS)
    sizes = {"num_nvl_bytes": 96 << 10, "num_rdma_bytes": 64 << 10, "device": "cpu", "link": episode.link}
    Buffer(dist.group.WORLD, **sizes).destroy()  # whatever the libraries keep for good is there after this
    report, before = {"error": None}, _holdings()
    buffer = Buffer(dist.group.WORLD, **sizes, enable_shrink=episode.can_shrink, timeout=episode.timeout_secs)
    trips = Trips(buffer, episode)
    try:
        _go_through_the_fault(trips, episode, pipe, report)
        report["present"] = trips.present()
    except (ExchangeError, KeyboardInterrupt) as error:
        report["error"] = type(error).__name__, getattr(error, "rank", rank), str(error)
    pipe.send(report)
    if pipe.recv():  # once all have reported
        buffer.low_latency_clean_mask_buffer() if episode.can_shrink else buffer.clean_low_latency_buffer(1, 1, 1)
        for index in range(16):
            trips.run(index)
        assert all(trips.present())
    buffer.destroy()
    del trips.buffer, buffer
    pipe.send((trips.num_calls, {name: count - before[name] for name, count in _holdings().items()}))
    signal.pause()  # the others are still counting, so its connections must stay as they are
