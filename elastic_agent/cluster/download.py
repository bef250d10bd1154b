"""Copies a job's output files, or its newest checkpoint, out of storage."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from elastic_agent.checkpoint import catalog
from elastic_agent.cluster import record
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.storage import Storage


def fetch(storage: Storage, folder: Path, checkpoint: bool, warn: Callable[[str], None]) -> None:
    """Into an empty folder."""

    def copy_checkpoint(storage: Storage, chosen: CheckpointId) -> bool:
        for leftover in folder.iterdir():  # From a damaged checkpoint that was tried first.
            leftover.unlink()
        manifest = catalog.read_manifest(storage, chosen)
        for shard in manifest.shards:
            catalog.fetch_shard(storage, chosen, shard, _inside(folder, shard.file))
        (folder / catalog.MANIFEST).write_bytes(manifest.to_json())
        return True

    if checkpoint:
        if not catalog.read_newest(storage, copy_checkpoint, warn):
            raise ElasticError(f"There is no checkpoint in {storage.url} yet.")
        return
    if not (outputs := record.read_outputs(storage)):
        raise ElasticError("The job has stored no file from job.output_dir. For its checkpoint, add --checkpoint.")
    for path, key in outputs.items():
        storage.download(key, _inside(folder, path))


def _inside(folder: Path, path: str) -> Path:
    target = (folder / path).resolve()
    if not target.is_relative_to(folder.resolve()):
        raise ElasticError(f"The job's record names {path!r}, which is outside the download folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target
