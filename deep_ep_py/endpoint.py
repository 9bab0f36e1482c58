"""What `Buffer` and `ElasticBuffer` have in common."""

from typing import Any, Self

import torch
from torch.distributed import ProcessGroup

from deep_ep_py.exchange.session import Session
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.trace import open_recorder
from deep_ep_py.trace.cuda import CudaTap
from deep_ep_py.trace.format import new_run_name
from deep_ep_py.trace.tap import Tap

_SIZES = ("num_rdma_bytes", "num_nvl_bytes", "num_bytes", "num_max_tokens_per_rank")


class Endpoint:
    """One rank's end of an exchange. As a context manager, it destroys itself on leaving."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.rank = session.rank
        self.device = session.torch_device
        self.recorder = open_recorder(session.options, session.rank, session.num_ranks)
        """This rank's operation log, or None if `trace_dir` is not set."""

    @property
    def group(self) -> Any:
        """The process group, or the MPI communicator, that the buffer was built on."""
        return self._group

    @group.setter
    def group(self, group: Any) -> None:
        is_first, self._group = not hasattr(self, "_group"), group
        if is_first:
            self._start_recording()

    def _start_recording(self) -> None:
        """The ranks' logs get one name. Every rank takes part, since it cannot know whether another is recording."""
        session, recorder, group = self._session, self.recorder, self._group
        name = Bootstrap(
            group if isinstance(group, ProcessGroup) else None, group, session.options.timeout_secs
        ).gather(new_run_name())[0]
        if recorder is not None:
            recorder.writer.series.join(name)
            sizes = {size: getattr(self, size) for size in _SIZES if hasattr(self, size)}
            sizes["enable_shrink"] = session.layout.can_shrink
            settings = {key: getattr(session.options, key) for key in ("kernels", "link", "instruction_set")}
            recorder.declare("buffer", **sizes, device=self.device.type, links=self.stats()["links"], **settings)
            (CudaTap if self.device.type == "cuda" else Tap)(session, recorder)

    def destroy(self) -> None:
        """Frees the buffer, and waits for no other rank's call. It also happens when the last reference goes."""
        self._session.destroy()
        if self.recorder is not None:
            self.recorder.close()

    def synchronize(self) -> None:
        """Waits for the calls queued on a GPU, and raises what they reported. CPU calls have raised already."""
        self._session.synchronize()

    def stats(self) -> dict[str, Any]:
        """Which link reaches each rank, why, and the bytes that each has carried. `docs/hosts.md` lists the keys."""
        return self._session.stats()

    def get_comm_stream(self) -> torch.Stream:
        """The stream on which asynchronous calls run."""
        return self._session.device.comm_stream()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()
