"""The job's files in storage: their keys, and how the lists of files (`Version`) are read, committed and pruned."""

from __future__ import annotations

import contextlib
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

from elastic_agent.protocol.errors import DamagedCheckpoint, KeyExists, MissingKey
from elastic_agent.protocol.manifest import FILES, CheckpointId, Manifest
from elastic_agent.protocol.versions import (
    Changes,
    Files,
    SyncedFile,
    Tree,
    Version,
    VersionInfo,
    applied,
    worth_keeping,
)
from elastic_agent.storage import Storage, output_index
from elastic_agent.storage.fence import read_fence

# An object's key has the run, the stream, and 32 digits of which the first 8 are the number of the change set.
_OBJECT_KEY = re.compile(r"synced/files/(\d+)-(\d+)-([0-9a-f]{8})[0-9a-f]{24}")
_VERSION_KEY = re.compile(r"synced/versions/(\d+)-(\d+)\.json")
_READS_AT_ONCE = 16


def changes_key(run: int, stream: int, number: int) -> str:
    return f"synced/files/{run:06d}-{stream:09d}-{number:08x}{0:024x}"


def new_key(run: int, stream: int, number: int) -> str:
    """Returns a fresh key for the contents of one of the change set's files."""
    return changes_key(run, stream, number)[:-24] + uuid.uuid4().hex[:24]


def is_sound(file: SyncedFile) -> bool:
    """Tells whether the entry has a key that the job could have written, or needs none."""
    return bool(
        (not file.key and (file.link or file.is_folder or file.deleted))
        or _OBJECT_KEY.fullmatch(file.key)
        or output_index.KEY.fullmatch(file.key)
    )


def committed(storage: Storage) -> list[tuple[int, int]]:
    """Returns the run and number of each version that no later run has fenced off, newest first."""
    stored, fence = _stored(storage), read_fence(storage)
    return [place for place in stored if not fence.voids_version(*place)]


def read(storage: Storage) -> tuple[list[Version], list[str]]:
    """Returns the versions that are kept, newest first, and what is wrong with any that is newer than them all."""
    return Catalog(storage).versions()


class Catalog:
    """Reads and writes lists of files. A stored list never changes, so each is read only once."""

    def __init__(self, storage: Storage, run: int = 0) -> None:
        """Trees that are passed to this catalog refer to the change sets of `run`."""
        self._storage, self._run = storage, run
        self._lists: dict[str, Version] = {}
        self._sets: dict[str, Changes] = {}
        self._named: dict[str, set[str]] = {}  # The objects that each list names. A job may keep hundreds of lists.

    def versions(self) -> tuple[list[Version], list[str]]:
        found: list[Version] = []
        damage = []
        for place in committed(self._storage):
            try:
                found.append(self._list(_version_key(*place)))
            except DamagedCheckpoint as error:
                damage += [] if found else [f"{_version_key(*place)}: {error}"]
        return worth_keeping(found), damage

    def files(self, tree: Tree) -> Files:
        """Raises DamagedCheckpoint if a part of the tree is unreadable, or has been pruned."""
        keys = [
            changes_key(self._run, stream, number)
            for stream, (first, last) in sorted(tree.spans.items())
            for number in range(first + 1, last + 1)
        ]
        known = self._sets
        new = [key for key in keys if key not in known]
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            known = known | dict(zip(new, map(Changes.unseal, pool.map(self._get, new)), strict=True))
        self._sets = sets = {key: known[key] for key in keys}  # Another thread may be reading another tree.
        return applied(self._base(tree), (each for each in sets.values() if not tree.undoes(each.call)))

    def commit(self, info: VersionInfo, tree: Tree) -> None:
        try:
            self._write(_version_key(info.run, info.number), info, tree)
        except DamagedCheckpoint:
            # A restarted driver repeats commits, whose change sets may have been pruned after later ones.
            if all(place < (info.run, info.number) for place in _stored(self._storage)):
                raise

    def commit_with(self, checkpoint: CheckpointId, tree: Tree) -> bool:
        """Stores a checkpoint's list of files, which must precede its manifest. Returns whether it lists any."""
        info = VersionInfo(run=checkpoint.run, number=0, generation=checkpoint.generation, trained=True)
        try:
            self._write(_checkpoint_key(checkpoint), info, tree)
        except (KeyExists, DamagedCheckpoint):  # An earlier driver, or agents that were cut off, may have done it.
            if _checkpoint_key(checkpoint) not in self._storage.keys(f"checkpoints/{checkpoint.folder}"):
                raise
        return bool(self._list(_checkpoint_key(checkpoint)).files)

    def prune(self, in_use: Tree | None = None) -> None:
        """Removes what no version or checkpoint lists, except the run's change sets that follow `in_use`'s base."""
        versions, damage = self.versions()
        if damage and not versions:
            return
        places = {(version.run, version.number) for version in versions} | {in_use.version if in_use else None}
        self._storage.delete([_version_key(*place) for place in _stored(self._storage) if place not in places])
        if not (objects := [*filter(None, map(_OBJECT_KEY.fullmatch, self._storage.keys("synced/files")))]):
            return
        lists = {_version_key(*place) for place in places if place}
        lists |= {key for key in self._storage.keys("checkpoints") if key.endswith(f"/{FILES}")}
        self._named = {key: named for key, named in self._named.items() if key in lists}
        for key in lists - self._named.keys():
            with contextlib.suppress(DamagedCheckpoint):
                self._named[key] = {file.key for file in self._list(key).files.values()}
        used = set[str]().union(*self._named.values())
        self._lists = {key: version for key, version in self._lists.items() if key in lists}

        def may_be_used(run: int, stream: int, number: int) -> bool:
            if not in_use or run != self._run:
                return run > self._run
            return stream >= in_use.first_stream and number > in_use.spans.get(stream, (0, 0))[0]

        self._storage.delete(
            [m[0] for m in objects if m[0] not in used and not may_be_used(int(m[1]), int(m[2]), int(m[3], 16))]
        )

    def _write(self, key: str, info: VersionInfo, tree: Tree) -> None:
        version = Version(**dict(info), files=self.files(tree))
        self._storage.put(key, version.seal(), replace=False)
        self._lists[key] = version

    def _base(self, tree: Tree) -> Files:
        if tree.version:
            return self._list(_version_key(*tree.version)).files
        if not tree.checkpoint:
            return {}
        try:
            return self._list(_checkpoint_key(tree.checkpoint)).files
        except DamagedCheckpoint:
            if Manifest.unseal(self._get(_checkpoint_key(tree.checkpoint, "manifest.json"))).lists_files:
                raise
            return output_index.files(self._storage)

    def _list(self, key: str) -> Version:
        if not (version := self._lists.get(key)):
            # An agent never prunes, and must not remember every list of a long job.
            self._lists = dict(list(self._lists.items())[-8:]) | {key: (version := Version.unseal(self._get(key)))}
        return version

    def _get(self, key: str) -> bytes:
        try:
            return self._storage.get(key)
        except MissingKey as error:
            raise DamagedCheckpoint(f"{key} is missing") from error


def _checkpoint_key(checkpoint: CheckpointId, file: str = FILES) -> str:
    return f"checkpoints/{checkpoint.folder}/{file}"


def _version_key(run: int, number: int) -> str:
    return f"synced/versions/{run:06d}-{number:09d}.json"


def _stored(storage: Storage) -> list[tuple[int, int]]:
    matches = filter(None, map(_VERSION_KEY.fullmatch, storage.keys("synced/versions")))
    return sorted(((int(match[1]), int(match[2])) for match in matches), reverse=True)
