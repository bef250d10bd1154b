"""Commits, lists and verifies the checkpoints in a job's storage."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeVar

from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError, MissingKey, StorageError
from elastic_agent.protocol.manifest import CheckpointId, Manifest, Piece, Shard
from elastic_agent.storage import Storage, file_checksum
from elastic_agent.storage.fence import Fence, read_fence

T = TypeVar("T")

MANIFEST = "manifest.json"
# Empty files beside a manifest, so that pruning need not read every manifest.
DAMAGED, MILESTONE = "damaged", "milestone"
CONTINUED = "continued"  # Another of the script's loops has begun after this final checkpoint.
_SHARD = re.compile(r"__\d+_\d+\.distcp")
_SHARED = re.compile(r"step-[\w-]+/frozen-[0-9a-f]{32}\.distcp")
_PINS = "needs-"


def key_of(checkpoint: CheckpointId, file: str) -> str:
    """The name of a shared file has its folder already."""
    return f"checkpoints/{file}" if "/" in file else f"checkpoints/{checkpoint.folder}/{file}"


def shared_file(checkpoint: CheckpointId, content: str) -> str:
    """Names a new file of frozen rows. The same `content` must mean the same bytes, since a write may be repeated."""
    return f"{checkpoint.folder}/frozen-{hashlib.sha256(content.encode()).hexdigest()[:32]}.distcp"


def is_shared(key: str) -> bool:
    """Whether the key is that of a shared file, or the mark of its damage."""
    return bool(_SHARED.fullmatch(marked_by(key).removeprefix("checkpoints/")))


def marked_by(key: str) -> str:
    """Given the mark of a shared file's damage, returns the file's key. Any other key is returned as it is."""
    return key.removesuffix(f".{DAMAGED}")


def pin(storage: Storage, checkpoint: CheckpointId, source: Manifest) -> None:
    """Keeps the shared files of `source` until `checkpoint` has a manifest or is given up.

    The pin counts only if `source` is still committed afterwards, since `keeping.prune` may have begun already.
    """
    pins = json.dumps([shard.file for shard in source.shared_files]).encode()
    storage.put(key_of(checkpoint, f"{_PINS}{source.checkpoint.folder}.json"), pins)


def needed_by(storage: Storage, checkpoint: CheckpointId, keys: list[str]) -> set[str]:
    """Returns the keys of the shared files that an attempt uses, or may use if it has no sound manifest."""
    if key_of(checkpoint, MANIFEST) in keys:
        with contextlib.suppress(DamagedCheckpoint):
            return {key_of(checkpoint, shard.file) for shard in read_manifest(storage, checkpoint).shared_files}
    needed = set(filter(is_shared, keys))
    for key in (key for key in keys if key.startswith(key_of(checkpoint, _PINS))):
        with contextlib.suppress(MissingKey, ValueError):
            needed |= {key_of(checkpoint, file) for file in json.loads(storage.get(key))}
    return needed


def commit(storage: Storage, manifest: Manifest) -> None:
    """Makes the checkpoint visible by writing its manifest. All of its shards must be stored already."""
    if manifest.marks.milestone:
        storage.put(key_of(manifest.checkpoint, MILESTONE), b"")
    storage.put(key_of(manifest.checkpoint, MANIFEST), manifest.seal(), replace=False)


def read_manifest(storage: Storage, checkpoint: CheckpointId) -> Manifest:
    try:
        manifest = Manifest.unseal(storage.get(key_of(checkpoint, MANIFEST)))
    except MissingKey as error:
        raise DamagedCheckpoint("its manifest is unreadable") from error
    strays = [shard.file for shard in manifest.shards if not _SHARD.fullmatch(shard.file)]
    strays += [piece.file for rows in manifest.frozen for piece in rows.pieces if not _SHARED.fullmatch(piece.file)]
    if strays:
        raise DamagedCheckpoint(f"its manifest names {strays[0]!r}, which is not a shard")
    return manifest


def committed(storage: Storage) -> list[CheckpointId]:
    """Lists the checkpoints that the job may resume from, newest first. Those that it went back from are left out."""
    found, fence = attempts(storage), read_fence(storage)
    return [*itertools.filterfalse(fence.abandons, whole(found, fence))]


def read_newest(
    storage: Storage,
    read: Callable[[Storage, CheckpointId], T],
    warn: Callable[[str], None],
    among: list[CheckpointId] | None = None,
) -> T | None:
    """Calls `read` on the newest undamaged checkpoint. Returns None if the job has never committed one."""
    damage = []
    for checkpoint in among or committed(storage):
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
    """Downloads a shard to `path`, and raises DamagedCheckpoint unless its size and checksums are right."""
    try:
        storage.download(key_of(checkpoint, shard.file), path)
    except MissingKey as error:
        raise DamagedCheckpoint(f"shard {shard.file} is missing") from error
    if path.stat().st_size != shard.size or not (shard.ranged or file_checksum(path) == shard.sha256):
        raise DamagedCheckpoint(f"shard {shard.file} fails its checksum")
    with path.open("rb") as file:
        for piece in shard.pieces if shard.ranged else ():
            file.seek(piece.offset)
            check_piece(shard, piece, file.read(piece.length))


def check_piece(shard: Shard, piece: Piece, data: bytes) -> None:
    if len(data) != piece.length or zlib.crc32(data) != piece.crc32:
        raise DamagedCheckpoint(f"shard {shard.file} fails its checksum")


def note_damage(storage: Storage, checkpoint: CheckpointId, file: str = "") -> None:
    """Marks a checkpoint as damaged, so that pruning does not rely on it. Readers still try it, in case of repair.

    A shared `file` is marked instead, since checkpoints that are not yet committed may use it too.
    """
    with contextlib.suppress(StorageError):
        storage.put(key_of(checkpoint, f"{file}.{DAMAGED}" if is_shared(file) else DAMAGED), b"")


@contextlib.contextmanager
def noting_damage(storage: Storage, checkpoint: CheckpointId, file: str = "") -> Iterator[None]:
    try:
        yield
    except DamagedCheckpoint:
        note_damage(storage, checkpoint, file)
        raise


def is_marked(manifest: Manifest, keys: Collection[str]) -> bool:
    """Whether a reader has found damage in the checkpoint, or in a shared file that it uses."""
    marks = [DAMAGED, *(f"{shard.file}.{DAMAGED}" for shard in manifest.shared_files)]
    return any(key_of(manifest.checkpoint, mark) in keys for mark in marks)


def delete(storage: Storage, keys: list[str]) -> None:
    """Deletes one checkpoint's keys. The manifest goes first, so that a half-deleted checkpoint is never listed."""
    storage.delete(sorted(keys, key=lambda key: not key.endswith(MANIFEST)))


def attempts(storage: Storage) -> dict[CheckpointId, list[str]]:
    """Maps each checkpoint that has a folder, committed or not, to the keys in that folder."""
    found = defaultdict(list)
    for key in storage.keys("checkpoints"):
        if checkpoint := CheckpointId.from_folder(key.split("/")[1]):
            found[checkpoint].append(key)
    return found


def whole(attempts: dict[CheckpointId, list[str]], fence: Fence) -> list[CheckpointId]:
    """Lists the checkpoints that have a manifest and are not fenced off, newest first."""
    found = [checkpoint for checkpoint, keys in attempts.items() if key_of(checkpoint, MANIFEST) in keys]
    return sorted(itertools.filterfalse(fence.voids_checkpoint, found), key=lambda each: each.order, reverse=True)


def looks_sound(storage: Storage, checkpoint: CheckpointId, attempts: dict[CheckpointId, list[str]]) -> bool:
    try:
        manifest = read_manifest(storage, checkpoint)
    except DamagedCheckpoint:
        return False
    keys = set(itertools.chain(*attempts.values()))
    return {key_of(checkpoint, shard.file) for shard in manifest.files} <= keys and not is_marked(manifest, keys)
