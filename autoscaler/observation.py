"""What the fleet sees of its cluster, and what it learns from one look to the next. It uses no clock or I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from autoscaler.node_types import NodeType, NodeTypes
from autoscaler.refusals import FailedBoot, LaunchHistory, Reason

SLOW_LAUNCH = 90.0
# A node installs torch before it joins.
SLOW_BOOT = 900.0
_UNEXPLAINED = "never joined the cluster. `ray monitor cluster.yaml` shows the output of its set-up."


@dataclass(frozen=True)
class LiveNode:
    id: str
    type: str | None
    cpus: float
    gpus: float
    gpu_model: str | None = None


@dataclass(frozen=True)
class Observation:
    """`booting` gives each instance's type. The other mappings are by type, with times on the planner's clock."""

    nodes: tuple[LiveNode, ...] = ()
    leaving: tuple[LiveNode, ...] = ()  # Ray is draining these, so they are not among `nodes`.
    booting: Mapping[str, str] = field(default_factory=dict)
    asked: Mapping[str, float] = field(default_factory=dict)
    refused: Mapping[str, float] = field(default_factory=dict)
    reasons: Mapping[str, Reason] = field(default_factory=dict)
    prices: Mapping[str, float] = field(default_factory=dict)
    failed_boots: tuple[FailedBoot, ...] = ()
    proven: bool = True  # Whether a node's set-up has ever worked in this cluster.


class BootTracker:
    """Follows instances from launch to arrival, and tells the history what has become of them."""

    def __init__(self, node_types: NodeTypes, history: LaunchHistory) -> None:
        self._types = {kind.name: kind for kind in node_types.types}
        self._history = history
        # Ray reports no error for a failed boot, so without our provider it looks like a node that was reclaimed.
        self._guesses = node_types.other_machines and not node_types.reports_boots
        self._boots: dict[str, tuple[NodeType, float]] = {}
        self._given_up: set[str] = set()
        self._reported: set[str] = set()
        self._known: set[str] = set()
        self._arrivals: Counter[NodeType] = Counter()
        self._has_looked = False

    def update(self, seen: Observation, now: float) -> list[NodeType]:
        """Returns the types of the instances that may yet join."""
        if seen.proven and not self._has_looked:
            self._history.shrank_at = now  # The nodes of an earlier job may have ended just before the fleet began.
        self._has_looked = True
        booting = {key: self._types[name] for key, name in seen.booting.items() if name in self._types}
        live = {node.id: self._types[node.type] for node in seen.nodes if node.type in self._types}
        for key in booting.keys() - self._boots.keys():
            self._history.note_launch(booting[key])
        for key in live.keys() - self._known:
            self._history.note_arrival(live[key])
        self._note_ended(booting, live, now)
        self._boots = {key: self._boots.get(key, (kind, now)) for key, kind in booting.items()}
        self._known, self._given_up = set(live), self._given_up & booting.keys()
        for key, (kind, since) in self._boots.items():
            if now - since > SLOW_BOOT and key not in self._given_up:
                self._given_up.add(key)
                self._history.note_reclaim(kind, now)  # It is not waited for, and has not failed until it ends.
        for boot in seen.failed_boots:
            if boot.instance not in self._reported and boot.type in self._types:
                self._reported.add(boot.instance)
                self._history.note_failed_boot(self._types[boot.type], boot)
        unanswered = {name: now for name, since in seen.asked.items() if now - since > SLOW_LAUNCH}
        for name, at in sorted({**seen.refused, **unanswered}.items(), key=lambda each: each[1]):
            if name in self._types:
                self._history.note_refusal(self._types[name], at, seen.reasons.get(name, Reason()))
        return [kind for key, kind in booting.items() if key not in self._given_up]

    def _note_ended(self, booting: dict[str, NodeType], live: dict[str, NodeType], now: float) -> None:
        """Ray gives an instance and its node different ids, so an arrival is matched with an ended boot by type."""
        arrived = Counter(kind for key, kind in live.items() if key not in self._known)
        self._arrivals = (self._arrivals + arrived) & Counter(kind for kind, _ in self._boots.values())
        gone = self._boots.keys() - booting.keys()
        ended = Counter(self._boots[key][0] for key in gone)
        for kind in (missing := ended - self._arrivals).elements():
            self._note_missing(kind, now)
        self._arrivals -= ended
        if missing or self._known - live.keys():
            self._history.shrank_at = now

    def _note_missing(self, kind: NodeType, now: float) -> None:
        if self._guesses:
            self._history.note_failed_boot(kind, FailedBoot("", kind.name, now, _UNEXPLAINED))
        else:
            self._history.note_reclaim(kind, now)
