"""Channels between the processes of one user on one host: abstract Unix sockets, which need no file and no network.

A side's outboxes are shared memory, which the other maps as its inboxes. Its first byte brings their descriptor.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
import time

from deep_ep_py import libc
from deep_ep_py.links.channel import BOX_BYTES, GRACE_SECS, MAX_MESSAGE_BYTES, NUM_BOXES, Delivery
from deep_ep_py.links.segment import handle_of, map_segment, new_segment

_CREDENTIALS = struct.Struct("iII")
_LENGTH = struct.Struct("<I")  # before each message
_READ_BYTES = 64 << 10  # below the size at which malloc maps fresh pages


class SocketPost:
    def __init__(self) -> None:
        self.contact = secrets.token_hex(8)
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._server.bind(_path(self.contact))
        self._server.listen(1024)
        self._epoll = select.epoll()
        self._epoll.register(self._server, select.EPOLLIN)
        self._channels: dict[int, SocketChannel] = {}  # by the socket, and by the pidfd

    def fileno(self) -> int:
        """It is readable when `poll` has work."""
        return self._epoll.fileno()

    def dial(self, contact: str, timeout_secs: float) -> "SocketChannel":
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.connect(_path(contact))  # the kernel accepts it at once, or never
        except (OSError, ValueError):
            connection.close()
            raise ConnectionError("it is not running on this host") from None
        return SocketChannel(connection, self._epoll, self._channels)

    def poll(self) -> list[Delivery]:
        deliveries: list[Delivery] = []
        for fd, events in self._epoll.poll(0, 16):
            if (channel := self._channels.get(fd)) is not None:
                channel.advance(fd, events, deliveries)
            else:
                with contextlib.suppress(OSError):
                    SocketChannel(self._server.accept()[0], self._epoll, self._channels)
        return deliveries

    def close(self) -> None:
        """Waits a moment for the peers to hang up, as GPU memory must not be freed while one has it mapped."""
        self._epoll.unregister(self._server)
        _close(self._server)
        deadline = time.monotonic() + GRACE_SECS
        while self._channels and time.monotonic() < deadline:
            for channel in self._channels.values():
                channel.stop_sending()
            self._epoll.poll(0.01)
            for gone, message in self.poll():
                if message is None:
                    gone.close()
        for channel in set(self._channels.values()):
            channel.close()
        self._epoll.close()


class SocketChannel:
    name, is_open, part_bytes = "shared boxes", True, BOX_BYTES // 4

    def __init__(self, connection: socket.socket, epoll: select.epoll, channels: dict[int, "SocketChannel"]) -> None:
        try:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self.pid, uid, _ = _CREDENTIALS.unpack(credentials)
            if uid != os.geteuid():
                raise ConnectionError("it runs as another user")
            connection.setblocking(False)
            self.inboxes = self.outboxes = new_segment(NUM_BOXES * BOX_BYTES).view(NUM_BOXES, BOX_BYTES)
            handle = handle_of(self.outboxes.data_ptr())
            assert handle is not None
            socket.send_fds(connection, [b"\0"], [handle.fd])
        except BaseException:
            connection.close()
            raise
        self._socket, self._epoll, self._channels = connection, epoll, channels
        self._unsent, self._unread = bytearray(), bytearray()
        self._fds = [connection.fileno()]
        with contextlib.suppress(OSError):  # a forked child would keep the socket open after the peer's death
            self._fds.append(libc.pidfd_open(self.pid))
        for fd in self._fds:
            channels[fd] = self
            epoll.register(fd, select.EPOLLIN)

    def send(self, message: bytes, box: int = 0, num_bytes: int = 0) -> None:
        data = _LENGTH.pack(len(message)) + message
        if self._unsent:
            self._unsent += data
        elif (sent := self._write(data)) < len(data):
            self._unsent += memoryview(data)[sent:]
            self._epoll.modify(self._socket, select.EPOLLIN | select.EPOLLOUT)

    def advance(self, fd: int, events: int, deliveries: list[Delivery]) -> None:
        if events & select.EPOLLOUT:
            del self._unsent[: self._write(self._unsent)]
            if not self._unsent:
                self._epoll.modify(self._socket, select.EPOLLIN)
        try:
            if self.inboxes is self.outboxes:
                self._map_inboxes()
            if not (data := self._socket.recv(_READ_BYTES)):
                raise ConnectionError
            self._parse(data, deliveries)
        except BlockingIOError:
            if fd != self._fds[0]:  # the process has ended, and all that it said has been read
                deliveries.append((self, None))
        except OSError:
            deliveries.append((self, None))

    def stop_sending(self) -> None:
        if not self._unsent:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._write(self._unsent)
        for fd in self._fds:
            self._epoll.unregister(fd)
            del self._channels[fd]
        for pidfd in self._fds[1:]:
            os.close(pidfd)
        _close(self._socket)
        del self.inboxes, self.outboxes  # ended transfers may still refer to the channel

    def _map_inboxes(self) -> None:
        _, fds, _, _ = socket.recv_fds(self._socket, 1, 1)
        try:
            boxes = map_segment(fds[0], NUM_BOXES * BOX_BYTES, is_writable=False) if fds else None
        finally:
            for fd in fds:
                os.close(fd)
        if boxes is None:
            raise ConnectionError
        self.inboxes = boxes.view(NUM_BOXES, BOX_BYTES)

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # the next read reports the loss

    def _parse(self, data: bytes | bytearray, deliveries: list[Delivery]) -> None:
        if self._unread:
            self._unread += data
            data = self._unread
        at, size = 0, len(data)
        while (start := at + _LENGTH.size) <= size:
            end = start + _LENGTH.unpack_from(data, at)[0]
            if end > size:
                if end - start > MAX_MESSAGE_BYTES:
                    raise ConnectionError
                break
            deliveries.append((self, bytes(data[start:end])))
            at = end
        if data is self._unread:
            del self._unread[:at]
        elif at < size:
            self._unread += data[at:]


def _path(contact: str) -> str:
    return f"\0deep_ep_py-{contact}"


def _close(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):  # closing alone would leave it open in forked children
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
