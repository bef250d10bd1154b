"""A model of a job's workers together: they train at a steady rate, and obey the driver at step boundaries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId, Layout, Shard
from elastic_agent.simulator.clock import Clock
from elastic_agent.simulator.scenario import Scenario

_LAYOUT, _SHARD = Layout(tree="{}", tensors=()), Shard(file="", size=0, sha256="", pieces=())
# The driver's estimate of a step's time has settled after so many reports. After them, only the newest is sent.
_SETTLING_STEPS = 32
_ROUNDING = 1e-6  # Of a step.


class SimulatedTraining:
    def __init__(self, scenario: Scenario, clock: Clock, say: Callable[[int, m.Message], None]) -> None:
        self._scenario, self._delays, self._clock, self._say = scenario, scenario.delays, clock, say
        self.saved_step: int | None = None
        self.restores = 0
        self.stopped_at = 0.0
        self.finished = False  # This includes the last checkpoint.
        self._group: list[int] = []  # In rank order.
        self._holders: set[int] = set()
        self._generation = 0
        # The steps done, with a fraction of the next, and the time from which training goes on (infinity if never).
        self._position, self._since = 0.0, math.inf
        self._step_time = scenario.step_time
        self._reported = self._settled_from = 0
        self._planned: tuple[int, list[int]] | None = None
        self._order: m.Save | None = None
        self._served, self._uploading = 0, False
        self._stops = 0  # Each stop cancels the actions that were scheduled before it.

    @property
    def running(self) -> bool:
        return self._since < math.inf

    @property
    def steps(self) -> int:
        """The steps that the model would have if the job ended now."""
        return int(self._position_at(self._clock.now) + _ROUNDING) if self._holders else self.saved_step or 0

    def reports(self, until: float) -> Iterator[tuple[float, int, m.Progress]]:
        """The time, sender and report of the steps that have ended since the last call."""
        newest = int(self._position_at(until) + _ROUNDING) if self.running else self._reported
        while self._reported < newest:
            step = self._reported = self._reported + 1 if self._reported < self._settled_from else newest
            yield min(until, self._time_of(step)), self._group[0], m.Progress(step=step)

    def regroup(self, number: int, workers: list[int], planned: bool) -> None:
        if planned:
            self._planned = number, workers
            return self._expect_boundary()
        self.suspend()
        self._group = workers
        restoring = self._holders.isdisjoint(workers) and self.saved_step is not None
        self._move(number, workers, self._delays.restore if restoring else self._delays.stall)

    def suspend(self) -> None:
        self._stop()
        self._planned = self._order = None

    def order_save(self, order: m.Save) -> None:
        if order.request > self._served:
            self._order = order
            self._expect_boundary()

    def lose(self, worker: int) -> None:
        if worker in self._group:
            self._stop()
        self._holders.discard(worker)

    def _position_at(self, time: float) -> float:
        return self._position + max(0.0, time - self._since) / self._step_time

    def _time_of(self, step: int) -> float:
        return self._since + (step - self._position) * self._step_time

    def _stop(self) -> None:
        """A part of a step is kept, since a measured stall already counts what is done again."""
        if self.running:
            self._position, self._since = self._position_at(self._clock.now), math.inf
            self.stopped_at = self._clock.now
        self._stops += 1

    def _unless_stopped(self, time: float, action: Callable[[], None]) -> None:
        def act() -> None:
            if self._stops == stops:
                action()

        stops = self._stops
        self._clock.at(time, act)

    def _move(self, number: int, workers: list[int], seconds: float) -> None:
        for worker in workers:
            self._say(worker, m.Arrived(generation=number))
        self._unless_stopped(self._clock.now + seconds, partial(self._enter, number, workers))

    def _enter(self, number: int, workers: list[int]) -> None:
        kept = not self._holders.isdisjoint(workers)
        if not kept:
            self._position = self.saved_step or 0
            self.restores += self.saved_step is not None
        self._generation, self._group, self._holders = number, workers, set(workers)
        self._step_time = self._scenario.step_time_of(len(workers))
        self._reported = step = int(self._position + _ROUNDING)
        self._settled_from = step + _SETTLING_STEPS
        entered = m.Entered(generation=number, step=step, source="kept")
        if not kept:
            source = "set-up" if self.saved_step is None else "checkpoint"
            self._say(workers[0], entered.model_copy(update={"source": source}))
        for worker in workers[not kept :]:
            self._say(worker, entered)
        self._train()

    def _train(self) -> None:
        self._since = self._clock.now
        if self._scenario.steps is not None:
            self._unless_stopped(max(self._since, self._time_of(self._scenario.steps)), self._end)
        self._expect_boundary()

    def _end(self) -> None:
        self._stop()
        self._unless_stopped(self._clock.now + self._delays.pause + self._delays.save, self._finish)

    def _finish(self) -> None:
        self.finished = True

    def _expect_boundary(self) -> None:
        if self.running and (self._planned or (self._order and not self._uploading)):
            step = int(self._position_at(self._clock.now) + _ROUNDING) + 1
            self._unless_stopped(self._time_of(step), partial(self._reach_boundary, step))

    def _reach_boundary(self, step: int) -> None:
        if step == self._scenario.steps:
            return
        self._stop()
        self._position, pause = step, 0.0
        if (order := self._order) and not self._uploading:
            self._order, self._served, self._uploading, pause = None, order.request, True, self._delays.pause
            checkpoint = CheckpointId(run=1, generation=self._generation, step=step)
            self._clock.after(pause + self._delays.save, partial(self._upload, checkpoint, order.request, self._group))
            if order.halt:
                return
        if planned := self._planned:
            self._planned = None
            self._move(*planned, pause + self._delays.resize)
        else:
            self._unless_stopped(self._clock.now + pause, self._train)

    def _upload(self, checkpoint: CheckpointId, request: int, group: list[int]) -> None:
        self._uploading = False
        for rank, worker in enumerate(group):
            saved = m.ShardSaved(
                checkpoint=checkpoint,
                request=request,
                rank=rank,
                world_size=len(group),
                shard=_SHARD,
                layout_digest=0,
                layout=_LAYOUT,
                pause=self._delays.pause,
            )
            self._say(worker, saved)
        self._expect_boundary()
