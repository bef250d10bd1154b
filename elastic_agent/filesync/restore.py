"""Makes a node's files equal to the submitted folder with a stored tree on top.

The working folder is the job's own copy. Outside it, a file is replaced or removed only if the job wrote it.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from elastic_agent.filesync import transfer, writes
from elastic_agent.filesync.catalog import Catalog
from elastic_agent.filesync.node import NodeFiles
from elastic_agent.filesync.node_state import SUBMITTED, Index, Origin, Position, origin_of
from elastic_agent.filesync.scope import FOLDER, Listing, Stamp, is_inside, stamp_of
from elastic_agent.filesync.settling import differing
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.file_kinds import named_like_a_log, named_like_a_model
from elastic_agent.protocol.versions import SAVES, Files, SyncedFile, Tree

# While the loop runs, only rank 0's node waits for files that are larger than this, logs aside.
_LARGE = 2**20
_CHECKPOINT_FOLDER = re.compile(
    r"((checkpoint|ckpt|step|epoch|iter|save)[a-z]*[-_=]?)?\d+|.*\.(ckpt|dcp)", re.IGNORECASE
)
_RESUMED_FROM = re.compile(r"ckpt|checkpoint|last|latest|state|snapshot|resume", re.IGNORECASE)
_WEIGHTS = re.compile(r"model|weights|net|epoch|step|iter|optim", re.IGNORECASE)
_BY_PRODUCT = re.compile(r"best|(?<![a-z])(ema|swa)(?![a-z])[^/]*$", re.IGNORECASE)
_CHECKPOINT_FOLDER_MARKS = (".metadata", "random_states_0.pkl", "trainer_state.json")


class Restorer:
    def __init__(self, node: NodeFiles) -> None:
        self._node, self._state, self._catalog = node, node.state, Catalog(node.storage, node.run)
        self.overridden: set[str] = set()  # Stored files that gave way to newly submitted ones.

    def before_launch(self, order: m.Restore) -> str | None:
        """Restores the tree while no worker runs, dropping unstored changes. Returns the newest checkpoint's path."""
        node = self._node
        with node.held():
            position = self._state.position
            if position.launch != order.number:
                if not position.launched_ns:
                    self._copy_submitted()
                wanted = self._wanted(order.tree)
                node.scope.distrust_watches()
                # A dataset is whole only if the script that fetched it got as far as training.
                listing = node.scan()
                if not node.writes.training_since:
                    listing |= {name: stamp for name, stamp in node.scan(datasets_too=True).items() if name[0] != "/"}
                synced = filter(node.scope.is_synced, order.wrote)
                listing |= {name: stamp for name in synced if (stamp := _stamp_at(Path(name)))}
                own = self._own() | order.wrote
                self._make_equal(wanted, listing, keep=(), own=own if order.rewinds else {})
                self._state.index.provisional = frozenset()
                self._remove_empty_folders()
                if order.cuts_logs:
                    self._cut_logs(wanted, own)
                node.log.unlink(missing_ok=True)
                time.sleep(writes.TICK)
                (stamp_file := writes.launch_stamp_of(node.root)).write_text("")
                os.utime(stamp_file)
                self._state.position = Position(
                    launch=order.number,
                    launched_ns=stamp_file.stat().st_mtime_ns,
                    latest_checkpoint=_latest_checkpoint(self._catalog.files(order.tree), order.trained),
                    tree=order.tree,
                    stream=order.stream,
                    rank=order.node_rank,
                    indexes=position.indexes,
                )
            return self._state.position.latest_checkpoint

    def undo_set_up(self) -> None:
        """Puts back stored files that a restarted script's set-up has changed, such as a log that it emptied."""
        with self._node.held():
            position, index = self._state.position, self._state.index
            if not position.set_up_undone and not position.tree.empty:
                wanted, listing = self._wanted(position.tree), self._node.scan()
                touched = differing(listing, index.stamps) | index.provisional
                undone = {name for name in touched if name in wanted and not wanted[name].in_set_up}
                self._make_equal(wanted, listing, {*listing, *wanted, *index.submitted} - undone, self._own())
                index = self._state.index = self._state.index.copy()
                for name in undone & index.provisional:  # The stream has what the set-up wrote, so stage it again.
                    index.stamps[name] = ""
            position.set_up_undone = True

    def advance(self, generation: int, rank: int) -> bool:
        """Notes that a worker has entered a generation. Returns whether this node needs what other nodes wrote."""
        with self._node.held():
            self._advance(generation, rank)
            return rank == 0 or self._state.position.writes_as_follower

    def update(self, given: m.TreeGiven, request: m.FetchFiles) -> None:
        """Adds what other nodes have stored, and undoes a `job.every` call that will run again. Workers may be live."""
        node, tree, stream, everything = self._node, given.tree, given.stream, request.everything or request.rank == 0
        with node.held():
            position = self._state.position
            if is_new := stream > position.stream:
                position.generation, position.rank = request.generation, request.rank
            else:
                self._advance(request.generation, request.rank)
            node.continue_stream(stream)
            self._state.keep()
            undoes = tree.undoes(position.call) and position.number > position.marks.get(str(position.call), 0)
            others = tree.model_copy(update={"spans": {s: span for s, span in tree.spans.items() if s != stream}})
            if undoes or not (others.empty and (position.tree.empty or not is_new)):
                node.upload()
                wanted, listing = self._wanted(tree.up_to({stream: position.number})), node.scan()
                torn = set(map(node.scope.name_of, node.writes.suspect()))
                keep = differing(listing, self._state.index.stamps) - torn
                keep |= {name for name, file in wanted.items() if not everything and _is_large(name, file)}
                self._make_equal(wanted, listing, keep, self._own() if is_new or undoes else {})
                position.tree = tree
            if tree.undoes(position.call):
                position.call = None

    def prefetch(self, tree: Tree) -> None:
        """Downloads the tree's large files aside, so that a later restore has little to wait for."""
        files, origins = self._catalog.files(tree), self._state.index.origins
        large = [file for name, file in files.items() if _is_large(name, file) and origins.get(name) != origin_of(file)]
        # Prefetching must never be what fills the disk.
        roomy = shutil.disk_usage(self._node.folder).free > 4 * sum(file.size for file in large)
        transfer.prefetch(self._node.storage, large if roomy else [], self._node.folder / "prefetched")

    def _advance(self, generation: int, rank: int) -> None:
        position = self._state.position
        if generation > position.generation:
            self._node.stage_held()  # These changes belong to the generation before.
            position.generation, position.rank = generation, rank
        position.rank = min(position.rank, rank)

    def _own(self) -> dict[str, bool]:
        return {path: path in self._node.writes.created for path in self._node.writes.writers}

    def _copy_submitted(self) -> None:
        node = self._node
        shutil.copytree(node.submitted, node.root, symlinks=True, dirs_exist_ok=True)
        listing = node.scope.scan(frozenset(), node.writes, time.time_ns(), 0)
        listing = {name: stamp for name, stamp in listing.items() if name[0] != "/" and stamp != FOLDER}
        files = frozenset(name for name, stamp in listing.items() if not isinstance(stamp, str))
        self._state.index = Index(listing, dict.fromkeys(listing, SUBMITTED), submitted=files)
        self._state.position.launched_ns = time.time_ns()
        self._state.keep()

    def _wanted(self, tree: Tree) -> Files:
        node, submitted, wanted = self._node, self._state.index.submitted, {}
        for name, file in self._catalog.files(tree).items():
            if name in submitted and file.replaces not in (None, checksum := node.submitted_checksum(name)):
                if checksum != file.sha256:
                    self.overridden.add(name)
            # An absolute link is left to the set-up that made it, which may fail if the link is already there.
            elif not (node.scope.is_excluded(name) or (file.link and file.in_set_up and os.path.isabs(file.link))):
                wanted[name] = file
        return wanted

    def _make_equal(self, wanted: Files, listing: Listing, keep: Collection[str], own: dict[str, bool]) -> None:
        """Restores all but `keep`. `own` maps each absolute path that the job wrote to whether it created it."""
        node, index = self._node, self._state.index.copy()
        fetch, removed = {}, []
        held_open = {node.scope.name_of(path) for path in writes.open_for_writing()}
        for name in {*listing, *wanted, *index.submitted, *index.stamps}.difference(keep):
            file, path = wanted.get(name), node.root / name
            stored = file and not file.deleted and file
            origin = origin_of(stored) if stored else None if file else self._submitted_origin(name, index)
            unchanged = name in listing and listing[name] == index.stamps.get(name)
            if unchanged and origin == index.origins.get(name):
                continue
            if name.startswith("/") and not _may_replace(path, stored or None, own.get(name), unchanged):
                index.forget(name)
                continue
            if stored and stored.is_folder:
                with contextlib.suppress(FileExistsError, NotADirectoryError):
                    path.mkdir(parents=True, exist_ok=True)
                index.remember(name, FOLDER, origin_of(stored))
            elif stored:
                fetch[name] = stored
            elif origin:
                _copy_back(node.submitted / name, path)
                index.remember(name, _stamp_at(path), SUBMITTED)
            elif name in held_open:
                os.truncate(path, 0)
                index.forget(name)
            else:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                    path.unlink()  # On a shared disk, another node does the same.
                index.forget(name)
                removed.append(name)
        # A script may take an empty folder for its newest checkpoint.
        _remove_if_empty(
            node.root / folder
            for name in removed
            for folder in Path(name).parents
            if _CHECKPOINT_FOLDER.fullmatch(folder.name)
        )
        try:
            transfer.download(node.storage, fetch, node.root, held_open, node.folder / "prefetched")
        except BaseException:
            # Files that have arrived must not pass for the script's own changes.
            for name in fetch:
                if (stamp := _stamp_at(node.root / name)) and stamp != listing.get(name):
                    index.remember(name, stamp, origin_of(fetch[name]))
            self._state.index = index
            self._state.keep()
            raise
        for name, file in fetch.items():
            index.remember(name, _stamp_at(node.root / name), origin_of(file))
        self._state.index = index
        time.sleep(writes.TICK * bool(fetch))

    def _submitted_origin(self, name: str, index: Index) -> Origin | None:
        is_link = (
            not name.startswith("/") and name not in index.submitted and (self._node.submitted / name).is_symlink()
        )
        return SUBMITTED if name in index.submitted or is_link else None

    def _cut_logs(self, wanted: Files, own: dict[str, bool]) -> None:
        """Truncates logs to their size at the last checkpoint, since the script will write the later rows again."""
        for name, file in wanted.items():
            path = self._node.root / name
            if file.size_at_save is None or file.size_at_save >= file.size or (name[0] == "/" and not own.get(name)):
                continue
            if file.size_at_save:
                os.truncate(path, file.size_at_save)
            else:
                path.unlink(missing_ok=True)

    def _remove_empty_folders(self) -> None:
        node = self._node
        folders = []
        for parent, subfolders, _ in os.walk(node.root):
            names = {each: node.scope.name_of(f"{parent}/{each}") for each in subfolders}
            names = {each: name for each, name in names.items() if not node.scope.is_data(name)}
            subfolders[:] = [each for each, name in names.items() if name not in node.scope.datasets]
            folders += [
                node.root / name
                for name in names.values()
                if not ((node.submitted / name).is_dir() or name in self._state.index.stamps)
            ]
        _remove_if_empty(folders)
        for parent, _, _ in os.walk(node.submitted):
            if not os.listdir(parent) and not os.path.lexists(
                path := node.root / os.path.relpath(parent, node.submitted)
            ):
                path.mkdir(parents=True)


