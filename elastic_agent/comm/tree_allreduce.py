"""An all-reduce for small tensors, which sums up and down a tree of plain TCP connections.

Every step ends with two small all-reduces. Gloo's ring would take two hops for each rank, and wake three threads at
each hop.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import socket
import struct
import threading

import torch
import torch.distributed as dist

from elastic_agent.protocol.errors import UsageError

MOST_BYTES = 2**16
_CHILDREN = 16
_GREETING = struct.Struct("!16sI")  # What a child sends first: its parent's token, and its own rank.
_LENGTH = struct.Struct("!Q")


class TreeAllreduce:
    """One rank's node in the tree. A wait raises OSError when a peer's process ends or another thread calls `close`."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank = store, rank
        self._child_ranks = range(rank * _CHILDREN + 1, min(size, (rank + 1) * _CHILDREN + 1))
        self._token = secrets.token_bytes(16)
        self._children: list[socket.socket] = []
        self._parent: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._sockets: list[socket.socket] = []
        self._closed = False
        self._lock, self._in_use = threading.Lock(), threading.Lock()

    def listen(self, host: str) -> None:
        if self._child_ranks:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = self._own(socket.create_server((host, 0), family=family))
            self._store.set(
                f"tree/{self._rank}", json.dumps([host, self._listener.getsockname()[1], self._token.hex()])
            )

    def connect(self, timeout: float) -> None:
        if self._rank:
            host, port, token = json.loads(self._store.get(f"tree/{(self._rank - 1) // _CHILDREN}"))
            self._parent = _ready(self._own(socket.create_connection((host, port), timeout)))
            self._parent.sendall(_GREETING.pack(bytes.fromhex(token), self._rank))
        if self._listener:
            self._listener.settimeout(timeout)
            found: dict[int, socket.socket] = {}
            while len(found) < len(self._child_ranks):
                child = self._own(self._listener.accept()[0])
                child.settimeout(timeout)
                with contextlib.suppress(OSError):  # A stray connection, such as a port scan, is ignored.
                    _receive_into(child, greeting := memoryview(bytearray(_GREETING.size)), _GREETING.size)
                    token, rank = _GREETING.unpack(greeting)
                    if secrets.compare_digest(token, self._token):
                        found[rank] = _ready(child)
            self._children = [found[rank] for rank in self._child_ranks]
            with self._lock:
                self._listener.close()

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the sum, which has the same bits on all ranks. No rank returns before all have contributed."""
        message = bytearray(_LENGTH.pack(values.nbytes) + bytes(values.nbytes))
        total = _values_in(message, values).copy_(values)
        with self._in_use:
            for child in self._children:
                total += _values_in(_receive(child, message), values)
            if self._parent:
                self._parent.sendall(message)
                message[:] = _receive(self._parent, message)
            for child in self._children:
                child.sendall(message)
        return total.clone()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for each in self._sockets:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            with self._in_use:  # Otherwise a descriptor could be reused while a thread is about to read from it.
                for each in self._sockets:
                    each.close()

    def _own(self, opened: socket.socket) -> socket.socket:
        """Registers a socket so that `close` closes it."""
        with self._lock:
            if self._closed:
                opened.close()
                raise ConnectionError("The group was left.")
            self._sockets.append(opened)
        return opened


def _ready(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection


def _receive(peer: socket.socket, own: bytearray) -> bytearray:
    """Receives a peer's message, which must be as long as this rank's `own`."""
    message = bytearray(len(own))
    received = _receive_into(peer, memoryview(message), least=_LENGTH.size)
    if message[: _LENGTH.size] != own[: _LENGTH.size]:
        raise UsageError(
            "The workers have come to different places in the job. Each must run the same steps and functions, "
            "and make the same number of passes over a step. Decide that number from step.loss or step.gather(), "
            "and not from one worker's micro-batches."
        )
    _receive_into(peer, memoryview(message)[received:], least=len(own) - received)
    return message


def _values_in(message: bytearray, like: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(message, dtype=like.dtype, offset=_LENGTH.size).view(like.shape)


def _receive_into(peer: socket.socket, room: memoryview, least: int) -> int:
    received = 0
    while received < least:
        if not (count := peer.recv_into(room[received:])):
            raise ConnectionError("Connection closed by peer")
        received += count
    return received
