"""The status and the log entries that a job shows to people."""

from __future__ import annotations

from typing import Literal

from elastic_agent.protocol.arithmetic import Pin
from elastic_agent.protocol.base import Frozen, Stored

Outcome = Literal["succeeded", "failed", "cancelled"]
JobState = Literal["starting", "running", "waiting", "stopping", "succeeded", "failed", "cancelled"]
Topic = Literal["output", "progress", "info", "notice", "loss", "resize", "resume", "checkpoint", "failure", "warning"]


def describe_bytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:.1f} MB"


class WorkerStatus(Frozen):
    id: int
    state: str
    rank: int | None
    node: str
    address: str
    pid: int | None
    actor_pid: int | None
    seconds_left: float | None = None
    at_risk: bool = False
    watcher_blind: str | None = None
    instance_type: str | None = None
    spot: bool | None = None


class DriverStatus(Frozen):
    pid: int
    node: str


class TimeSpent(Frozen):
    """Where a run's time went, in seconds. See docs/reference/monitoring.md."""

    training: float = 0.0
    redone: float = 0.0
    stalled: float = 0.0
    waiting: float = 0.0
    starting: float = 0.0

    @property
    def total(self) -> float:
        return self.training + self.redone + self.stalled + self.waiting + self.starting

    @property
    def goodput(self) -> float | None:
        able = self.training + self.redone + self.stalled
        return self.training / able if able else None


class Spending(Frozen):
    """What a job has spent, in dollars, over all of its runs so far."""

    known: float = 0.0
    whole: bool = True  # If not, some time had no price, and `known` leaves it out.
    on_demand: float | None = 0.0
    reserve: float = 0.0  # What stopping may cost.

    def figures(self) -> dict[str, object]:
        """Fields of the job's status."""
        return {"spending": self, "spend": self.known if self.whole else None, "on_demand_spend": self.on_demand}


class JobStatus(Stored):
    name: str
    state: JobState
    reason: str | None = None
    step: int = 0
    total_steps: int | None = None
    world_size: int = 0
    min_workers: int | None = None
    max_workers: int | None = None
    generation: int = 0
    failures: int = 0
    workers: tuple[WorkerStatus, ...] = ()
    driver: DriverStatus | None = None
    storage: str | None = None
    checkpoint_step: int | None = None
    checkpoint_age: float | None = None
    # None stands for NaN and infinity, which JSON lacks.
    metrics: dict[str, float | None] = {}  # noqa: RUF012 (pydantic copies defaults)
    updated: float = 0.0
    run_id: str | None = None  # The same through every restart and resume.
    samples_per_second: float | None = None
    seconds_left: float | None = None
    seconds_since_step: float | None = None
    goodput: float | None = None  # From 0 to 1.
    time_spent: TimeSpent | None = None  # By this run.
    # In dollars.
    spend: float | None = None
    on_demand_spend: float | None = None
    budget: float | None = None
    spending: Spending | None = None  # What the next run counts on from.
    pin: Pin | None = None  # What a job with `init(bitwise=True)` keeps to.

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")


class LogEntry(Stored):
    """A line that a script printed, or something that happened to the job."""

    run: int
    number: int
    time: float
    topic: Topic
    text: str
    worker: int | None = None
    rank: int | None = None
    generation: int | None = None

    @property
    def is_event(self) -> bool:
        return self.topic not in ("output", "progress")
