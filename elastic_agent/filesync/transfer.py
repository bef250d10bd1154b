"""Moves files to and from storage, many at a time. Small ones travel together in one object."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

from elastic_agent.filesync import catalog
from elastic_agent.filesync.scope import PARTIAL
from elastic_agent.protocol.errors import DamagedCheckpoint, MissingKey
from elastic_agent.protocol.versions import Changes, Files, SyncedFile
from elastic_agent.storage import Storage, file_checksum

SMALL = 256 * 2**10
_PACK_BYTES = 16 * 2**20
_OBJECTS_AT_ONCE = 8
_CHANGES = "changes.json"


class Copies:
    """Copies one change set's files into a folder, so that the script can go on writing during the upload."""

    def __init__(self, folder: Path, new_key: Callable[[], str]) -> None:
        folder.mkdir(parents=True)
        self.folder, self._new_key = folder, new_key
        self._pack_key, self._pack = "", bytearray()

    def add(self, source: Path, size: int, link: bool) -> dict[str, object]:
        """Returns the `SyncedFile` fields that locate the contents. A file that never changes can be a hard `link`."""
        if size > SMALL:
            (os.link if link else shutil.copyfile)(source, target := self._local(key := self._new_key()))
            return {"key": key, "size": target.stat().st_size}
        data = source.read_bytes()
        if not self._pack_key or len(self._pack) > _PACK_BYTES:
            self._write_pack()
            self._pack_key = self._new_key()
        offset = len(self._pack)
        self._pack += data
        return {"key": self._pack_key, "offset": offset, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    def close(self, changes: Changes) -> None:
        self._write_pack()
        (self.folder / _CHANGES).write_bytes(changes.to_json())

    def _write_pack(self) -> None:
        if self._pack_key:
            self._local(self._pack_key).write_bytes(self._pack)
            self._pack.clear()

    def _local(self, key: str) -> Path:
        return self.folder / os.path.basename(key)


def upload(storage: Storage, folder: Path, key: str) -> None:
    """Stores what `Copies` left in the folder. The change set goes last, under `key`."""

    def upload_one(each: str) -> str:
        storage.upload(each, file := folder / os.path.basename(each))
        return file_checksum(file)

    changes = Changes.from_json((folder / _CHANGES).read_bytes())
    keys = list({file.key for file in changes.written.values() if file.key})
    with ThreadPoolExecutor(_OBJECTS_AT_ONCE) as pool:
        checksums = dict(zip(keys, pool.map(upload_one, keys), strict=True))
    large = {path: file for path, file in changes.written.items() if file.key and file.offset is None}
    checked = {path: file.model_copy(update={"sha256": checksums[file.key]}) for path, file in large.items()}
    storage.put(key, changes.model_copy(update={"written": changes.written | checked}).seal())


def download(
    storage: Storage, files: Files, root: Path, held_open: Collection[str] = (), prefetched: Path | None = None
) -> None:
    """Puts each file in place atomically, with its mode and time, since scripts find their newest checkpoint by time.

    A file that is `held_open` is overwritten instead, so that the script's handle still leads to it. The caller must
    have checked that any absolute path is allowed.
    """

    def place(name: str, pack: memoryview | None = None) -> None:
        file, target = files[name], root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(PARTIAL + uuid.uuid4().hex)
        try:
            fetch(name, partial, pack)
            if name in held_open:
                shutil.copyfile(partial, target)
            else:
                if target.is_dir() and not target.is_symlink() and not os.path.isabs(name):
                    shutil.rmtree(target)
                partial.replace(target)
            if not file.link:
                target.chmod(file.mode & 0o777)
                if file.mtime_ns:
                    os.utime(target, ns=(file.mtime_ns, file.mtime_ns))
        finally:
            partial.unlink(missing_ok=True)

    def fetch(name: str, partial: Path, pack: memoryview | None) -> None:
        file = files[name]
        if not file.key:
            return partial.symlink_to(cast(str, file.link))
        if pack is not None:
            partial.write_bytes(data := pack[file.offset :][: file.size])
            intact = hashlib.sha256(data).hexdigest() == file.sha256
        else:
            if prefetched and (cached := prefetched / os.path.basename(file.key)).exists():
                shutil.move(cached, partial)
            else:
                storage.download(file.key, partial)
            intact = not file.sha256 or file_checksum(partial) == file.sha256
        if not intact:
            raise DamagedCheckpoint(f"{name} fails its checksum")

    def download_object(key: str) -> None:
        names = by_key[key]
        try:
            pack = None if files[names[0]].offset is None else memoryview(storage.get(key))
            for name in names:
                place(name, pack)
        except MissingKey as error:
            raise DamagedCheckpoint(f"{names[0]} is missing") from error

    by_key = defaultdict(list)
    _check(files, root)
    for name, file in files.items():
        by_key[file.key].append(name)
    links = by_key.pop("", [])
    with ThreadPoolExecutor(_OBJECTS_AT_ONCE) as pool:
        list(pool.map(download_object, by_key))
    for name in links:  # Links come last, so that nothing is written through one.
        _check({name: files[name]}, root)
        place(name)


def prefetch(storage: Storage, files: Collection[SyncedFile], folder: Path) -> None:
    """Makes the folder hold these large files and no others, for `download` to find."""
    folder.mkdir(exist_ok=True)
    wanted = {os.path.basename(file.key): file.key for file in files if catalog.is_sound(file)}
    for name in set(os.listdir(folder)) - wanted.keys():
        (folder / name).unlink(missing_ok=True)
    for name in wanted.keys() - set(os.listdir(folder)):
        with contextlib.suppress(MissingKey):  # The script has replaced the file since.
            storage.download(wanted[name], partial := folder / PARTIAL)
            partial.replace(folder / name)


def _check(files: Files, root: Path) -> None:
    if not all(map(catalog.is_sound, files.values())):
        raise DamagedCheckpoint("it refers to something outside the job's storage")
    inside, folders = root.resolve(), {os.path.dirname(name): name for name in files if not os.path.isabs(name)}
    strays = [name for name in files if ".." in name.split("/") or os.path.basename(name) in ("", ".")]
    strays += [name for folder, name in folders.items() if not (root / folder).resolve().is_relative_to(inside)]
    if strays:
        raise DamagedCheckpoint(f"it names {strays[0]!r}, which is outside its folder")
