"""Which checkpoints exist: committing, choosing, verifying and pruning."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError, MissingKey
from elastic_agent.protocol.manifest import KEPT, CheckpointId, Manifest, Shard
from elastic_agent.storage import Storage, file_checksum

T = TypeVar("T")

MANIFEST = "manifest.json"


def key_of(checkpoint: CheckpointId, file: str) -> str:
    return f"checkpoints/{checkpoint.folder}/{file}"


def commit(storage: Storage, manifest: Manifest) -> None:
    """Make the checkpoint visible. Its shards must be stored already."""
    storage.put(key_of(manifest.checkpoint, MANIFEST), manifest.seal(), replace=False)


def read_manifest(storage: Storage, checkpoint: CheckpointId) -> Manifest:
    try:
        return Manifest.unseal(storage.get(key_of(checkpoint, MANIFEST)))
    except MissingKey as error:
        raise DamagedCheckpoint("its manifest is unreadable") from error


def committed(storage: Storage) -> list[CheckpointId]:
    """Newest first."""
    return _committed(_attempts(storage))


def read_newest(storage: Storage, read: Callable[[Storage, CheckpointId], T], warn: Callable[[str], None]) -> T | None:
    """What `read` makes of the newest undamaged checkpoint, or None if the job has never committed one."""
    damage = []
    for checkpoint in committed(storage):
        try:
            return read(storage, checkpoint)
        except DamagedCheckpoint as error:
            damage.append(f"{checkpoint.folder}: {error}")
            warn(f"Skipped the checkpoint at step {checkpoint.step}: {error}.")
    if damage:
        raise ElasticError(
            f"Every checkpoint in {storage.url} is damaged ({'; '.join(damage)}). "
            "Restore one from a backup, or start over under another --name."
        )
    return None


def fetch_shard(storage: Storage, checkpoint: CheckpointId, shard: Shard, path: Path) -> None:
    try:
        storage.download(key_of(checkpoint, shard.file), path)
    except MissingKey as error:
        raise DamagedCheckpoint(f"shard {shard.file} is missing") from error
    if file_checksum(path) != shard.sha256:
        raise DamagedCheckpoint(f"shard {shard.file} fails its checksum")


def prune(storage: Storage) -> None:
    """Remove all but the newest few checkpoints, and older attempts that never got a manifest."""
    attempts = _attempts(storage)
    kept = _committed(attempts)[:KEPT]
    for checkpoint, keys in attempts.items():
        if kept and checkpoint not in kept and checkpoint.order < kept[0].order:
            # The manifest goes first, so that a half-deleted checkpoint is never listed.
            storage.delete(sorted(keys, key=lambda key: not key.endswith(MANIFEST)))


def _attempts(storage: Storage) -> dict[CheckpointId, list[str]]:
    attempts = defaultdict(list)
    for key in storage.keys("checkpoints"):
        if checkpoint := CheckpointId.from_folder(key.split("/")[1]):
            attempts[checkpoint].append(key)
    return attempts


def _committed(attempts: dict[CheckpointId, list[str]]) -> list[CheckpointId]:
    whole = [checkpoint for checkpoint, keys in attempts.items() if key_of(checkpoint, MANIFEST) in keys]
    return sorted(whole, key=lambda checkpoint: checkpoint.order, reverse=True)
