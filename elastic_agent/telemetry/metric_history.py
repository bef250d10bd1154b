"""Decides which of the logged numbers belong to the model that the job ends with."""

from __future__ import annotations

from dataclasses import dataclass, field

from elastic_agent.control.state import Agent, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.history import Point, Rewind, has_room

_LAST_STEP = 2**63 - 2


@dataclass
class MetricHistory:
    """Of the ranks that log a metric for a step, the first counts. After a rollback, the step counts anew."""

    resumed: bool = False  # An earlier run took steps.
    last: dict[str, int] = field(default_factory=dict)  # The newest step of each metric.
    generation: int = 0  # The last generation that began from storage.
    launches: int = 0  # The last launch of a worker group that has logged anything.
    unplaced: bool = False  # The workers have started from a step that only they know.
    overflowed: bool = False
    early: list[m.Row] = field(default_factory=list)  # Newcomers' rows, held until their peers' earlier ones come.

    def note_entry(self, state: State, entered: m.Entered, time: float) -> list[Point | Rewind]:
        if entered.source not in ("checkpoint", "set-up") or entered.generation <= self.generation:
            return []
        self.generation = entered.generation
        # Horovod's steps are commits, which need not be what the script counts.
        return self._rewind(entered.step if state.reference and state.reference.plan else None, time)

    def note_logged(self, state: State, agent: Agent, logged: m.Logged, time: float) -> list[Point | Rewind]:
        if agent.phase is Phase.KILLING and agent.worker.entered < self.generation:
            return []
        if agent.worker.early_logs is not None:
            self.early += logged.rows
            return []
        kept: list[Point | Rewind] = []
        if agent.worker.group_launch > self.launches:
            self.launches = agent.worker.group_launch
            kept += self._rewind(state.checkpoints.step, time)
        rows = logged.rows
        if self.early and all(member.worker.early_logs is None for member in state.mode.members):
            rows, self.early = (*self.early, *rows), []
        for row in rows:
            if values := {name: value for name, value in row.values.items() if self._is_news(name, row.step)}:
                if self.unplaced:
                    self.unplaced = False
                    kept.append(Rewind(time, row.step - 1, certain=False))
                kept.append(Point(time, row.step, values))
        return kept

    def _rewind(self, step: int | None, time: float) -> list[Point | Rewind]:
        self.last = {name: min(last, step or 0) for name, last in self.last.items()}
        self.unplaced = step is None
        self.early = [row for row in self.early if step is not None and row.step <= step]
        return [] if step is None else [Rewind(time, step, certain=True)]

    def _is_news(self, name: str, step: int) -> bool:
        # What a script logs for step 0 at each start must not pass for a return to step 0.
        if not self.last.get(name, 0 if self.resumed else -1) < step <= _LAST_STEP:
            return False
        if name not in self.last and not has_room(self.last, name):
            self.overflowed = True
            return False
        self.last[name] = step
        return True
