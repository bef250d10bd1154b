"""A worker's part in finding partitions: a port that its peers connect to, and its own attempts on theirs."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable

from elastic_agent.protocol import messages as m

_LOOKS = 15
# These say nothing about the network.
_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class Prober(contextlib.AbstractContextManager["Prober"]):
    """The kernel completes a connection, so a worker that is busy or stopped is still reached. No data is read."""

    def __init__(self, address: str, send: Callable[[m.Message], None]) -> None:
        self._listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        self._send = send
        self.port: int = self._listener.getsockname()[1]
        self.orders: asyncio.Queue[m.Probe] = asyncio.Queue()

    def __exit__(self, *_: object) -> None:
        self._listener.close()

    async def run(self) -> None:
        server = await asyncio.get_running_loop().create_server(_HangUp, sock=self._listener, backlog=socket.SOMAXCONN)
        with contextlib.closing(server):
            async with asyncio.TaskGroup() as probes:
                while True:
                    probes.create_task(self._answer(await self.orders.get()))

    async def _answer(self, order: m.Probe) -> None:
        self._send(await _probe(order))


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


async def _probe(order: m.Probe) -> m.Probed:
    attempts = {worker: asyncio.create_task(_is_blocked(*address)) for worker, address in order.peers.items()}
    try:
        # In many short waits, so that a stall of this machine uses up only one of them.
        for _ in range(_LOOKS if attempts else 0):
            await asyncio.wait(attempts.values(), timeout=order.patience / _LOOKS)
        unreached = tuple(worker for worker, attempt in attempts.items() if not attempt.done() or attempt.result())
        return m.Probed(number=order.number, unreached=unreached)
    finally:
        for attempt in attempts.values():
            attempt.cancel()


async def _is_blocked(host: str, port: int) -> bool:
    try:
        await asyncio.get_running_loop().create_connection(_HangUp, host, port)
    except OSError as error:
        return error.errno not in _OWN_TROUBLE
    return False
