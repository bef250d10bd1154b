"""The object that `elastic_agent.submit()` returns. A thread of its own follows the job's driver."""

from __future__ import annotations

import hashlib
import io
import logging
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray

from elastic_agent.agent.payload import Payload
from elastic_agent.driver import lookup
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.messages import Row
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.status import JobStatus, LogEntry

_POLL = 0.2
_log = logging.getLogger("elastic_agent")


class Handle:
    """Get one from `elastic_agent.submit()`. On a connected cluster, the job ends with the program at the latest."""

    def __init__(self, driver: Any, spec: JobSpec, payload: Payload) -> None:
        self.name, self._driver = spec.name, driver
        self._status = JobStatus(name=spec.name, state="starting")
        self._rows: list[Row] = []
        self._returned: io.BytesIO | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._follow, args=(payload,), daemon=True).start()

    def status(self) -> JobStatus:
        """The job's latest status, with the fields of `elastic-train status --json`."""
        return self._status

    def metrics(self) -> Iterator[dict[str, float]]:
        """Everything that the job logs, from its start to its end, as dictionaries with a `step`."""
        seen = 0
        while True:
            with self._changed:
                while len(self._rows) == seen and not self._status.ended:
                    self._changed.wait()
                if not (rows := self._rows[seen:]):
                    return
            seen += len(rows)
            for row in rows:
                values = {name: math.nan if value is None else value for name, value in row.values.items()}
                yield {"step": row.step} | values

    def result(self, timeout: float | None = None) -> Any:
        """What the function returned on rank 0, or None for a script. Raises ElasticError unless the job succeeds."""
        if (status := self._wait(timeout)).state != "succeeded":
            how = "failed" if status.state == "failed" else "was cancelled"
            raise ElasticError(f"Job {self.name} {how}. {status.reason or ''}".strip())
        if self._returned is None:
            return None
        import torch

        self._returned.seek(0)
        return torch.load(self._returned, map_location="cpu", weights_only=False)

    def cancel(self) -> None:
        """Save a checkpoint and stop. Returns once the workers are free."""
        if not self._status.ended:
            self._driver.cancel.remote()
        self._wait(None)

    def _wait(self, timeout: float | None) -> JobStatus:
        with self._changed:
            if not self._changed.wait_for(lambda: self._status.ended, timeout):
                raise TimeoutError(f"Job {self.name} is still {self._status.state}.")
        return self._status

    def _follow(self, payload: Payload) -> None:
        entry_count = row_count = 0
        try:
            while True:
                if not (update := ray.get(self._driver.poll.remote(entry_count))):
                    raise ElasticError("Its driver has died, and its journal is lost.")
                status, entries = update
                if status.driver != self._status.driver:  # A restarted driver has lost the payload.
                    self._driver.start.remote(payload)
                rows, row_count = ray.get(self._driver.rows.remote(row_count))
                for entry in entries:
                    entry_count = entry.number
                    self._show(entry, status)
                if status.ended:
                    break
                self._publish(status, rows)
                time.sleep(_POLL)
            self._publish(self._status, rows)
            if status.state == "succeeded":
                self._fetch_returned()
            lookup.end(self._driver)
        except Exception as error:  # Threads that wait for the job must learn of any failure here.
            cause = "Its driver is gone." if isinstance(error, ray.exceptions.RayActorError) else str(error)
            reason = f"{cause} Submit again with name={self.name!r} to resume from the newest checkpoint."
            status = self._status.model_copy(update={"state": "failed", "reason": reason, "workers": ()})
        self._publish(status, [])

    def _fetch_returned(self) -> None:
        if checksum := ray.get(self._driver.returned_checksum.remote()):
            self._returned = io.BytesIO()
            for part in self._driver.read_returned.remote():
                self._returned.write(ray.get(part))
            if hashlib.sha256(self._returned.getbuffer()).hexdigest() != checksum:
                raise ElasticError("The function's result was changed in storage.")

    def _publish(self, status: JobStatus, rows: list[Row]) -> None:
        with self._changed:
            self._status = status
            self._rows += rows
            self._changed.notify_all()

    def _show(self, entry: LogEntry, status: JobStatus) -> None:
        urgent = entry.topic in ("warning", "failure", "loss") or (entry.topic == "info" and status.state == "waiting")
        source = self.name if entry.rank is None else f"{self.name}, rank {entry.rank}"
        _log.log(logging.WARNING if urgent else logging.INFO, "[%s] %s", source, entry.text)
