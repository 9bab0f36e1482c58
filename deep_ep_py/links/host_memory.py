"""Buffers in host memory: shared with the ranks on this host, and relayed to the others.

These are the links for CPU tensors. GPUs that have no faster way use them too, and reach that memory over PCIe.
"""

import contextlib

import torch

from deep_ep_py import extras
from deep_ep_py.layout import BufferLayout
from deep_ep_py.links import cuda_memory
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.interface import Link
from deep_ep_py.links.loans import Loans
from deep_ep_py.links.nixl_link import NixlCarrier
from deep_ep_py.links.presence import Presence
from deep_ep_py.links.relay import Relay, sparse_zeros
from deep_ep_py.links.segment import share_segments
from deep_ep_py.links.torch_link import TorchCarrier
from deep_ep_py.links.wire import Carrier


def connect(bootstrap: Bootstrap, presence: Presence, device: torch.device, layout: BufferLayout, choice: str) -> Link:
    rank, ranks = bootstrap.rank, range(bootstrap.num_ranks)
    segments = share_segments(bootstrap, layout.num_bytes)
    near = {peer: each.memory for peer, each in enumerate(segments) if each is not None and peer in presence.pids}
    mirrors = {peer: sparse_zeros(layout.num_bytes) for peer in ranks if peer not in near}
    buffers = near | mirrors
    written = [mirror[span] for mirror in mirrors.values() for span in layout.spans_written_by(rank)]
    memory, relay, loans, name, reason = near[rank], None, None, "", ""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            memory = bootstrap.together(lambda: cuda_memory.pin(near, rank, written, device, stack))
        if mirrors:
            carrier, reason = _open_carrier(bootstrap, near[rank], list(mirrors), written, choice)
            relay = Relay(carrier, presence, layout, {rank: near[rank]} | mirrors, bootstrap.timeout_secs)
            name = carrier.name
            stack.callback(relay.close)
        elif device.type == "cpu" and not layout.can_shrink:  # a masked rank would go on reading
            loans = stack.enter_context(contextlib.closing(Loans(presence)))
        return Link(
            memory=memory,
            addresses=[buffers[peer].data_ptr() for peer in ranks],
            names=[name if peer in mirrors else "shared memory" for peer in ranks],
            reasons=[reason if peer in mirrors else "" for peer in ranks],
            host_of=presence.host_of,
            relay=relay,
            loans=loans,
            resources=buffers,
            close=stack.pop_all().close,
        )


def relay_status(bootstrap: Bootstrap, presence: Presence) -> Relay:
    """Heartbeats, errors and masks between hosts, for a link that carries only tokens."""
    layout = BufferLayout(bootstrap.num_ranks, 0, 0, can_shrink=False)
    far = [peer for peer in range(bootstrap.num_ranks) if peer not in presence.pids]
    buffers = {peer: sparse_zeros(layout.num_bytes) for peer in (bootstrap.rank, *far)}
    carrier, _ = _open_carrier(bootstrap, buffers[bootstrap.rank], far, [], "torch" if bootstrap.has_store else "nixl")
    return Relay(carrier, presence, layout, buffers, bootstrap.timeout_secs)


def _open_carrier(
    bootstrap: Bootstrap, memory: torch.Tensor, far: list[int], sources: list[torch.Tensor], choice: str
) -> tuple[Carrier, str]:
    """Returns the carrier, and why it is not the faster one."""
    if choice == "torch":
        return TorchCarrier(bootstrap), ""
    if choice == "nixl" or not bootstrap.has_store:
        return NixlCarrier(bootstrap, memory, far, sources), ""
    reason = bootstrap.first_objection(lambda: extras.require("nixl", "The NIXL link"))
    if not reason:
        try:
            return NixlCarrier(bootstrap, memory, far, sources), ""
        except (RuntimeError, ImportError, OSError) as error:  # a broken install too, as every rank must go on alike
            reason = str(error)
    return TorchCarrier(bootstrap), reason
