"""Runs a test's body in several real processes."""

import atexit
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist

from deep_ep_py import Buffer, ElasticBuffer
from deep_ep_py.links import presence

_DEADLINE_SECS = 240
_context = multiprocessing.get_context("forkserver")  # each rank starts with these modules already imported
_context.set_forkserver_preload(["torch", "pytest", "deep_ep_py", "tests.ranks"])

BACKENDS = {
    "native": {"DEEP_EP_KERNELS": "native"},
    "triton": {"DEEP_EP_KERNELS": "triton", "TRITON_INTERPRET": "1"},
    "network": {"DEEP_EP_KERNELS": "native", "DEEP_EP_LINK": "torch"},
    "nixl": {"DEEP_EP_KERNELS": "native", "DEEP_EP_LINK": "nixl", "UCX_TLS": "tcp"},
    "cuda": {"DEEP_EP_KERNELS": "triton"},
}

USUAL = ("native", "triton", "network", "cuda")  # NIXL takes a second to start


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    backend: str
    host_of: tuple | None = None  # where a combine sums on each host first

    @property
    def device(self):
        return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if self.backend == "cuda" else "cpu")

    @property
    def is_fast(self):
        """Whether there is time for many cases. The others are interpreted, or compiled for each shape."""
        return self.backend in ("native", "network", "nixl")

    def put(self, *tensors):
        moved = tuple(tensor.to(self.device) for tensor in tensors)
        return moved[0] if len(moved) == 1 else moved

    def split_into(self, host_of):
        """Hides the shared memory of other hosts' ranks from later buffers, as a PID namespace would."""
        sys.modules["nixl"] = None  # as if it were not installed: it takes a second to start
        share = presence.share_segments
        presence.share_segments = lambda *args: [
            each if host_of[rank] == host_of[self.rank] else None for rank, each in enumerate(share(*args))
        ]
        return replace(self, host_of=tuple(host_of))

    def buffer(self, num_rdma_bytes=4 << 20, num_nvl_bytes=1 << 20, group=None, **keywords):
        return Buffer(group or dist.group.WORLD, num_nvl_bytes, num_rdma_bytes, True, device=self.device, **keywords)

    def elastic(self, num_bytes=1 << 20, **keywords):
        return ElasticBuffer(dist.group.WORLD, num_bytes, device=self.device, **keywords)


def on_ranks(*sizes, backends=USUAL, killed=()):
    """Makes a test of `body(world, ...)`, for each number of ranks and each backend. Ranks in `killed` must die."""

    def decorate(body):
        @functools.wraps(body)
        def test(backend, num_ranks, **arguments):
            _run(body, backend, num_ranks, arguments, killed)

        own = list(inspect.signature(body).parameters.values())[1:]
        ours = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("backend", "num_ranks")]
        test.__signature__ = inspect.Signature(ours + own)
        marked = [pytest.param(backend, marks=getattr(pytest.mark, backend)) for backend in backends]
        return pytest.mark.parametrize("backend", marked)(pytest.mark.parametrize("num_ranks", sizes)(test))

    return decorate


def _run(body, backend, num_ranks, arguments, killed):
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(
                target=_main, args=(body.__module__, body.__name__, World(rank, num_ranks, backend), folder, arguments)
            )
            for rank in range(num_ranks)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + _DEADLINE_SECS
            while running := [process for process in processes if process.is_alive()]:
                if os.listdir(folder) not in ([], ["store"]):  # a rank failed; give the others a moment to say why
                    deadline = min(deadline, time.monotonic() + 2)
                if time.monotonic() > deadline:
                    break
                multiprocessing.connection.wait([process.sentinel for process in running], timeout=0.5)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        reports = sorted((entry for entry in os.scandir(folder) if entry.name != "store"), key=os.path.getmtime)
        if reports:
            pytest.fail("\n".join(f"{entry.name}\n{_read(entry)}" for entry in reports), pytrace=False)
        assert not running, f"still running after {_DEADLINE_SECS} s"
        assert [process.exitcode for process in processes] == [-9 * (rank in killed) for rank in range(num_ranks)]


def _read(path):
    with open(path) as file:
        return file.read()


def _main(module, name, world, folder, arguments):
    try:
        os.environ.update(BACKENDS[world.backend], GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
        torch.set_num_threads(1)
        if world.backend == "cuda":
            os.environ["LOCAL_RANK"] = str(world.rank % torch.cuda.device_count())  # transformers goes by it too
            torch.cuda.set_device(world.device)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=world.rank, world_size=world.size)
        inspect.unwrap(getattr(importlib.import_module(module), name))(world, **arguments)
        if world.backend == "cuda":
            torch.cuda.synchronize()
        atexit._run_exitfuncs()  # as at a program's end, which delivers its last messages
    except BaseException:
        with open(f"{folder}/rank {world.rank}", "w") as file:
            traceback.print_exc(file=file)
        os._exit(1)
    os._exit(0)
