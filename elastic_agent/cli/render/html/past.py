"""All that the page tells of."""

from __future__ import annotations

from dataclasses import dataclass

from elastic_agent.jobstore.history.reader import Timeline
from elastic_agent.jobstore.history.series import Series
from elastic_agent.protocol.status import JobStatus


@dataclass(frozen=True)
class Past:
    status: JobStatus
    timeline: Timeline
    metrics: dict[str, Series]
    now: float
    damage: tuple[str, ...] = ()  # What could not be read.

    @property
    def names(self) -> list[str]:
        """Of the metrics, with losses first, and of those the training loss."""

        def order(name: str) -> tuple[bool, bool, int]:
            is_loss = "loss" in name.lower()
            steps = len(self.metrics[name].steps) if is_loss and name in self.metrics else 0
            return name.lower() != "loss", not is_loss, -steps

        return sorted(self.metrics or self.status.metrics, key=order)

    @property
    def unrecorded_runs(self) -> list[int]:
        """Those of releases that kept no history, which gave no run id either."""
        return [run for run, status in self.timeline.runs.items() if status.run_id is None]

    @property
    def has_history(self) -> bool:
        return len(self.unrecorded_runs) < len(self.timeline.runs)

    @property
    def failures(self) -> list[float]:
        """When a script failed and was tried again."""
        return [entry.time for entry in self.timeline.events if entry.topic == "failure"]

    def last_value(self, name: str) -> float | None:
        return self.metrics[name].values[-1] if name in self.metrics else self.status.metrics[name]
