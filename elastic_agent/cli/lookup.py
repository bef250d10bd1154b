"""Finds a job by its name, on a cluster or in storage, for the commands other than `submit`."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from elastic_agent.checkpoint import catalog
from elastic_agent.cli.destination import Remote
from elastic_agent.cli.display import LogPrinter, complain
from elastic_agent.cluster import download, embedded, record
from elastic_agent.cluster.client import Client
from elastic_agent.cluster.environment import default_storage
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.manifest import Manifest
from elastic_agent.protocol.status import JobStatus
from elastic_agent.storage import job_storage

_STARTING = "Starting the embedded cluster."


@dataclass(frozen=True)
class FoundJob:
    status: JobStatus
    storage: str | None
    client: Client | None = None
    relay: str = ""
    remote: Remote | None = None

    def again(self) -> FoundJob:
        return find(self.status.name, self.remote, self.storage)

    def show_log(self, printer: LogPrinter) -> None:
        if self.storage and not self.remote:  # Earlier runs had other embedded clusters.
            printer.show(record.read_log(job_storage(self.storage, self.status.name)))
        if self.client:
            printer.show(self.client.log(self.status.name, self.status.storage))

    def download(self, target: Path, checkpoint: bool) -> list[str]:
        """Through a scratch folder, so that a failure leaves the target as it was."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            self._fetch(folder, checkpoint)
            if checkpoint and (folder / catalog.MANIFEST).exists():
                from elastic_agent.checkpoint.dcp_index import write_index  # Imports torch, which is slow.

                write_index(Manifest.from_json((folder / catalog.MANIFEST).read_bytes()), folder)
            files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
            for file in files:
                (target / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(folder / file, target / file)
        return [str(target / file) for file in files]

    def _fetch(self, folder: Path, checkpoint: bool) -> None:
        if self.storage is None:
            raise ElasticError(f"Job {self.status.name} has not stored anything yet.")
        if self.storage.startswith("s3://") or not self.remote:
            try:
                return download.fetch(job_storage(self.storage, self.status.name), folder, checkpoint, complain)
            except StorageError:
                if not self.remote:
                    raise
        assert self.client
        self.client.download(self.relay, self.storage, folder, checkpoint)


def find(name: str, remote: Remote | None, storage: str | None) -> FoundJob:
    if remote:
        client = Client(remote.url, remote.token)
        if relay := client.find(name):
            status = client.status(relay)
            return FoundJob(status, status.storage, client, relay, remote)
        if storage is None:
            raise ElasticError(
                f"There is no job named {name} on {remote.description}. If it ran elsewhere, give its --storage."
            )
    elif local := embedded.find_local_job(name):
        note, running = local
        storage = storage or note.storage
        if storage == note.storage:
            # Another cluster may have resumed it since, in which case its status is still being rewritten.
            return _on_embedded_cluster(name, note) if running else _in_storage(name, storage, patience=2)
    return _in_storage(name, storage or default_storage())


def follow_job(client: Client, name: str, relay: str, printer: LogPrinter) -> int:
    """Print the job's log until it ends, then its result. Returns the exit code."""
    while True:
        printer.show(client.follow(relay))
        if (status := client.status(relay)).ended:
            printer.show_result(status)
            return int(status.state != "succeeded")
        relay = client.find(name) or relay


def follow_found(job: FoundJob, printer: LogPrinter) -> int:
    if job.client and job.remote:
        return follow_job(job.client, job.status.name, job.relay, printer)
    while not job.status.ended:
        time.sleep(1)
        job = job.again()
        with contextlib.suppress(ElasticError):  # An embedded cluster ends with its job. Storage has the rest.
            job.show_log(printer)
    job.again().show_log(printer)
    printer.show_result(job.status)
    return int(job.status.state != "succeeded")


def cancel(job: FoundJob) -> JobStatus:
    while not job.client and job.status.reason == _STARTING:
        time.sleep(0.3)
        job = job.again()
    if not job.client:
        raise ElasticError(
            f"No cluster is known for job {job.status.name}. Give its --address, or press Ctrl-C in its terminal."
        )
    (client := job.client).cancel(job.relay)
    while not job.status.ended:
        time.sleep(0.3)
        job = dataclasses.replace(job, status=client.status(job.relay)) if job.remote else job.again()
    return job.status


def _on_embedded_cluster(name: str, note: embedded.LocalJob) -> FoundJob:
    try:
        if (client := note.client()) and (relay := client.find(name)):
            return FoundJob(client.status(relay), note.storage, client, relay)
    except ElasticError:  # The cluster is being taken down.
        return _in_storage(name, note.storage)
    return FoundJob(JobStatus(name=name, state="starting", reason=_STARTING), note.storage)


def _in_storage(name: str, location: str, patience: int = 5) -> FoundJob:
    if not (status := record.read_status(job_storage(location, name))):
        raise ElasticError(
            f"There is no job named {name} in {location}. Give the --address or --storage that it was submitted with."
        )
    if not status.ended and (silence := time.time() - status.updated) > patience * record.STATUS_PERIOD:
        reason = f"Its driver has been silent for {silence:.0f} s. Submit again with --name {name} to resume."
        status = status.model_copy(update={"state": "failed", "reason": reason, "workers": (), "world_size": 0})
    return FoundJob(status, location)
