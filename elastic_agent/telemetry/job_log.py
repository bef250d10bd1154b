"""Holds the job's log, metrics and timeline in memory for clients to read, and writes them to storage."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from elastic_agent.jobstore import runs
from elastic_agent.protocol.history import Moment, Point, Rewind
from elastic_agent.protocol.messages import Row
from elastic_agent.protocol.spec import Run
from elastic_agent.protocol.status import JobStatus, LogEntry, Topic
from elastic_agent.storage import Storage
from elastic_agent.telemetry.cost import Meter
from elastic_agent.telemetry.goodput import GoodputTracker
from elastic_agent.telemetry.history_writer import HistoryWriter
from elastic_agent.telemetry.metric_history import MetricHistory
from elastic_agent.telemetry.node_spans import NodeSpans
from elastic_agent.telemetry.ring_buffer import RingBuffer

# If a reader or storage falls this far behind, the oldest lines are dropped and the driver's memory is safe.
MOST_ENTRIES = 100_000
MOST_VALUES, _MOST_CHARACTERS = 1_000_000, 64 * 2**20
# The newest part of the log is written again until it is this large, or a day would leave 20,000 objects.
_LOG_OBJECT_BYTES = 128 * 2**10


@dataclass
class TelemetryState:
    """The small part of telemetry, which the journal keeps whole. The counts say how many items each buffer has had."""

    entries: int = 0
    rows: int = 0
    sealed_entries: int = 0  # So many entries are in objects that will not be written again.
    points: int = 0
    moments: int = 0
    sealed: dict[str, int] = field(default_factory=dict)  # Like `sealed_entries`, for each part of the history.
    metric_history: MetricHistory = field(default_factory=MetricHistory)
    goodput: GoodputTracker = field(default_factory=GoodputTracker)
    node_spans: NodeSpans = field(default_factory=NodeSpans)
    meter: Meter = field(default_factory=Meter)


class JobLog:
    """Readers see only what is published, so that a restarted driver never gives a number to something else."""

    def __init__(self, storage: Storage, run: Run, kept: TelemetryState, earlier: Mapping[str, Iterable[Any]]) -> None:
        self._storage, self._run, self.kept = storage, run, kept
        self.buffers: dict[str, RingBuffer[Any]] = {}

        def buffer(name: str, count: int, *bound: Any) -> RingBuffer[Any]:
            return self.buffers.setdefault(name, RingBuffer(earlier.get(name, ()), count, MOST_ENTRIES, *bound))

        self._entries: RingBuffer[LogEntry] = buffer("entries", kept.entries, _characters, _MOST_CHARACTERS)
        self._rows: RingBuffer[Row] = buffer("rows", kept.rows, _values, MOST_VALUES)
        self._points: RingBuffer[Point | Rewind] = buffer("points", kept.points, _values, MOST_VALUES)
        self._moments: RingBuffer[Moment] = buffer("moments", kept.moments)
        self._history = HistoryWriter(storage, run.number, self._points, self._moments, kept.sealed)
        self._stored_entries = 0

    @property
    def has_news(self) -> bool:
        return any(buffer.published < buffer.count for buffer in self.buffers.values())

    def publish(self) -> None:
        for buffer in self.buffers.values():
            buffer.published = buffer.count

    def add(
        self,
        topic: Topic,
        text: str,
        agent: int | None = None,
        rank: int | None = None,
        generation: int | None = None,
    ) -> None:
        self.kept.entries = self._entries.add(
            entry := LogEntry(
                run=self._run.number,
                number=self._entries.count + 1,
                time=time.time(),
                topic=topic,
                text=text,
                worker=agent,
                rank=rank,
                generation=generation,
            )
        )
        if entry.is_event:  # The timeline has events without the output, of which there may be gigabytes.
            self.add_moments([entry])

    def add_points(self, points: Iterable[Point | Rewind]) -> None:
        self.kept.points = self._points.add(*points)

    def add_moments(self, moments: Iterable[Moment]) -> None:
        self.kept.moments = self._moments.add(*moments)

    def after(self, number: int) -> list[LogEntry]:
        return self._entries.between(number, self._entries.published)

    def add_rows(self, rows: tuple[Row, ...]) -> None:
        self.kept.rows = self._rows.add(*rows)

    def rows_after(self, number: int) -> tuple[list[Row], int]:
        """The rows after that number, and the number to ask for next time."""
        return self._rows.between(number, self._rows.published), self._rows.published

    async def store_metrics(self) -> None:
        await self._history.metrics.store()

    async def store_log(self) -> None:
        if (entries := self.after(self.kept.sealed_entries)) and entries[-1].number > self._stored_entries:
            size = await asyncio.to_thread(runs.write_log, self._storage, entries)
            self._stored_entries = entries[-1].number
            if size >= _LOG_OBJECT_BYTES:
                self.kept.sealed_entries = self._stored_entries

    async def store(self, status: JobStatus) -> None:
        """The status goes last, so whoever sees that the job has ended finds the rest."""
        await self.store_log()
        await self._history.store()
        if dropped := self._history.metrics.dropped:
            self._history.metrics.dropped = 0
            self.add("warning", f"Storage fell so far behind that {dropped:,} rows of metrics were dropped.")
        await asyncio.to_thread(runs.write_status, self._storage, self._run, status)


def _characters(entry: LogEntry) -> int:
    return len(entry.text)


def _values(item: Row | Point | Rewind) -> int:
    return 1 if isinstance(item, Rewind) else len(item.values)
