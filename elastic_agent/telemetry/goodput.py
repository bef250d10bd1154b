"""Tracks where a run's time goes and how fast it trains, by looking at the driver's state at each tick."""

from __future__ import annotations

from dataclasses import dataclass

from elastic_agent.control import idleness
from elastic_agent.control.state import State
from elastic_agent.protocol.status import TimeSpent
from elastic_agent.telemetry import status

# The pace is averaged over about this many seconds, or this many steps if they take longer.
_RECENT_SECONDS, _RECENT_STEPS = 30.0, 10


@dataclass
class GoodputTracker:
    furthest: int = 0  # Steps up to this one have been taken before, perhaps by an earlier run.
    training: float = 0.0
    redone: float = 0.0
    stalled: float = 0.0
    waiting: float = 0.0
    starting: float = 0.0
    # Time in a formed group since the last step. The next step shows whether it was work or a stall.
    _open: float = 0.0
    _disturbed: bool = True
    _stuck: bool = False
    _seen_at: float | None = None
    _step: int = 0
    _generation: int = 0
    _last_veteran: int = 0  # Agents with higher numbers have come since the job last trained.
    _recent: tuple[float, float] = (0.0, 0.0)  # Seconds and steps.
    _recent_size: int = 0

    @property
    def step_time(self) -> float | None:
        seconds, steps = self._recent
        return seconds / steps if seconds else None

    @property
    def spent(self) -> TimeSpent:
        return TimeSpent(
            training=self.training + self._open,
            redone=self.redone,
            stalled=self.stalled,
            waiting=self.waiting,
            starting=self.starting,
        )

    def observe(self, state: State, now: float) -> None:
        passed, self._seen_at = 0.0 if self._seen_at is None else now - self._seen_at, now
        generation, formed = state.mode.generation, status.is_formed(state)
        self._disturbed |= generation != self._generation or not formed or self._stuck
        self._generation = generation
        if formed:
            self._open += passed
            self._last_veteran = state.last_agent
            # When a standstill is first seen, the time that it took to notice counts as stalled too.
            stuck, before = idleness.stuck_for(state, now) or 0.0, self._stuck
            lost, self._stuck = min(self._open, passed if stuck and before else stuck), bool(stuck)
            self.stalled, self._open = self.stalled + lost, self._open - lost
        elif not state.outcome:
            self._note_standstill(state, passed)
        if state.step > self._step and self._open:
            self._settle(state)
        elif state.step < self._step:
            self.stalled, self._open = self.stalled + self._open, 0.0
        self._step = state.step

    def _note_standstill(self, state: State, seconds: float) -> None:
        agents = status.present(state)
        if state.surveyed and len(agents) < state.fewest_workers:
            self.waiting += seconds
        elif any(agent.id <= self._last_veteran for agent in agents):
            self.stalled += seconds
        else:
            self.starting += seconds

    def _settle(self, state: State) -> None:
        steps, work = state.step - self._step, self._open
        if not self._disturbed:
            self._note_pace(work, steps, state.announced_size)
        elif self.step_time:
            work = min(work, steps * self.step_time)
        again = work * max(0, min(state.step, self.furthest) - self._step) / steps
        self.redone += again
        self.training += work - again
        self.stalled += self._open - work
        self._open, self._disturbed, self.furthest = 0.0, False, max(self.furthest, state.step)

    def _note_pace(self, seconds: float, steps: int, size: int) -> None:
        before, taken = self._recent if size == self._recent_size else (0.0, 0.0)
        weight = min(1.0, max(_RECENT_SECONDS / before, _RECENT_STEPS / taken)) if before else 0.0
        self._recent, self._recent_size = (before * weight + seconds, taken * weight + steps), size
