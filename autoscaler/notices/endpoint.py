"""Makes requests to a metadata service. It uses `http.client`, which takes no proxy and follows no redirect."""

import socket
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

_TIMEOUT = 1.8
_LONGEST_ANSWER = 1 << 20


class MetadataRefused(Exception):
    def __init__(self, status: int, path: str) -> None:
        super().__init__(f"HTTP {status} for {path}")
        self.status = status


class MetadataClient:
    """Makes requests that share one time limit. Only resolving a host name can overrun it."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url if "://" in url else f"http://{url}")
        if self._url.scheme != "http" or not self._url.hostname:
            raise ValueError(f"{url!r} is not an http:// address")
        self._ends = time.monotonic() + _TIMEOUT

    def ask(self, path: str, headers: Mapping[str, str], method: str = "GET") -> str:
        with closing(HTTPConnection(self._url.netloc, timeout=self._time_left())) as connection:
            connection.connect()
            # A socket's timeout starts afresh with each byte, so it would not end an answer that trickles.
            cutoff = threading.Timer(self._time_left(), _hang_up, [connection.sock])
            cutoff.daemon = True
            cutoff.start()
            try:
                connection.request(method, self._url.path.rstrip("/") + path, headers=headers)
                with connection.getresponse() as response:
                    body = response.read(_LONGEST_ANSWER)
            finally:
                cutoff.cancel()
                self._time_left()  # After a hang-up, blame the delay and not the half-read answer.
        if response.status != 200:
            raise MetadataRefused(response.status, path)
        return body.decode().strip()

    def _time_left(self) -> float:
        if (left := self._ends - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        return left


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
