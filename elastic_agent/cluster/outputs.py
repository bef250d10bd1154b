"""Stores what a script writes to `job.output_dir`."""

from __future__ import annotations

import contextlib
import uuid
from pathlib import Path

from elastic_agent.protocol.errors import StorageError
from elastic_agent.storage import Storage


class OutputFolder:
    def __init__(self, storage: Storage, folder: Path) -> None:
        self._storage, self._folder = storage, folder
        self._seen: dict[Path, tuple[int, int]] = {}
        self._unreported: dict[str, str] = {}

    def store_changes(self) -> dict[str, str]:
        """Each version gets a new key. It counts only once the driver lists it, so a dropped worker's never does."""
        for path in self._folder.rglob("*"):
            try:
                with contextlib.suppress(FileNotFoundError):  # The script may remove a file at any time.
                    self._store_if_changed(path)
            except OSError as error:
                raise StorageError(f"cannot read {path} ({error.strerror})") from error
        stored, self._unreported = self._unreported, {}
        return stored

    def _store_if_changed(self, path: Path) -> None:
        if path.is_file() and self._seen.get(path) != (version := _version(path)):
            key = f"outputs/{uuid.uuid4().hex}"
            self._storage.upload(key, path)
            if _version(path) == version:
                self._seen[path] = version
                self._unreported[path.relative_to(self._folder).as_posix()] = key
            else:  # Still being written. A torn copy must not replace a whole one.
                self._storage.delete([key])


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
