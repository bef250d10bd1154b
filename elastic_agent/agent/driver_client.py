"""The agent's connection to the driver. After a restart of the driver, it reconnects and resends what was lost."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.exchange import UNNUMBERED, Exchange, frame, unframe
from elastic_agent.protocol.spec import Invitation

# Ray ends a node a minute after it has lost its head. This leaves the rest of that minute for a last checkpoint.
CUT_OFF_AFTER = 20.0
_LONGEST_RESTART = 180.0
_KNOCK_AFTER = 5.0
_RETRY = 0.1
_CONNECT_TIMEOUT = 2.0
# While this much is waiting for a stalled driver, output and progress are dropped to bound the agent's memory.
_MOST_UNSENT_BYTES = 64 * 2**20
# These messages describe the present, so they are never resent.
_PERISHABLE = (m.Beat, m.Stalled)


class DriverClient:
    def __init__(self, invitation: Invitation, driver_exists: Callable[[], bool | None]) -> None:
        """`driver_exists` asks Ray, and gives None if Ray does not answer. A driver that is restarting exists."""
        self._invitation, self._driver_exists = invitation, driver_exists
        self.exchange = Exchange()
        self.connections = 0
        self._writer: asyncio.StreamWriter | None = None
        self._knocking: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._silence = 0.0

    def send(self, message: m.Message) -> None:
        unsent = self._writer.transport.get_write_buffer_size() if self._writer else 0
        if unsent > _MOST_UNSENT_BYTES and isinstance(message, (*_PERISHABLE, m.Output, m.Progress)):
            return
        self._write(UNNUMBERED if isinstance(message, _PERISHABLE) else self.exchange.number(message), message)

    async def run(self, obey: Callable[[m.Message], None]) -> bool:
        """Passes orders to `obey`. Returns True once the agent is dismissed, and False once it is cut off."""
        talking, watching = asyncio.create_task(self._talk(obey)), asyncio.create_task(self._wait_until_cut_off())
        try:
            done, _ = await asyncio.wait([talking, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            talking.cancel()
            watching.cancel()
            self._stop_knocking()
        for task in done:
            task.result()
        return talking in done

    async def _talk(self, obey: Callable[[m.Message], None]) -> None:
        while True:
            with contextlib.suppress(OSError, EOFError):
                reader, writer = await self._connect()
                try:
                    writer.write(b"%s%d\n" % (self._invitation.secret.encode(), self._invitation.worker))
                    return await self._listen(reader, writer, obey)
                finally:
                    self._writer = None
                    writer.transport.abort()
            await asyncio.sleep(_RETRY)

    async def _listen(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, obey: Callable[[m.Message], None]
    ) -> None:
        while True:
            number, line = unframe(await reader.readuntil())
            message, self._silence = m.decode(line), 0.0
            if isinstance(message, m.Dismiss):
                return
            if isinstance(message, m.Confirm):
                self.exchange.confirm(message.received)
                if not self._writer:  # Writing earlier could turn the driver's Dismiss into a TCP reset.
                    self._writer = writer
                    self.connections += 1
                    for unconfirmed in self.exchange.unconfirmed:
                        self._write(*unconfirmed)
            elif self.exchange.is_new(number):
                obey(message)

    async def _wait_until_cut_off(self) -> None:
        while self._silence <= self._timeout():
            began = time.monotonic()
            await asyncio.sleep(_RETRY if not self._writer else 1)
            if self._silence >= _KNOCK_AFTER and await self._knock():
                self._silence = 0.0
            else:  # A stall of this machine says nothing about the head.
                self._silence += min(time.monotonic() - began, 2 * _CONNECT_TIMEOUT)

    def _timeout(self) -> float:
        exists = self._driver_exists() if self.connections and not self._writer else None
        return CUT_OFF_AFTER if exists is None else _LONGEST_RESTART if exists else -1.0

    async def _knock(self) -> bool:
        """Tells a slow driver from a lost one: for a slow one, the head's kernel still accepts a connection."""
        if self._knocking and not (self._knocking[0].at_eof() or self._knocking[1].is_closing()):
            return True
        self._stop_knocking()
        try:
            self._knocking = await self._connect()
        except OSError:
            return False
        connection = self._knocking[1].get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((socket.TCP_KEEPIDLE, 1), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, 3)):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        return True

    def _stop_knocking(self) -> None:
        if self._knocking:
            self._knocking[1].transport.abort()
            self._knocking = None

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            host, port = self._invitation.host, self._invitation.port
            return await asyncio.open_connection(host, port, limit=m.MAX_MESSAGE_BYTES)

    def _write(self, number: int, message: m.Message) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(number, message.encode()))
