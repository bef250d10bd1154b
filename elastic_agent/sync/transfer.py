"""Moves a synced folder's files to and from storage."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from elastic_agent.protocol.errors import DamagedCheckpoint, MissingKey
from elastic_agent.protocol.versions import Changes, Files, SyncedFile
from elastic_agent.storage import Storage, file_checksum
from elastic_agent.sync import catalog
from elastic_agent.sync.folder import Copy
from elastic_agent.sync.listing import PARTIAL

_FILES_AT_ONCE = 4


def upload(storage: Storage, copy: Copy, run: int, capture: int) -> Changes:
    def upload_one(path: str) -> SyncedFile:
        stamp, file = copy.written[path]
        if file is None:
            return SyncedFile(link=stamp.link)
        storage.upload(key := catalog.new_key(run, capture), file)
        return SyncedFile(key=key, sha256=file_checksum(file), size=stamp.size, mtime_ns=stamp.mtime_ns)

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        written = dict(zip(copy.written, pool.map(upload_one, copy.written), strict=True))
    return Changes(written=written, removed=copy.removed)


def download(storage: Storage, files: Files, root: Path) -> None:
    """Each file appears whole, with the time at which it was written, since scripts look for their newest save."""

    def download_one(path: str) -> None:
        file, target = files[path], root / path
        if path != "." and (target.name == ".." or not target.parent.resolve().is_relative_to(root.resolve())):
            raise DamagedCheckpoint(f"it names {path!r}, which is outside its folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(PARTIAL + uuid.uuid4().hex)
        try:
            if file.link:
                partial.symlink_to(file.link)
            else:
                storage.download(file.key, partial)
                if file_checksum(partial) != file.sha256:
                    raise DamagedCheckpoint(f"{path} fails its checksum")
                os.utime(partial, ns=(file.mtime_ns, file.mtime_ns))
            partial.replace(target)
        except MissingKey as error:
            raise DamagedCheckpoint(f"{path} is missing") from error
        finally:
            partial.unlink(missing_ok=True)

    if files and (files.get(".", SyncedFile()).link or not all(map(catalog.is_sound, files.values()))):
        raise DamagedCheckpoint("it refers to something outside the job's storage")
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(download_one, [path for path, file in files.items() if not file.link]))
    for path in [path for path, file in files.items() if file.link]:  # Last, so that nothing is written through one.
        download_one(path)


def remove(root: Path, paths: Iterable[str], into: Path | None = None) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # On a shared disk, another node does the same.
            if into:
                (into / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).replace(into / path)
            else:
                (root / path).unlink()


def remove_if_empty(root: Path, folders: Iterable[Path], wanted: Files) -> None:
    """A script may take an empty subfolder for its newest save."""
    needed = {parent for path in wanted for parent in Path(path).parents} | {Path()}
    for folder in sorted(set(folders) - needed, reverse=True):
        with contextlib.suppress(OSError):
            (root / folder).rmdir()
