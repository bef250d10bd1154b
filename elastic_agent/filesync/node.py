"""A node's copy of the working folder: staging what the workers have changed, and uploading it.

Every method blocks, and is safe to call from several agents at once.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elastic_agent import processes
from elastic_agent.filesync import catalog, transfer, writes
from elastic_agent.filesync.inventory import Inventory
from elastic_agent.filesync.node_state import SUBMITTED, Index, NodeState, locked, origin_of
from elastic_agent.filesync.scope import FOLDER, Listing, Scope, in_a_cache, is_inside, stamp_of
from elastic_agent.filesync.settling import SettleDetector, differing
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.file_kinds import kind_of
from elastic_agent.protocol.spec import Run
from elastic_agent.protocol.versions import SAVES, Changes, Files, SyncedFile
from elastic_agent.storage import Storage, file_checksum

_MOST_NAMED = 256
# Files that were written within this many nanoseconds are taken for parts of one checkpoint.
_ONE_CHECKPOINT = 5 * 10**9


@dataclass(frozen=True)
class Draft:
    """A change set that has been copied aside, and is not yet part of the node's stream."""

    folder: Path
    after: int  # The number of the stream's last set when the draft was made.
    index: Index
    size: int
    saved: tuple[str, ...]  # The first and last file of each kind, oldest first, without logs.
    has_save: bool


