"""How ranks tell each other where their memory is: JSON, over the caller's process group or MPI communicator."""

import json
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from deep_ep_py.errors import ExchangeError, ExchangeTimeoutError, MismatchError

_SHORT_BYTES = 1024  # a longer value takes a second collective
_MOST_BYTES = 1 << 20
_FAILURE_CHARACTERS = 500
Result = TypeVar("Result")


class Bootstrap:
    def __init__(self, group: dist.ProcessGroup | None, comm: Any, timeout_secs: float) -> None:
        self._group, self._comm, self.timeout_secs = group, comm, timeout_secs
        if isinstance(group, dist.ProcessGroup):
            self.rank, self.num_ranks = group.rank(), group.size()
        elif group is not None:
            raise TypeError(f"group is {group!r}, but must be a torch.distributed.ProcessGroup that has this rank.")
        elif hasattr(comm, "Iallgather"):
            self.rank, self.num_ranks = comm.Get_rank(), comm.Get_size()
        else:
            raise TypeError(
                f"group is None and comm is {comm!r}. Pass a process group, such as torch.distributed.group.WORLD, "
                "or an mpi4py communicator as comm."
            )

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        text = json.dumps(value).encode()
        try:
            rows = self._gather_bytes(text if len(text) <= _SHORT_BYTES else b"#%d" % len(text), _SHORT_BYTES)
            if lengths := [int(row[1:]) for row in rows if row.startswith(b"#")]:
                rows = self._gather_bytes(text, min(max(_SHORT_BYTES, *lengths), _MOST_BYTES))
            return [json.loads(row) for row in rows]
        except ValueError:
            raise MismatchError("Another rank made some other collective call while this one built a buffer.") from None

    def agree(self, **values: Any) -> None:
        """Raises on every rank unless all have the same `values`."""
        for rank, theirs in enumerate(self.gather(values)):
            for name, value in values.items():
                if theirs[name] != value:
                    raise MismatchError(
                        f"Ranks disagree on {name}: rank {self.rank} has {value}, but rank {rank} has {theirs[name]}.",
                        rank,
                    )

    def hosts(self, reached: list[int]) -> list[int]:
        """Numbers each rank's host from 0. Ranks share one if they have `reached` the memory of the same ranks."""
        keys = self.gather(hex(sum(1 << rank for rank in reached)))
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return [numbers[key] for key in keys]

    def together(self, action: Callable[[], Result]) -> Result:
        """Runs `action`, and returns once all ranks have. If it fails on any rank, every rank raises."""
        try:
            result = action()
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}"[:_FAILURE_CHARACTERS])
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise ExchangeError(f"Rank {rank} could not build its buffer. {failure}", rank)
        return result

    def first_objection(self, check: Callable[[], Any]) -> str:
        """What `check` raises on the first rank on which it raises a RuntimeError, or nothing."""
        objection = ""
        try:
            check()
        except RuntimeError as error:
            objection = f"On rank {self.rank}: {error}"[:_FAILURE_CHARACTERS]
        return next(filter(None, self.gather(objection)), "")

    @property
    def has_store(self) -> bool:
        return self._group is not None

    def store(self) -> dist.Store:
        if self._group is None:
            raise ValueError("link is 'torch', which needs a process group. With comm, use link='nixl'.")
        return self._group.get_group_store()

    def _gather_bytes(self, text: bytes, num_bytes: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(text.ljust(num_bytes)[:num_bytes]), dtype=torch.uint8)
        everyone = self._gather_by_mpi(mine) if self._group is None else self._gather_by_torch(self._group, mine)
        return [row.tobytes() for row in everyone.numpy()]

    def _gather_by_torch(self, group: dist.ProcessGroup, mine: torch.Tensor) -> torch.Tensor:
        if "cpu:" not in dist.get_backend_config(group):
            mine = mine.cuda()
        rows = [torch.empty_like(mine) for _ in range(self.num_ranks)]
        try:
            work = dist.all_gather(rows, mine, group=group, async_op=True)
            assert work is not None
            work.wait(timedelta(seconds=self.timeout_secs))
        except RuntimeError as error:
            raise ExchangeError(f"Not every rank came to build the buffer: {error}") from error
        return torch.stack(rows).cpu()

    def _gather_by_mpi(self, mine: torch.Tensor) -> torch.Tensor:
        everyone = mine.new_empty(self.num_ranks, len(mine))
        request = self._comm.Iallgather(mine.numpy(), everyone.numpy())
        deadline = time.monotonic() + self.timeout_secs
        while not request.Test():
            if time.monotonic() > deadline:
                raise ExchangeTimeoutError(f"Not every rank came to build the buffer within {self.timeout_secs} s.")
            time.sleep(0.001)
        return everyone
