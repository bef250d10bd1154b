"""Finds gloo's sockets, which gloo does not expose. Shutting them down frees threads that wait for a silent peer."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from collections.abc import Collection, Iterator

Address = tuple[str, int]
Connection = tuple[Address, Address]
# After `socket.setdefaulttimeout`, Python makes a socket that it wraps non-blocking, unless this flag says that it
# already is.
_AS_IT_IS = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)


def listeners() -> set[Address]:
    return {local for _, local, remote in _tcp_sockets() if remote is None}


def connections_with(endpoints: Collection[Address]) -> set[Connection]:
    return {
        (local, remote) for _, local, remote in _tcp_sockets() if remote and (local in endpoints or remote in endpoints)
    }


def cut(connections: Collection[Connection]) -> None:
    for copy, local, remote in _tcp_sockets():
        if (local, remote) in connections:
            with contextlib.suppress(OSError):
                copy.shutdown(socket.SHUT_RDWR)


def _tcp_sockets() -> Iterator[tuple[socket.socket, Address, Address | None]]:
    """Yields a duplicate of each TCP socket of this process, its address, and its peer's (None if listening)."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        # Other threads may close a descriptor at any moment.
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.socket(type=_AS_IT_IS, fileno=os.dup(descriptor)) as copy:
                kind = copy.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE)
                if copy.family in (socket.AF_INET, socket.AF_INET6) and kind == socket.SOCK_STREAM:
                    listening = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    yield copy, copy.getsockname()[:2], None if listening else copy.getpeername()[:2]
