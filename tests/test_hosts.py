"""Ranks on several hosts, under real multi-node torchrun. Run as a module, this file is the ranks' program."""

import dataclasses
import itertools
import logging
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks import hosts
from deep_ep_py import ExchangeError, layout
from tests.cases import Case, LowLatencyTrip, high_throughput_trip, low_latency_trip
from tests.ranks import World, on_ranks

pytestmark = pytest.mark.network


@pytest.mark.parametrize("ranks_per_host", [(2, 2), (1, 2)], ids=str)
def test_one_group_mixes_links(ranks_per_host):
    arguments, root = ["-m", "tests.test_hosts"], Path(__file__).parent.parent
    assert hosts.run_on_hosts(ranks_per_host, arguments, 200, hosts.can_make_namespaces(), cwd=root) == [0, 0]


def test_each_kind_of_fault_at_a_random_point():
    soak = [sys.executable, Path(hosts.__file__).with_name("soak.py"), "--first", "7", "--faults", "7", "--calls", "40"]
    assert "Passed" in subprocess.run([*soak, "--timeout", "2"], check=True, stdout=subprocess.PIPE, text=True).stdout


def mixed_links(world):
    is_forced, host_of = "DEEP_EP_LINK" in os.environ, [None] * world.size
    dist.all_gather_object(host_of, world.rank if is_forced else int(os.environ["GROUP_RANK"]))
    world = dataclasses.replace(world, host_of=None if is_forced else tuple(host_of))
    buffers = {"NIXL": world.buffer(16 << 20, link="nixl" if is_forced else None)}
    if world.rank == 1:
        os.environ["UCX_NET_DEVICES"] = "lo"  # NIXL starts, but reaches no other host
    buffers["torch"] = world.buffer(16 << 20, timeout=None if is_forced else 8)
    for name, buffer in buffers.items():
        for seed in range(5):
            low_latency_trip(world, buffer, Case.random(seed), return_recv_hook=seed % 2)
            high_throughput_trip(world, buffer, Case.random(seed, 400))
        buffer.clean_low_latency_buffer(6, 256, 8)
        stats = buffer.stats()
        assert stats["hosts"] == host_of
        for peer, host in enumerate(host_of):
            is_near = host == host_of[world.rank]
            assert stats["links"][peer] == ("shared memory" if is_near else name)
            assert (stats["bytes"][peer] > 0) == (peer != world.rank)
            assert ("NIXL" in stats["reasons"][peer]) == (name == "torch" and not is_near and not is_forced)
    # The program ends with large messages on their way, and without destroy().
    for buffer in buffers.values():
        low_latency_trip(world, buffer, Case(tokens=(32,), max_tokens=32, hidden=7168, num_topk=8))
    return buffers


@on_ranks(2, backends=["native"])
def test_a_fallback_is_logged_once_with_its_reason(world):
    records = []
    logging.getLogger("deep_ep_py").addFilter(records.append)
    world = world.split_into((0, 1))
    for buffer in (world.buffer(), world.buffer()):
        assert "pip install nixl" in buffer.stats()["reasons"][1 - world.rank]
    assert len(records) == (world.rank == 0)
    assert all("slower link, torch" in record.msg and "needs nixl" in record.msg for record in records)


@on_ranks(2, backends=["network", "nixl"])
def test_a_message_arrives_while_its_hook_is_pending(world):
    buffer = world.buffer(16 << 20)
    trip = LowLatencyTrip(world, buffer, Case(tokens=(64,), max_tokens=64, hidden=7168), return_recv_hook=True)
    lines = buffer.get_local_buffer_tensor(torch.int64, use_rdma_buffer=True)[32:64:16]
    for _ in range(3000):
        if lines.tolist() != [1, 1]:
            time.sleep(0.01)
    assert lines.tolist() == [1, 1]
    trip.check_dispatch()


@on_ranks(2, backends=["network"])
def test_a_message_that_does_not_fit_its_slot_is_refused(world):
    buffer = world.buffer()
    if world.rank == 0:
        with pytest.raises(ExchangeError, match="rank 1"):
            low_latency_trip(world, buffer)
        assert not buffer.get_local_buffer_tensor(torch.uint8).any()
    else:
        line = [0] * 16
        line[layout.Line.SEQUENCE], line[layout.Line.MESSAGE_OFFSET], line[layout.Line.MESSAGE_BYTES] = 1, 5 << 19, 64
        buffer._session.link.relay.wires[0]._send(1, (0, *line), bytes([1] * 64))
    dist.barrier()


@pytest.mark.parametrize("link", ["torch", "nixl"])
@on_ranks(2, backends=["triton", "cuda"])
def test_the_triton_kernels_on_a_relay(world, link):
    buffer = world.buffer(link=link)
    low_latency_trip(world, buffer)
    buffer.clean_low_latency_buffer(6, 256, 8)
    high_throughput_trip(world, buffer)


def test_a_sender_writes_only_to_its_spans():
    choose = random.Random(0)
    for _ in range(200):
        num_ranks, can_shrink = choose.randint(1, 40), choose.random() < 0.5
        sizes = (choose.choice([0, choose.randrange(1 << 22)]) for _ in range(2))
        plan, sender = layout.BufferLayout(num_ranks, *sizes, can_shrink), choose.randrange(num_ranks)
        spans = plan.spans_written_by(sender)
        edges = [edge for span in spans for edge in (span.start, span.stop)]
        assert edges == sorted(set(edges)) and edges[-1] == plan.num_bytes and not any(edge % 4096 for edge in edges)
        written = [(offset, 8) for offset in plan.signal_offsets(sender)]
        for lane, sequence in itertools.product([lane for lane in plan.lanes if lane.slot_bytes], (1, 2)):
            written.append((lane.line_offset(sequence, sender), layout.LINE_BYTES))
            written.append((lane.slot_offset(sequence) + sender * lane.part_bytes, lane.part_bytes))
        assert all(any(span.start <= at and at + size <= span.stop for span in spans) for at, size in written)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    kept = mixed_links(World(dist.get_rank(), dist.get_world_size(), "native"))
    dist.destroy_process_group()
