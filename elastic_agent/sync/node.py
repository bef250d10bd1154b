"""A node's synced folders: the adapters' saves, the --sync folder, and those that an adapter keeps for the user.

The first two are the job's alone, and are made equal to the stored version. A kept one may hold other files too.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from elastic_agent.protocol.versions import SAVES, Files
from elastic_agent.storage import Storage
from elastic_agent.sync import transfer
from elastic_agent.sync.folder import Copy, SyncedFolder
from elastic_agent.sync.listing import PARTIAL, being_written, named_like_a_log, scan, stamp_of


class NodeFolders:
    def __init__(self, storage: Storage, working_dir: Path, saves_dir: Path, sync: str | None) -> None:
        self._storage, self._working_dir, self._sync = storage, working_dir.resolve(), sync
        self._roots = {SAVES: saves_dir} | ({sync: self._resolve(sync)} if sync else {})
        self.folders = {SAVES: SyncedFolder(saves_dir)}
        self._restored: dict[str, Files] = {}
        self._there_before: dict[str, set[str]] = {}

    @property
    def sync_root(self) -> Path | None:
        return self._roots[self._sync] if self._sync else None

    def restore(self, wanted: dict[str, Files | None]) -> list[Path]:
        """Gives the folders to which files that the job does not know were moved."""
        # Until the job has used this node, what is in the way may be the user's.
        cautious = not (used := self._roots[SAVES].with_suffix(".used")).exists()
        if SAVES in wanted:
            self._roll_back_kept()
        aside = [self._restore(name, files, cautious) for name, files in wanted.items()]
        if self._sync and wanted.get(self._sync) is not None:
            used.touch()
        return [folder for folder in aside if folder]

    def is_saving(self, pids: list[int]) -> bool:
        """Whether one of these processes has a file of a save open under --sync."""
        if not self._sync:
            return False
        is_log = self.folders[self._sync].is_log if self._sync in self.folders else named_like_a_log
        files = being_written(self._roots[self._sync], pids)
        return any(not (appends or is_log(path)) for path, appends in files.items())

    def copy(self, names: Iterable[str], scratch: Path, at_rest: bool) -> dict[str, Copy] | None:
        copies = {}
        for name in self.folders.keys() & names:
            folder = self.folders[name]
            copy = (
                folder.copy_at_rest(scratch, time.monotonic()) if at_rest else folder.copy_finished(scratch, not name)
            )
            if copy is None:
                return None
            copies[name] = copy
        return copies

    def _restore(self, name: str, files: Files | None, cautious: bool) -> Path | None:
        own = name in self._roots
        root = self._roots[name] if own else self._resolve(name)
        others = {folder.root for other, folder in self.folders.items() if other != name}
        if not own and any(root.is_relative_to(other) for other in others):
            return None
        if not own:
            self._there_before[name] = there = set(scan(root, others))
            transfer.remove(parked := self._parking(name), (scan(parked).keys() & (files or {}).keys()) - there, root)
            shutil.rmtree(parked, ignore_errors=True)
        folder, aside = SyncedFolder(root, others), None
        if files is not None:
            present = folder.baseline
            stale = [path for path in present if path not in files or stamp_of(files[path]) != present[path]]
            if not own:
                stale = [path for path in stale if path in self._restored.get(name, ())]
            elif cautious and name and stale and not root.is_relative_to(self._working_dir):
                aside = root.with_name(f"{root.name}.set-aside-{time.strftime('%Y%m%d-%H%M%S')}")
            transfer.remove(root, [path for path in stale if aside or path not in files], aside)
            subfolders = (Path(parent).relative_to(root) for parent, _, _ in os.walk(root)) if own else _parents(stale)
            transfer.remove_if_empty(root, subfolders, files)
            missing = {path: file for path, file in files.items() if present.get(path) != stamp_of(file)}
            transfer.download(self._storage, missing, root)
            self._restored[name] = files
        self.folders[name] = folder = SyncedFolder(root, others)
        if files is None:
            folder.baseline = {}
        return aside

    def _roll_back_kept(self) -> None:
        """Removes what the last script wrote after its last save. Outside the job's folder it may be someone else's.

        What was saved is parked until the next script keeps the folder, since scripts may insist on an empty one.
        """
        for name in self.folders.keys() - self._roots.keys():
            if (folder := self.folders.pop(name)).root.is_relative_to(self._working_dir):
                transfer.remove(folder.root, unsaved := folder.scan().keys() - folder.baseline.keys())
                saved = folder.baseline.keys() - self._there_before[name]
                transfer.remove(folder.root, saved, self._parking(name))
                transfer.remove_if_empty(folder.root, _parents(unsaved | saved), {})

    def _parking(self, name: str) -> Path:
        return self._working_dir / f"{PARTIAL}parked" / quote(f"/{name}", safe="")

    def _resolve(self, name: str) -> Path:
        return (self._working_dir / Path(name).expanduser()).resolve()


def _parents(paths: Iterable[str]) -> set[Path]:
    return {parent for path in paths for parent in Path(path).parents}
