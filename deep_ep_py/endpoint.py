"""What `Buffer` and `ElasticBuffer` have in common."""

from typing import Any, Self

import torch

from deep_ep_py.exchange.session import Session
from deep_ep_py.trace import open_recorder


class Endpoint:
    """One rank's end of an exchange. As a context manager, it destroys itself on leaving."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.rank = session.rank
        self.device = session.torch_device
        self.recorder = open_recorder(session.options, session.rank, session.num_ranks)
        """This rank's operation log, or None if `trace_dir` is not set."""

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
