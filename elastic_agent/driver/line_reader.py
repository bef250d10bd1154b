"""One connection to the driver, read a line at a time. asyncio's streams cost several times as much for each."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import cast

from elastic_agent.protocol.messages import MAX_MESSAGE_BYTES

_INTRODUCTION_BYTES, _INTRODUCTION_SECONDS = 100, 30.0


class LineReader(asyncio.BufferedProtocol):
    """The first line goes to `on_introduction`. Later lines wait until `listen` is called."""

    transport: asyncio.Transport

    def __init__(self, scratch: memoryview, on_introduction: Callable[[LineReader, bytes], None]) -> None:
        """All connections of one event loop may share `scratch`."""
        self._scratch, self._on_introduction = scratch, on_introduction
        self._on_line: Callable[[bytes], None] | None = None
        self._on_end: Callable[[], None] = lambda: None
        self._unread = bytearray()

    def listen(self, on_line: Callable[[bytes], None], on_end: Callable[[], None]) -> None:
        """Neither callback is called before this returns."""
        self._on_line, self._on_end = on_line, on_end
        self.transport.resume_reading()
        asyncio.get_running_loop().call_soon(self._deliver, on_line)

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._timeout = asyncio.get_running_loop().call_later(_INTRODUCTION_SECONDS, transport.close)

    def connection_lost(self, error: Exception | None) -> None:
        self._timeout.cancel()
        self._on_end()

    def eof_received(self) -> None:
        if self.transport.get_write_buffer_size():  # Closing would wait for the other end to read it.
            self.transport.abort()

    def get_buffer(self, hint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, size: int) -> None:
        unread = self._unread
        unread += self._scratch[:size]
        if unread.find(b"\n", -size) < 0:
            if len(unread) > (MAX_MESSAGE_BYTES if self._on_line else _INTRODUCTION_BYTES):
                self.transport.abort()
        elif self._on_line:
            self._deliver(self._on_line)
        else:
            self._timeout.cancel()
            self.transport.pause_reading()
            line, _, self._unread = unread.partition(b"\n")
            self._on_introduction(self, bytes(line))

    def _deliver(self, on_line: Callable[[bytes], None]) -> None:
        *lines, rest = bytes(self._unread).split(b"\n")
        self._unread[:] = rest
        try:
            for line in lines:
                on_line(line)
        except Exception:  # Otherwise the lines after the failed one would be skipped in silence.
            self.transport.abort()
            raise
