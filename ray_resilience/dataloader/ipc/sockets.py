"""Framed messages with file descriptors over a Unix socket. No semaphore is used: those live in ``/dev/shm``."""

import os
import pickle
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any

_HEADER = struct.Struct("<QI")
MAX_DESCRIPTORS = 250


def send(connection: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    data = pickle.dumps(message, protocol=5)
    header = _HEADER.pack(len(data), len(descriptors))
    if descriptors:
        socket.send_fds(connection, [header], descriptors)
        header = b""
    connection.sendall(header + data, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Any, list[int] | None]:
    """Return a message and its descriptors, or None for those if this process had no room for them all."""
    header, descriptors, _, _ = socket.recv_fds(connection, _HEADER.size, MAX_DESCRIPTORS)
    try:
        rest = bytearray(_HEADER.size - len(header))
        receive_into(connection, rest)
        size, expected = _HEADER.unpack(header + rest)
        receive_into(connection, data := bytearray(size))
    except BaseException:
        close_all(descriptors)
        raise
    if len(descriptors) < expected:
        close_all(descriptors)
        return pickle.loads(data), None
    return pickle.loads(data), descriptors


def receive_into(connection: socket.socket, buffer: Any) -> None:
    view = memoryview(buffer)
    while view:
        if not (count := connection.recv_into(view, 0, socket.MSG_WAITALL)):
            raise EOFError
        view = view[count:]


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
    return ends


def ready(descriptors: Sequence[int], timeout_s: float | None) -> list[int]:
    """``poll`` needs no descriptor of its own, and unlike ``select`` takes any number."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(None if timeout_s is None else max(timeout_s, 0) * 1000)]


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
