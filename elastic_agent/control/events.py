"""What the state machine can be told. driver/loop.py turns what happens into these."""

from __future__ import annotations

from dataclasses import dataclass, field

from autoscaler.demand import Grant
from elastic_agent.control.actions import CommitVersion
from elastic_agent.protocol.history import Machine
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.messages import Message
from elastic_agent.protocol.status import Spending
from elastic_agent.protocol.versions import Tree, VersionInfo


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: float
    gpus: float
    free_cpus: float
    free_gpus: float
    drains_in: float | None = None
    machine: Machine | None = None
    gpu_model: str | None = None  # As Ray names it, such as A10G.


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class DriverRestarted:
    pass


@dataclass(frozen=True)
class NodesSeen:
    nodes: tuple[Node, ...]
    grant: Grant = field(default_factory=Grant)


@dataclass(frozen=True)
class Received:
    agent: int
    message: Message


@dataclass(frozen=True)
class AgentGone:
    agent: int
    cause: str


@dataclass(frozen=True)
class Committed:
    checkpoint: CheckpointId
    tree: Tree = field(default_factory=Tree)
    has_files: bool = False


@dataclass(frozen=True)
class VersionCommitted:
    commit: CommitVersion


@dataclass(frozen=True)
class VersionsRead:
    versions: list[VersionInfo]
    damage: list[str]
    checkpoint: CheckpointId | None = None  # The newest checkpoint.
    older: tuple[CheckpointId, ...] = ()  # The others, newest first.


@dataclass(frozen=True)
class CheckpointsListed:
    checkpoints: tuple[CheckpointId, ...]  # Newest first.


@dataclass(frozen=True)
class LockStored:
    pass


@dataclass(frozen=True)
class CommitFailed:
    reason: str


@dataclass(frozen=True)
class CancelRequested:
    pass


@dataclass(frozen=True)
class StacksRequested:
    request: int


@dataclass(frozen=True)
class ScaleRequested:
    fewest: int
    most: int
    sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class SpendSeen:
    """`problem` is why a cluster on AWS lacks a price. Any other cluster has `no_prices`."""

    spending: Spending | None
    problem: str | None = None
    no_prices: bool = False


Event = (
    ScaleRequested
    | Tick
    | DriverRestarted
    | NodesSeen
    | Received
    | AgentGone
    | Committed
    | VersionCommitted
    | VersionsRead
    | CheckpointsListed
    | LockStored
    | CommitFailed
    | CancelRequested
    | StacksRequested
    | SpendSeen
)
