"""The handle of a job that a Python program has submitted through a cluster's Jobs API."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

from elastic_agent.agent.payload import Payload
from elastic_agent.client.handle import Handle
from elastic_agent.client.jobs_api import Client
from elastic_agent.jobstore.history import reader
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.storage import job_storage

_POLL, _METRICS_POLL = 1.0, 5.0
_LONGEST_OUTAGE = 60.0
_log = logging.getLogger("elastic_agent")


class RelayedHandle(Handle):
    """The job goes on if the program ends. `connection` is closed once the job has ended."""

    def __init__(self, client: Client, relay: str, spec: JobSpec, connection: contextlib.ExitStack) -> None:
        self._client, self._relay, self._connection = client, relay, connection
        self._lost = False
        super().__init__(None, spec, {})

    def metrics(self) -> Iterator[dict[str, float]]:
        """Reads the metrics from storage, since the Jobs API does not carry them."""
        newest: dict[str, int] = {}
        while True:
            status, began = self._status, time.monotonic()
            rows: dict[int, dict[str, float]] = defaultdict(dict)
            if status.storage:
                if not (storage := job_storage(status.storage, self.name)).keys("runs"):
                    raise ElasticError(f"This machine does not see {storage.url}. Give the job storage= on S3.")
                for name, series in reader.read_metrics(storage, _log.warning).items():
                    for step, value in zip(series.steps, series.values, strict=True):
                        if step > newest.get(name, -1):
                            rows[step][name], newest[name] = value, step
            pause = max(_METRICS_POLL, 5 * (time.monotonic() - began))  # Each reading fetches the whole history.
            yield from ({"step": step} | rows[step] for step in sorted(rows))
            if status.ended:
                return
            with contextlib.suppress(TimeoutError):
                self._wait(pause)

    def cancel(self) -> None:
        remedy = f"Job {self.name} may still be running, and billed. End it with `elastic-train cancel {self.name}`."
        if not self._status.ended:
            try:
                self._client.cancel(self._relay)
            except ElasticError as error:
                raise ElasticError(f"{error} {remedy}") from error
        self._wait(None)
        if self._lost:
            raise ElasticError(f"The connection to the cluster was lost. {remedy}")

    def _follow(self, payload: Payload) -> None:
        printing = threading.Thread(target=self._show_log, daemon=True)
        with self._connection:
            printing.start()
            heard = time.monotonic()
            while True:
                try:
                    status, heard = self._client.status(self._relay), time.monotonic()
                    if status == self._status:  # The relay may have died, and finding the job then starts another.
                        self._relay = self._client.find(self.name) or self._relay
                except Exception as error:  # Threads that wait for the job must learn of any failure here.
                    status = self._status
                    if time.monotonic() - heard > _LONGEST_OUTAGE:
                        stored = self._client.stored_end(self._relay)
                        self._lost = not stored
                        reason = f"{error} The job may still be running: see `elastic-train status {self.name}`."
                        status = stored or status.model_copy(
                            update={"state": "failed", "reason": reason, "workers": ()}
                        )
                if status.ended:
                    break
                self._publish(status, [])
                time.sleep(_POLL)
            printing.join(5 * _POLL)
        self._publish(status, [])

    def _show_log(self) -> None:
        last, followed = (0, 0), None
        with contextlib.suppress(ElasticError):  # The other thread reports a lost cluster.
            while followed != self._relay:
                for entry in self._client.follow(followed := self._relay):
                    if (entry.run, entry.number) > last:
                        last = entry.run, entry.number
                        self._show(entry, self._status)
                time.sleep(_POLL)
