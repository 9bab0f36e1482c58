"""The links for CPU tensors: shared memory to the ranks on this host, and a relay to the others."""

from deep_ep_py.layout import BufferLayout
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.interface import Link
from deep_ep_py.links.presence import Presence
from deep_ep_py.links.segment import share_segments
from deep_ep_py.links.torch_link import TorchRelay


def connect(bootstrap: Bootstrap, presence: Presence, layout: BufferLayout, is_one_host: bool) -> Link:
    segments = share_segments(bootstrap, layout.num_bytes)
    buffers = {rank: each.memory for rank, each in enumerate(segments) if each is not None and rank in presence.pids}
    far = [rank for rank in range(bootstrap.num_ranks) if rank not in buffers]
    relay = None if is_one_host else TorchRelay(bootstrap, presence, layout, buffers[bootstrap.rank], far)
    if relay is not None:
        buffers |= {rank: wire.mirror for rank, wire in relay.wires.items()}
    return Link(
        memory=buffers[bootstrap.rank],
        addresses=[buffers[rank].data_ptr() for rank in range(bootstrap.num_ranks)],
        names=["torch" if rank in far else "shared memory" for rank in range(bootstrap.num_ranks)],
        reasons=[""] * bootstrap.num_ranks,
        host_of=presence.host_of,
        relay=relay,
        resources=buffers,
        close=(lambda: None) if relay is None else relay.close,
    )
