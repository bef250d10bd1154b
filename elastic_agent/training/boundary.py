"""The step-boundary sync of `job.steps`: the ranks agree on a stop, a repair, a checkpoint or a new generation."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from elastic_agent.checkpoint.fingerprint import fingerprint
from elastic_agent.comm.process_group import Group, own_row
from elastic_agent.data.feed import check_marks
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery import protocol
from elastic_agent.recovery.protocol import BoundaryReport
from elastic_agent.recovery.session import Session
from elastic_agent.training.best import BestWatch
from elastic_agent.training.guards import Safeguards
from elastic_agent.training.step import StepParts


class _Checks(NamedTuple):
    """What a rank's safeguards have found. It travels in the same all-reduce as the rank's `BoundaryReport`."""

    mark: float  # Identifies the next step's samples.
    not_finite: float = False
    rates: float = math.nan
    changes: float = 0  # How many untracked values have changed.
    score: float = math.nan  # What it has logged for `job.keep_best`.


class BoundarySync:
    def __init__(self, parts: StepParts, guards: Safeguards | None, over: Callable[[], bool], best: BestWatch) -> None:
        self._parts, self._guards, self._over, self._best = parts, guards, over, best
        self._last_group: Callable[[], Group | None] = lambda: None

    def run(self, stop_wanted: bool) -> None:
        session, tracked = self._parts.session, self._parts.tracked
        if isinstance(session, Session) and session.checkpointer.is_milestone(tracked.step):
            tracked.owes_checkpoint = True
        while True:
            group, owed = session.group, tracked.owes_checkpoint
            report, checks, problem, changes = self._inspect(group)
            row = [*report._replace(stop=stop_wanted), *checks._replace(score=self._best.pending)]
            if (table := session.agree("boundary", own_row(group, row, len(row)))) is None:
                continue
            rows = table.view(-1, len(row)).tolist()
            boundary = protocol.decide_boundary([BoundaryReport(*map(int, each[: len(report)])) for each in rows])
            tracked.stopped = boundary.stop
            self._compare(found := [_Checks(*each[len(report) :]) for each in rows], problem, changes)
            self._best.settle(tracked, [each.score for each in found])
            if not isinstance(session, Session):
                return
            if tracked.owes_checkpoint and not owed:
                continue  # The ranks have not checked the state as they do before a checkpoint.
            if owed and not boundary.halt:  # A second checkpoint of this step would have the same name.
                boundary = dataclasses.replace(boundary, request=0)
            if session.carry_out(boundary, group, self._over(), self._saved):
                return self.save_if_owed()

    def save_if_owed(self) -> None:
        """Collective. Saves a best step or a multiple of --keep-every. A newcomer takes part before its first step."""
        session, tracked = self._parts.session, self._parts.tracked
        if tracked.owes_checkpoint and isinstance(session, Session):
            tracked.owes_checkpoint = False
            self._saved(session.save_and_wait())

    def _inspect(self, group: Group) -> tuple[BoundaryReport, _Checks, str | None, list[int]]:
        """Returns this rank's report and checks, what in its model is not finite, and its untracked changes."""
        parts, guards, step = self._parts, self._guards, self._parts.tracked.step
        checks = _Checks(parts.loader.feed.mark(step))
        if not isinstance(parts.session, Session):
            return BoundaryReport(), checks, None, []
        report, over = parts.session.boundary_report(), self._over()
        regrouped, self._last_group = self._last_group() is not group, weakref.ref(group)
        in_full = regrouped or over or step % protocol.COMPARE_EVERY == 0
        saving = bool(report.request) or parts.tracked.owes_checkpoint
        checking = in_full or saving
        problem = guards.finite.problem() if guards and checking else None
        changes = guards.changes(state_leaves=saving or bool(report.generation) or over) if guards else []
        if checking and group.size() > 1 and not parts.replicas.sharded:
            report = report._replace(fingerprint=self._fingerprint(in_full, finite=not problem))
        rates = guards.steps.rates() if guards and checking else math.nan
        return report, _Checks(checks.mark, bool(problem), rates, len(changes)), problem, changes

    def _fingerprint(self, in_full: bool, finite: bool) -> int:
        # Frozen parameters need not be tracked, and then could not be repaired.
        trained = [parameter for parameter in self._parts.replicas.parameters if parameter.requires_grad]
        # Leaving the optimizers out reads a third as much. A difference there shows in the parameters a step later.
        return fingerprint(trained, self._parts.tracked.of_type(torch.optim.Optimizer) if in_full else (), finite)

    def _compare(self, rows: Sequence[_Checks], problem: str | None, changes: list[int]) -> None:
        session, guards, step = self._parts.session, self._guards, self._parts.tracked.step
        check_marks([row.mark for row in rows], step)
        if not (guards and isinstance(session, Session)):
            return
        not_finite = [bool(row.not_finite) for row in rows]
        if protocol.is_beyond_repair(not_finite, session.kind):
            cause = problem or f"the shards of rank {not_finite.index(True)} hold NaN or infinity"
            raise guards.not_finite(cause, step - 1)
        guards.steps.compare([row.rates for row in rows], step - 1)
        if width := int(max(row.changes for row in rows)):  # A second all-reduce names the changed values.
            while (table := session.agree("boundary", own_row(session.group, changes, width))) is None:
                pass
            guards.untracked.adopt(table.view(-1, width).long().tolist())

    def _saved(self, checkpoint: CheckpointId) -> None:
        if self._guards:
            self._guards.steps.record_next(checkpoint)
