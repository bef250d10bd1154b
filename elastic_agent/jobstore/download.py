"""Copies the files that a job's scripts wrote, or its newest checkpoint, out of storage."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from elastic_agent.checkpoint import catalog
from elastic_agent.filesync import transfer
from elastic_agent.filesync.catalog import Catalog
from elastic_agent.filesync.scope import is_inside
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.versions import OUTPUTS, SAVES, Files, SyncedFile, Tree, resumable
from elastic_agent.storage import Storage, output_index


def fetch(storage: Storage, folder: Path, checkpoint: bool, warn: Callable[[str], None]) -> None:
    """Downloads into `folder`, which must be empty."""

    def copy_checkpoint(storage: Storage, chosen: CheckpointId) -> bool:
        for leftover in folder.iterdir():  # A damaged checkpoint may have been tried first.
            leftover.unlink()
        manifest = catalog.read_manifest(storage, chosen)
        for shard in manifest.shards:
            catalog.fetch_shard(storage, chosen, shard, folder / shard.file)
        for shard in manifest.shared_files:
            with catalog.noting_damage(storage, chosen, shard.file):  # A running job then stores it again.
                catalog.fetch_shard(storage, chosen, shard, folder / Path(shard.file).name)
        (folder / catalog.MANIFEST).write_bytes(manifest.to_json())
        return True

    if checkpoint:
        if not (catalog.read_newest(storage, copy_checkpoint, warn) or _fetch_files(storage, folder, True, warn)):
            raise ElasticError(f"There is no checkpoint in {storage.url} yet.")
    elif not _fetch_files(storage, folder, False, warn):
        raise ElasticError("The job's script has written no file. For its checkpoint, add --checkpoint.")


def newest_files(storage: Storage, warn: Callable[[str], None]) -> Iterator[Files]:
    """The job's files, and then the earlier lists to fall back on."""
    versions, damage = (lists := Catalog(storage)).versions()
    _skip(damage, storage, warn, some_left=bool(versions))
    newest = (versions[0].run, versions[0].generation) if versions else (0, 0)
    for last in catalog.committed(storage)[:1]:
        # The driver has not listed what workers stored after they were cut off from it.
        cut_off = any("/report-" in key for key in storage.keys(f"checkpoints/{last.folder}"))
        if (last.run, last.generation) >= newest and (cut_off or not versions) and not (versions and versions[0].final):
            yield lists.files(Tree(checkpoint=last))
    for version in versions:
        yield version.files if version.format > 1 else version.files | output_index.files(storage)
    if not versions:
        yield output_index.files(storage)


def _fetch_files(storage: Storage, folder: Path, checkpoint: bool, warn: Callable[[str], None]) -> bool:
    damage = []
    for files in (
        _saves(storage, warn) if checkpoint else (_as_downloaded(each, warn) for each in newest_files(storage, warn))
    ):
        try:
            transfer.download(storage, files, folder)
            return bool(files)
        except DamagedCheckpoint as error:
            warn(f"Skipped a stored version: {error}.")
            damage.append(str(error))
            shutil.rmtree(folder)
            folder.mkdir()
    _skip(damage, storage, lambda text: None, some_left=False)
    return False


def _saves(storage: Storage, warn: Callable[[str], None]) -> Iterator[Files]:
    """An adapter's save, or else the files that a restarted script would resume from."""
    versions, damage = Catalog(storage).versions()
    _skip(damage, storage, warn, some_left=bool(versions))
    if any(version.has_save for version in resumable(versions)):
        for files in (version.files for version in resumable(versions)):
            saves = {name.removeprefix(f"{SAVES}/"): file for name, file in files.items() if is_inside(name, SAVES)}
            yield saves or _as_downloaded(files, warn)


def _skip(damage: list[str], storage: Storage, warn: Callable[[str], None], some_left: bool) -> None:
    for text in damage:
        warn(f"Skipped the stored version {text}.")
    if damage and not some_left:
        raise ElasticError(f"Every version of the job's files in {storage.url} is damaged ({'; '.join(damage)}).")


def _as_downloaded(files: Files, warn: Callable[[str], None]) -> Files:
    """Keys the files by their path in the download. A link becomes a copy, since its target may be missing there."""
    stored = {name: file for name, file in files.items() if file.key and not is_inside(name, SAVES)}
    linked: Files = {}
    for name, file in files.items():
        if file.link and not is_inside(name, SAVES):
            target = os.path.normpath(os.path.join(os.path.dirname(name), file.link))
            inside = [each for each in stored if is_inside(each, target)]
            if target in stored:
                linked[name] = stored[target].model_copy(update={"shown_as": file.shown_as})
            elif os.path.isabs(target) and not os.path.isabs(name):  # The script wrote through it.
                linked |= {name + each.removeprefix(target): stored.pop(each) for each in inside}
            elif inside:
                warn(f"{name} is a link to the folder {file.link}, and is left out.")
    placed: Files = {}
    # If files come to the same path, one from job.output_dir wins, and then one from the working folder.
    for name, file in sorted((stored | linked).items(), key=lambda item: _precedence(*item)):
        path = name.removeprefix(f"{OUTPUTS}/") if not _precedence(name, file)[1] else str(file.shown_as or name)
        placed[f"other/{name.lstrip('/.')}" if path in placed else path.lstrip("/")] = file
    return placed


def _precedence(name: str, file: SyncedFile) -> tuple[bool, bool, str]:
    return not is_inside(name, OUTPUTS), name.startswith("/"), name