class NodeFiles:
    def __init__(self, storage: Storage, run: Run, submitted: Path, folder: Path) -> None:
        self.storage, self.run, self.submitted, self.folder = storage, run.number, submitted, folder
        self.root, self.pending = folder / "work", folder / "pending"
        self.root.mkdir(exist_ok=True)
        self.scope = Scope(self.root, run.spec, run.storage, Inventory.read(submitted))
        self.state, self.log = NodeState(folder), writes.log_of(self.root)
        self.writes, self._launch = writes.Writes(self.log), 0
        self.settling = SettleDetector(self.scope.is_checkpoint, {})
        secrets = [name for name in self.scope.secret if (submitted / name).is_file()]
        self._secret_sizes = {name: (submitted / name).stat().st_size for name in secrets}
        self.submitted_checksum = functools.cache(lambda name: file_checksum(submitted / name))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Holds the node's lock. `scan`, `stage_held` and `continue_stream` must be called in this block."""
        with self.state.held():
            if self._launch != self.state.position.launch:
                self._launch, self.writes = self.state.position.launch, writes.Writes(self.log)
                self.settling = SettleDetector(self.scope.is_checkpoint, self.state.index.stamps)
            yield

    def scan(self, datasets_too: bool = False) -> Listing:
        self.writes.catch_up()
        launched = self.state.position.launched_ns
        since = launched if datasets_too else self.writes.training_since
        return self.scope.scan(self.state.index.stamps.keys(), self.writes, launched, since)

    def poll(self) -> tuple[bool, list[str]]:
        """Returns whether the files of a script in restart mode have settled, and which have changed."""
        with self.held():
            changed = self._look(self.scan())
            return self._has_settled(changed), changed

    def is_writing(self, pid: int) -> bool:
        """Tells whether the worker is in the middle of writing a file that would be stored."""
        return any(map(self._may_be_listed, self._open_in(pid).values()))

    def record_end(self, pid: int) -> None:
        """Records that a frozen worker is about to be ended, and which of its files will stay unfinished."""
        for path in self._open_in(pid):
            writes.append(self.log, pid, "torn", path)
        writes.append(self.log, pid, "ends")

    def draft_round(self, order: m.Capture, rank: int) -> tuple[bool, Draft | None]:
        """Copies the changes aside for the driver to accept. The flag is False if they had to settle and have not."""
        must_settle = order.purpose == "at rest"
        with self.held():
            self.state.position.generation = order.number  # What is staged for a checkpoint comes after this round.
            self.scope.distrust_watches()
            changed = self._look(listing := self.scan(order.datasets_too))
            if must_settle and not self._has_settled(changed):
                return False, None
            draft = self._copy(listing, changed, Changes(round=order.number, rank=rank), cuts_logs=True)
            if must_settle and draft:
                moved = differing(after := self.scan(), listing) | (differing(draft.index.stamps, listing) & {*changed})
                self._look(after)
                if self.settling.unfinished or not all(map(self.settling.is_log, moved)):
                    shutil.rmtree(draft.folder)
                    return False, None
            return True, draft

    def accept_round(self, draft: Draft) -> None:
        with self.held():
            if draft.after != self.state.position.number:  # A checkpoint has staged newer copies in the meantime.
                return shutil.rmtree(draft.folder)
            draft.index.provisional |= differing(draft.index.stamps, self.state.index.stamps)
            self._accept(draft)

    def stage(
        self, label: str = "", call: tuple[int, int] | None = None, thorough: bool = True
    ) -> tuple[m.Position, int]:
        """Stages the finished changes at once. Returns the position of the stream, and the bytes that were staged.

        The first of a node's ranks to come with a `label` stages for all of them, before any of them goes on.
        """
        with self.held():
            position, size = self.state.position, 0
            if label not in position.marks:
                size = self.stage_held(thorough=thorough)
                if label:
                    position.marks = dict(list(position.marks.items())[-8:]) | {label: position.number}
                position.call = call or position.call
            return (position.stream, position.marks.get(label, position.number)), size

    def stage_held(self, from_set_up: bool = False, datasets_too: bool = False, thorough: bool = False) -> int:
        position = self.state.position
        if thorough:
            self.scope.distrust_watches()
        changed = self._look(listing := self.scan(datasets_too), hurried=True)
        header = Changes(round=position.generation, rank=position.rank, call=position.call, from_set_up=from_set_up)
        if not (draft := self._copy(listing, changed, header, cuts_logs=False)):
            return 0
        position.writes_as_follower |= position.rank > 0 and not from_set_up
        self._accept(draft)
        return draft.size

    def stage_last(self, order: m.StoreLast) -> None:
        with self.held():
            if order.stream <= (position := self.state.position).stream:
                position.generation = max(position.generation, order.round)
            self.continue_stream(order.stream, order.datasets_too)

    def continue_stream(self, stream: int, datasets_too: bool = False) -> None:
        """Stages all changes. If the stream is new to this node, they count as the work of the script's set-up."""
        if stream <= self.state.position.stream:
            self.stage_held(thorough=True)
            return
        position, index = self.state.position, self.state.index.copy()
        for name in index.provisional & index.stamps.keys():
            index.stamps[name] = ""
        index.provisional = frozenset()
        self.state.index, position.stream, position.number, position.call, position.marks = index, stream, 0, None, {}
        self.stage_held(from_set_up=True, datasets_too=datasets_too, thorough=True)

    def upload(self) -> m.Position:
        """Uploads every change set so far, whichever agent staged it, and returns the position of the last."""
        with locked(self.folder / "upload.lock"):
            position = self.state.read_position()
            for name in sorted(os.listdir(self.pending)) if self.pending.exists() else ():
                stream, _, number = name.partition("-")
                if stream == str(position.stream) and int(number) <= position.number:
                    key = catalog.changes_key(self.run, position.stream, int(number))
                    transfer.upload(self.storage, self.pending / name, key)
                    (self.pending / name).rename(done := self.pending / f"done-{name}")
                    shutil.rmtree(done)
                elif stream.isdigit() and int(stream) < position.stream:
                    shutil.rmtree(self.pending / name)
            return position.stream, position.number

    def unsent_bytes(self) -> int:
        total = 0
        for folder, _, names in os.walk(self.pending):
            with contextlib.suppress(FileNotFoundError):  # The file has just been uploaded.
                total += sum(os.path.getsize(f"{folder}/{name}") for name in names)
        return total

    def _open_in(self, pid: int) -> dict[str, str]:
        """Returns the path and name of each file, other than a log, that the worker or a descendant is writing."""
        found = writes.open_for_writing([pid, *processes.descendants(pid)])
        names = {path: self.scope.name_of(path) for path, appends in found.items() if not appends}
        return {path: name for path, name in names.items() if not self.settling.is_log(name)}

    def _may_be_listed(self, name: str) -> bool:
        if not name.startswith("/"):
            return not (self.scope.is_excluded(name) or in_a_cache(name))
        return name in self.writes.models or any(is_inside(name, root) for root in self.scope.roots)

    def _look(self, listing: Listing, hurried: bool = False) -> list[str]:
        """Returns the names that have changed."""
        changed = differing(listing, self.state.index.stamps)
        found = writes.open_for_writing() if changed else {}
        open_files = {name: appends for path, appends in found.items() if (name := self.scope.name_of(path)) in changed}
        if hurried:  # A checkpoint cannot wait to learn that a text file stays open for good.
            open_files |= {name: True for name in open_files if name.lower().endswith(".txt")}
        self.settling.note(time.monotonic(), listing, open_files)
        return list(changed)

    def _has_settled(self, changed: list[str]) -> bool:
        return not self.settling.unfinished and (self.settling.quiet or all(map(self.settling.is_log, changed)))

    def _copy(self, listing: Listing, changed: list[str], header: Changes, cuts_logs: bool) -> Draft | None:
        """Copies the changed files aside. Files that are still being written are left for the next time."""
        position, before = self.state.position, self.state.index
        sizes = self._sizes_at_save(listing, changed) if cuts_logs else {}
        recut = {name for name, _ in sizes.items() ^ before.sizes_at_save.items() if name in listing}
        if not (names := {*changed, *recut}.difference(self.settling.unfinished)):
            return None
        time.sleep(writes.TICK)
        torn = {name for name in map(self.scope.name_of, self.writes.suspect()) if not self.settling.is_log(name)}
        names -= self._held_back(names, torn, listing)
        new_key = functools.partial(catalog.new_key, self.run, position.stream, position.number + 1)
        copies, index = transfer.Copies(self.pending / f"draft-{uuid.uuid4().hex}", new_key), before.copy()
        written: Files = {}
        try:
            for name in names & listing.keys() - torn:
                if file := self._copy_one(name, listing, copies, index, sizes.get(name)):
                    written[name] = file
            gone = names - listing.keys()
            for name in gone:
                index.forget(name)
            for name in gone & index.submitted:
                written[name] = SyncedFile(deleted=True, replaces=self.submitted_checksum(name))
            removed = tuple(sorted(set(map(self._highest_missing, gone))))
            copies.close(header.model_copy(update={"written": written, "removed": removed}))
        except BaseException:
            shutil.rmtree(copies.folder, ignore_errors=True)
            raise
        if not (written or removed):
            shutil.rmtree(copies.folder)
            self.state.index = index if index != before else before
            return None
        size, saved = sum(file.size for file in written.values()), self._some_of(written)
        return Draft(copies.folder, position.number, index, size, saved, any(file.is_save for file in written.values()))

    def _held_back(self, names: set[str], torn: set[str], listing: Listing) -> set[str]:
        """Returns what must wait for an unfinished checkpoint: its other files, and the removal of the last one."""
        is_save, stamps = self.scope.is_checkpoint, self.state.index.stamps
        broken = {name for name in (torn & names & listing.keys()).union(self.settling.unfinished) if is_save(name)}
        if not broken:
            return set()
        removed = set(filter(is_save, names - listing.keys()))
        held = removed if {*map(kind_of, removed)} & {*map(kind_of, broken)} else set()
        times = {name: stamp[2] for name in filter(is_save, names) if isinstance(stamp := listing.get(name), tuple)}
        ends = [times[name] for name in broken & torn & times.keys()]
        return held | {
            name
            for name in times.keys() & stamps.keys()
            if any(0 <= end - times[name] < _ONE_CHECKPOINT for end in ends)
        }

    def _copy_one(
        self, name: str, listing: Listing, copies: transfer.Copies, index: Index, size_at_save: int | None
    ) -> SyncedFile | None:
        stamp, source, since = listing[name], self.root / name, self.writes.training_since
        replaces = self.submitted_checksum(name) if name in index.submitted else ""
        try:
            if isinstance(stamp, str):
                fields: dict[str, object] = {"is_folder": True} if stamp == FOLDER else {"link": stamp}
                status = source.lstat()
            elif index.origins.get(name) == SUBMITTED and file_checksum(source) == replaces:
                index.stamps[name] = stamp  # The script has only touched this submitted file, which may be a secret.
                return None
            elif self._is_copy_of_a_secret(source, stamp[0]):
                index.stamps[name] = stamp
                self.scope.withheld.add(name)
                return None
            else:
                fields, status = copies.add(source, stamp[0], link=is_inside(name, SAVES)), source.stat()
                if is_inside(name, SAVES):
                    stamp = stamp_of(status)  # The link has changed its inode, which no watch reports.
                    self.scope.distrust_watches()
                elif stamp_of(status) != stamp and not self.settling.is_log(name):
                    self.scope.distrust_watches()
                    return None
        except FileNotFoundError:
            return None
        is_save = self.scope.is_checkpoint(name) or self.scope.is_synced(name)
        file = SyncedFile(
            **fields,  # type: ignore[arg-type]
            mtime_ns=status.st_mtime_ns,
            mode=status.st_mode & 0o777,
            replaces=replaces,
            # A checkpoint that a resumed script rewrites before its first step does not become a set-up file.
            in_set_up=(since is None or status.st_ctime_ns < since) and index.is_from_set_up(name),
            is_save=is_save and not (self.settling.is_log(name) or isinstance(stamp, str)),
            size_at_save=size_at_save,
            shown_as=self.scope.shown_as(name),
        )
        index.remember(name, stamp, origin_of(file))
        if size_at_save is not None:
            index.sizes_at_save[name] = size_at_save
        return file

    def _is_copy_of_a_secret(self, file: Path, size: int) -> bool:
        """Compares contents, since scripts often copy their code and settings into their output folder."""
        alike = [name for name, its_size in self._secret_sizes.items() if size == its_size > 0]
        return bool(alike) and file_checksum(file) in map(self.submitted_checksum, alike)

    def _sizes_at_save(self, listing: Listing, changed: list[str]) -> dict[str, int]:
        """Returns each log's size at the last checkpoint, unless one was written that the worker's hooks missed."""
        unseen = (name for name in changed if name in listing and str(self.root / name) not in self.writes.writers)
        if any(map(self.scope.is_checkpoint, unseen)):
            self.writes.sizes_at_save.clear()
        return {self.scope.name_of(path): size for path, size in self.writes.sizes_at_save.items()}

    def _some_of(self, written: Files) -> tuple[str, ...]:
        names = sorted(
            (n for n in written if not (self.settling.is_log(n) or written[n].is_folder)),
            key=lambda n: written[n].mtime_ns,
        )
        chosen = {*{kind_of(name): name for name in names}.values(), *{kind_of(n): n for n in names[::-1]}.values()}
        return tuple(name for name in names if name in chosen)[-_MOST_NAMED:]

    def _accept(self, draft: Draft) -> None:
        position = self.state.position
        position.number += 1
        shutil.rmtree(target := self.pending / f"{position.stream}-{position.number:09d}", ignore_errors=True)
        draft.folder.rename(target)
        self.state.index = draft.index

    def _highest_missing(self, name: str) -> str:
        """Finds the topmost removed folder, whose removal takes other nodes' files too, as on a shared disk."""
        parents = reversed(Path(name).parents[:-1])
        return next((str(parent) for parent in parents if not (self.root / parent).is_dir()), name)
