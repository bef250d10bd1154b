"""Turns a manifest into the index that `torch.distributed.checkpoint.load` reads.

The index is a pickle, so it is made on the user's machine and never kept in storage.
"""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from elastic_agent import torch_private
from elastic_agent.checkpoint.tree import dtype_named
from elastic_agent.protocol.manifest import Manifest


def write_index(manifest: Manifest, folder: Path) -> None:
    entries = manifest.layout.tensors
    tensors: dict[str, Any] = {
        entry.name: TensorStorageMetadata(TensorProperties(dtype_named(entry.dtype)), torch.Size(entry.shape), [])
        for entry in entries
    }
    places = {}
    for shard in manifest.shards:
        for piece in shard.pieces:
            entry = entries[piece.tensor]
            offsets = torch.Size([piece.first_row, *[0] * len(entry.shape)][: len(entry.shape)])
            sizes = torch.Size([piece.rows, *entry.shape[1:]][: len(entry.shape)])
            tensors[entry.name].chunks.append(ChunkStorageMetadata(offsets, sizes))
            places[MetadataIndex(entry.name, offsets)] = torch_private.dcp_storage_info(
                shard.file, piece.offset, piece.length
            )
    (folder / ".metadata").write_bytes(pickle.dumps(Metadata(tensors, storage_data=places, version="1.0.0")))
