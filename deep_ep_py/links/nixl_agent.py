"""A NIXL agent, with types, one kind of error, and a lock. NIXL is imported when the first agent is made.

Memory is named by plain addresses. NIXL's own way to pass descriptors between processes is pickle, so it is not used.
"""

import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch

from deep_ep_py import extras
from deep_ep_py.errors import ExchangeError

_CPU = torch.device("cpu")
_IDLE_US = 100_000  # how long the progress thread sleeps if no event wakes it. With NIXL's default of 0 it spins
# Two full TCP bursts. A longer write runs into BBR's pacing, whose timers then cost the sender as much as the bytes.
_PIECE_BYTES = 120 << 10


class NixlError(ExchangeError):
    """NIXL refused a call, or lost the peer."""


class NixlAgent:
    """One end of any number of connections, over UCX. Any thread may call it.

    Over TCP a peer's reads and writes only advance while this agent does: during `notifications` and
    `NixlTransfer.is_done`, or at all times with `has_progress_thread`. A killed peer raises `NixlError`, but a stopped
    one does not, so callers bring a deadline. The agent listens on every device that `UCX_NET_DEVICES` allows.
    """

    def __init__(self, *, has_progress_thread: bool = False) -> None:
        extras.require("nixl", "The NIXL link")
        import nixl

        if "NIXL_LOG_LEVEL" not in os.environ:
            logging.getLogger("nixl").setLevel(logging.WARNING)
        self.name = f"deep_ep_py-{secrets.token_hex(8)}"
        self._lock = threading.RLock()
        self._transfers: set[NixlTransfer] = set()
        self._peers: set[str] = set()
        self._registered: dict[int, Any] = {}
        config = nixl.nixl_agent_config(enable_prog_thread=has_progress_thread, backends=["UCX"])
        config.prog_thread_delay_us = _IDLE_US
        try:
            self._agent = nixl.nixl_agent(self.name, config)
        except Exception as error:
            raise NixlError(f"NIXL could not start: {error}. Check UCX_NET_DEVICES and UCX_TLS.") from None

    def register(self, address: int, num_bytes: int, device: torch.device = _CPU) -> None:
        """Lets transfers use this memory until `close`. Peers learn of it from a later `metadata`."""
        region = [(address, num_bytes, device.index or 0, "")]
        self._registered[address] = self._call("register memory", lambda a: a.register_memory(region, _kind(device)))

    def deregister(self, address: int) -> None:
        """Over TCP, a peer's write that is under way may still land there."""
        self._call("release memory", lambda agent: agent.deregister_memory(self._registered.pop(address)))

    def metadata(self, only: int | None = None) -> bytes:
        """For a peer's `add_peer`: how to reach this agent, and the memory registered so far, or that at `only`."""
        if only is None:
            return self._call("describe itself", lambda agent: agent.get_agent_metadata())
        return self._call("describe itself", lambda a: a.get_partial_agent_metadata(self._registered[only], True))

    def add_peer(self, metadata: bytes) -> str:
        """Returns the peer's name. Later metadata of the same peer adds the memory that it has registered since."""
        name = self._call("read a peer's metadata", lambda agent: agent.add_remote_agent(metadata))
        name = name.decode(errors="replace") if isinstance(name, bytes) else name
        self._peers.add(name)
        return name

    def remove_peer(self, peer: str) -> None:
        """Releases the transfers with `peer`, and closes the connection."""
        with self._lock:
            for transfer in [each for each in self._transfers if each.peer == peer]:
                transfer.release()
            if peer in self._peers:
                self._peers.remove(peer)
                with contextlib.suppress(NixlError):  # NIXL forgets a peer by itself once it has lost it
                    self._call("remove a peer", lambda agent: agent.remove_remote_agent(peer))

    def prepare(
        self,
        operation: Literal["READ", "WRITE"],
        peer: str,
        local: npt.ArrayLike,
        remote: npt.ArrayLike,
        num_bytes: npt.ArrayLike,
        devices: tuple[torch.device, torch.device] = (_CPU, _CPU),
    ) -> "NixlTransfer":
        """A transfer of `num_bytes[i]` between the addresses `local[i]` and `remote[i]`, on (our, the peer's) device.

        NIXL checks that every piece lies in registered memory.
        """

        def build(agent: Any) -> Any:
            sides = (_descriptors(agent, *side, num_bytes) for side in zip((local, remote), devices, strict=True))
            return agent.initialize_xfer(operation, *sides, peer)

        with self._lock:
            transfer = NixlTransfer(self, peer, self._call("prepare a transfer", build))
            self._transfers.add(transfer)
        return transfer

    def prepare_write(
        self,
        peer: str,
        local: int,
        remote: int,
        num_bytes: int,
        devices: tuple[torch.device, torch.device] = (_CPU, _CPU),
    ) -> "NixlTransfer":
        """A write of one span."""
        piece_bytes = _PIECE_BYTES if devices[0].type == "cpu" else num_bytes
        offsets = np.arange(0, num_bytes, piece_bytes)[::-1]  # NIXL joins pieces that follow each other
        sizes = np.minimum(piece_bytes, num_bytes - offsets)
        return self.prepare("WRITE", peer, local + offsets, remote + offsets, sizes, devices)

    def notify(self, peer: str, message: bytes) -> None:
        """Sends `message` without waiting."""
        self._call("reach a peer", lambda agent: agent.send_notif(peer, message))

    def notifications(self) -> dict[str, list[bytes]]:
        """The messages that have come since the last call, by sender. A sender need not have been added."""
        return self._call("receive", lambda agent: agent.get_new_notifs())

    def close(self) -> None:
        with self._lock:
            if self._agent is None:
                return
            for peer in list(self._peers):
                self.remove_peer(peer)
            for address in list(self._registered):
                self.deregister(address)
            self._agent = None

    def _call(self, what: str, action: Callable[[Any], Any]) -> Any:
        with self._lock:
            if self._agent is None:
                raise NixlError(f"NIXL could not {what}: the agent is closed.")
            try:
                return action(self._agent)
            except Exception as error:  # NIXL's errors have no base class of their own
                raise NixlError(f"NIXL could not {what}: {error}") from None


