"""Ways to reach other ranks' buffers, and the choice among them."""

import dataclasses
import functools
import logging
from pathlib import Path

import torch

from deep_ep_py.layout import BufferLayout
from deep_ep_py.links import host_memory, nvshmem
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.interface import Link
from deep_ep_py.links.presence import Presence

RELAYED_CHOICES = ("torch", "nixl")  # they treat every peer as if it were on another host
_NOT_SHARED = "Some ranks on one machine cannot open each other's memory, which takes the same user and PID namespace."


def connect(bootstrap: Bootstrap, presence: Presence, device: torch.device, layout: BufferLayout, choice: str) -> Link:
    """Makes this rank's buffer, and reaches the others' by the link that `choice` allows. Every rank calls it."""
    if choice == "nvshmem" and device.type != "cuda":
        raise ValueError(f"link is {choice!r}, which does not carry tensors on {device}. Leave it at 'auto'.")
    link: Link | str = ""
    if device.type == "cuda" and choice not in RELAYED_CHOICES:
        link = _connect_gpus(bootstrap, presence, device, layout, choice)
    objection = link if isinstance(link, str) else ""
    if isinstance(link, str):
        link = host_memory.connect(bootstrap, presence, device, layout, choice)
    if choice != "auto":
        return link

    machines = bootstrap.gather(Path("/proc/sys/kernel/random/boot_id").read_text())
    reasons = []
    for peer, reason in enumerate(link.reasons):
        is_split = machines[peer] == machines[bootstrap.rank] and peer not in presence.pids
        reasons.append(" ".join(filter(None, [_NOT_SHARED * is_split, objection * (peer != bootstrap.rank), reason])))
        if reasons[-1] and bootstrap.rank == 0:
            _warn_once(f"deep_ep_py falls back to a slower link, {link.names[peer]}. {reasons[-1]}")
    return dataclasses.replace(link, reasons=reasons)


def _connect_gpus(
    bootstrap: Bootstrap, presence: Presence, device: torch.device, layout: BufferLayout, choice: str
) -> Link | str:
    """Returns the link, or why there is none."""
    is_one_host = not any(presence.host_of)
    if choice == "auto" and is_one_host:
        from deep_ep_py.links import cuda_ipc  # CPU builds of torch lack what it imports

        return cuda_ipc.connect(bootstrap, presence, device, layout.num_bytes)
    if choice == "auto" and (objection := bootstrap.first_objection(nvshmem.load)):
        return objection
    link = nvshmem.connect(bootstrap, device, layout)
    if is_one_host or not (bootstrap.has_store or layout.can_shrink):
        return link
    return dataclasses.replace(link, close=host_memory.relay_status(bootstrap, presence).close)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("deep_ep_py").warning(message)
