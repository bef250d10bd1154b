"""Prints a job's log until the job ends, and then its result."""

from __future__ import annotations

import contextlib
import time

from elastic_agent.cli.lookup import FoundJob
from elastic_agent.cli.render.display import LogPrinter
from elastic_agent.cli.render.merging import merged
from elastic_agent.client.jobs_api import Client, Shape
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.status import JobStatus


def through_relay(client: Client, name: str, relay: str, printer: LogPrinter, shape: Shape = merged) -> int:
    while True:
        printer.show(client.follow(relay, shape))
        if (status := client.status(relay)).ended:
            printer.show_result(status)
            return exit_code(status)
        relay = client.find(name) or relay


def found(job: FoundJob, printer: LogPrinter, shape: Shape = merged) -> int:
    if job.client and job.remote:
        return through_relay(job.client, job.status.name, job.relay, printer, shape)
    took, last = 0.0, (0, 0)
    while not job.status.ended:
        time.sleep(max(1, 2 * took))  # A cluster sends its whole log each time.
        job, began = job.again(), time.monotonic()
        with contextlib.suppress(ElasticError):  # An embedded cluster ends with its job. Storage has the rest.
            last = job.show_log(printer, shape, last)
        took = time.monotonic() - began
    job.again().show_log(printer, shape, last)
    printer.show_result(job.status)
    return exit_code(job.status)


def exit_code(status: JobStatus) -> int:
    return int(status.state != "succeeded")
