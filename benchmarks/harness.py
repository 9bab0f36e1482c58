"""Starts the ranks, times contenders side by side, and reports."""

import argparse
import ctypes
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def parser(description):
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("--ranks", type=int, help="default: one per GPU where there are several, else 2")
    result.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() > 1 else "cpu")
    result.add_argument("--seconds", type=float, default=1.5, help="time for each contender on each input")
    result.add_argument("--json", type=Path, help="also write the results to this file")
    result.add_argument("--check", action="store_true", help="exit non-zero if a target is missed")
    return result


def _start_gloo(**keywords):
    """gloo's threads inherit the batch policy, which stops them spinning on locks where cores are short."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", **keywords)
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def is_under_mpi():
    return bool({"PMI_RANK", "PMIX_RANK"} & os.environ.keys())


def find_mpiexec():
    path = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return path or sys.exit('mpiexec is missing. Run `pip install ".[bench]"`, or use torchrun to leave out MPI.')


class Ranks:
    """Joins the ranks that torchrun started. Without torchrun, it starts the script again under mpiexec."""

    def __init__(self, args):
        self.args, self.comm = args, None
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        if "RANK" in os.environ:
            _start_gloo()
        else:
            self._join_mpi(args.ranks or (torch.cuda.device_count() if args.device == "cuda" else 2))
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = torch.device("cpu")
        if args.device == "cuda":
            self.device = torch.device("cuda", self.rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // self.size))
        # malloc keeps what is freed, so that the peers' temporary tensors take no page faults.
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)

    def _join_mpi(self, num_ranks):
        if not is_under_mpi():
            mpiexec = find_mpiexec()
            os.execv(mpiexec, [mpiexec, "-n", str(num_ranks), sys.executable, *sys.argv])
        from mpi4py import MPI

        self.comm = MPI.COMM_WORLD
        self._folder = tempfile.TemporaryDirectory()
        store = f"file://{self.comm.bcast(self._folder.name)}/store"
        _start_gloo(init_method=store, rank=self.comm.rank, world_size=self.comm.size)

    def time(self, contenders, turns=3):
        """Times each `contender(call_index)` in several turns. A call's time is that of its slowest rank."""
        samples = {name: [] for name in contenders}
        counts = {}
        for name, contender in contenders.items():
            self._sample(contender, 2)
            counts[name] = max(2, int(self.args.seconds / turns / min(self._sample(contender, 3))))
        for _ in range(turns):
            for name, contender in contenders.items():
                warm_up = counts[name] // 10 + 1  # the last contender has left the caches cold
                samples[name] += self._sample(contender, warm_up + counts[name])[warm_up:]
        return {
            name: {"median_us": 1e6 * statistics.median(secs), "p99_us": 1e6 * sorted(secs)[len(secs) * 99 // 100]}
            for name, secs in samples.items()
        }

    def _sample(self, contender, count):
        is_cuda = self.device.type == "cuda"
        dist.barrier()
        marks = [time.perf_counter()]
        for index in range(count):
            contender(index)
            if is_cuda:
                torch.cuda.synchronize()
            marks.append(time.perf_counter())
        secs = torch.tensor(marks, dtype=torch.float64).diff()
        dist.all_reduce(secs, dist.ReduceOp.MAX)
        return secs.tolist()

    def finish(self, results, targets, show=None):
        """`results` maps each input to its timings. `targets` lists (what, measured, at least)."""
        dist.barrier()
        dist.destroy_process_group()
        if self.rank == 0:
            if results:
                (show or print_table)(results)
            for what, measured, least in targets:
                print(f"{'met   ' if measured >= least else 'MISSED'} {what}: {measured:.2f} (target {least})")
            if self.args.json:
                self.args.json.write_text(json.dumps({"results": results, "targets": targets}, indent=2))
        if self.args.check and any(measured < least for _, measured, least in targets):
            sys.exit(1)


def print_table(results):
    names = list(dict.fromkeys(name for timings in results.values() for name in timings))
    rows = [["median (p99), us", *names]]
    for label, timings in results.items():
        cells = (
            "{median_us:,.0f} ({p99_us:,.0f})".format(**timings[name]) if name in timings else "" for name in names
        )
        rows.append([label, *cells])
    print_rows(rows)


def print_rows(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def speedup(timings, peer, ours="deep_ep_py"):
    return timings[peer]["median_us"] / timings[ours]["median_us"]
