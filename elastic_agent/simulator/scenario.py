"""What is simulated, and what comes of it. Times are in seconds."""

from __future__ import annotations

import math
from dataclasses import dataclass

from autoscaler.trace import Trace

MOST_DAYS, MOST_TICKS = 366, 200_000


@dataclass(frozen=True)
class Delays:
    stall: float  # Training stands still after an unwarned loss, and when a halted job goes on.
    resize: float  # Likewise for a planned change.
    pause: float  # Likewise for a checkpoint's copy.
    save: float  # From that copy to the commit.
    restore: float
    boot: float  # From a node's launch until its agent greets the driver.
    set_up: float  # From then until its worker could take a step.


@dataclass(frozen=True)
class Scenario:
    traces: tuple[Trace, ...]  # One for each zone.
    notice: float
    delays: Delays
    step_time: float  # Of a whole step on one worker.
    micro_batches: int | None  # In a step. With None, a step divides evenly among any number of workers.
    steps: int | None  # None trains until the trace ends.
    fewest: int
    most: int
    sizes: tuple[int, ...] = ()
    checkpoint_every: float | None = None
    on_demand_after: float | None = None
    spot: bool = True
    spot_prices: tuple[float, ...] = ()  # For each zone, if they are known.

    @property
    def seconds(self) -> float:
        """One pass of the traces. Where they differ in length, it is the shortest that has no repeats."""
        return min(trace.seconds for trace in self.traces)

    @property
    def longest(self) -> float:
        """A job that has not finished by then is given up."""
        return min(MOST_DAYS * 86400, MOST_TICKS * min(trace.gap for trace in self.traces) if self.spot else math.inf)

    def step_time_of(self, workers: int) -> float:
        if self.micro_batches is None:
            return self.step_time / workers
        return self.step_time * math.ceil(self.micro_batches / workers) / self.micro_batches


@dataclass(frozen=True)
class Result:
    """All but `seconds` and the counts are summed over nodes."""

    seconds: float | None  # None if the job does not finish.
    steps: int
    trained: float  # What the steps in the model would take with no overhead.
    usable: float  # From when each node could first take a step, until it was taken or given up.
    spot_by_zone: tuple[float, ...]
    on_demand: float
    preemptions: int
    restores: int
    moves: int  # From one zone to another.

    @property
    def spot(self) -> float:
        return sum(self.spot_by_zone)

    @property
    def goodput(self) -> float | None:
        return self.trained / self.usable if self.usable else None

    @property
    def paid_share(self) -> float | None:
        return self.trained / paid if (paid := self.spot + self.on_demand) else None

    def cost(self, spot_prices: tuple[float, ...], on_demand_price: float | None) -> float | None:
        """Prices are for a node and an hour. None if one that is needed is not known."""
        if (self.spot and not spot_prices) or (self.on_demand and on_demand_price is None):
            return None
        spot = sum(seconds * price for seconds, price in zip(self.spot_by_zone, spot_prices, strict=False))
        return (spot + self.on_demand * (on_demand_price or 0)) / 3600
