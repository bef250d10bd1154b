"""Chooses the cluster that a command talks to, and connects to it."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elastic_agent.aws import cluster_file
from elastic_agent.client import options
from elastic_agent.protocol.errors import ElasticError


@dataclass(frozen=True)
class Remote:
    url: str
    token: str | None
    description: str
    option: str  # What the user types to reach this cluster again.
    file: Path | None = None


def choose(address: str | None, cluster: Path | None, local: bool) -> str | Path | None:
    """A dashboard's URL, the file that `ray up` started a cluster from, or None for this machine."""
    if bool(address) + bool(cluster) + local > 1:
        raise ElasticError(
            "--address, --cluster and --local (which --chaos and --replay imply) exclude each other. Give one."
        )
    if not (local or cluster) and (address := (address or os.environ.get("RAY_ADDRESS", "")).strip()):
        return options.address(address)
    if not local and (file := cluster_file.choose(cluster)):
        return file
    stay_local()
    return None


def stay_local() -> None:
    """Keeps boto3 from asking a cloud's metadata service for credentials, unless the user has configured that."""
    if "AWS_EC2_METADATA_SERVICE_ENDPOINT" not in os.environ:
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")


def option_for(file: Path) -> str:
    return f"--cluster {shlex.quote(str(file))}"


def storage_to_resume(file: Path, name: str, given: str | None) -> str | None:
    """First checks that the cluster is up, since `resume` may ask questions before it needs the cluster."""
    from elastic_agent.aws import head, job_places  # Imports boto3, which is slow.
    from elastic_agent.jobstore import lease
    from elastic_agent.storage import job_storage

    head.find(file, cluster_file.load(file))
    places = [given] if given else job_places.of(file, name)
    return next((place for place in places if place == places[-1] or lease.runs(job_storage(place, name))), None)


@contextlib.contextmanager
def reach(destination: str | Path | None) -> Iterator[Remote | None]:
    if isinstance(destination, Path):
        from elastic_agent.aws import tunnel  # Imports boto3, which is slow.

        with tunnel.connect(destination) as (url, token):
            yield Remote(url, token, f"the cluster of {destination}", option_for(destination), destination)
    elif destination:
        yield Remote(destination, None, f"the Ray cluster at {destination}", f"--address {shlex.quote(destination)}")
    else:
        yield None
