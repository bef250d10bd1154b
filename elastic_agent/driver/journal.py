"""The file on the head from which a driver is restarted.

It need not outlast the machine or the release, so it is pickled and never synced. It never goes to storage.
"""

from __future__ import annotations

import contextlib
import pickle
import shutil
import sqlite3
import time
from dataclasses import dataclass, field
from pathlib import Path

from elastic_agent.control.driver_state import DriverState
from elastic_agent.control.machine import new_state
from elastic_agent.driver.notifier import Posts
from elastic_agent.driver.server import DriverAddress
from elastic_agent.protocol.spec import Run
from elastic_agent.protocol.status import JobStatus
from elastic_agent.telemetry.job_log import MOST_ENTRIES, JobLog, RingBuffer, TelemetryState

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS items (kind TEXT, number INTEGER, value BLOB, PRIMARY KEY (kind, number));
"""
_RETRY = 30.0


@dataclass
class JournalRecord:
    """What each write replaces whole. The log and the metrics are too long for that, and are only added to."""

    run: Run
    address: DriverAddress
    driver_state: DriverState
    telemetry: TelemetryState = field(default_factory=TelemetryState)
    began: float = field(default_factory=time.monotonic)
    result: JobStatus | None = None
    posts: Posts = field(default_factory=Posts)

    @classmethod
    def first(cls, run: Run, host: str, before: JobStatus | None = None) -> JournalRecord:
        """`before` is the last status of the run before, which knows the checkpoint's age."""
        state = new_state(run.spec, run.number)
        state.pin = run.pin
        if before and before.checkpoint_age is not None and run.spec.go_back_to is None:
            age = before.checkpoint_age + max(0.0, time.time() - before.updated)
            state.checkpoints.step, state.checkpoints.committed_at = before.checkpoint_step, time.monotonic() - age
        return cls(run, DriverAddress(host), DriverState(state))


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._database: sqlite3.Connection | None = None
        self._failed_at: float | None = None

    def read(self) -> tuple[JournalRecord, dict[str, list[object]]] | None:
        """Returns the record and the items of each of the job log's buffers, or None if there is no whole journal."""
        found: dict[str, list[object]] = {}
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(self._folder / "db")) as database:
            for kind, value in database.execute("SELECT kind, value FROM items ORDER BY kind, number").fetchall():
                found.setdefault(kind, []).append(pickle.loads(value))
        record = found.pop("record", [None])[0]
        return (record, found) if isinstance(record, JournalRecord) else None

    def write(self, record: JournalRecord, job_log: JobLog) -> None:
        """If the write fails, the job goes on with no journal, since an old one would mislead a restarted driver."""
        if self._failed_at is None or time.monotonic() - self._failed_at > _RETRY:
            try:
                self._write(record, job_log.buffers)
                self._failed_at = None
            except (sqlite3.Error, OSError) as error:
                self.remove()
                if self._failed_at is None:
                    job_log.add(
                        "warning",
                        f"The driver cannot write in {self._folder} ({error}). Until it can, its death ends the job.",
                    )
                self._failed_at = time.monotonic()
        job_log.publish()

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, record: JournalRecord, buffers: dict[str, RingBuffer[object]]) -> None:
        fresh = not self._database
        if not self._database:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._database = sqlite3.connect(self._folder / "db")
            self._database.executescript(_SCHEMA)
        with self._database as database:
            database.execute("REPLACE INTO items VALUES ('record', 0, ?)", [pickle.dumps(record)])
            for kind, buffer in buffers.items():
                if items := buffer.between(0 if fresh else buffer.published, buffer.count):
                    numbered = enumerate(items, buffer.count - len(items) + 1)
                    rows = [(kind, number, pickle.dumps(item)) for number, item in numbered]
                    database.executemany("REPLACE INTO items VALUES (?, ?, ?)", rows)
                    oldest = buffer.count - MOST_ENTRIES
                    database.execute("DELETE FROM items WHERE kind = ? AND number <= ?", [kind, oldest])
