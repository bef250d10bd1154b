"""Turns a manifest into the index that `torch.distributed.checkpoint.load` reads.

The index is a pickle, so it is made on the user's machine and never kept in storage.
"""

from __future__ import annotations

import io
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
from elastic_agent.protocol.manifest import Manifest, Piece, SharedPiece


def write_index(manifest: Manifest, folder: Path) -> None:
    entries = manifest.layout.tensors
    tensors: dict[str, Any] = {
        entry.name: TensorStorageMetadata(TensorProperties(dtype_named(entry.dtype)), torch.Size(entry.shape), [])
        for entry in entries
    }
    places = {}
    for shard in manifest.files:
        for piece in shard.pieces:
            entry = entries[piece.tensor]
            offsets = torch.Size([piece.first_row, *[0] * len(entry.shape)][: len(entry.shape)])
            sizes = torch.Size([piece.rows, *entry.shape[1:]][: len(entry.shape)])
            tensors[entry.name].chunks.append(ChunkStorageMetadata(offsets, sizes))
            places[MetadataIndex(entry.name, offsets)] = torch_private.dcp_storage_info(
                *_place(folder / Path(shard.file).name, piece)
            )
    (folder / ".metadata").write_bytes(pickle.dumps(Metadata(tensors, storage_data=places, version="1.0.0")))


def _place(file: Path, piece: Piece) -> tuple[str, int, int]:
    """`dcp.load` takes a stored piece whole, so one that is used in part is cut, and added to the file's end."""
    if not isinstance(piece, SharedPiece) or piece.rows == piece.stored_rows:
        return file.name, piece.offset, piece.length
    with file.open("r+b") as opened:
        opened.seek(piece.offset)
        stored = torch.load(io.BytesIO(opened.read(piece.length)), weights_only=True)
        torch.save(stored.narrow(0, piece.first_row - piece.stored_first_row, piece.rows).clone(), cut := io.BytesIO())
        return file.name, opened.seek(0, io.SEEK_END), opened.write(cut.getvalue())
