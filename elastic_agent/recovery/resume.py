"""Reads the newest checkpoint with all of a group's ranks, each of which fetches only a part."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from elastic_agent.checkpoint import catalog, restore, tree
from elastic_agent.checkpoint.shards import RowRange
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import DamagedCheckpoint
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.room import Room
from elastic_agent.recovery.state_transfer import Transfer
from elastic_agent.storage import Storage

T = TypeVar("T")


def read_replicated(checkpointer: Checkpointer, group: Group, room: Room) -> FlatState | None:
    """Collective. Gives every rank the whole state, or None if the job has no checkpoint."""

    def read(checkpoint: CheckpointId) -> FlatState:
        manifest, suspect = together(checkpointer, group, lambda storage: _open(storage, checkpoint))
        layout, claims, room.claims = manifest.layout, room.claims, {}
        # A checkpoint that was damaged before must not spoil the set-up again, or its workers would restart for ever.
        transfer = Transfer(group, [], layout, {} if suspect else claims)
        transfer.use(tensors := _aside(manifest, room) if suspect else room.allocate(layout), _to_pieces(manifest))
        if not suspect:
            room.note_writes(layout)
        targets = [(rows, rows.of(tensors)) for rows in transfer.own_rows()]
        together(checkpointer, group, lambda storage: restore.read_into(storage, manifest, targets))
        transfer.run()
        return FlatState(layout, tensors)

    return read_newest(checkpointer, group, committed(checkpointer, group), read)


def committed(checkpointer: Checkpointer, group: Group) -> list[CheckpointId]:
    """Collective. All ranks use rank 0's list, since a commit may come between two listings."""
    listed = checkpointer.retrying(catalog.committed) if group.rank() == 0 else []
    folders = group.broadcast_bytes(" ".join(each.folder for each in listed).encode(), 0).decode().split()
    return [*filter(None, map(CheckpointId.from_folder, folders))]


def read_newest(
    checkpointer: Checkpointer, group: Group, among: list[CheckpointId], read: Callable[[CheckpointId], FlatState]
) -> FlatState | None:
    """Collective. Calls `read`, which must use `together` for all its reading, until a checkpoint is undamaged."""

    def attempt(_: Storage, checkpoint: CheckpointId) -> FlatState:
        state = read(checkpoint)
        checkpointer.loaded = checkpoint
        return state

    warn: Callable[[str], None] = checkpointer.warn if group.rank() == 0 else lambda text: None
    return checkpointer.retrying(lambda storage: catalog.read_newest(storage, attempt, warn, among)) if among else None


def together(checkpointer: Checkpointer, group: Group, read: Callable[[Storage], T]) -> T:
    """Collective. Damage that one rank finds makes all of them pass the checkpoint over."""
    damage = b""
    try:
        result = checkpointer.retrying(read)
    except DamagedCheckpoint as error:
        damage = str(error).encode()
    if finders := [rank for rank, (length,) in enumerate(group.gather_rows([len(damage)])) if length]:
        raise DamagedCheckpoint(group.broadcast_bytes(damage, finders[0]).decode())
    return result


def _to_pieces(manifest: Manifest) -> Callable[[RowRange], RowRange]:
    """Moves a range's edges on to where stored pieces begin, so that no piece is fetched by two ranks."""
    edges = [{0, entry.shape[0] if entry.shape else 1} for entry in manifest.layout.tensors]
    for piece in (piece for file in manifest.files for piece in file.pieces):
        edges[piece.tensor].add(piece.first_row)

    def align(rows: RowRange) -> RowRange:
        ends = rows.first, rows.first + rows.count
        first, last = (min(edge for edge in edges[rows.tensor] if edge >= end) for end in ends)
        return RowRange(rows.tensor, first, last - first)

    return align


def _open(storage: Storage, checkpoint: CheckpointId) -> tuple[Manifest, bool]:
    """Returns the manifest, and whether an earlier reader has found damage."""
    manifest = restore.read_manifest(storage, checkpoint)
    keys = storage.keys("checkpoints" if manifest.frozen else f"checkpoints/{checkpoint.folder}")
    return manifest, catalog.is_marked(manifest, keys)


def _aside(manifest: Manifest, room: Room) -> list[torch.Tensor]:
    """Returns new tensors to read into, but for the frozen ones that are right already. The damage may be in those."""
    own = dict(enumerate(room.allocate(manifest.layout))) if manifest.frozen else {}
    right = restore.equal_to_stored(manifest, own)
    return [own[at] if at in right else each for at, each in enumerate(tree.allocate(manifest.layout))]
