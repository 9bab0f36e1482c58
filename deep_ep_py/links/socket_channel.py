"""Channels between the processes of one user on one host: abstract Unix sockets, which need no file and no network."""

import contextlib
import os
import secrets
import select
import socket
import struct

import numpy as np

from deep_ep_py import libc
from deep_ep_py.links.channel import FRAME, Delivery, host_boxes, read_frame

_CREDENTIALS = struct.Struct("iII")
_READ_BYTES = 96 << 10  # below the size at which malloc maps fresh pages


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
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            connection.setblocking(False)  # the kernel accepts it at once, or never
            connection.connect(_path(contact))
        except (OSError, ValueError):
            connection.close()
            raise ConnectionError("it is not running on this host") from None
        return SocketChannel(connection, self._epoll, self._channels)

    def poll(self) -> list[Delivery]:
        deliveries: list[Delivery] = []
        for fd, events in self._epoll.poll(0, 64):
            if (channel := self._channels.get(fd)) is not None:
                channel.advance(fd, events, deliveries)
            else:
                with contextlib.suppress(OSError):
                    SocketChannel(self._server.accept()[0], self._epoll, self._channels)
        return deliveries

    def close(self) -> None:
        for channel in set(self._channels.values()):
            channel.close()
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self._epoll.close()


class SocketChannel:
    name, is_open, part_bytes = "socket", True, 128 << 10

    def __init__(self, connection: socket.socket, epoll: select.epoll, channels: dict[int, "SocketChannel"]) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.pid, uid, _ = _CREDENTIALS.unpack(credentials)
        if uid != os.geteuid():
            connection.close()
            raise ConnectionError("it runs as another user")
        connection.setblocking(False)
        self.inboxes, self.outboxes = host_boxes(), host_boxes()
        self._socket, self._epoll, self._channels = connection, epoll, channels
        self._unsent, self._unread = bytearray(), bytearray()
        self._fds = [connection.fileno()]
        with contextlib.suppress(OSError):  # a forked child would keep the socket open after the peer's death
            self._fds.append(libc.pidfd_open(self.pid))
        for fd in self._fds:
            channels[fd] = self
            epoll.register(fd, select.EPOLLIN)

    def send(self, message: bytes, box: int = 0, num_bytes: int = 0) -> None:
        data = FRAME.pack(len(message), box, num_bytes) + message
        if num_bytes:
            data += self.outboxes[box, :num_bytes].numpy().data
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
            data = self._socket.recv(_READ_BYTES)
            if not data:
                raise ConnectionError
            self._parse(data, deliveries)
        except BlockingIOError:
            if fd != self._fds[0]:  # the process has ended, and all that it said has been read
                deliveries.append((self, None))
        except OSError:
            deliveries.append((self, None))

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
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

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
        at = 0
        while (start := at + FRAME.size) <= len(data):
            message_bytes, box, num_bytes = read_frame(data, at)
            middle = start + message_bytes
            if middle + num_bytes > len(data):
                break
            if num_bytes:
                self.inboxes[box, :num_bytes].numpy()[:] = np.frombuffer(data, np.uint8, num_bytes, middle)
            deliveries.append((self, bytes(data[start:middle])))
            at = middle + num_bytes
        if data is self._unread:
            del self._unread[:at]
        elif at < len(data):
            self._unread += data[at:]


def _path(contact: str) -> str:
    return f"\0deep_ep_py-{contact}"
