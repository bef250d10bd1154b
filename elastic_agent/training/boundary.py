"""The step-boundary sync of `job.steps`: the ranks agree on a stop, a repair, a checkpoint or a new generation."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from elastic_agent.checkpoint.fingerprint import checksum, fingerprint
from elastic_agent.checkpoint.tree import local_part
from elastic_agent.comm.process_group import Group, own_row
from elastic_agent.data.feed import check_marks
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery import protocol
from elastic_agent.recovery.lent_snapshot import DeferredChecks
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
        self._defers = False  # The checks before this boundary's checkpoint run in the background.
        self._differed = False  # The replicas needed a repair when they were last compared, so they may again.
        self._reserved_for = 0  # The smallest world size for which staging memory has been prepared.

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
            reports = [BoundaryReport(*map(int, each[: len(report)])) for each in rows]
            boundary = protocol.decide_boundary(reports, session.group_size)
            tracked.stopped = boundary.stop
            self._differed = bool(boundary.repair) if all(each.fingerprint for each in reports) else self._differed
            self._compare(found := [_Checks(*each[len(report) :]) for each in rows], problem, changes)
            self._best.settle(tracked, [each.score for each in found])
            if not isinstance(session, Session):
                return
            if tracked.owes_checkpoint and not owed:
                continue  # The ranks have not checked the state as they do before a checkpoint.
            if owed and not boundary.halt:  # A second checkpoint of this step would have the same name.
                boundary = dataclasses.replace(boundary, request=0)
            deferred = self._deferred_checks(group) if boundary.request and self._defers else None
            if session.carry_out(boundary, group, self._over(), self._saved, deferred):
                self.save_if_owed()
                return self._reserve_staging(session)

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
        # If no work was redone or loaded, the new group can differ only by its first step, which the parameters show.
        smooth = regrouped and parts.session.began_smoothly(group)
        in_full = (regrouped and not smooth) or over or step % protocol.COMPARE_EVERY == 0
        saving = bool(report.request) or parts.tracked.owes_checkpoint
        self._defers = not self._differed and parts.session.checkpointer.may_defer(report.request)
        checking = in_full or parts.tracked.owes_checkpoint or (saving and not self._defers)
        problem = guards.finite.problem() if guards and checking else None
        changes = guards.changes(state_leaves=saving or bool(report.generation) or over) if guards else []
        if self._has_copies(group) and (checking or smooth or self._near_idle_ranks(parts.session, over)):
            report = report._replace(fingerprint=self._fingerprint(in_full, finite=not problem))
        rates = guards.steps.rates() if guards and (checking or smooth) else math.nan
        return report, _Checks(checks.mark, bool(problem), rates, len(changes)), problem, changes

    def _near_idle_ranks(self, session: Session, over: bool) -> bool:
        """A rank with no micro-batch misses what forward passes write, so after that step it has no vote in a repair.

        The replicas are therefore compared before the step too, while a drifted one can still be outvoted.
        """
        if session.someone_idle or over or self._parts.replicas.sharded:
            return session.someone_idle
        return len(self._parts.loader.feed.outline(self._parts.tracked.step).micro_batches) < session.group.size()

    def _has_copies(self, group: Group) -> bool:
        parts = self._parts
        return group.size() > (parts.session.group_size or (group.size() if parts.replicas.sharded else 1))

    def _fingerprint(self, in_full: bool, finite: bool) -> int:
        # Leaving the optimizers out reads a third as much. A difference there shows in the parameters a step later.
        optimizers = self._parts.tracked.of_type(torch.optim.Optimizer) if in_full else ()
        return fingerprint(self._trained(), optimizers, finite, reduce=checksum)

    def _trained(self) -> list[torch.nn.Parameter]:
        # Frozen parameters need not be tracked, and then could not be repaired.
        return [parameter for parameter in self._parts.replicas.parameters if parameter.requires_grad]

    def _deferred_checks(self, group: Group) -> DeferredChecks:
        compared = [*map(local_part, self._trained())] if self._has_copies(group) else []
        problem_in = self._guards.finite.problem_in if self._guards else lambda name, values: None
        return DeferredChecks(compared, problem_in)

    def _reserve_staging(self, session: Session) -> None:
        """Runs after the first step, which creates the optimizers' state, and whenever a rank's share has grown."""
        tracked, size = self._parts.tracked, session.group.size()
        if 0 < self._reserved_for <= size or self._over():
            return
        self._reserved_for = size
        optimizers = tracked.of_type(torch.optim.Optimizer)
        states = [each for optimizer in optimizers for each in getattr(optimizer, "state", {}).values()]
        tensors = [each for state in states if isinstance(state, dict) for each in state.values()]
        first = tracked.step == 1  # Frozen weights are stored only by a job's first checkpoint.
        for module in tracked.of_type(torch.nn.Module):
            tensors += [each for each in (*module.parameters(), *module.buffers()) if first or each.requires_grad]
        total = sum(each.numel() * each.element_size() for each in tensors if isinstance(each, torch.Tensor))
        session.checkpointer.reserve(total // size, self._parts.device)

    def _compare(self, rows: Sequence[_Checks], problem: str | None, changes: list[int]) -> None:
        session, guards, step = self._parts.session, self._guards, self._parts.tracked.step
        check_marks([row.mark for row in rows], step)
        if not (guards and isinstance(session, Session)):
            return
        not_finite = [bool(row.not_finite) for row in rows]
        if protocol.is_beyond_repair(not_finite, session.kind, session.group_size):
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
