"""Puts a run's metrics, event files and timeline into storage, a numbered object at a time."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from elastic_agent.jobstore.history import event_file, series
from elastic_agent.protocol.errors import StorageError
from elastic_agent.protocol.history import Moment, NodeSpan, Page, Point, Rewind, WorldSize
from elastic_agent.protocol.status import LogEntry
from elastic_agent.storage import Storage
from elastic_agent.telemetry.ring_buffer import RingBuffer

T = TypeVar("T")

# An object is written again until it has this many numbers, or moments.
OBJECT_VALUES, _PAGE_MOMENTS = 16_384, 512


class ObjectSeries(Generic[T]):
    """Stores a buffer as objects that always end at the same items, so that a restarted driver repeats nothing."""

    def __init__(
        self,
        buffer: RingBuffer[T],
        write: Callable[[int, list[T]], None],
        room: int,
        sealed: dict[str, int],
        name: str,
    ) -> None:
        self._buffer, self._write, self._room, self._sealed, self._name = buffer, write, room, sealed, name
        self._stored = sealed.setdefault(name, 0)
        self._writing = asyncio.Lock()
        self.dropped = 0

    @property
    def sealed(self) -> int:
        """How many items are in objects that will not be written again."""
        return self._sealed[self._name]

    async def store(self) -> None:
        last = self._buffer.published
        async with self._writing:
            while self._stored < last and (items := self._buffer.between(self.sealed, last)):
                before = last - len(items)
                totals = enumerate(itertools.accumulate(map(self._buffer.weigh, items)), 1)
                full = next((count for count, total in totals if total >= self._room), None)
                await asyncio.to_thread(self._write, before + 1, items := items[:full])
                self.dropped += max(0, before - self._stored)
                self._stored = before + len(items)
                self._sealed[self._name] = self._stored if full else before


class HistoryWriter:
    def __init__(
        self,
        storage: Storage,
        run: int,
        points: RingBuffer[Point | Rewind],
        moments: RingBuffer[Moment],
        sealed: dict[str, int],
    ) -> None:
        self._storage, self._run, self._points, self._moments = storage, run, points, moments
        self.metrics = ObjectSeries(points, self._write_metrics, OBJECT_VALUES, sealed, "metrics")
        self._event_files = ObjectSeries(points, self._write_event_file, OBJECT_VALUES, sealed, "event files")
        self._timeline = ObjectSeries(moments, self._write_page, _PAGE_MOMENTS, sealed, "timeline")
        self._encoded: tuple[int, list[bytes]] = 0, []

    async def store(self) -> None:
        for each in (self.metrics, self._timeline, self._event_files):
            await each.store()
        self._points.forget(min(self.metrics.sealed, self._event_files.sealed))
        self._moments.forget(self._timeline.sealed)

    def _write_metrics(self, first: int, items: list[Point | Rewind]) -> None:
        self._storage.put(f"metrics/{self._run:06d}-{first:012d}.bin", series.encode(items))

    def _write_page(self, first: int, moments: list[Moment]) -> None:
        page = Page(
            run=self._run,
            events=tuple(each for each in moments if isinstance(each, LogEntry)),
            world_sizes=tuple(each for each in moments if isinstance(each, WorldSize)),
            nodes=tuple(each for each in moments if isinstance(each, NodeSpan)),
        )
        self._storage.put(f"timeline/{self._run:06d}-{first:012d}.json", page.to_json())

    def _write_event_file(self, first: int, items: list[Point | Rewind]) -> None:
        records = self._encoded[1][: len(items)] if self._encoded[0] == first else []
        self._encoded = first, records + list(map(event_file.event, items[len(records) :]))
        data = event_file.opening(items[0].time) + b"".join(self._encoded[1])
        key = f"tensorboard/events.out.tfevents.{self._run:06d}-{first:012d}"
        if self._storage.url.startswith("s3://"):
            return self._storage.put(key, data)
        # TensorBoard keeps a local file open, and would not see another take its name.
        path = Path(self._storage.url, key)
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(data[file.tell() :])
        except OSError as error:
            raise StorageError(f"cannot write to {self._storage.url} ({error.strerror})") from error
