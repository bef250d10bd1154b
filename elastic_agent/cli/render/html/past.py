"""A job's stored history, and the facts that the report derives from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from elastic_agent.cli.render import phrases
from elastic_agent.jobstore.history.reader import Timeline
from elastic_agent.jobstore.history.series import Series
from elastic_agent.protocol.status import JobStatus, LogEntry

# When there are too many events to show, those with the highest number here are left out first.
_ROUTINE = {"checkpoint": 3, "info": 2, "resize": 2, "notice": 2, "loss": 1, "resume": 1}
_LONGEST_LINE = 240


class Setback(NamedTuple):
    time: float
    text: str = ""


@dataclass(frozen=True)
class Past:
    status: JobStatus
    timeline: Timeline
    metrics: dict[str, Series]
    now: float
    damage: tuple[str, ...] = ()  # A sentence for each stored object that could not be read.

    @property
    def names(self) -> list[str]:
        """The metrics' names. Losses come first, led by the one that is most likely the training loss."""

        def order(name: str) -> tuple[bool, bool, int]:
            is_loss = "loss" in name.lower()
            steps = len(self.metrics[name].steps) if is_loss and name in self.metrics else 0
            return name.lower() != "loss", not is_loss, -steps

        return sorted(self.metrics or self.status.metrics, key=order)

    @property
    def unrecorded_runs(self) -> int:
        """Counts the runs of releases that kept no history. Those releases gave no run id either."""
        return sum(status.run_id is None for status in self.timeline.runs.values())

    @property
    def has_history(self) -> bool:
        return self.unrecorded_runs < len(self.timeline.runs)

    @property
    def failures(self) -> list[Setback]:
        """The times at which a script failed and was retried."""
        return [Setback(entry.time) for entry in self.timeline.events if entry.topic == "failure"]

    @property
    def short_reason(self) -> str:
        """The reason's first and last lines, which in a traceback say who failed and with what exception."""
        lines = (self.status.reason or "").strip().splitlines()
        return "\n".join(phrases.shortened(line, _LONGEST_LINE) for line in lines[:1] + lines[1:][-1:])

    @property
    def progress_facts(self) -> list[str]:
        status = self.status
        if not status.step and (before := max(run.step for run in self.timeline.runs.values())):
            facts = [f"An earlier run reached step {before:,}"]
        elif status.total_steps:
            facts = [f"Step {status.step:,} of {status.total_steps:,}"]
        else:
            facts = [f"Step {status.step:,}" if status.step else "No step" if status.ended else "No step yet"]
        if not status.ended:
            facts += phrases.count(status.world_size, "worker"), phrases.time_left(status)
        if status.state != "succeeded" and status.checkpoint_step is not None:
            facts.append(f"Checkpoint at {status.checkpoint_step:,}")
        return facts

    @property
    def setback_facts(self) -> list[str]:
        runs = self.timeline.runs
        kinds = {"with notice": self.nodes_that_ended("preempted"), "without notice": self.nodes_that_ended("lost")}
        failures = max(len(self.failures), sum(status.failures for status in runs.values()))
        return [
            ", ".join(f"{len(nodes):,} {kind}" for kind, nodes in kinds.items() if nodes),
            phrases.count(failures, "script failure") * bool(failures),
            phrases.count(len(runs), "run") * (len(runs) > 1),
        ]

    @property
    def time_lost(self) -> str:
        spent = self.timeline.time_spent
        lost = {"stalled": spent.stalled, "redoing steps": spent.redone, "waiting for nodes": spent.waiting}
        return ", ".join(f"{phrases.duration(seconds)} {how}" for how, seconds in lost.items() if seconds >= 0.01)

    def nodes_that_ended(self, how: str) -> list[Setback]:
        return [
            Setback(span.end or span.start, " ".join(filter(None, [span.address, span.instance_type, span.zone])))
            for span in self.timeline.nodes
            if span.ending == how
        ]

    def most_serious_events(self, most: int) -> list[LogEntry]:
        """The events are returned newest first."""
        newest_first = self.timeline.events[::-1]
        by_weight = sorted(newest_first, key=lambda entry: _ROUTINE.get(entry.topic, 0))
        return sorted(by_weight[:most], key=lambda entry: (entry.run, entry.number), reverse=True)

    def last_value(self, name: str) -> float | None:
        return self.metrics[name].values[-1] if name in self.metrics else self.status.metrics[name]

    def not_finite_since(self, name: str) -> int | None:
        """The step from which none of the metric's values is finite, or None if its last value is finite."""
        if not (series := self.metrics.get(name)) or (finite := np.isfinite(series.values))[-1]:
            return None
        return series.steps[np.flatnonzero(finite)[-1] + 1 if finite.any() else 0]
