"""What `Buffer` and `ElasticBuffer` have in common."""

from typing import Any, Self

import torch

from deep_ep_py.exchange.session import Session
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.trace import Recorder, open_recorder
from deep_ep_py.trace.cuda import CudaTap
from deep_ep_py.trace.format import new_run_name
from deep_ep_py.trace.tap import Tap


class Endpoint:
    """One rank's end of an exchange. As a context manager, it destroys itself on leaving."""

    def __init__(self, session: Session, bootstrap: Bootstrap, **sizes: int) -> None:
        """`sizes` are for the log."""
        self._session = session
        self.rank = session.rank
        self.device = session.torch_device
        self.recorder: Recorder | None = None
        """This rank's operation log, or None if `trace_dir` is not set."""
        self._start_recording(bootstrap, sizes)

    def _start_recording(self, bootstrap: Bootstrap, sizes: dict[str, int]) -> None:
        """The ranks' logs get one name. Every rank takes part, since it cannot know whether another is recording."""
        session, options = self._session, self._session.options
        names = [name for name in bootstrap.gather(new_run_name() if options.trace_dir else None) if name]
        if names:
            self.recorder = bootstrap.together(lambda: open_recorder(options, self.rank, session.num_ranks))
        if self.recorder is not None:
            self.recorder.writer.series.join(names[0])
            self.recorder.declare(
                "buffer",
                **sizes,
                enable_shrink=session.layout.can_shrink,
                device=self.device.type,
                links=self.stats()["links"],
                **{name: getattr(options, name) for name in ("kernels", "link", "instruction_set")},
            )
            (CudaTap if self.device.type == "cuda" else Tap)(session, self.recorder)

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
