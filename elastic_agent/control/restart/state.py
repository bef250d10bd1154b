"""What the driver knows about scripts that restart together, and about the files that they save."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from elastic_agent.control.restart.save_pattern import SavePattern
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.versions import Tree, VersionInfo, resumable


@dataclass
class Stop:
    """A planned end of a gang."""

    since: float
    deadline: float | None = None
    warned: bool = False
    request: int = 0  # The save after which an adapter stands still.


@dataclass
class Gang:
    """Workers whose scripts start and stop together, since they have not called `init()`."""

    agents: list[int]  # In rank order.
    in_charge: list[int]  # One on each node, for its files.
    pattern: SavePattern
    restoring: set[int] = field(default_factory=set)
    streams: dict[str, int] = field(default_factory=dict)  # By node, once the restore has been ordered.
    as_submitted: bool = True  # No stored file is restored.
    latest_save: str | None = None  # Of the script's own, among the restored files.
    launched_at: float | None = None
    started_at: float | None = None
    request: int = 0  # A save that the adapters have not made yet.
    resize_since: float | None = None
    trouble_at: float | None = None  # When a rank failed, perhaps only because of a loss.
    stop: Stop | None = None
    signalled: bool = False
    signalled_mid_save: bool = False
    halted: bool = False
    captured_last: bool = False


@dataclass
class FileRound:
    number: int
    gang: Gang
    purpose: m.Purpose
    began_at: float
    awaited: set[int]  # First for their copies, then for their uploads.
    saved: m.Saved | None
    accepted: bool = False
    answers: dict[int, m.Captured] = field(default_factory=dict)
    uploads: list[m.Position] = field(default_factory=list)


@dataclass
class Held:
    """Changes that are uploaded and not yet in a version, since the rest of their save may be still to come."""

    has_save: bool  # And not only logs or removals.


@dataclass
class Sync:
    tree: Tree = field(default_factory=Tree)
    versions: list[VersionInfo] = field(default_factory=list)  # Newest first.
    checkpoint: CheckpointId | None = None  # The one that a script which calls `init()` would resume from.
    adapted: bool = False
    trained: bool = False
    wrote: dict[str, bool] = field(default_factory=dict)  # The newest of the scripts' `Writing` messages.
    listed: tuple[int, float] = (0, -math.inf)  # Which tree the last version was made from, and when.
    streams: int = 0
    restores: int = 0
    commits: int = 0
    committing: int = 0
    # Of scripts that recover in place.
    in_memory: bool = False  # The tree goes with a state that some script holds.
    first_steps: dict[int, int] = field(default_factory=dict)  # Where each stream's first script came in.
    unlisted: bool = False  # A checkpoint has changes that no version has.
    # Of scripts that restart together.
    gang_started: bool = False  # Since the last restore.
    capture: FileRound | None = None
    held: Held | None = None
    pattern: SavePattern = field(default_factory=SavePattern)  # The newest gang's.
    saved_at: float = -math.inf
    captures: int = 0

    @property
    def has_save(self) -> bool:
        return any(version.has_save for version in resumable(self.versions))


@dataclass
class Starts:
    """How restarted scripts have begun. See from_zero.py."""

    count: int = 0
    weights: int | None = None  # Those of a start with no save.
    from_zero: int = 0  # Restarts in a row.
    ignores_saves: bool = False
    wasted: float = 0.0
    since: float | None = None  # When the running scripts took their first step.
    last_trained: float = 0.0
