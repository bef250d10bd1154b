"""What is kept of a job's past. Times are in seconds since 1970, by the head's clock."""

from __future__ import annotations

from typing import Literal, NamedTuple

from elastic_agent.protocol.base import Frozen, Stored
from elastic_agent.protocol.status import LogEntry

MOST_METRICS = 2000
LONGEST_NAME = 200


def has_room(known: dict[str, int], name: str) -> bool:
    """Whether a metric of this name may be kept beside the known ones."""
    return name in known or (len(known) < MOST_METRICS and len(name) <= LONGEST_NAME)


class Point(NamedTuple):
    """Numbers that were logged together. Each replaces its metric's values from `step` on."""

    time: float
    step: int
    values: dict[str, float | None]


class Rewind(NamedTuple):
    """The workers have started from `step` finished steps. Unless `certain`, that is inferred from their first row."""

    time: float
    step: int
    certain: bool


class WorldSize(Frozen):
    time: float
    step: int
    size: int


class Machine(Frozen):
    """What kind of machine a node is. A field is None if the cluster does not say."""

    instance_type: str | None = None
    zone: str | None = None
    spot: bool | None = None
    launched: float | None = None


class NodeSpan(Machine):
    """The time from the job's first agent on a node to its last. A node that was `preempted` gave notice."""

    node: str
    address: str
    start: float
    end: float | None = None
    ending: Literal["preempted", "lost", "released"] | None = None


Moment = LogEntry | WorldSize | NodeSpan


class Page(Stored):
    """A part of one run's timeline. A span replaces an earlier one with its node and start."""

    run: int
    events: tuple[LogEntry, ...]
    world_sizes: tuple[WorldSize, ...]
    nodes: tuple[NodeSpan, ...]
