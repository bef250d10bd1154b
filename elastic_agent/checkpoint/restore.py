"""Reading a checkpoint, whatever world size wrote it."""

from __future__ import annotations

import contextlib
import io
import pickle
import tempfile
from pathlib import Path

import torch

from elastic_agent.checkpoint import catalog, tree
from elastic_agent.checkpoint.shards import Rows
from elastic_agent.protocol.errors import DamagedCheckpoint, StorageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.storage import Storage


def read_state(storage: Storage, checkpoint: CheckpointId) -> tree.FlatState:
    try:
        return _read_state(storage, checkpoint)
    except DamagedCheckpoint:
        catalog.note_damage(storage, checkpoint)
        raise
    except OSError as error:
        raise StorageError(f"cannot stage a shard in {tempfile.gettempdir()} ({error})") from error


def _read_state(storage: Storage, checkpoint: CheckpointId) -> tree.FlatState:
    manifest = catalog.read_manifest(storage, checkpoint)
    tensors = tree.allocate(manifest.layout)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "shard")
        for shard in manifest.shards:
            catalog.fetch_shard(storage, checkpoint, shard, path)
            with path.open("rb") as file:
                for piece in shard.pieces:
                    file.seek(piece.offset)
                    values = _load(shard.file, file.read(piece.length))
                    Rows(piece.tensor, piece.first_row, piece.rows).of(tensors).copy_(values)
    return tree.FlatState(manifest.layout, tensors)


def _load(shard: str, piece: bytes) -> torch.Tensor:
    # torch's own message would advise turning `weights_only` off.
    with contextlib.suppress(pickle.UnpicklingError):
        if isinstance(values := torch.load(io.BytesIO(piece), weights_only=True), torch.Tensor):
            return values
    raise DamagedCheckpoint(f"shard {shard} holds something other than tensors")
