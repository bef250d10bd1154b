"""Follows a job to its end, for `submit`, `logs --follow` and `status --watch`. Each function returns an exit code."""

from __future__ import annotations

import contextlib
import json
import time

from elastic_agent.cli.lookup import FoundJob
from elastic_agent.cli.render import live
from elastic_agent.cli.render.display import LogPrinter, describe, say
from elastic_agent.cli.render.merging import merged
from elastic_agent.client.jobs_api import Client, Shape
from elastic_agent.jobstore import runs
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.status import JobStatus
from elastic_agent.storage import job_storage


def follow(job: FoundJob, printer: LogPrinter, shape: Shape = merged) -> int:
    """Prints the log and then the result. A remote cluster streams the log, and any other source is polled."""
    if job.client and job.remote:
        return _through_relay(job.client, job.status.name, job.relay, printer, shape)
    took, last = 0.0, (0, 0)
    while not job.status.ended:
        time.sleep(max(1, 2 * took))  # A cluster sends its whole log each time.
        job, began = job.again(), time.monotonic()
        with contextlib.suppress(ElasticError):  # An embedded cluster ends with its job. Storage has the rest.
            last = job.show_log(printer, shape, last)
        took = time.monotonic() - began
    job.again().show_log(printer, shape, last)
    printer.show_result(job.status)
    return _exit_code(job.status)


def submitted(client: Client, name: str, relay: str, printer: LogPrinter) -> int:
    with live.view(JobStatus(name=name, state="starting"), _RelayFeed(client, name, relay)):
        return _through_relay(client, name, relay, printer)


def watch(job: FoundJob) -> int:
    """Shows the live view, with the log's new lines above it."""
    name = job.status.name
    if job.status.ended or not live.possible():
        say(describe(job.status))
    if job.status.ended:
        return _exit_code(job.status)

    def stored() -> JobStatus | None:
        status = runs.read_status(job_storage(job.storage, name)) if job.storage else None
        return None if status and status.ended else status  # An ended status may be an earlier run's.

    with live.view(job.status, _RelayFeed(job.client, name, job.relay) if job.client else stored):
        return follow(job, LogPrinter(since=job.status.updated))


def watch_as_json(job: FoundJob) -> int:
    """Prints the job's status as a line of JSON each second."""
    while True:
        say(json.dumps(job.status.model_dump()))
        if job.status.ended:
            return _exit_code(job.status)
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
        if self._repeats >= 10:  # The relay may have died. The log's follower has by now started another.
            self._relay, self._repeats = self._client.find(self._name) or self._relay, 0
        return status


def _through_relay(client: Client, name: str, relay: str, printer: LogPrinter, shape: Shape = merged) -> int:
    while True:
        printer.show(client.follow(relay, shape))
        if (status := client.status(relay)).ended:
            printer.show_result(status)
            return _exit_code(status)
        relay = client.find(name) or relay


def _exit_code(status: JobStatus) -> int:
    return int(status.state != "succeeded")
