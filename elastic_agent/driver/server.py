"""The driver's end of its connections to the agents: a TCP server that admits only those that know its secret."""

from __future__ import annotations

import asyncio
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial

from elastic_agent.control import actions
from elastic_agent.driver.line_reader import LineReader
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.exchange import UNNUMBERED, Exchange, frame, unframe
from elastic_agent.protocol.spec import Invitation

# While no driver listened, an outgoing connection may have taken its port. TCP holds on to one for a minute.
_PORT_TIMEOUT = 90.0
_DISMISS = frame(UNNUMBERED, m.Dismiss().encode())
# Most lines are a beat like its agent's last, or a report that every rank sends alike.
_SHORT = 1000
_decode_short = lru_cache(maxsize=4096)(m.decode)


@dataclass
class DriverAddress:
    """Where agents find the driver. A restarted driver listens at the same address."""

    host: str
    port: int = 0
    secret: str = field(default_factory=lambda: secrets.token_hex(16))


class Channel:
    def __init__(
        self,
        address: DriverAddress,
        exchanges: Mapping[int, Exchange],
        flush: Callable[[], None],
        on_message: Callable[[int, int, m.Message], None],
        on_close: Callable[[int], None],
    ) -> None:
        """`flush` writes the journal, which must hold whatever an agent is told."""
        self._address, self._exchanges, self._flush = address, exchanges, flush
        self._on_message, self._on_close = on_message, on_close
        self._server: asyncio.Server | None = None
        self._connections: dict[int, LineReader] = {}
        self._arrivals: list[tuple[int, LineReader]] = []
        self._closed = False

    async def open(self) -> None:
        address, deadline = self._address, time.monotonic() + _PORT_TIMEOUT
        scratch = memoryview(bytearray(2**18))
        while not self._server:
            try:
                self._server = await asyncio.get_running_loop().create_server(
                    partial(LineReader, scratch, self._check),
                    address.host,
                    address.port,
                    backlog=socket.SOMAXCONN,  # Agents' connections wait there while the driver is stalled.
                    start_serving=False,
                )
            except OSError as error:
                if not address.port or time.monotonic() > deadline:
                    raise ElasticError(f"The driver cannot listen for its workers: {error.strerror}.") from error
                await asyncio.sleep(0.2)
        address.port = self._server.sockets[0].getsockname()[1]
        await self._server.start_serving()

    def close(self) -> None:
        """Drops all connections without dismissing the agents, so that they wait for a restarted driver."""
        self._closed = True
        if self._server:
            self._server.close()
        while self._connections:
            self._connections.popitem()[1].transport.abort()

    def invite(self, agent: int, threads: int) -> Invitation:
        address = self._address
        return Invitation(worker=agent, host=address.host, port=address.port, secret=address.secret, threads=threads)

    def send(self, order: actions.Send) -> None:
        line = order.message.encode()
        for agent, number in zip(order.agents, order.numbers, strict=True):
            self._write(agent, frame(number, line))

    def confirm(self, agents: Iterable[int]) -> None:
        for agent in agents:
            self._write(agent, frame(UNNUMBERED, m.Confirm(received=self._exchanges[agent].received).encode()))

    def drop(self, agent: int) -> None:
        self._write(agent, _DISMISS)  # If this is lost, the agent connects again and is told then.
        if connection := self._connections.pop(agent, None):
            connection.transport.abort()

    def _write(self, agent: int, data: bytes) -> None:
        if connection := self._connections.get(agent):
            connection.write(data)

    def _check(self, connection: LineReader, introduction: bytes) -> None:
        secret = self._address.secret.encode()
        if not secrets.compare_digest(introduction[: len(secret)], secret):
            return connection.transport.close()
        self._arrivals.append((int(introduction[len(secret) :]), connection))
        if len(self._arrivals) == 1:  # Agents that connect together share one write of the journal.
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        if not self._closed:
            self._flush()
        for agent, connection in arrivals:
            if self._closed:
                connection.transport.close()
            elif agent in self._exchanges:
                self._greet(agent, connection)
            else:
                connection.write(_DISMISS)
                connection.transport.close()

    def _greet(self, agent: int, connection: LineReader) -> None:
        def hear(data: bytes) -> None:
            if self._connections.get(agent) is connection:
                number, line = unframe(data)
                self._on_message(agent, number, _decode_short(line) if len(line) < _SHORT else m.decode(line))

        def end() -> None:
            if self._connections.get(agent) is connection:
                self._on_close(agent)

        if earlier := self._connections.get(agent):
            earlier.transport.abort()
        self._connections[agent] = connection
        self.confirm([agent])
        for number, message in self._exchanges[agent].unconfirmed:
            connection.write(frame(number, message.encode()))
        connection.listen(hear, end)
