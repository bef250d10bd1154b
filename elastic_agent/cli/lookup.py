"""Finds a job by its name, on a cluster or in storage, for the commands other than `submit`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from elastic_agent.aws import job_places
from elastic_agent.aws.cluster_file import ClusterDown
from elastic_agent.checkpoint import catalog
from elastic_agent.cli import destination, placing
from elastic_agent.cli.destination import Remote
from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.display import LogPrinter, complain
from elastic_agent.cli.render.merging import merged
from elastic_agent.client import local_cluster
from elastic_agent.client.jobs_api import Client, Shape
from elastic_agent.jobstore import deletion, download, runs
from elastic_agent.jobstore.history import reader
from elastic_agent.jobstore.history.series import Series
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.manifest import Manifest
from elastic_agent.protocol.spec import is_name
from elastic_agent.protocol.status import JobStatus, LogEntry
from elastic_agent.storage import Storage, job_storage
from elastic_agent.storage.environment import default_storage
from elastic_agent.storage.locations import folder_names

_STARTING = "Starting the embedded cluster."


class NoSuchJob(ElasticError):
    pass


@dataclass(frozen=True)
class FoundJob:
    status: JobStatus
    storage: str | None
    client: Client | None = None
    relay: str = ""
    remote: Remote | None = None
    file: Path | None = None  # The cluster file that led to its storage.

    @property
    def cluster_option(self) -> str:
        if self.remote:
            return self.remote.option
        return destination.option_for(self.file) if self.file else "--local"

    def again(self) -> FoundJob:
        return find(self.status.name, self.remote, self.storage)

    def show_log(self, printer: LogPrinter, shape: Shape = merged, after: tuple[int, int] = (0, 0)) -> tuple[int, int]:
        """Returns the run and the number of the last entry, which the next call takes as `after`."""

        def entries() -> Iterator[LogEntry]:
            nonlocal after
            for entry in self._log(after):
                after = entry.run, entry.number
                yield entry

        printer.show(shape(entries()))
        return after

    def _log(self, last: tuple[int, int] = (0, 0)) -> Iterator[LogEntry]:
        recent = list(self.client.log(self.status.name, self.status.storage)) if self.client else []
        for entry in itertools.chain(self._stored_log(last, recent[0].run if recent else 1), recent):
            if (entry.run, entry.number) > last:
                last = entry.run, entry.number
                yield entry

    def _stored_log(self, after: tuple[int, int], first_on_cluster: int) -> Iterator[LogEntry]:
        """A cluster has only the log of the runs that it ran, so the earlier runs are read from storage."""
        if self.storage and not self.remote:
            yield from runs.read_log(self.stored(), after=after)
        elif first_on_cluster > 1:
            try:
                yield from runs.read_log(self.stored(), after=after)
            except ElasticError as error:
                complain(f"The log of the runs before run {first_on_cluster} is left out: {error}")

    def location(self) -> str:
        if self.storage is None:
            raise ElasticError(f"Job {self.status.name} has not stored anything yet.")
        return self.storage

    def stored(self) -> Storage:
        """The job's storage, for this machine to read."""
        storage = job_storage(self.location(), self.status.name)
        if self.remote and not storage.keys("runs"):
            raise ElasticError(f"This machine does not see {storage.url}. Run the command on the cluster's head.")
        return storage

    def events(self) -> list[LogEntry]:
        try:
            return reader.read_timeline(self.stored(), complain).events
        except ElasticError:
            if not self.client:
                raise
        return [entry for entry in self._log() if entry.is_event]

    def metrics(self) -> dict[str, Series]:
        return reader.read_metrics(self.stored(), complain)

    def delete(self) -> None:
        if self.client and self.remote:
            return self.client.delete(self.relay, self.status.name, self.storage)
        deletion.delete_job(self.stored(), self.status.name)
        local_cluster.forget(self.status.name, self.storage or "")

    def download(self, target: Path, checkpoint: bool, force: bool = False) -> list[str]:
        """Downloads to a scratch folder first, so that a failure leaves the target as it was."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            self._fetch(folder, checkpoint)
            if checkpoint and (folder / catalog.MANIFEST).exists():
                from elastic_agent.checkpoint.dcp_index import write_index  # Imports torch, which is slow.

                write_index(Manifest.from_json((folder / catalog.MANIFEST).read_bytes()), folder)
            return list(map(str, placing.place(folder, target, force)))

    def _fetch(self, folder: Path, checkpoint: bool) -> None:
        location = self.location()
        if location.startswith("s3://") or not self.remote:
            try:
                return download.fetch(job_storage(location, self.status.name), folder, checkpoint, complain)
            except StorageError:
                if not self.remote:
                    raise
        assert self.client
        self.client.download(self.relay, location, folder, checkpoint)


def find(name: str, remote: Remote | None, storage: str | None) -> FoundJob:
    if remote:
        client = Client(remote.url, remote.token)
        if relay := client.find(name):
            status = client.status(relay)
            if storage is None or status.storage in (storage, None):
                return FoundJob(status, status.storage or storage, client, relay, remote)
        if storage is None:
            with contextlib.suppress(NoSuchJob, StorageError):  # It may have run under an earlier head.
                if remote.file and (stored := _of_file(name, remote.file)):
                    return stored
            raise ElasticError(
                f"There is no job named {name} on {remote.description}. If it ran elsewhere, give its --storage."
            )
    elif local := local_cluster.find_local_job(name):
        note, running = local
        storage = storage or note.storage
        if storage == note.storage:
            # Another cluster may have resumed it since, in which case its status is still being rewritten.
            return _on_embedded_cluster(name, note) if running else _in_storage(name, storage, silent_periods=2)
    return _in_storage(name, storage or default_storage())


def find_without_head(name: str, file: Path, down: ClusterDown) -> FoundJob:
    if not (job := _of_file(name, file)):
        raise down
    complain(f"The cluster of {file} is not running, so this is from {job.storage}.")
    return job


def find_all_without_head(file: Path, down: ClusterDown) -> list[JobStatus]:
    default = job_places.default(file)
    own = {name: place for name, place in job_places.remembered(file).items() if place != default}
    if not (default or own):
        raise down
    complain(f"The cluster of {file} is not running, so these are its stored jobs.")
    places = [(name, default) for name in folder_names(default)] if default else []
    return _statuses([*places, *own.items()], None)


def find_all(remote: Remote | None, location: str | None) -> list[JobStatus]:
    """Lists jobs, most recent first. With neither argument, lists those that this machine has submitted or stores."""
    client = Client(remote.url, remote.token) if remote else None
    if client:
        names = client.names()
    else:
        names = {*folder_names(location or default_storage()), *(() if location else local_cluster.local_names())}
    return _statuses([(name, location) for name in sorted(names)], client)


def _statuses(places: Sequence[tuple[str, str | None]], client: Client | None) -> list[JobStatus]:
    """`places` has each job's name, and its storage if that is known."""

    def look(name: str, location: str | None) -> JobStatus | None:
        try:
            if client:
                return client.status(relay) if (relay := client.find(name)) else None
            found = _in_storage(name, location) if location else find(name, None, None)
        except NoSuchJob:
            return None
        except (ElasticError, ValueError) as error:
            complain(f"Job {name} is left out, since it cannot be read: {str(error).splitlines()[0]}")
            return None
        return found.status.model_copy(update={"storage": found.storage})

    with ThreadPoolExecutor(8 if all(location for _, location in places) else 1) as pool:
        statuses = list(filter(None, pool.map(lambda place: look(*place) if is_name(place[0]) else None, places)))
    return sorted(statuses, key=lambda status: (status.ended, -status.updated))


