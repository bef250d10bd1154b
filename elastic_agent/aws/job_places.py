"""Knows where the jobs of a cluster file are stored, for when its cluster has ended and cannot say."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from urllib.parse import quote

from elastic_agent.aws import cluster_file, layout
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.storage.environment import home


def remember(file: Path | None, name: str, location: str | None) -> None:
    """A job may have a --storage of its own, which the cluster file does not tell."""
    if file and location and location.startswith("s3://"):
        with contextlib.suppress(OSError, ElasticError):  # The job runs all the same, and --storage finds it.
            (folder := _folder(file)).mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(os.fsencode(location))


def remembered(file: Path) -> dict[str, str]:
    """The storage of each job that this machine has submitted to the cluster, by name."""
    return {note.name: os.fsdecode(note.read_bytes()) for note in _folder(file).glob("[!.]*")}


def of(file: Path, name: str) -> list[str]:
    """The places to look for a job, the likeliest first."""
    return list(dict.fromkeys(filter(None, [remembered(file).get(name), default(file)])))


def default(file: Path) -> str | None:
    return layout.storage(cluster_file.load(file))


def _folder(file: Path) -> Path:
    """Clusters of different accounts have the same name, but not the same bucket."""
    config = cluster_file.load(file)
    cluster = " ".join([config["cluster_name"], config["provider"]["region"], layout.storage(config) or ""])
    return home() / "submitted" / quote(cluster, safe="")[:200]
