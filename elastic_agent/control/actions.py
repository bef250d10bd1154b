"""What the state machine can ask for. driver/loop.py carries these out."""

from __future__ import annotations

from dataclasses import dataclass

from elastic_agent.protocol.manifest import Manifest
from elastic_agent.protocol.messages import Message, Row
from elastic_agent.protocol.packages import PackageLock
from elastic_agent.protocol.status import Topic
from elastic_agent.protocol.versions import Tree, VersionInfo


@dataclass(frozen=True)
class StartAgent:
    agent: int
    node: str
    cpus: float
    gpus: int


@dataclass(frozen=True)
class ReleaseAgent:
    """Close the agent's connection and end its actor. Nothing that it says afterwards is heard."""

    agent: int


@dataclass(frozen=True)
class Send:
    agents: tuple[int, ...]
    message: Message
    numbers: tuple[int, ...] = ()  # The message's number for each agent. `DriverState` fills them in.


@dataclass(frozen=True)
class Commit:
    """Store the list of the checkpoint's files and then its manifest, retrying until that works. Then prune."""

    manifest: Manifest
    tree: Tree


@dataclass(frozen=True)
class CommitVersion:
    """Like Commit, for the files alone."""

    version: VersionInfo
    tree: Tree
    news: str | None


@dataclass(frozen=True)
class ListCheckpoints:
    """List the checkpoints in storage, retrying until that works."""


@dataclass(frozen=True)
class StoreLock:
    """Store the versions of the job's packages, retrying until that works."""

    lock: PackageLock


@dataclass(frozen=True)
class Report:
    """Add rows to the job's metrics."""

    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Record:
    """Add an entry to the job's log."""

    topic: Topic
    text: str


StorageAction = Commit | CommitVersion | ListCheckpoints | StoreLock  # They are carried out one at a time, in order.
Action = StartAgent | ReleaseAgent | Send | StorageAction | Report | Record
