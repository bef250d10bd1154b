"""Works on a whole storage location: the folder or S3 prefix that has a subfolder for each job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from elastic_agent.protocol.errors import StorageError


def folder_names(location: str) -> list[str]:
    """The names of the location's subfolders, which need not all be jobs."""
    if location.startswith("s3://"):
        from elastic_agent.storage.s3 import S3Storage

        return S3Storage(location, timeout=30).folders()
    try:
        return sorted(path.name for path in Path(location).iterdir() if path.is_dir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StorageError(f"cannot list {location} ({error.strerror})") from error


def remove_empty_folders(url: str, names: Iterable[str]) -> None:
    """Removes the named subfolders as far as they are empty, and then the job's folder if that is empty."""
    if url.startswith("s3://"):
        return
    inner = [folder for name in names for folder, _, _ in os.walk(os.path.join(url, name), topdown=False)]
    for folder in [*inner, url]:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def on_own_disk(folder: Path) -> bool:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    holding = [(point, kind) for _, point, kind, *_ in reversed(mounts) if folder.resolve().is_relative_to(point)]
    return max(holding, key=lambda mount: len(mount[0]))[1] in ("ext4", "xfs", "btrfs", "zfs", "overlay", "tmpfs")
