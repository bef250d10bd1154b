"""S3 and folders behind one small interface."""

from __future__ import annotations

import hashlib
from pathlib import Path

from elastic_agent import carried
from elastic_agent.protocol.spec import Run, check_name
from elastic_agent.storage.base import Storage
from elastic_agent.storage.folder import FolderStorage

__all__ = ["Storage", "file_checksum", "job_storage", "run_storage"]


def job_storage(location: str, name: str, timeout: float = 30.0, in_use: bool = False) -> Storage:
    """One job's part of `location`, which is an s3:// URL or a folder."""
    check_name(name)
    if location.startswith("s3://"):
        carried.make_importable("boto3")
        # Imported here since jobs that store in a folder run on nodes without boto3.
        from elastic_agent.storage.s3 import S3Storage

        return S3Storage(f"{location.rstrip('/')}/{name}", timeout)
    return FolderStorage(Path(location) / name, in_use)


def run_storage(run: Run) -> Storage:
    # A request must time out well before the job's --storage-timeout does.
    return job_storage(run.storage, run.spec.name, min(30.0, run.spec.storage_timeout / 5), in_use=True)


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
