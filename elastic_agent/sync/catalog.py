"""Which versions of a job's synced folders exist: committing, reading and pruning."""

from __future__ import annotations

import itertools
import re
import uuid

from elastic_agent.protocol.errors import DamagedCheckpoint, MissingKey
from elastic_agent.protocol.versions import SyncedFile, Version, worth_keeping
from elastic_agent.storage import Storage
from elastic_agent.storage.fence import read_fence

_FILE_KEY = re.compile(r"synced/files/(\d+)-(\d+)-[0-9a-f]+")
_VERSION_KEY = re.compile(r"synced/versions/(\d+)-(\d+)\.json")


def new_key(run: int, capture: int) -> str:
    return f"synced/files/{run:06d}-{capture:09d}-{uuid.uuid4().hex}"


def is_sound(file: SyncedFile) -> bool:
    return bool(file.link or _FILE_KEY.fullmatch(file.key))


def commit(storage: Storage, version: Version) -> None:
    """Its files must be stored already."""
    storage.put(_key_of(version.run, version.number), version.seal(), replace=False)


def committed(storage: Storage) -> list[tuple[int, int]]:
    """The run and number of each version, newest first."""
    stored, fence = _stored(storage), read_fence(storage)
    return [place for place in stored if not fence.voids_version(*place)]


def read(storage: Storage) -> tuple[list[Version], list[str]]:
    """The newest few, newest first, and what is wrong with any that is newer than all of them."""
    versions, damage = [], []
    for key in itertools.starmap(_key_of, committed(storage)):
        try:
            versions.append(Version.unseal(storage.get(key)))
        except (DamagedCheckpoint, MissingKey) as error:
            damage += [] if versions else [f"{key}: {error}"]
    return worth_keeping(versions) if versions else [], damage


def prune(storage: Storage, run: int, open_capture: int) -> None:
    """Files from `open_capture` on may yet become part of a version."""
    versions, _ = read(storage)
    if not versions:
        return
    kept = {(version.run, version.number) for version in versions}
    storage.delete([_key_of(*place) for place in _stored(storage) if place not in kept])
    used = {file.key for version in versions for files in version.folders.values() for file in files.values()}
    matches = filter(None, map(_FILE_KEY.fullmatch, storage.keys("synced/files")))
    storage.delete([m[0] for m in matches if m[0] not in used and (int(m[1]), int(m[2])) < (run, open_capture)])


def _key_of(run: int, number: int) -> str:
    return f"synced/versions/{run:06d}-{number:09d}.json"


def _stored(storage: Storage) -> list[tuple[int, int]]:
    matches = filter(None, map(_VERSION_KEY.fullmatch, storage.keys("synced/versions")))
    return sorted(((int(match[1]), int(match[2])) for match in matches), reverse=True)
