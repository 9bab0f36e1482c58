"""Times the GPU kernels with all ranks in one process, on one GPU: every send, then every receive, in a graph.

This measures kernels and GPU memory. It leaves out NVLink and RDMA. With TRITON_INTERPRET=1 it runs on the CPU, at a
tiny size, to exercise this script; those times mean nothing.
"""

import argparse
import itertools
import json
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peers
import torch
import workloads

from deep_ep_py import Buffer, Config, Options

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")


class ThreadComm:
    """As much of an mpi4py communicator as a buffer needs, for ranks that are threads."""

    def __init__(self, rank, rows, barrier):
        self.rank, self.rows, self.barrier = rank, rows, barrier

    def Get_rank(self):
        return self.rank

    def Get_size(self):
        return len(self.rows)

    def Iallgather(self, mine, everyone):
        self.rows[self.rank] = mine
        self.barrier.wait()
        everyone[:] = self.rows
        self.barrier.wait()
        return self

    def Test(self):
        return True


def buffers(num_ranks, **sizes):
    rows, barrier = [None] * num_ranks, threading.Barrier(num_ranks, timeout=60)
    options = Options(kernels="triton", timeout_secs=10)

    def build(rank):
        return Buffer(None, comm=ThreadComm(rank, rows, barrier), device=DEVICE, options=options, **sizes)

    with ThreadPoolExecutor(num_ranks) as pool:
        return list(pool.map(build, range(num_ranks)))


def time_us(run):
    """The median time of `run`'s kernels in a graph, and what it returns."""
    start, result = time.perf_counter(), run()
    if INTERPRETED:
        return 1e6 * (time.perf_counter() - start), result
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(51)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)), result


def torch_steps(x, ids, weights, y):
    """The same steps for all ranks at once, which favours this peer: it has an eighth of the launches."""
    num_experts, room, hidden = y.shape
    recv_x = torch.empty(num_experts * room, hidden, dtype=torch.uint8, device=DEVICE)
    recv_scales = torch.empty(num_experts, hidden // 128, room, device=DEVICE)

    def unpack(codes, scales):
        is_picked = torch.zeros(len(ids), num_experts, dtype=torch.int32, device=DEVICE).scatter(1, ids, 1)
        places = is_picked.cumsum(0).gather(1, ids) - 1
        rows = ids * room + places
        recv_x[rows] = codes.view(torch.uint8)[:, None]
        recv_scales[ids, :, places] = scales[:, None]
        return rows

    steps = peers.quantize, unpack, lambda rows: y.flatten(0, 1)[rows], lambda back: (back * weights[..., None]).sum(1)
    pack, unpack, give_back, reduce = steps if INTERPRETED else map(torch.compile, steps)
    dispatch_us, rows = time_us(lambda: unpack(*pack(x)))
    combine_us, combined = time_us(lambda: reduce(give_back(rows)).to(x.dtype))
    return dispatch_us, combine_us, combined


def low_latency(num_ranks, num_tokens, shape):
    hint = Buffer.get_low_latency_rdma_size_hint(num_tokens, shape.hidden, num_ranks, shape.num_experts)
    ranks = buffers(num_ranks, num_rdma_bytes=hint, low_latency_mode=True)
    ids, weights = (tensor.to(DEVICE) for tensor in workloads.random_routings(shape, num_ranks * num_tokens, 1)[0])
    x = torch.randn(len(ids), shape.hidden, dtype=torch.bfloat16, device=DEVICE)
    y = torch.randn(shape.num_experts, len(ids), shape.hidden, dtype=torch.bfloat16, device=DEVICE)
    inputs = list(zip(ranks, *(tensor.chunk(num_ranks) for tensor in (x, ids, weights, y)), strict=True))

    def with_hooks(sent):
        for *_, hook in sent:
            hook()
        return sent

    def dispatch():
        limits = num_tokens, shape.num_experts
        return with_hooks(
            [rank.low_latency_dispatch(x, i, *limits, return_recv_hook=True) for rank, x, i, _, _ in inputs]
        )

    def combine():
        return with_hooks(
            [
                rank.low_latency_combine(y, i, w, sent[2], return_recv_hook=True)
                for (rank, _, i, w, y), sent in zip(inputs, dispatched, strict=True)
            ]
        )

    dispatch_us, dispatched = time_us(dispatch)
    combine_us, combined = time_us(combine)
    for rank in ranks:
        rank.synchronize()
    torch_dispatch_us, torch_combine_us, expected = torch_steps(x, ids, weights, y)
    torch.testing.assert_close(torch.cat([each[0] for each in combined]), expected, rtol=0.02, atol=0.02)
    return {
        "dispatch, us per rank (target: at most 15)": dispatch_us / num_ranks,
        "combine, us per rank (target: at most 25)": combine_us / num_ranks,
        "times compiled torch (target: 3)": (torch_dispatch_us + torch_combine_us) / (dispatch_us + combine_us),
    }


def high_throughput(num_tokens, shape):
    """One rank, as these calls have no hooks. Each token still passes through the buffer."""
    (buffer,) = buffers(1, num_nvl_bytes=Config(20, 6, 4096).get_nvl_buffer_size_hint(2 * shape.hidden, 1))
    ids, weights = (tensor.to(DEVICE) for tensor in workloads.random_routings(shape, num_tokens, 1)[0])
    x = torch.randn(num_tokens, shape.hidden, dtype=torch.bfloat16, device=DEVICE)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, shape.num_experts)
    config = Config(4 if INTERPRETED else 2 * torch.cuda.get_device_properties(DEVICE).multi_processor_count)
    dispatch_us, (recv_x, _, _, _, handle, _) = time_us(
        lambda: buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids, weights, 1, num_tokens, config)
    )
    combine_us, (combined, _, _) = time_us(lambda: buffer.combine(recv_x, handle, config=config))
    buffer.synchronize()
    assert torch.equal(combined, x)
    copy_us, _ = time_us(lambda: recv_x.copy_(x))
    return {
        "high-throughput dispatch, share of the copy rate (target: 0.7)": copy_us / dispatch_us,
        "high-throughput combine, share of the copy rate (target: 0.7)": copy_us / combine_us,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    shape = workloads.Shape(256, 2, 8) if INTERPRETED else workloads.SHAPES["deepseek-v3"]
    figures = {}
    for measure, sizes in (
        (low_latency, (2, 2) if INTERPRETED else (8, 128)),
        (high_throughput, (8 if INTERPRETED else 4096,)),
    ):
        figures |= measure(*sizes, shape)
        if args.json:
            args.json.write_text(json.dumps(figures, indent=2))
    print("Interpreted on the CPU." if INTERPRETED else f"{torch.cuda.get_device_name()}, without NVLink or RDMA.")
    for name, value in figures.items():
        print(f"{name}: {value:.2f}")


if __name__ == "__main__":
    main()
