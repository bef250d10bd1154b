"""Downloads a framework's checkpoint once for all ranks on a node, and its frozen parameters only where they differ."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from elastic_agent.checkpoint import restore, tree
from elastic_agent.checkpoint.fingerprint import is_plain
from elastic_agent.checkpoint.shards import RowRange
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.filesync.node_state import locked
from elastic_agent.protocol.errors import StorageError
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.recovery import adapter_state
from elastic_agent.storage import Storage


def load(storage: Storage, checkpoint: CheckpointId, folder: Path) -> dict[str, Any]:
    """Returns the state with a meta tensor for each of the models' frozen parameters, which `complete` replaces."""

    def download() -> dict[str, Any]:
        manifest = restore.read_manifest(storage, checkpoint)
        tensors, frozen = _placeholders(manifest), _frozen(manifest)
        read = _read(storage, manifest, [at for at in range(len(tensors)) if at not in frozen])
        return adapter_state.join(FlatState(manifest.layout, [read.get(at, each) for at, each in enumerate(tensors)]))

    return dict(_once(folder, checkpoint, "state", download))


def lacks_frozen(saved: Sequence[Mapping[str, Any]]) -> bool:
    return any(isinstance(each, torch.Tensor) and each.is_meta for weights in saved for each in weights.values())


def complete(
    storage: Storage,
    checkpoint: CheckpointId,
    folder: Path,
    saved: Sequence[dict[str, Any]],
    present: Sequence[Mapping[str, Any]],
) -> list[dict[str, Any]]:
    """Returns copies of the `saved` state dicts. They refer to a `present` tensor wherever that has the right bytes."""
    manifest = restore.read_manifest(storage, checkpoint)
    frozen = _frozen(manifest)
    own = {at: present[model].get(key) for at, (model, key) in frozen.items() if model < len(present)}
    plain = {at: each for at, each in own.items() if isinstance(each, torch.Tensor) and is_plain(each)}
    tensors = {at: plain[at] for at in restore.equal_to_stored(manifest, plain)}
    if missing := sorted(frozen.keys() - tensors.keys()):
        name = f"frozen-{len(missing)}-{zlib.crc32(repr(missing).encode())}"
        tensors |= _once(folder, checkpoint, name, lambda: _read(storage, manifest, missing))
    whole = [*map(copy.copy, saved)]  # The copy keeps a state dict's `_metadata`.
    for at, (model, key) in frozen.items():
        whole[model][key] = tensors[at]
    return whole


def _once(folder: Path, checkpoint: CheckpointId, name: str, download: Callable[[], Any]) -> Any:
    """The first rank to come downloads, and all map the file into memory."""
    file = folder / f"{(prefix := f'fetched-{checkpoint.folder}.')}{name}.pt"
    with locked(folder / "fetch.lock"):
        if not file.exists():
            for stale in folder.glob("fetched-*"):
                if not stale.name.startswith(prefix):
                    stale.unlink()
            state, partial = download(), file.with_suffix(".part")
            try:
                torch.save(state, partial)
            except OSError as error:  # A full disk is waited out like any other trouble with storage.
                raise StorageError(f"cannot keep the checkpoint in {folder} ({error})") from error
            partial.rename(file)
    return adapter_state.load(file)


def _read(storage: Storage, manifest: Manifest, indices: list[int]) -> dict[int, torch.Tensor]:
    wanted = [RowRange.whole(at, manifest.layout.tensors[at].shape) for at in indices]
    return dict(zip(indices, restore.read_rows(storage, manifest, wanted), strict=True))


def _placeholders(manifest: Manifest) -> list[torch.Tensor]:
    entries = manifest.layout.tensors
    return [torch.empty(entry.shape, dtype=tree.dtype_named(entry.dtype), device="meta") for entry in entries]


def _frozen(manifest: Manifest) -> dict[int, tuple[int, str]]:
    """Maps the index of each frozen parameter that has digests to the number of its model, and its key there."""
    tensors, entries = _placeholders(manifest), manifest.layout.tensors
    wanted = {
        id(tensors[rows.tensor]): rows.tensor for rows in manifest.frozen if entries[rows.tensor].role == "frozen"
    }
    return {
        wanted[id(value)]: (model, key)
        for model, weights in enumerate(adapter_state.models_in(tree.join(manifest.layout, tensors)))
        for key, value in weights.items()
        if id(value) in wanted
    }
