"""Ways to reach other ranks' buffers."""

import torch

from deep_ep_py.layout import BufferLayout
from deep_ep_py.links import shared_memory
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.interface import Link
from deep_ep_py.links.presence import Presence


def connect(bootstrap: Bootstrap, presence: Presence, device: torch.device, layout: BufferLayout, choice: str) -> Link:
    """Makes this rank's buffer, and reaches the others' by the link that `choice` allows. Every rank calls it."""

    def check() -> None:
        if choice != "auto":
            raise ValueError(f"link is {choice!r}, which carries CUDA tensors, but device is {device}.")
        if far := [rank for rank in range(bootstrap.num_ranks) if rank not in presence.pids]:
            raise ValueError(
                f"Rank {bootstrap.rank} cannot share memory with rank {far[0]}. For CPU tensors, all ranks must run "
                "on one host, as one user, in one PID namespace."
            )

    bootstrap.together(check)
    return shared_memory.connect(bootstrap, layout.num_bytes)
