"""The outer loop: steps, and what happens between them."""

from __future__ import annotations

import contextlib
import math
import weakref
import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from elastic_agent import waits
from elastic_agent.checkpoint.fingerprint import COMPARE_EVERY, fingerprint, odd_ones_out, repair_report
from elastic_agent.comm.process_group import Group, own_row
from elastic_agent.data import seeds
from elastic_agent.data.feed import check_marks
from elastic_agent.data.loader import Loader
from elastic_agent.parallel.buffers import Buffers
from elastic_agent.parallel.ddp import Replicas
from elastic_agent.parallel.pace import Pace
from elastic_agent.parallel.stopwatch import Stopwatch
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import metrics
from elastic_agent.recovery.state import Tracked
from elastic_agent.training.guards import Safeguards
from elastic_agent.training.guards.draws import drawn_from
from elastic_agent.training.guards.steps import device_model
from elastic_agent.training.session import Duties
from elastic_agent.training.step import UNFINISHED, Step, StepParts, has_finished, has_started, is_empty


@dataclass(frozen=True)
class Call:
    """A function of the user's, run after every `period` steps, or at the end if that is None."""

    period: int | None
    function: Callable[[], object]


class _Row(NamedTuple):
    """What one rank tells the others at a step boundary."""

    stop: float
    generation: float
    request: float
    halt: float
    fingerprint: float  # Taken after a regroup, before a checkpoint, and now and then. Otherwise 0.
    not_finite: float
    rates: float
    changes: float  # How many untracked values it has found changed.
    mark: float


