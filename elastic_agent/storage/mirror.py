"""Makes a folder hold the objects below an S3 prefix. The folder exists only while it is whole.

Objects are downloaded into a partial folder, which is then renamed. A file gets its object's time once it is complete,
so a copy that was killed goes on from the files that have it, and a later job fetches only what has changed.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from elastic_agent.protocol.base import Frozen
from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.status import describe_bytes
from elastic_agent.storage.files import File

# Each agent holds a shared lock on this file, in the mirror's own folder, while its workers may read the data.
READERS_LOCK = "readers.lock"
PART_BYTES = 8 * 2**20
# The S3 client keeps this many connections.
_THREADS = 10
# Room that stays free for logs and checkpoints.
SPARE_BYTES = 2**30

PartReader = Callable[[File, int, int], bytes]


class _Contents(Frozen):
    """What the folder holds, or is being filled with."""

    checksums: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    stamps: dict[str, tuple[int, int]] = {}  # noqa: RUF012 (each file's size and time, once it is complete)


class Mirror:
    """`aside` is a folder of the mirror's own on the same disk. Only one mirror of a folder may work at a time."""

    def __init__(self, listed: list[File], folder: Path, aside: Path) -> None:
        self._files, self._folder, self._aside = _by_path(listed), folder, aside
        self._partial, self._record = aside / "partial", aside / "contents.json"
        self._checksums = {name: file.checksum for name, file in self._files.items()}
        self.digest = hashlib.sha256(json.dumps(self._checksums, sort_keys=True).encode()).hexdigest()
        self.count, self.size = len(self._files), sum(file.size for file in self._files.values())
        self.done = 0  # In bytes. Another thread may read it.
        self._lock = threading.Lock()
        self._unwritten: dict[str, int] = {}  # The bytes that each file in progress still lacks.

    def fill(self, read: PartReader) -> None:
        if self._folder.is_mount():  # Nothing can be renamed to it.
            raise UsageError(f"{self._folder} is a mount point. Give a FOLDER inside it.")
        before = _Contents.from_json(self._record.read_bytes()) if self._record.exists() else _Contents()
        if self._folder.exists() and any(self._folder.iterdir()):
            if stranger := next(_strangers(self._folder, before), None):
                raise UsageError(
                    f"{self._folder} holds {stranger!r}, which --data did not put there or which has changed since. "
                    "Move it away on that node, or give another FOLDER."
                )
            if before.checksums == self._checksums and not self._missing(self._folder):
                return
            self._take_back()
        self._partial.mkdir(exist_ok=True)
        for name, checksum in before.checksums.items():
            if self._checksums.get(name) != checksum:
                self._remove(name)
        stamps = {name: (file.size, file.modified) for name, file in self._files.items()}
        now = _Contents(checksums=self._checksums, stamps=stamps)
        (draft := self._aside / "contents.new").write_bytes(now.to_json())
        draft.replace(self._record)
        missing = self._missing(self._partial)
        for name in missing:
            self._inside(name).unlink(missing_ok=True)
        self._check_room(missing)
        self.done = self.size - sum(self._files[name].size for name in missing)
        self._download(missing, read)
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        self._partial.rename(self._folder)

    def _take_back(self) -> None:
        with (self._aside / READERS_LOCK).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"Another job is using other data in {self._folder}. Give another FOLDER.") from None
            self._folder.rename(self._partial)

    def _missing(self, root: Path) -> list[str]:
        def is_whole(name: str, file: File) -> bool:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(root / name)
                return (status.st_size, status.st_mtime_ns) == (file.size, file.modified)
            return False

        return [name for name, file in self._files.items() if not is_whole(name, file)]

    def _inside(self, name: str) -> Path:
        """A script may have left a link in an earlier copy, and nothing is written or removed through one."""
        path = self._partial / name
        if any((self._partial / parent).is_symlink() for parent in Path(name).parents[:-1]):
            raise UsageError(f"{name} lies behind a link in an earlier copy. Remove {self._partial} on that node.")
        return path

    def _remove(self, name: str) -> None:
        self._inside(name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # A dataset may take an empty folder for a class.
            for parent in Path(name).parents[:-1]:
                (self._partial / parent).rmdir()

    def _check_room(self, names: list[str]) -> None:
        block, free = os.statvfs(self._partial).f_frsize, shutil.disk_usage(self._partial).free
        needed = sum(-(-self._files[name].size // block) * block for name in names)
        if needed + SPARE_BYTES > free:
            raise UsageError(
                f"It needs {describe_bytes(needed)} and {describe_bytes(SPARE_BYTES)} to spare, and the disk has "
                f"{describe_bytes(free)} free. Give the nodes larger disks, or name a FOLDER on another disk."
            )

    def _download(self, names: list[str], read: PartReader) -> None:
        """The threads take parts from one generator, since a future for each of a million files would fill memory."""
        parts, failed = self._parts(names), threading.Event()

        def work() -> None:
            try:
                while not failed.is_set():
                    with self._lock:
                        part = next(parts, None)
                    if not part:
                        return
                    self._download_part(*part, read)
            except BaseException:
                failed.set()
                raise

        with ThreadPoolExecutor(_THREADS) as pool:
            for thread in [pool.submit(work) for _ in range(_THREADS)]:
                thread.result()

    def _parts(self, names: list[str]) -> Iterator[tuple[str, int]]:
        for name in names:
            (self._partial / name).parent.mkdir(parents=True, exist_ok=True)
            (self._partial / name).touch(exist_ok=False)
            size = self._unwritten[name] = self._files[name].size
            yield from ((name, start) for start in range(0, size or 1, PART_BYTES))

    def _download_part(self, name: str, start: int, read: PartReader) -> None:
        file, path = self._files[name], self._partial / name
        stop = min(start + PART_BYTES, file.size)
        if len(data := read(file, start, stop)) != stop - start:
            raise UsageError(f"The store gave {len(data):,} bytes of {file.url} for {stop - start:,}. Check the store.")
        with path.open("r+b") as target:
            target.seek(start)
            target.write(data)
        with self._lock:
            self.done += len(data)
            self._unwritten[name] -= len(data)
            if not self._unwritten[name]:
                del self._unwritten[name]
                os.utime(path, ns=(file.modified, file.modified))


def _strangers(root: Path, recorded: _Contents) -> Iterator[str]:
    """Yields what the record does not vouch for. The folder itself proves nothing, since inode numbers are reused."""
    folders, waiting = _folders_of(recorded.stamps), [""]
    while waiting:
        for child in os.listdir(root / (folder := waiting.pop())):
            status = os.lstat(root / (name := os.path.join(folder, child)))
            if stat.S_ISDIR(status.st_mode) and name in folders:
                waiting.append(name)
            elif not stat.S_ISREG(status.st_mode) or recorded.stamps.get(name) != (status.st_size, status.st_mtime_ns):
                yield name


def _folders_of(names: Iterable[str]) -> set[str]:
    return {str(parent) for each in set(map(os.path.dirname, names)) for parent in Path(each, "_").parents}


def _by_path(listed: list[File]) -> dict[str, File]:
    """Gives each object its path in the folder. A key is any text, so some have no such path."""
    files: dict[str, File] = {}
    for file in listed:
        parts = [part for part in file.name.split("/") if part not in ("", ".")]
        if not parts or ".." in parts or "\0" in file.name:
            raise UsageError(f"The key {file.url!r} names no file inside the folder. Rename or remove it.")
        if (first := files.setdefault("/".join(parts), file)) is not file:
            raise UsageError(f"The keys {first.url!r} and {file.url!r} name the same file. Remove one.")
    for folder in _folders_of(files):
        # Some tools mark a folder with an empty object of its name.
        if (marker := files.pop(folder, None)) and marker.size:
            raise UsageError(f"The key {marker.url!r} names both a file and a folder. Rename or remove it.")
    return files
