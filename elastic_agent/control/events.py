"""What the driver can learn."""

from __future__ import annotations

from dataclasses import dataclass

from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.messages import Message


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: float
    gpus: float
    free_cpus: float
    free_gpus: float


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class NodesSeen:
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Received:
    worker: int
    message: Message


@dataclass(frozen=True)
class WorkerGone:
    worker: int
    cause: str


@dataclass(frozen=True)
class Committed:
    checkpoint: CheckpointId


@dataclass(frozen=True)
class CommitFailed:
    reason: str


@dataclass(frozen=True)
class CancelRequested:
    pass


Event = Tick | NodesSeen | Received | WorkerGone | Committed | CommitFailed | CancelRequested
