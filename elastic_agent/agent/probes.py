"""The agent's part in finding network partitions: it listens on a port, and tries its peers' ports when asked."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable

from elastic_agent.protocol import messages as m

_LOOKS = 15
# These errors are this machine's own, and say nothing about the network.
_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class Prober(contextlib.AbstractContextManager["Prober"]):
    """A probe only connects. The kernel completes that, so an agent that is busy or stopped is still reached."""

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
    attempts = {agent: asyncio.create_task(_is_blocked(*address)) for agent, address in order.peers.items()}
    try:
        # The timeout is split into short waits, so that a stall of this machine uses up only one of them.
        for _ in range(_LOOKS if attempts else 0):
            await asyncio.wait(attempts.values(), timeout=order.timeout / _LOOKS)
        unreached = tuple(agent for agent, attempt in attempts.items() if not attempt.done() or attempt.result())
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