class Loop:
    def __init__(
        self,
        plan: BatchPlan,
        device: torch.device,
        modules: list[torch.nn.Module],
        calls: list[Call],
        tracked: Tracked,
        loader: Loader,
        duties: Duties,
        shards: Replicas | None = None,
    ) -> None:
        self._feed, self._device, self._calls = loader.feed, device, calls
        self._tracked, self.duties = tracked, duties
        stopwatch = Stopwatch(device)
        replicas = shards or Replicas(modules, stopwatch.stop)
        pace = Pace(plan.most_micro_batches, stopwatch, duties.remark, adapts=not replicas.sharded)
        self._parts = StepParts(
            plan,
            duties.membership,
            loader,
            replicas,
            Buffers(modules),
            pace,
            tracked,
            self._seed,
            self._start,
            self._accepts,
            zlib.crc32(device_model(device).encode()) % 2**16,
        )
        tracked.check_covers(self._parts.replicas.parameters)
        self._step: Step | None = None
        self._voted_in: Callable[[], Group | None] = lambda: None
        self._metrics: dict[str, float | None] = {}
        self._guards: Safeguards | None = None
        self.stop_wanted = False
        self.begun = False
        self.over = False

    def run(self, guarded: bool) -> Generator[Step, None, None]:
        tracked, parts = self._tracked, self._parts
        guards = self._guards = self.duties.guard(self._feed) if guarded else None
        for scaler in tracked.of_type(torch.amp.GradScaler):
            # It sets itself up on first use, and a worker with no micro-batch must still step with it.
            scaler.scale(torch.zeros((), device=self._device))
        if not parts.replicas.sharded:  # A sharded model may be on the meta device until it begins.
            tracked.check_savable()  # Before any of it is sent to a peer.
            if self.duties.may_join_peers:
                parts.replicas.prepare_ahead()
        self.duties.begin(self._describe)
        self.begun = True
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release)
            if guards:
                cleanup.callback(guards.steps.close)
                guards.begin(reporting=parts.membership.rank == 0 or not parts.replicas.sharded, over=self._done())
            for optimizer in tracked.of_type(torch.optim.Optimizer):
                cleanup.enter_context(optimizer.register_step_pre_hook(self._before_optimizer_step))
            if tracked.next_call is not None and any(call.period for call in self._calls[tracked.next_call :][:1]):
                self._between_steps()  # The checkpoint was taken during one of these.
            first = tracked.step
            tracked.check_savable()
            while not self._done():
                yield from self._one_step()
                if tracked.step == first + 1:
                    tracked.check_savable()  # The first step makes much of the state.
                self._between_steps()
        stored = tracked.finished
        if not stored:
            self._run_calls(lambda period: period is None)
            tracked.finished = True
            if guards and self._calls:
                guards.require_finite(tracked.step - 1)
        self._report()
        self.duties.end(stored)
        parts.membership.publish()
        self._seed("end")

    def log(self, values: dict[str, float | None]) -> None:
        self._metrics |= values
        metrics.add(self._tracked.step + (self._step is not None), values)

    def check_left_cleanly(self) -> None:
        self._refuse_unfinished_step()
        if self._step and any(call.period is None for call in self._calls):
            raise UsageError("`break` skips the functions given to job.at_end(). Call job.stop() instead.")

    def _describe(self) -> m.Ready:
        with contextlib.ExitStack() as stack:
            used = stack.enter_context(self._guards.untracked.generators_kept()) if self._guards else []
            data = self._feed.digest()
        if used and not data and self._parts.loader.in_background:  # No look would see what those processes draw.
            raise drawn_from(used[0])
        if self._guards and data:  # Or else its samples, and so its losses, are other ones each time.
            self._guards.steps.compare_losses_on(self._device, self._parts.replicas.parameters)
        return m.Ready(plan=self._parts.plan, data=data, total_steps=self._feed.total)

    def _start(self) -> None:
        self._report()
        if self._guards:
            self._guards.draws.inner_loop_starts()

    def _accepts(self, loss: float, devices_alike: bool) -> bool:
        if self._guards and self._parts.plan.most_micro_batches > 1:
            self._guards.draws.inner_loop_ends()
        return self._guards is None or self._guards.steps.accepts(loss, devices_alike)

    def _done(self) -> bool:
        return self._tracked.stopped or self._feed.over(self._tracked.step)

    def _one_step(self) -> Generator[Step, None, None]:
        tracked = self._tracked
        tracked.finished, tracked.next_call = False, None
        step = self._step = Step(tracked.step, self._parts)
        self._seed(step.index, "before")
        if self._guards:
            self._guards.steps.begin()
        try:
            yield step
        except GeneratorExit:
            tracked.stopped = tracked.finished = True
            tracked.step += has_finished(step)
            self.duties.leave(m.Left(step=step.index, started=has_started(step)))
            raise
        if not has_finished(step):
            raise UsageError(UNFINISHED)
        self._step = None
        tracked.step += 1
        self._report()
        if self._guards:
            if not math.isfinite(step.loss):  # All ranks had this gradient, so none has a better model.
                self._guards.require_finite(step.index)
            self._guards.end_step(self._parts.membership.rank, step.loss)

    def _between_steps(self) -> None:
        self._run_calls(lambda period: period is not None and self._tracked.step % period == 0)
        self._vote()

    def _run_calls(self, due: Callable[[int | None], bool]) -> None:
        for number, call in list(enumerate(self._calls))[self._tracked.next_call :]:
            if due(call.period):
                self._tracked.next_call = number
                self._run_call(number, call)
        self._tracked.next_call = None

    @waits.declared("long work")
    def _run_call(self, number: int, call: Call) -> None:
        membership, stop_wanted = self._parts.membership, self.stop_wanted
        modes = [(part, part.training) for root in self._tracked.of_type(torch.nn.Module) for part in root.modules()]
        while True:
            before = self._tracked.remember()
            self.duties.before_call()
            membership.publish()
            self._seed(self._tracked.step, "call", number)
            # A stop that has not been voted on is in no rank's state, so a checkpoint now would lose it.
            with contextlib.nullcontext() if stop_wanted else self.duties.during_call(number, before):
                try:
                    call.function()
                except Exception as error:
                    if not membership.group.aborted:
                        raise
                    tally = membership.recover(error)
                else:
                    # Before the agreement, so that a call whose files are lost with a node runs again.
                    self.duties.store_outputs(insist=call.period is None)
                    tally = membership.agree("call", torch.zeros(1, dtype=torch.float64, device="cpu"))
            if tally is not None:
                break
            self._tracked.put_back(before)
            self.stop_wanted = stop_wanted
        for module, training in modes:
            module.training = training

    def _vote(self) -> None:
        """Agree on what happens at this boundary: a stop, a checkpoint, a new generation."""
        membership, guards, step = self._parts.membership, self._guards, self._tracked.step
        while True:
            group, order, generation = membership.group, self.duties.open_order(), membership.prepared()
            regrouped, self._voted_in = self._voted_in() is not group, weakref.ref(group)
            in_full = regrouped or self._done() or step % COMPARE_EVERY == 0
            checking = in_full or order is not None
            problem = guards.finite.problem() if guards and checking else None
            changes = guards.changes(state_leaves=bool(order or generation or self._done())) if guards else []
            mine = _Row(
                stop=self.stop_wanted,
                generation=generation,
                request=order.request if order else 0,
                halt=bool(order and order.halt),
                fingerprint=self._fingerprint(group, in_full, finite=not problem) if checking else 0,
                not_finite=bool(problem),
                rates=guards.steps.rates() if guards and checking else math.nan,
                changes=len(changes),
                mark=self._feed.mark(step),
            )
            if (tally := membership.agree("boundary", own_row(group, mine, len(mine)))) is None:
                continue
            rows = [_Row(*row) for row in tally.view(-1, len(mine)).tolist()]
            check_marks([row.mark for row in rows], step)
            self._tracked.stopped = any(row.stop for row in rows)
            if guards:
                self._check_finite(guards, rows, problem)
                guards.steps.compare([row.rates for row in rows], step - 1)
            if guards and (width := int(max(row.changes for row in rows))):
                while (tally := membership.agree("boundary", own_row(membership.group, changes, width))) is None:
                    pass
                guards.untracked.adopt(tally.view(-1, width).long().tolist())
            if odd := odd_ones_out([int(row.fingerprint) for row in rows]):
                self._repair(group.rank() in odd, len(odd), group.size())
                if membership.group is not group:  # Newcomers are in, and go on to a step. The driver asks again.
                    return
            if self._done():
                return
            if request := _unanimous([row.request for row in rows]):
                if membership.group is group:  # Or else a loss has voided the request, and the driver asks again.
                    self.duties.save(request)
                if all(row.halt for row in rows):
                    group.wait_until_aborted()
                    continue
            if generation := _unanimous([row.generation for row in rows]):
                membership.admit(generation)
            return

    def _check_finite(self, guards: Safeguards, rows: list[_Row], problem: str | None) -> None:
        """One finite replica is enough, since it repairs the others. Shards have no copies."""
        bad = [rank for rank, row in enumerate(rows) if row.not_finite]
        if len(bad) == len(rows) or (bad and self._parts.replicas.sharded):
            raise guards.not_finite(
                problem or f"the shards of rank {bad[0]} hold NaN or infinity", self._tracked.step - 1
            )

    def _fingerprint(self, group: Group, in_full: bool, finite: bool) -> int:
        if not (self.duties.compares_replicas and group.size() > 1):
            return 0
        # Frozen ones need not be tracked, and then could not be repaired.
        trained = [parameter for parameter in self._parts.replicas.parameters if parameter.requires_grad]
        # A save reads a third as much: a difference in an optimizer's state shows in the parameters after its step.
        return fingerprint(trained, self._tracked.of_type(torch.optim.Optimizer) if in_full else (), finite)

    def _repair(self, odd: bool, count: int, world_size: int) -> None:
        if odd:
            self.duties.remark(repair_report(self._tracked.step, count, world_size))
            self._parts.membership.forget_state()
        self._parts.membership.admit()

    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._refuse_unfinished_step()
        if self._step and is_empty(self._step):
            # Zeros would still apply momentum and decay. They stay until now because a GradScaler insists on some.
            optimizer.zero_grad()

    def _refuse_unfinished_step(self) -> None:
        if self._step and has_started(self._step) and not has_finished(self._step):
            raise UsageError(UNFINISHED)

    def _report(self) -> None:
        self.duties.report(m.Progress(step=self._tracked.step, started=self._step is not None, metrics=self._metrics))

    def _seed(self, *position: int | str) -> None:
        seeds.seed_all(seeds.derive(self._parts.plan.seed, *position), self._device)

    def _release(self) -> None:
        self.over = True
        self._parts.replicas.release()
        self._parts.loader.close()


def _unanimous(votes: list[float]) -> int:
    return int(votes[0]) if len(set(votes)) == 1 else 0
