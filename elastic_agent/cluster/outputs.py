"""Stores what a script writes to `job.output_dir`."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import StorageError
from elastic_agent.protocol.versions import download_name
from elastic_agent.storage import Storage


class OutputFolder:
    def __init__(self, storage: Storage, folder: Path) -> None:
        self._storage, self._roots = storage, {folder: Path()}
        self._seen: dict[Path, tuple[int, int]] = {}
        self._unreported: dict[str, str] = {}

    def include(self, root: Path, name: str) -> None:
        """What is there already is not the script's output."""
        self._seen |= {path: _version(path) for path in (root, *root.rglob("*")) if path.is_file()}
        self._roots = self._roots | {root: Path(download_name(name))}

    def store_changes(self) -> dict[str, str]:
        """Each version gets a new key. It counts only once the driver lists it, so a dropped worker's never does."""
        for root, name in self._roots.items():
            for path in (root, *root.rglob("*")):
                try:
                    with contextlib.suppress(FileNotFoundError):  # The script may remove a file at any time.
                        self._store_if_changed(path, name / path.relative_to(root))
                except OSError as error:
                    raise StorageError(f"cannot read {path} ({error.strerror})") from error
        stored, self._unreported = self._unreported, {}
        return stored

    def _store_if_changed(self, path: Path, name: Path) -> None:
        if path.is_file() and self._seen.get(path) != (version := _version(path)):
            key = f"outputs/{uuid.uuid4().hex}"
            self._storage.upload(key, path)
            if _version(path) == version:
                self._seen[path] = version
                self._unreported[name.as_posix()] = key
            else:  # Still being written. A torn copy must not replace a whole one.
                self._storage.delete([key])


class OutputDuty:
    """Holds the script's messages back until the files that were written before them are stored."""

    def __init__(
        self, folder: OutputFolder, send: Callable[[m.Message], None], answer: Callable[[m.Message], None]
    ) -> None:
        self.folder, self._send, self._answer = folder, send, answer
        self._held: asyncio.Queue[m.Message | None] = asyncio.Queue()
        self._failing = False

    def hold(self, message: m.Message | None) -> None:
        """None ends `run`."""
        self._held.put_nowait(message)
        self._excuse(message)

    async def run(self) -> None:
        while True:
            messages = [await self._held.get()]
            messages += [self._held.get_nowait() for _ in range(self._held.qsize())]
            pause = 0.5
            while True:
                try:
                    keys = await asyncio.to_thread(self.folder.store_changes)
                    break
                except StorageError as error:
                    self._send(m.StorageFailed(reason=str(error)))
                    self._failing = True
                    messages += [self._held.get_nowait() for _ in range(self._held.qsize())]
                    for message in messages:
                        self._excuse(message)
                    await asyncio.sleep(pause := min(2 * pause, 30))
            self._failing = False
            if keys:
                self._send(m.FilesStored(keys=keys))
            for message in messages:
                if message is None:
                    return
                (self._answer if isinstance(message, m.OutputsChanged) else self._send)(message)

    def _excuse(self, message: m.Message | None) -> None:
        if self._failing and isinstance(message, m.OutputsChanged) and not message.insist:
            self._answer(message)


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
