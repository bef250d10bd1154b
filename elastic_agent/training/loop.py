"""The outer loop of `job.steps`: it yields each step, and between steps runs the calls and the boundary sync."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import zlib
from collections.abc import Callable, Generator, Iterator

import torch

from elastic_agent.checkpoint.lending import Lender
from elastic_agent.checkpoint.shards import Snapshot
from elastic_agent.comm.process_group import Group
from elastic_agent.data import seeds
from elastic_agent.data.loader import Loader
from elastic_agent.parallel import ddp, determinism
from elastic_agent.parallel.balancer import LoadBalancer
from elastic_agent.parallel.bitwise import BitwiseBuffers
from elastic_agent.parallel.buffers import Buffers
from elastic_agent.parallel.stopwatch import Stopwatch
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost, StateOfOtherLoop, UsageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery import gpu_check, metrics
from elastic_agent.recovery.protocol import Overlap
from elastic_agent.recovery.session import Session
from elastic_agent.recovery.standalone import Standalone
from elastic_agent.recovery.state import Tracked
from elastic_agent.training import succession
from elastic_agent.training.best import BestWatch
from elastic_agent.training.boundary import BoundarySync
from elastic_agent.training.calls import Call, Calls, Period
from elastic_agent.training.guards import Safeguards
from elastic_agent.training.guards.draws import drawn_from
from elastic_agent.training.guards.steps import device_model
from elastic_agent.training.overlap import OverlapWatch
from elastic_agent.training.step import UNFINISHED, Step, StepParts, before_update, has_finished, has_started
from elastic_agent.training.succession import Handover
from elastic_agent.training.variables import ScriptVariables


class Loop:
    def __init__(
        self,
        device: torch.device,
        modules: list[torch.nn.Module],
        calls: list[Call],
        best: BestWatch,
        tracked: Tracked,
        loader: Loader,
        session: Session | Standalone,
        replicas: ddp.Replicas | None,
        earlier: Handover,
    ) -> None:
        self._feed, self._device, self._tracked, self.session = loader.feed, device, tracked, session
        plan, stopwatch = loader.feed.plan, Stopwatch(device)
        replicas = replicas or ddp.Replicas(modules, stopwatch.stop)
        self._parts = StepParts(
            plan,
            session,
            loader,
            replicas,
            (BitwiseBuffers if replicas.bitwise else Buffers)(modules),
            LoadBalancer(plan.most_micro_batches, stopwatch, session.warn, adapts=not replicas.sharded),
            tracked,
            self._seed,
            self._start,
            self._end_pass,
            self._accepts,
            zlib.crc32(device_model(device).encode()) % 2**16,
            device,
        )
        self._lender = session.checkpointer.lender if isinstance(session, Session) else Lender()
        self._earlier_session, tracked.best = earlier.session, earlier.best
        self._retired = set(earlier.replicated) - set(replicas.parameters)
        with succession.frozen(self._retired):
            tracked.check_covers(replicas.parameters)
        self._leftovers, self._epochs_drawn = earlier.leftovers, earlier.epochs_drawn
        self.calls = Calls(calls, self._parts, best)
        self._step: Step | None = None
        self._overlap = OverlapWatch()
        self._metrics: dict[str, float | None] = {}
        self._guards: Safeguards | None = None
        # The state with which the script left the loop early, and what in it is not finite.
        self._left_with: tuple[Snapshot, str | None] | None = None
        self.begun = False
        self.over = False
        self.passed_over = False  # The job had left this loop behind before this process came to it.

    def run(self, guarded: bool) -> Generator[Step, None, None]:
        session, number = self.session, self._parts.plan.loop
        try:
            if guarded and isinstance(session, Session):  # Only a job that can lose a worker needs safeguards.
                self._guards = self.calls.guards = self._make_guards(session)
            if isinstance(session, Session) and number < len(session.client.loop_ends):
                self._pass_over(session, session.client.loop_ends[number])
            else:
                yield from self._train()
        finally:
            self.over = True
            self._leftovers = self._guards.leftovers() if self._guards else {}
            self._seed("end")

    def hand_over(self) -> Handover:
        """Ends the loop for good, since the script has come to another one."""
        if not self.passed_over:
            self.script_succeeded()
        replicated = [*self._retired, *self._parts.replicas.parameters]
        for parameter in replicated:  # A process that passed over the loop has no gradients either.
            parameter.grad = None
        self.calls.best.pending, tracked = math.nan, self._tracked
        session = None if self.passed_over else self.session
        loops, drawn = self._parts.plan.loop + 1, self._epochs_drawn | self._feed.epochs_drawn(tracked.step)
        return Handover(loops, tracked.step, session, tracked.best, replicated, self._leftovers, drawn)

    @contextlib.contextmanager
    def peers(self) -> Iterator[Session | Group]:
        """Gives whom an evaluation is shared with. Only in a step does it have to recover from a loss by itself."""
        if self._step and not self.over:
            if has_started(self._step) and not has_finished(self._step):
                raise UsageError("Call job.evaluate() outside the inner loop. In it, use step.average() for metrics.")
            if isinstance(self.session, Session):
                with self._parts.replicas.during("pass"):
                    yield self.session
                return
        yield self.session.group

    def _train(self) -> Generator[Step, None, None]:
        tracked, parts, session, guards = self._tracked, self._parts, self.session, self._guards
        self._boundary = BoundarySync(parts, guards, self._done, self.calls.best)
        self._join()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release)
            cleanup.enter_context(self._lender.serving(self._buffers))
            if guards:
                cleanup.callback(guards.steps.close)
                guards.begin(reporting=session.rank == 0 or not parts.replicas.sharded, over=self._done())
            for optimizer in tracked.of_type(torch.optim.Optimizer):
                cleanup.enter_context(optimizer.register_step_pre_hook(self._before_optimizer_step))
            if tracked.next_call is not None and any(call.period for call in self.calls.all[tracked.next_call :][:1]):
                self._between_steps()  # The checkpoint was taken during an `every` call.
            self._boundary.save_if_owed()
            first = tracked.step
            tracked.check_savable()
            while not self._done():
                if not self._skips_step():
                    yield from self._one_step()
                if tracked.step == first + 1:
                    tracked.check_savable()  # The first step creates much of the state.
                self._between_steps()
        self._end()

    def log(self, values: dict[str, float | None]) -> None:
        if self.passed_over:
            return
        self._metrics |= values
        self.calls.best.note(values)
        metrics.add(self._tracked.step + (self._step is not None), values)

    def script_succeeded(self) -> None:
        """If the script left the loop with `break`, stores the final checkpoint now that the rest has gone well."""
        if self.passed_over:
            raise UsageError(
                f"The job has gone past loop {self._parts.plan.loop + 1} of its script, but this script has no later "
                "job.steps() loop. Put that loop back, or begin from a checkpoint of an earlier loop."
            )
        self._refuse_unfinished_step()
        if self._step and any(call.period is None for call in self.calls.all):
            raise UsageError("`break` skips the functions given to job.at_end(). Call job.stop() instead.")
        if self._left_with and isinstance(self.session, Session):
            (snapshot, problem), self._left_with = self._left_with, None
            if self._guards and problem:
                raise self._guards.not_finite(problem, self._tracked.step - 1)
            if not self.session.finish(self._tracked.step, snapshot):
                raise PeerLost("A worker was lost after the loop.")

    def _make_guards(self, session: Session) -> Safeguards:
        tracked, feed = self._tracked, self._feed
        # A set-up can learn the world size only from the environment.
        world_size = int(os.environ.get("WORLD_SIZE", 1)) if ScriptVariables.running().mentions("WORLD_SIZE") else None
        length = {"the number of steps": feed.total}
        client, checkpointer = session.client, session.checkpointer
        guards = Safeguards(tracked, client, checkpointer, world_size, length, feed.dataset, leftovers=self._leftovers)
        guards.untracked.late_state.batch_sizes |= {feed.plan.micro_batch, feed.plan.global_batch}

        def on_restore(checkpoint: CheckpointId | None) -> None:
            if checkpoint:
                over = tracked.finished and self._done()
                guards.restored(over and not succession.is_continued(session, checkpoint))
            if not checkpoint or checkpoint.run != session.client.setup.run.number:
                with guards.untracked.generators_kept():
                    feed.compare_samples()

        session.on_restore = on_restore
        return guards

    def _join(self) -> None:
        """Does all slow preparation first, since the other ranks wait while this one is admitted."""
        replicas = self._parts.replicas
        for scaler in self._tracked.of_type(torch.amp.GradScaler):
            # A scaler sets itself up on first use, and a worker with no micro-batch must still step with it.
            scaler.scale(torch.zeros((), device=self._device))
        if not replicas.sharded:  # A sharded model may be on the meta device until it is admitted.
            self._tracked.check_savable()
        if isinstance(self.session, Session):
            gpu_check.prove(self._device, self.session.client.setup, self.session.client.send)
            if not replicas.sharded:
                replicas.prepare_ahead()
            self.session.checkpointer.loop_ends = functools.partial(getattr, self.session.client, "loop_ends")
        if self._earlier_session:
            self._follow(self._earlier_session)
            self._earlier_session = None  # It holds the earlier loop's optimizer, and a copy of its state.
        elif isinstance(self.session, Session):
            ready, tracked = self._describe(), self._tracked
            if not replicas.sharded:
                self.session.prepare([*tracked.of_type(torch.nn.Module)], [*tracked.of_type(torch.optim.Optimizer)])
            self.session.client.send(ready)
            try:
                self.session.admit()
            except StateOfOtherLoop:
                succession.restart_in_other_loop(self.session)
        else:
            self.session.admit()
        self.begun = True

    def _follow(self, earlier: Session | Standalone) -> None:
        """Goes on with the workers that ran the loop before."""
        session, ready = self.session, self._describe() if isinstance(self.session, Session) else None
        if self._guards and earlier.rank == 0:
            with self._guards.untracked.generators_kept():
                self._feed.compare_samples()
        succession.start_alike(earlier.group, self._tracked)
        if isinstance(session, Standalone):
            return session.use(earlier.group)
        assert ready and isinstance(earlier, Session)
        session.follow(earlier, ready)
        if earlier.rank == 0:
            succession.mark_continued(session)
        session.admit()

    def _pass_over(self, session: Session, end: CheckpointId) -> None:
        tracked = self._tracked
        with contextlib.closing(self._parts.loader):
            self.session = succession.pass_over(session, tracked, end)
            if tracked.finished and not self._done():
                raise UsageError(
                    f"Loop {self._parts.plan.loop + 1} ended at step {tracked.step}, and the job has gone on to the "
                    f"next, so it cannot be made longer. Undo the change, or go back with --step {tracked.step}."
                )
        if self._guards:
            self._guards.check_counters()
        self.begun = self.passed_over = True

    def _describe(self) -> m.Ready:
        parts = self._parts
        with contextlib.ExitStack() as stack:
            used = stack.enter_context(self._guards.untracked.generators_kept()) if self._guards else []
            data = self._feed.digest()
        if used and not data and parts.loader.in_background:  # We could not see what the loader's processes draw.
            raise drawn_from(used[0])
        if self._guards and data:  # Data with no digest gives other samples each time, and so other losses.
            self._guards.steps.compare_losses_on(self._device, parts.replicas.parameters)
        return m.Ready(
            plan=parts.plan,
            data=data,
            total_steps=self._feed.total,
            sharded=parts.replicas.sharded,
            untracked=None if parts.replicas.sharded else self._tracked.digest_uncovered(parts.replicas.parameters),
            group_size=parts.replicas.group_size,
            bitwise=determinism.describe(self._device) if parts.replicas.bitwise else None,
        )

    def _skips_step(self) -> bool:
        """Passes over a step that --skip-data names, as `continue` would at the top of the script's loop."""
        tracked = self._tracked
        ranges = [each for each in (tracked.run.skipped if tracked.run else ()) if tracked.step in range(*each)]
        if not ranges:
            return False
        if self.session.rank == 0 and tracked.step == ranges[0][0]:
            self.session.warn(f"Skipping from step {tracked.step} to step {ranges[0][1]} (--skip-data).")
        self._feed.forget_before(tracked.step)
        tracked.step, tracked.finished, tracked.next_call = tracked.step + 1, False, None
        self._report()
        if self._guards:  # The next step that runs is not the one that follows the checkpoint.
            self._guards.steps.expected = None
            self._guards.steps.record_next(None)
        return True

    def _one_step(self) -> Generator[Step, None, None]:
        tracked = self._tracked
        tracked.finished, tracked.next_call = False, None
        step = self._step = Step(tracked.step, self._parts)
        self._seed(step.index, "before")
        self._overlap.step_begins()
        if self._guards:
            self._guards.steps.begin()
        try:
            with self._parts.replicas.during("step"):
                yield step
        except GeneratorExit:
            self._leave(step)
            raise
        if not has_finished(step):
            raise UsageError(UNFINISHED)
        self._limit_overlap(self._overlap.step_ends)
        self._step = None
        tracked.step += 1
        self._report()
        if self._guards:
            if not math.isfinite(step.loss):  # All ranks had this gradient, so none has a better model.
                self._guards.require_finite(step.index)
            self._guards.end_step(self.session.rank)

    def _between_steps(self) -> None:
        self._lender.recall()
        self.calls.run(self._is_due)
        self._boundary.run(self.calls.stop_wanted)
        self._warn_of_no_best(over=False)

    def _warn_of_no_best(self, over: bool) -> None:
        if self.session.rank == 0 and (text := self.calls.best.warning(self._tracked, self._metrics, over)):
            self.session.warn(text) if isinstance(self.session, Session) else print(text, file=sys.stderr)

    def _is_due(self, period: Period) -> bool:
        if period == "epoch":
            return self._feed.begins_epoch(self._tracked.step)
        return period is not None and self._tracked.step % period == 0

    def _leave(self, step: Step) -> None:
        """The script has left the loop, by `break` or by an exception."""
        tracked, session = self._tracked, self.session
        self._lender.recall()
        tracked.step += has_finished(step)
        self.calls.best.settle(tracked, [self.calls.best.pending])
        tracked.stopped, tracked.finished, tracked.owes_checkpoint = True, True, False
        if isinstance(session, Session):
            if self._parts.replicas.sharded and not session.group_size and session.group.aborted:
                session.recover(PeerLost())  # The loss surfaced in the script's clipping, and all workers restart.
            session.client.send(m.Left(step=step.index, started=has_started(step)))
            problem = self._guards.finite.problem() if self._guards else None
            self._left_with = session.snapshot(tracked.capture()), problem

    def _end(self) -> None:
        tracked, session = self._tracked, self.session
        stored = tracked.finished  # A resume of a finished job has loaded the final checkpoint.
        if not stored:
            self.calls.run(lambda period: period is None)
            tracked.finished, tracked.owes_checkpoint = True, False
            self._warn_of_no_best(over=True)
            if self._guards and self.calls.all:
                self._guards.require_finite(tracked.step - 1)
        self._report()
        if isinstance(session, Session):
            while not session.finish(tracked.step, None if stored else session.snapshot(tracked.capture())):
                session.recover(PeerLost())
        session.publish()

    def _start(self) -> None:
        self._report()
        self._limit_overlap(self._overlap.pass_starts)
        if self._guards:
            self._guards.begin_pass()

    def _limit_overlap(self, most: Callable[[], Overlap]) -> None:
        # `verify`, which has no safeguards, must see a newcomer compute its full share.
        if self._guards and isinstance(self.session, Session) and not self._parts.replicas.sharded:
            self.session.overlap = most()

    def _end_pass(self) -> None:
        self._overlap.pass_ends()
        self._lender.recall()  # Any update may follow, and not only one by a tracked optimizer.
        if self._guards and self._parts.plan.most_micro_batches > 1:
            self._guards.draws.inner_loop_ends()

    def _accepts(self, loss: float, devices_alike: bool) -> bool:
        return self._guards is None or self._guards.steps.accepts(loss, devices_alike)

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for module in self._tracked.of_type(torch.nn.Module) for buffer in module.buffers()]

    def _done(self) -> bool:
        return self._tracked.stopped or self._feed.ends_before(self._tracked.step)

    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._refuse_unfinished_step()
        self._lender.recall()
        if self._retired:
            succession.refuse_updates_of(self._retired, optimizer)
        if self._step:
            before_update(self._step, optimizer)

    def _refuse_unfinished_step(self) -> None:
        if self._step and has_started(self._step) and not has_finished(self._step):
            raise UsageError(UNFINISHED)

    def _report(self) -> None:
        self.session.report(m.Progress(step=self._tracked.step, started=self._step is not None, metrics=self._metrics))

    def _seed(self, *position: int | str) -> None:
        seeds.seed_all(seeds.derive(self._parts.plan.seed, *position), self._device)

    def _release(self) -> None:
        self._parts.replicas.release()
        self._parts.loader.close()
