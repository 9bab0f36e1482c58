"""Ways to reach other ranks' buffers."""

import torch

from deep_ep_py.layout import BufferLayout
from deep_ep_py.links import nvshmem, shared_memory
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.interface import Link
from deep_ep_py.links.presence import Presence


def connect(bootstrap: Bootstrap, presence: Presence, device: torch.device, layout: BufferLayout, choice: str) -> Link:
    """Makes this rank's buffer, and reaches the others' by the link that `choice` allows. Every rank calls it."""
    far = bootstrap.gather(next((rank for rank in range(bootstrap.num_ranks) if rank not in presence.pids), None))
    apart = [(rank, other) for rank, other in enumerate(far) if other is not None]
    if device.type == "cuda":
        if apart or choice == "nvshmem":
            return nvshmem.connect(bootstrap, device, layout)
        from deep_ep_py.links import cuda_ipc  # CPU builds of torch lack what it imports

        return cuda_ipc.connect(bootstrap, presence, device, layout.num_bytes)
    if choice != "auto":
        raise ValueError(f"link is {choice!r}, which carries CUDA tensors, but device is {device}.")
    if apart:
        raise ValueError(
            f"Rank {apart[0][0]} cannot share memory with rank {apart[0][1]}. For CPU tensors, all ranks must run on "
            "one host, as one user, in one PID namespace."
        )
    return shared_memory.connect(bootstrap, layout.num_bytes)
