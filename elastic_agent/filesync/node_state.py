"""What a node knows about its files. It is kept on disk, since the node's agents share it and any of them may die."""

from __future__ import annotations

import contextlib
import copy
import fcntl
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from elastic_agent.filesync.scope import Listing, Stamp
from elastic_agent.protocol.versions import SyncedFile, Tree

# An origin says where a file's contents are stored. A named tuple would make the index four times as slow to write.
Origin = tuple[str, int | None, str | None, bool]
SUBMITTED: Origin = "submitted", None, None, True


def origin_of(file: SyncedFile) -> Origin:
    return file.key, file.offset, file.link, file.in_set_up


@dataclass
class Index:
    """Describes each file as it was when it was last staged or restored."""

    stamps: Listing = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    sizes_at_save: dict[str, int] = field(default_factory=dict)
    submitted: frozenset[str] = frozenset()
    provisional: frozenset[str] = frozenset()  # These were staged before the recovery mode was known.

    def is_from_set_up(self, name: str) -> bool:
        *_, in_set_up = self.origins.get(name, SUBMITTED)
        return in_set_up

    def remember(self, name: str, stamp: Stamp | None, origin: Origin) -> None:
        self.forget(name)
        self.stamps[name], self.origins[name] = stamp or "", origin

    def forget(self, name: str) -> None:
        for known in (self.stamps, self.origins, self.sizes_at_save):
            known.pop(name, None)

    def copy(self) -> Index:
        mutable = dict(self.stamps), dict(self.origins), dict(self.sizes_at_save)
        return Index(*mutable, self.submitted, self.provisional)


@dataclass
class Position:
    """The rest of a node's state, which is stored apart from the index since it is small and changes more often."""

    launch: int = 0  # The driver's number for the last restore before a launch.
    launched_ns: int = 0
    latest_checkpoint: str | None = None
    set_up_undone: bool = False
    tree: Tree = field(default_factory=Tree)  # The last tree that was restored in full.
    stream: int = 0
    number: int = 0  # The number of the stream's last change set.
    generation: int = 0
    rank: int = 0  # The lowest rank on the node.
    writes_as_follower: bool = False  # The node has written files while it did not have rank 0.
    call: tuple[int, int] | None = None
    marks: dict[str, int] = field(default_factory=dict)  # The last change set before each recent checkpoint or call.
    indexes: int = 0  # The number of the current index file.


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    with file.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class NodeState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.position, self.index = Position(), Index()
        self._stored, self._stored_index = Position(), self.index

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Locks and loads the state, and stores it unless the block raises. To change the index, assign a copy."""
        with locked(self._folder / "state.lock"):
            stored = self.read_position()
            if stored.indexes != self._stored.indexes:
                self._stored_index = pickle.loads((self._folder / f"index-{stored.indexes}").read_bytes())
            self._stored, self.position, self.index = stored, copy.deepcopy(stored), self._stored_index
            yield
            self.keep()

    def keep(self) -> None:
        before = self._stored.indexes
        if self.index is not self._stored_index:
            self.position.indexes = before + 1
            (self._folder / f"index-{before + 1}").write_bytes(pickle.dumps(self.index))
        if self.position != self._stored:
            (draft := self._folder / "position.new").write_bytes(pickle.dumps(self.position))
            os.replace(draft, self._folder / "position")
        if self.index is not self._stored_index:
            (self._folder / f"index-{before}").unlink(missing_ok=True)
        self._stored, self._stored_index = copy.deepcopy(self.position), self.index

    def read_position(self) -> Position:
        """Needs no lock, since the file is replaced atomically."""
        try:
            position: Position = pickle.loads((self._folder / "position").read_bytes())
        except FileNotFoundError:
            return Position()
        return position
