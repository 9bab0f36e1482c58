"""Carries frames over a private gloo group. It needs nothing but torch."""

import contextlib
import secrets
import threading
from typing import Any

import torch
import torch.distributed as dist

from deep_ep_py.layout import FRAME_HEAD_BYTES
from deep_ep_py.links import gloo
from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.wire import Wire

_JOIN_SECS = 1.0


class TorchCarrier:
    """gloo cannot say whether a receive is done without blocking, so each peer has a thread."""

    name = "torch"
    inline_bytes = 256 << 10
    poll = None

    def __init__(self, bootstrap: Bootstrap) -> None:
        store = dist.PrefixStore(f"deep_ep_py/{bootstrap.gather(secrets.token_hex(8))[0]}", bootstrap.store())
        # Groups of its own, since closing one is the only way to end a receive. gloo sends when the receiver asks, and
        # on one connection that request would queue behind the data going the other way. So each direction has one.
        self._rank, place = bootstrap.rank, (bootstrap.rank, bootstrap.num_ranks, bootstrap.timeout_secs)
        self._groups = bootstrap.together(
            lambda: [gloo.new_group(dist.PrefixStore(way, store), *place) for way in ("up", "down")]
        )

    def start(self, wires: dict[int, Wire]) -> None:
        self._wires = wires
        self._threads = {
            peer: threading.Thread(target=self._receive_all, args=(peer, wire), name="deep_ep_py", daemon=True)
            for peer, wire in wires.items()
        }
        for thread in self._threads.values():
            thread.start()

    def send(self, peer: int, frame: bytes, span: slice | None) -> Any:
        parts, works = [torch.frombuffer(bytearray(frame), dtype=torch.uint8)], []
        if span is not None:
            parts.append(self._wires[peer].mirror[span])
        with contextlib.suppress(RuntimeError):  # the receiving thread reports a broken connection
            for part in parts:
                works.append(self._groups[peer < self._rank].send([part], peer, 0))
        return works

    def fetch(self, peer: int, span: slice) -> None:
        self._receive(peer, self._wires[peer].memory[span])

    def go_on(self, is_waiting: bool) -> None:
        pass

    def close(self) -> None:
        for peer, thread in self._threads.items():
            if not self._wires[peer].has_ended.is_set():
                gloo.hang_up(self._groups[self._rank < peer], peer)
            if thread is not threading.current_thread():  # the garbage collector can run on any thread
                thread.join(_JOIN_SECS)
        del self._groups

    def _receive(self, peer: int, tensor: torch.Tensor) -> None:
        gloo.receive(self._groups[self._rank < peer], peer, tensor)

    def _receive_all(self, peer: int, wire: Wire) -> None:
        frame = torch.zeros(FRAME_HEAD_BYTES + self.inline_bytes, dtype=torch.uint8, device="cpu")
        view = frame.numpy().data
        try:
            while not wire.has_ended.is_set():
                self._receive(peer, frame)
                wire.apply(view)
        except RuntimeError:
            wire.end(has_left=False)