def _may_replace(path: Path, stored: SyncedFile | None, created: bool | None, unchanged: bool) -> bool:
    """Decides for a path outside the working folder. `created` is None unless the job wrote it and is rolling back."""
    if not os.path.lexists(path):
        return True
    if not stored:
        return bool(created)
    status = path.lstat()
    if (status.st_size, status.st_mtime_ns) == (stored.size, stored.mtime_ns):
        return False  # The stored file is this very file, on a disk that the nodes share.
    if named_like_a_log(str(path)) and created is False:
        return False  # The log was there before the job, so others may be adding to it as well.
    # A copy that the job itself put there gives way to a later one.
    return created is not None or (unchanged and status.st_mtime_ns < stored.mtime_ns)


def _is_large(name: str, file: SyncedFile) -> bool:
    return file.size > _LARGE and not named_like_a_log(name)


def _stamp_at(path: Path) -> Stamp | None:
    try:
        return os.readlink(path) if path.is_symlink() else stamp_of(path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return None


def _copy_back(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    target.unlink(missing_ok=True)
    shutil.copy2(source, target, follow_symlinks=False)


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in sorted(set(folders), reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _latest_checkpoint(files: Files, trained: bool) -> str | None:
    """Finds what `{latest}` stands for: the script's newest file of tensors, or the checkpoint folder around it."""
    found = [
        name
        for name, file in files.items()
        if file.is_save and not (file.in_set_up and trained) and not is_inside(name, SAVES)
    ]
    if not found:
        return None
    latest = max(found, key=lambda name: (*_likeness(name), files[name].mtime_ns))
    for folder in Path(latest).parents[:2]:
        if _names_one_checkpoint(folder) or any(f"{folder}/{mark}" in files for mark in _CHECKPOINT_FOLDER_MARKS):
            return str(folder)
    return latest


def _likeness(name: str) -> tuple[bool, ...]:
    """Ranks a file by how much it looks like what a script resumes from, and not like predictions or best weights."""
    own_name = os.path.basename(name)
    usual = _names_one_checkpoint(Path(name).parent) or _RESUMED_FROM.search(own_name)
    return named_like_a_model(name), not _BY_PRODUCT.search(name), bool(usual), bool(_WEIGHTS.search(own_name))


def _names_one_checkpoint(folder: Path) -> bool:
    return bool(_CHECKPOINT_FOLDER.fullmatch(folder.name)) and not folder.name.isdigit()  # A number may be a seed.
