"""Storage in a folder that every node can see."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from elastic_agent.protocol.errors import KeyExists, MissingKey, StorageError
from elastic_agent.storage.base import Unfinished, check_key, lacks_conditional_writes

_PARTIAL = ".partial"
# `delete` waits for longer than this before it takes a driver for dead.
DELETED_AFTER = 15.0
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class FolderStorage:
    def __init__(self, root: Path, in_use: bool = False) -> None:
        """With `in_use`, the folder should exist already. If it is missing, its disk is taken to be unmounted."""
        self.url = str(root)
        self._root, self._in_use = root, in_use
        self._seen: tuple[float, object] | None = None  # When the folder was last seen, and its parent's inode.

    def put(self, key: str, data: bytes, *, replace: bool = True) -> None:
        try:
            self._write(key, [data], replace)
        except KeyExists:
            if self.get(key) != data:
                raise

    def put_chunks(self, key: str, chunks: Iterable[bytes | memoryview], most: int) -> None:
        self._write(key, chunks, replace=True)

    def get(self, key: str) -> bytes:
        with self._reading(key) as source:
            return source.read()

    def get_range(self, key: str, offset: int, length: int) -> bytes:
        with self._reading(key) as source:
            source.seek(offset)
            return source.read(length)

    def upload(self, key: str, file: Path) -> None:
        with file.open("rb") as source:
            self._write(key, iter(lambda: source.read(2**20), b""), replace=True)

    def download(self, key: str, file: Path) -> None:
        with file.open("wb") as target, self._reading(key) as source:
            shutil.copyfileobj(source, target)

    def keys(self, folder: str) -> list[str]:
        def failed(error: OSError) -> None:
            # Taking an unreadable folder for an empty one would restart a job from zero.
            if not isinstance(error, FileNotFoundError):
                raise self._error("list", error)

        self._check_there()
        found = sorted(
            Path(parent, name).relative_to(self._root).as_posix()
            for parent, _, names in os.walk(self._root / folder, onerror=failed)
            for name in names
        )
        self._check_there()
        return found

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            try:
                (self._root / check_key(key)).unlink(missing_ok=True)
            except OSError as error:
                raise self._error("delete from", error) from error
            # Only a checkpoint's folder is removed, since another process may be about to write in any other.
            if key.startswith("checkpoints/"):
                with contextlib.suppress(OSError):
                    (self._root / key).parent.rmdir()

    def unfinished(self) -> list[Unfinished]:
        return [Unfinished(key) for key in self.keys("") if re.fullmatch(rf".*/[0-9a-f]{{32}}\{_PARTIAL}", key)]

    def abort(self, write: Unfinished) -> None:
        self.delete([write.key])

    def _write(self, key: str, chunks: Iterable[bytes | memoryview], replace: bool) -> None:
        path = self._root / check_key(key)
        partial = path.with_name(uuid.uuid4().hex + _PARTIAL)
        try:
            if self._check_there():
                for folder in reversed(path.relative_to(self._root).parents[:-1]):
                    (self._root / folder).mkdir(exist_ok=True)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as target:
                target.writelines(chunks)
                target.flush()
                os.fsync(target.fileno())
            (os.replace if replace else self._link)(partial, path)
        except OSError as error:
            if isinstance(error, FileExistsError) and path.is_file():
                raise KeyExists(f"{path} already exists") from error
            self._check_there()  # The folder may have gone during the write.
            raise self._error("write to", error) from error
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def _link(self, partial: Path, path: Path) -> None:
        try:
            os.link(partial, path)
        except OSError as error:
            if error.errno in _NO_HARD_LINKS:
                raise lacks_conditional_writes(self.url, "it has no hard links") from error
            raise

    @contextlib.contextmanager
    def _reading(self, key: str) -> Iterator[BinaryIO]:
        try:
            with (self._root / check_key(key)).open("rb") as source:
                yield source
        except FileNotFoundError as error:
            self._check_there()
            raise MissingKey(f"{self._root / key} is missing") from error
        except OSError as error:
            raise self._error("read from", error) from error

    def _check_there(self) -> bool:
        """Whether the folder is in use and exists. If it is missing, this raises, unless the job has been deleted.

        A job counts as deleted once its folder has been gone for a while from a parent that is still the same.
        """
        if not self._in_use:
            return False
        holder = None
        with contextlib.suppress(OSError):
            holder = (status := self._root.parent.stat()).st_dev, status.st_ino
        if os.path.isdir(self._root):
            self._seen = time.monotonic(), holder
            return True
        if self._seen and holder == self._seen[1] and time.monotonic() - self._seen[0] > DELETED_AFTER:
            return False
        raise StorageError(f"does not see {self.url} (its disk may be away)")

    def _error(self, verb: str, error: OSError) -> StorageError:
        return StorageError(f"cannot {verb} {self.url} ({error.strerror})")