class NixlTransfer:
    """It can be posted again each time it is done."""

    def __init__(self, owner: NixlAgent, peer: str, handle: Any) -> None:
        self.peer, self._owner, self._handle = peer, owner, handle

    def post(self, notification: bytes = b"") -> bool:
        """Starts it, and returns whether it is done already. The peer gets `notification` after the last byte."""
        return self._state(lambda agent: agent.transfer(self._handle, notification))

    def is_done(self) -> bool:
        return self._state(lambda agent: agent.check_xfer_state(self._handle))

    def release(self) -> None:
        """This does not stop a transfer that is under way: its bytes may still land."""
        with self._owner._lock:
            if self._handle is not None:
                handle, self._handle = self._handle, None
                self._owner._transfers.discard(self)
                with contextlib.suppress(NixlError):
                    self._owner._call("release a transfer", lambda agent: agent.release_xfer_handle(handle))

    def _state(self, action: Callable[[Any], str]) -> bool:
        with self._owner._lock:
            if self._handle is None:
                raise NixlError("NIXL could not transfer: the transfer was released.")
            state = self._owner._call("transfer", action)
        if state == "ERR":
            raise NixlError("NIXL could not transfer: the backend reported an error.")
        return state == "DONE"


def _kind(device: torch.device) -> str:
    return "VRAM" if device.type == "cuda" else "DRAM"


def _descriptors(agent: Any, addresses: npt.ArrayLike, device: torch.device, num_bytes: npt.ArrayLike) -> Any:
    rows = np.empty((np.size(addresses), 3), np.uint64)
    rows[:, 0], rows[:, 1], rows[:, 2] = addresses, num_bytes, device.index or 0
    return agent.get_xfer_descs(rows, _kind(device))
