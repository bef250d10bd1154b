"""Reads a source's windows, optionally in a forked process that stays one window ahead of training."""

from __future__ import annotations

import contextlib
import multiprocessing
import pickle
import signal
from multiprocessing.connection import Connection

import torch

from elastic_agent import waits
from elastic_agent.data.streams.outages import OutagePolicy
from elastic_agent.data.streams.source import Cursor, Source, Window


class Reader:
    def __init__(self, source: Source, outages: OutagePolicy, ahead: bool) -> None:
        self._source, self._outages = source, outages
        self._latest: tuple[Cursor, Window] | None = None
        self._prefetcher = _Prefetcher(source) if ahead else None

    def window(self, cursor: Cursor) -> Window:
        if self._latest is None or self._latest[0][:2] != cursor[:2]:
            self._latest = None
            window = self._prefetcher.take(cursor) if self._prefetcher else None
            if window is None:  # If the prefetching process failed, reading again here retries or raises its error.
                window = self._outages.persist(lambda: self._source.read(cursor))
            if self._prefetcher:
                self._prefetcher.order(window.following)
            self._latest = cursor, window
        return self._latest[1]

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = self._latest = None


class _Prefetcher:
    """Prefetches a window in a process. In a thread, a dataset's draws would disturb the step's random generators."""

    def __init__(self, source: Source) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=self._serve, args=(source, far_end), daemon=True)
        self._process.start()
        far_end.close()
        self._ordered: Cursor | None = None
        self._positioned = False  # False at first and after a failure, when the process may have to seek.

    def order(self, cursor: Cursor) -> None:
        self._ordered = cursor
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(pickle.dumps(cursor))

    def take(self, cursor: Cursor) -> Window | None:
        window = self._receive() if self._positioned and self._is_ordered(cursor) else self._seek(cursor)
        self._positioned = window is not None
        return window

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    @waits.declared("long work")
    def _seek(self, cursor: Cursor) -> Window | None:
        """Waits for a window that the process must seek to, which may mean replaying most of an epoch."""
        if not self._is_ordered(cursor):
            if self._ordered is not None:
                self._receive()
            self.order(cursor)
        return self._receive()

    def _is_ordered(self, cursor: Cursor) -> bool:
        return self._ordered is not None and self._ordered[:2] == cursor[:2]

    def _receive(self) -> Window | None:
        self._ordered = None
        try:
            window: Window | None = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            return None
        return window

    def _serve(self, source: Source, pipe: Connection) -> None:
        self._pipe.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        torch.set_num_threads(1)
        with contextlib.suppress(EOFError, OSError):
            while True:
                cursor = pickle.loads(pipe.recv_bytes())
                try:
                    answer = pickle.dumps(source.read(cursor))
                except Exception:
                    answer = pickle.dumps(None)
                pipe.send_bytes(answer)
