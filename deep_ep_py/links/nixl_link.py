"""Carries frames with NIXL: UCX over RDMA or TCP.

A frame is a notification, and a large message is one write that its frame follows. A notification can overtake a write,
so frames are numbered. NIXL's own progress thread is slow where cores are short. So the thread that waits polls, and
one of ours does between calls.
"""

import base64
import contextlib
import threading
import time

import torch

from deep_ep_py.links.bootstrap import Bootstrap
from deep_ep_py.links.nixl_agent import NixlAgent, NixlError, NixlTransfer
from deep_ep_py.links.wire import Wire

_NUMBER_BYTES = 8
_MOST_EARLY_FRAMES = 1 << 16
_GREETING_SECS = 10.0
_WORK_SECS = 10e-6  # NIXL does not say whether a poll has moved bytes, but one that has takes longer than this
_SPIN_SECS = 2e-3
_NAP_SECS = 200e-6
_IDLE_SECS = 0.05


class NixlCarrier:
    name = "NIXL"
    inline_bytes = 48 << 10

    def __init__(self, bootstrap: Bootstrap, memory: torch.Tensor, far: list[int], sources: list[torch.Tensor]) -> None:
        """`sources` is the memory that messages are sent from. It raises on all ranks or on none."""
        self._lock = threading.RLock()
        self._inbox: dict[int, dict[int, bytes]] = {peer: {} for peer in far}
        self._num_sent, self._num_applied = dict.fromkeys(far, 0), dict.fromkeys(far, 0)
        self._writes: list[NixlTransfer] = []
        self._lost: set[int] = set()
        self._names: dict[int, str] = {}
        self._last_work = self._last_wait = 0.0
        self._has_work, self._is_waiting, self._is_closed = threading.Event(), False, False
        with contextlib.ExitStack() as on_failure:

            def offer() -> list:
                self._agent = on_failure.enter_context(contextlib.closing(NixlAgent()))
                self._agent.register(memory.data_ptr(), memory.nbytes)
                metadata = self._agent.metadata()  # before the sources, which peers have no business with
                for source in sources:
                    self._agent.register(source.data_ptr(), source.nbytes)
                return [base64.b64encode(metadata).decode(), memory.data_ptr()]

            offers = bootstrap.gather(bootstrap.together(offer))
            self._addresses = {peer: int(offers[peer][1]) for peer in far}
            bootstrap.together(lambda: self._connect({peer: offers[peer][0] for peer in far}, bootstrap.timeout_secs))
            on_failure.pop_all()

    def _connect(self, metadata: dict[int, str], timeout_secs: float) -> None:
        """UCX connects on first use, so an exchange of greetings shows whether it can. The second says "heard you"."""
        self._names = {peer: self._agent.add_peer(base64.b64decode(text)) for peer, text in metadata.items()}
        self._ranks = {name: peer for peer, name in self._names.items()}
        deadline = time.monotonic() + min(_GREETING_SECS, timeout_secs / 2)
        for number in range(2):
            for peer in self._names:
                self.send(peer, b"", None)
            while silent := [peer for peer, frames in self._inbox.items() if number not in frames]:
                if self._lost or time.monotonic() > deadline:
                    raise NixlError(f"NIXL cannot reach rank {min(self._lost or silent)}. Check UCX_NET_DEVICES.")
                time.sleep(_NAP_SECS)
                self._collect()
        for peer, frames in self._inbox.items():
            frames.clear()
            self._num_applied[peer] = 2

    def start(self, wires: dict[int, Wire]) -> None:
        self._wires = wires
        self._thread = threading.Thread(target=self._poll_between_calls, name="deep_ep_py", daemon=True)
        self._thread.start()

    def send(self, peer: int, frame: bytes, span: slice | None) -> None:
        """The wire's lock keeps one peer's frames in order."""
        frame = self._num_sent[peer].to_bytes(_NUMBER_BYTES) + frame
        self._num_sent[peer] += 1
        if peer in self._lost:
            return
        try:
            if span is None:
                return self._agent.notify(self._names[peer], frame)
            source, target = self._wires[peer].mirror.data_ptr() + span.start, self._addresses[peer] + span.start
            write = self._agent.prepare_write(self._names[peer], source, target, span.stop - span.start)
            if write.post(frame):
                write.release()
            else:
                self._writes.append(write)
        except NixlError:
            self._lost.add(peer)

    def fetch(self, peer: int, span: slice) -> None:
        """The write has come before its frame."""

    def poll(self) -> None:
        self._last_wait = time.perf_counter()
        self._advance()

    def go_on(self, is_waiting: bool) -> None:
        self._is_waiting = is_waiting
        if not self._has_work.is_set() and self._is_busy():
            self._last_work = time.perf_counter()
            self._has_work.set()

    def close(self) -> None:
        self._is_closed = True
        self._has_work.set()
        if self._thread is not threading.current_thread():  # the garbage collector can run on any thread
            self._thread.join()
        self._agent.close()

    def _is_busy(self) -> bool:
        return self._is_waiting or bool(self._writes) or any(wire.expects_a_frame() for wire in self._wires.values())

    def _poll_between_calls(self) -> None:
        while not self._is_closed:
            if time.perf_counter() - self._last_wait < _NAP_SECS:
                time.sleep(_SPIN_SECS)  # a caller is polling
                continue
            self._advance()
            self._has_work.clear()
            if not self._is_busy():
                self._has_work.wait(_IDLE_SECS)
            else:
                time.sleep(0)  # callers need the GIL

    def _advance(self) -> None:
        start = time.perf_counter()
        with self._lock:
            if self._is_closed:
                return
            lost = self._lost.copy()  # what a peer sent before it went still counts
            for peer in self._collect():
                frames, wire = self._inbox[peer], self._wires[peer]
                while self._num_applied[peer] in frames and not wire.has_ended.is_set():
                    self._num_applied[peer] += 1
                    wire.apply(memoryview(frames.pop(self._num_applied[peer] - 1))[_NUMBER_BYTES:])
            for write in self._writes.copy():
                self._check(write)
            for peer in lost:
                self._wires[peer].end(has_left=False)
        now = time.perf_counter()
        if now - start > _WORK_SECS:
            self._last_work = now
        elif now - self._last_work > _SPIN_SECS:
            time.sleep(_NAP_SECS)

    def _collect(self) -> list[int]:
        """Returns the peers that have new frames."""
        peers = []
        for name, messages in self._agent.notifications().items():
            if (peer := self._ranks.get(name)) is not None and peer not in self._lost:
                peers.append(peer)
                self._inbox[peer].update((int.from_bytes(frame[:_NUMBER_BYTES]), frame) for frame in messages)
                if len(self._inbox[peer]) > _MOST_EARLY_FRAMES:
                    self._lost.add(peer)
        return peers

    def _check(self, write: NixlTransfer) -> None:
        try:
            if not write.is_done():
                return
        except NixlError:
            self._lost.add(self._ranks[write.peer])
        self._writes.remove(write)
        write.release()
