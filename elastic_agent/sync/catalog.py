"""Which versions of a job's synced folders exist: committing, reading and pruning."""

from __future__ import annotations

import re
import uuid

from elastic_agent.protocol.errors import DamagedCheckpoint, MissingKey
from elastic_agent.protocol.versions import SyncedFile, Version, worth_keeping
from elastic_agent.storage import Storage

_FILE_KEY = re.compile(r"synced/files/(\d+)-(\d+)-[0-9a-f]+")


def new_key(run: int, capture: int) -> str:
    return f"synced/files/{run:06d}-{capture:09d}-{uuid.uuid4().hex}"


def is_sound(file: SyncedFile) -> bool:
    return bool(file.link or _FILE_KEY.fullmatch(file.key))


def commit(storage: Storage, version: Version) -> None:
    """Its files must be stored already."""
    storage.put(_key_of(version), version.seal(), replace=False)


def read(storage: Storage) -> tuple[list[Version], list[str]]:
    """The newest few, newest first, and what is wrong with any that is newer than all of them."""
    versions, damage = [], []
    for key in _version_keys(storage):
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
    storage.delete(sorted(set(_version_keys(storage)) - set(map(_key_of, versions))))
    used = {file.key for version in versions for files in version.folders.values() for file in files.values()}
    matches = filter(None, map(_FILE_KEY.fullmatch, storage.keys("synced/files")))
    storage.delete([m[0] for m in matches if m[0] not in used and (int(m[1]), int(m[2])) < (run, open_capture)])


def _key_of(version: Version) -> str:
    return f"synced/versions/{version.run:06d}-{version.number:09d}.json"


def _version_keys(storage: Storage) -> list[str]:
    return [key for key in reversed(storage.keys("synced/versions")) if key.endswith(".json")]
