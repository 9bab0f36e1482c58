"""The link for CPU tensors on one host."""

from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.interface import Link
from deep_ep_py.links.segment import share_segments


def connect(bootstrap: Bootstrap, num_bytes: int) -> Link:
    buffers = [segment.memory for segment in share_segments(bootstrap, num_bytes) if segment is not None]
    return Link(
        memory=buffers[bootstrap.rank],
        addresses=[buffer.data_ptr() for buffer in buffers],
        resources=buffers,
    )
