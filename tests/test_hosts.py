"""Ranks on several hosts, under real multi-node torchrun. Run as a module, this file is the ranks' program."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks import hosts
from deep_ep_py import ExchangeError, ExchangeTimeoutError, layout
from tests.cases import Case, LowLatencyTrip, high_throughput_trip, low_latency_trip
from tests.ranks import World, on_ranks

pytestmark = pytest.mark.network


def _run(ranks_per_host, scenario, use_namespaces):
    arguments = ["-m", "tests.test_hosts", scenario]
    codes = hosts.run_on_hosts(ranks_per_host, arguments, 200, use_namespaces, cwd=Path(__file__).parent.parent)
    assert codes == [0] * len(ranks_per_host)


@pytest.mark.parametrize("ranks_per_host", [(2, 2), (1, 2)], ids=str)
def test_one_group_mixes_links(ranks_per_host):
    _run(ranks_per_host, "mixed_links", hosts.can_make_namespaces())


def test_a_cut_link():
    if not hosts.can_make_namespaces():
        pytest.skip("only a namespace has a link to cut")
    _run((1, 1), "cut_link", True)


def mixed_links(world):
    host_of = [None] * world.size
    dist.all_gather_object(host_of, world.rank if "DEEP_EP_LINK" in os.environ else os.environ["GROUP_RANK"])
    is_near = [host == host_of[world.rank] for host in host_of]
    buffer = world.buffer(16 << 20)
    for seed in range(8):
        low_latency_trip(world, buffer, Case.random(seed), return_recv_hook=seed % 2)
        high_throughput_trip(world, buffer, Case.random(seed, 400))
    buffer.clean_low_latency_buffer(6, 256, 8)
    assert buffer.stats()["links"] == ["shared memory" if near else "torch" for near in is_near]
    assert [not sent for sent in buffer.stats()["network_bytes"]] == is_near
    # The program ends with large messages on their way, and without destroy().
    low_latency_trip(world, buffer, Case(tokens=(32,), max_tokens=32, hidden=7168, num_topk=8))


def cut_link(world):
    buffer = world.buffer(timeout=3)
    low_latency_trip(world, buffer)
    dist.barrier()
    time.sleep(0.5)
    if world.rank == 1:
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
    with pytest.raises(ExchangeTimeoutError, match=f"rank {1 - world.rank} did not take part"):
        for _ in range(10_000):
            low_latency_trip(world, buffer)
    buffer.destroy()
    assert "deep_ep_py" not in [thread.name for thread in threading.enumerate()]
    if world.rank == 1:
        time.sleep(2)
        subprocess.run(["ip", "link", "set", "eth0", "up"], check=True)  # for the agents to say goodbye


@on_ranks(2, backends=["network"])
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
        buffer._session.link.relay.wires[0]._send(1, torch.ones(64, dtype=torch.uint8).numpy(), [0, *line])
    dist.barrier()


@on_ranks(2, backends=["triton"])
def test_the_triton_kernels_on_the_torch_link(world):
    buffer = world.buffer(link="torch")
    low_latency_trip(world, buffer)
    buffer.clean_low_latency_buffer(6, 256, 8)
    high_throughput_trip(world, buffer)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](World(dist.get_rank(), dist.get_world_size(), "native"))
    dist.destroy_process_group()
