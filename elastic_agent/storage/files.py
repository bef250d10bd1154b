"""A user's data files, which are read in ranges and must not change meanwhile."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from elastic_agent import carried
from elastic_agent.protocol.errors import StorageError, UsageError

_SAMPLED = 4096


class File(NamedTuple):
    name: str  # Relative to the place that was listed, so that the data may move.
    url: str
    size: int
    checksum: str  # The same on every node.
    modified: int = 0


class Files(Protocol):
    def find(self, wanted: Callable[[str], bool]) -> list[File]:
        """The files with wanted names below the place. A place that is itself a file gives that file."""

    def read(self, file: File, start: int, stop: int) -> bytes: ...


def files_at(place: str) -> Files:
    if place.startswith("s3://"):
        carried.make_importable("boto3")
        from elastic_agent.storage.s3_files import S3Files

        return S3Files(place)
    return FolderFiles(Path(place).expanduser().absolute())


def changed(file: File) -> UsageError:
    return UsageError(f"{file.url} was changed or removed while the job was reading it. Put it back, and resume.")


class FolderFiles:
    def __init__(self, place: Path) -> None:
        self._place = place

    def find(self, wanted: Callable[[str], bool]) -> list[File]:
        def failed(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        with _errors(str(self._place)):
            if self._place.is_file():
                return [_describe(self._place, self._place.name)]
            walk = os.walk(self._place, onerror=failed, followlinks=True)
            paths = (Path(parent, name) for parent, _, names in walk for name in names)
            named = ((path, path.relative_to(self._place).as_posix()) for path in paths)
            return [_describe(path, name) for path, name in named if wanted(name)]

    def read(self, file: File, start: int, stop: int) -> bytes:
        with _errors(file.url), open(file.url, "rb") as source:
            source.seek(start)
            data = source.read(stop - start)
            status = os.fstat(source.fileno())
        if (status.st_size, status.st_mtime_ns) != (file.size, file.modified):
            raise changed(file)
        return data


def _describe(path: Path, name: str) -> File:
    with path.open("rb") as source:
        status, head = os.fstat(source.fileno()), source.read(_SAMPLED)
        source.seek(max(0, status.st_size - _SAMPLED))
        return File(name, str(path), status.st_size, f"{zlib.crc32(head + source.read()):08x}", status.st_mtime_ns)


@contextlib.contextmanager
def _errors(place: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise UsageError(f"Cannot read {error.filename} ({error.strerror}).") from error
    except OSError as error:
        raise StorageError(f"cannot read from {place} ({error.strerror})") from error
