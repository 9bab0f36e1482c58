"""Ways to reach other ranks' buffers."""

import torch

from deep_ep_py.layout import BufferLayout
from deep_ep_py.links import cpu, nvshmem
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.interface import Link
from deep_ep_py.links.presence import Presence


def connect(bootstrap: Bootstrap, presence: Presence, device: torch.device, layout: BufferLayout, choice: str) -> Link:
    """Makes this rank's buffer, and reaches the others' by the link that `choice` allows. Every rank calls it."""
    if choice != "auto" and (choice == "nvshmem") != (device.type == "cuda"):
        raise ValueError(f"link is {choice!r}, which does not carry tensors on {device}. Leave it at 'auto'.")
    is_one_host = not any(presence.host_of)
    if device.type == "cpu":
        return cpu.connect(bootstrap, presence, layout, is_one_host)
    if choice == "nvshmem" or not is_one_host:
        return nvshmem.connect(bootstrap, device, layout)
    from deep_ep_py.links import cuda_ipc  # CPU builds of torch lack what it imports

    return cuda_ipc.connect(bootstrap, presence, device, layout.num_bytes)
