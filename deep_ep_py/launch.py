"""Runs a command's body on every rank: those that torchrun has started, or else new ones on this host."""

import atexit
import json
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from deep_ep_py.errors import ExchangeError
from deep_ep_py.text import Table, printable

_MAX_LOCAL_RANKS = 64


def is_under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def default_num_ranks() -> int:
    return int(os.environ["WORLD_SIZE"]) if is_under_torchrun() else 2


def say(*lines: str | Table) -> None:
    """Prints on one rank only."""
    if lines and (not is_under_torchrun() or os.environ["RANK"] == "0"):
        print(*(line if isinstance(line, Table) else printable(line) for line in lines), sep="\n", flush=True)


def on_ranks(body: Callable[..., Any], args: tuple, num_ranks: int, device: str, timeout_secs: float) -> list[Any]:
    """Calls `body(*args)` in a gloo group, and returns each rank's result, which must be what JSON holds."""
    if is_under_torchrun():
        if not dist.is_initialized():
            _take_device(device, int(os.environ.get("LOCAL_RANK", 0)))
            dist.init_process_group("gloo", timeout=timedelta(seconds=timeout_secs))
            atexit.register(dist.destroy_process_group)
        if dist.get_world_size() != num_ranks:
            raise ValueError(f"This needs {num_ranks} ranks, but torchrun started {dist.get_world_size()}.")
        return gather(body(*args))

    if not 1 <= num_ranks <= _MAX_LOCAL_RANKS:
        raise ValueError(f"This needs {num_ranks} ranks, but only 1 to {_MAX_LOCAL_RANKS} start here. Use torchrun.")
    multiprocessing.set_forkserver_preload([body.__module__])  # so that torch is imported once, not for each rank
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # it warns of each rank that it ends
    with tempfile.TemporaryDirectory() as folder:
        setup = Path(folder), num_ranks, device, timeout_secs, dict(os.environ)
        ranks = torch.multiprocessing.start_processes(
            _main, (body, args, *setup), num_ranks, join=False, start_method="forkserver"
        )
        try:
            while not ranks.join():
                pass
        except torch.multiprocessing.ProcessExitedException as error:
            first = min(Path(folder).glob("error-*"), key=lambda path: path.stat().st_mtime_ns, default=None)
            cause = first.read_text() if first and not error.signal_name else str(error).replace("process", "rank")
            raise ExchangeError(cause) from None
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return [json.loads(Path(folder, f"result-{rank}").read_text()) for rank in range(num_ranks)]


def world() -> dist.ProcessGroup:
    """The group of the ranks that run a body."""
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, as JSON of any length."""
    mine = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    longest = torch.tensor(len(mine))
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    rows = [torch.empty(int(longest), dtype=torch.uint8) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, torch.nn.functional.pad(mine, (0, int(longest) - len(mine)), value=ord(" ")))
    return [json.loads(row.numpy().tobytes()) for row in rows]


def _main(
    rank: int,
    body: Callable[..., Any],
    args: tuple,
    folder: Path,
    num_ranks: int,
    device: str,
    timeout_secs: float,
    environment: dict[str, str],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo", **environment})
    torch.set_num_threads(min(torch.get_num_threads(), max(1, len(os.sched_getaffinity(0)) // num_ranks)))
    try:
        _take_device(device, rank)
        store = dist.FileStore(str(folder / "store"), -1)
        timeout = timedelta(seconds=timeout_secs)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=num_ranks, timeout=timeout)
        (folder / f"result-{rank}").write_text(json.dumps(body(*args)))
        dist.barrier()
        dist.destroy_process_group()
    except (ValueError, TypeError, RuntimeError, ImportError, OSError, MemoryError) as error:
        (folder / f"error-{rank}").write_text(f"rank {rank}: {str(error) or type(error).__name__}", errors="replace")
        os._exit(1)


def _take_device(device: str, local_rank: int) -> None:
    if device == "cuda":
        if not torch.cuda.is_available():
            raise ValueError("The device is cuda, but torch finds no GPU. Pass --device cpu.")
        torch.cuda.set_device(local_rank % torch.cuda.device_count())


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
