"""Follows a job to its end, with the live view below its log."""

from __future__ import annotations

import json
import time

from elastic_agent.cli import lookup
from elastic_agent.cli.render import following, live
from elastic_agent.cli.render.display import LogPrinter, describe, say
from elastic_agent.client.jobs_api import Client
from elastic_agent.jobstore import runs
from elastic_agent.protocol.status import JobStatus
from elastic_agent.storage import job_storage


def submitted(client: Client, name: str, relay: str, printer: LogPrinter) -> int:
    with live.view(JobStatus(name=name, state="starting"), _RelayFeed(client, name, relay)):
        return following.through_relay(client, name, relay, printer)


def found(job: lookup.FoundJob) -> int:
    """Only the log's new lines are shown."""
    name = job.status.name
    if job.status.ended or not live.possible():
        say(describe(job.status))
    if job.status.ended:
        return following.exit_code(job.status)

    def stored() -> JobStatus | None:
        status = runs.read_status(job_storage(job.storage, name)) if job.storage else None
        return None if status and status.ended else status  # That may be an earlier run's.

    with live.view(job.status, _RelayFeed(job.client, name, job.relay) if job.client else stored):
        return following.found(job, LogPrinter(since=job.status.updated))


def as_json(job: lookup.FoundJob) -> int:
    """A line each second."""
    while True:
        say(json.dumps(job.status.model_dump()))
        if job.status.ended:
            return following.exit_code(job.status)
        time.sleep(1)
        job = job.again()


class _RelayFeed:
    def __init__(self, client: Client, name: str, relay: str) -> None:
        self._client, self._name, self._relay = client, name, relay
        self._last: JobStatus | None = None
        self._repeats = 0

    def __call__(self) -> JobStatus:
        status = self._client.status(self._relay)
        self._last, self._repeats = status, self._repeats + 1 if status == self._last else 0
        if self._repeats >= 10:  # The relay may have died. Whoever follows the log has by now started another.
            self._relay, self._repeats = self._client.find(self._name) or self._relay, 0
        return status
