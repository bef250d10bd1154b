"""Reading a checkpoint, whatever world size wrote it."""

from __future__ import annotations

import io
import tempfile
from pathlib import Path

import torch

from elastic_agent.checkpoint import catalog, tree
from elastic_agent.checkpoint.shards import Rows
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.storage import Storage


def read_state(storage: Storage, checkpoint: CheckpointId) -> tree.FlatState:
    manifest = catalog.read_manifest(storage, checkpoint)
    tensors = tree.allocate(manifest.layout)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "shard")
        for shard in manifest.shards:
            catalog.fetch_shard(storage, checkpoint, shard, path)
            with path.open("rb") as file:
                for piece in shard.pieces:
                    file.seek(piece.offset)
                    values = torch.load(io.BytesIO(file.read(piece.length)), weights_only=True)
                    Rows(piece.tensor, piece.first_row, piece.rows).of(tensors).copy_(values)
    return tree.FlatState(manifest.layout, tensors)