def cancel(job: FoundJob) -> JobStatus:
    while not job.client and job.status.reason == _STARTING:
        time.sleep(0.3)
        job = job.again()
    if not job.client:
        raise ElasticError(
            f"No cluster is known for job {job.status.name}. Give its --address, or press Ctrl-C in its terminal."
        )
    job.client.cancel(job.relay)
    while not job.status.ended:
        time.sleep(0.3)
        job = job.again()  # Ray ends the relay before a long stop is over, and this attaches another.
    return job.status


def _of_file(name: str, file: Path) -> FoundJob | None:
    """Returns None if the cluster file leads to no storage."""
    for place in (places := job_places.of(file, name)):
        try:
            return dataclasses.replace(_in_storage(name, place), file=file)
        except NoSuchJob:
            if place == places[-1]:
                raise
    return None


def _on_embedded_cluster(name: str, note: local_cluster.LocalJob) -> FoundJob:
    try:
        if (client := note.client()) and (relay := client.find(name)):
            return FoundJob(client.status(relay), note.storage, client, relay)
    except ElasticError:  # The cluster is being taken down.
        return _in_storage(name, note.storage)
    return FoundJob(JobStatus(name=name, state="starting", reason=_STARTING), note.storage)


def _in_storage(name: str, location: str, silent_periods: int = 5) -> FoundJob:
    if not (status := runs.read_status(job_storage(location, name))):
        raise NoSuchJob(
            f"There is no job named {name} in {location}. Check the name with `elastic-train list`, "
            "or give the --address or --storage that it was submitted with."
        )
    if not status.ended and (silence := time.time() - status.updated) > silent_periods * runs.STATUS_PERIOD:
        reason = f"Its driver has been silent for {phrases.span(silence)}. Submit again with --name {name} to resume."
        status = status.model_copy(update={"state": "failed", "reason": reason, "workers": (), "world_size": 0})
    # If the job's folder was copied, its stored status still has the original's name and place.
    return FoundJob(status.model_copy(update={"name": name, "storage": location}), location)
