"""What the driver keeps for people to read: the log, the metrics and the index of output files."""

from __future__ import annotations

import asyncio
import itertools
import re
import time
from collections import deque

from elastic_agent.cluster import record
from elastic_agent.protocol.messages import Row
from elastic_agent.protocol.spec import Run
from elastic_agent.protocol.status import JobStatus, LogEntry, Topic
from elastic_agent.storage import Storage

# If a reader or storage falls this far behind, the oldest lines are dropped and the driver's memory is safe.
_MOST_ENTRIES = 100_000
# Starts the name of the output file that holds what the job's function returned.
RETURNED = "returned-"


class Journal:
    def __init__(self, storage: Storage, run: Run) -> None:
        self._storage, self._run = storage, run
        self._entries: deque[LogEntry] = deque(maxlen=_MOST_ENTRIES)
        self._rows: deque[Row] = deque(maxlen=_MOST_ENTRIES)
        self._count = self._stored = self._row_count = 0
        self.returned: tuple[str, str] | None = None  # The checksum and the key.
        self._outputs: dict[str, str] = {}
        self._stored_outputs: dict[str, str] = {}
        self._superseded: list[str] = []
        self._writing = asyncio.Lock()

    def add(
        self,
        topic: Topic,
        text: str,
        worker: int | None = None,
        rank: int | None = None,
        generation: int | None = None,
    ) -> None:
        self._count += 1
        self._entries.append(
            LogEntry(
                run=self._run.number,
                number=self._count,
                time=time.time(),
                topic=topic,
                text=text,
                worker=worker,
                rank=rank,
                generation=generation,
            )
        )

    def after(self, number: int) -> list[LogEntry]:
        return list(itertools.islice(reversed(self._entries), self._count - number))[::-1]

    def add_rows(self, rows: tuple[Row, ...]) -> None:
        self._rows += rows
        self._row_count += len(rows)

    def rows_after(self, number: int) -> tuple[list[Row], int]:
        """With the number to ask for next time."""
        return list(itertools.islice(reversed(self._rows), self._row_count - number))[::-1], self._row_count

    def add_outputs(self, keys: dict[str, str]) -> None:
        self._superseded += [self._outputs[path] for path in keys if path in self._outputs]
        self._outputs = self._outputs | keys
        for path, key in keys.items():
            if match := re.fullmatch(RETURNED + r"([0-9a-f]{64})\.pt", path):
                self.returned = match[1], key

    async def store_outputs(self) -> None:
        async with self._writing:
            outputs, superseded = self._outputs, self._superseded[:]
            if outputs != self._stored_outputs:
                await asyncio.to_thread(record.write_outputs, self._storage, self._run, outputs)
                self._stored_outputs = outputs
            await asyncio.to_thread(self._storage.delete, superseded)
            del self._superseded[: len(superseded)]

    async def store(self, status: JobStatus) -> None:
        """The status goes last, so whoever sees that the job has ended finds the rest."""
        await self.store_outputs()
        if entries := self.after(self._stored):
            await asyncio.to_thread(record.write_log, self._storage, entries)
            self._stored = entries[-1].number
        await asyncio.to_thread(record.write_status, self._storage, self._run, status)
