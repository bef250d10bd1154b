"""The driver's end of the control channel."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterable

from elastic_agent.control import events
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.frozen import Frozen


class Invitation(Frozen):
    """How one worker reaches its driver."""

    worker: int
    host: str
    port: int
    secret: str
    threads: int


class Channel:
    def __init__(self, host: str, on_event: Callable[[events.Event], None]) -> None:
        self._host, self._on_event = host, on_event
        self._secret = secrets.token_hex(16)
        self._invited: set[int] = set()
        self._writers: dict[int, asyncio.StreamWriter] = {}

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._serve, self._host, 0, limit=m.MAX_MESSAGE_BYTES)

    def close(self) -> None:
        self._server.close()

    def invite(self, worker: int, threads: int) -> Invitation:
        self._invited.add(worker)
        port = self._server.sockets[0].getsockname()[1]
        return Invitation(worker=worker, host=self._host, port=port, secret=self._secret, threads=threads)

    def send(self, workers: Iterable[int], message: m.Message) -> None:
        data = message.encode()
        for worker in workers:
            if writer := self._writers.get(worker):
                writer.write(data)

    def drop(self, worker: int) -> None:
        self._invited.discard(worker)
        if writer := self._writers.pop(worker, None):
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            offered = await asyncio.wait_for(reader.readexactly(len(self._secret)), 30)
            if not secrets.compare_digest(offered, self._secret.encode()):
                return
            hello = m.decode(await reader.readuntil())
            if not isinstance(hello, m.Hello) or hello.worker not in self._invited:
                return
            self._invited.remove(hello.worker)
            self._writers[hello.worker] = writer
            try:
                self._on_event(events.Received(hello.worker, hello))
                while True:
                    self._on_event(events.Received(hello.worker, m.decode(await reader.readuntil())))
            finally:
                self._on_event(events.WorkerGone(hello.worker, "its connection closed"))
