"""A worker whose script calls `init()`. It models training/loop.py, the checkpointer and the watchdog."""

import signal
from typing import NamedTuple

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.protocol.manifest import CheckpointId, Layout, Shard
from elastic_agent.protocol.spec import SIGTERM_GRACE
from elastic_agent.recovery import protocol
from tests.simulation.agent import Bug, Script
from tests.simulation.clock import until
from tests.simulation.files import Files
from tests.simulation.network import Pipe
from tests.simulation.session import Session

_LAYOUT = Layout(tree="{}", tensors=())
_OWN_WAITS = {"fetch", "regroup", "_stand_still", "_commit_final"}


class Tracked(NamedTuple):
    step: int = 0
    in_call: bool = False
    finished: bool = False


class ElasticScript(Script):
    kind = protocol.StateKind.REPLICATED

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tracked, self.session, self._outputs = Tracked(), Session(self, self.kind), Pipe(self.world, self.node)
        self.initialized = self.left = self._may_proceed = self._uploading = self._superseded = False
        self._progress = self._reported = self._call = None
        self._served = self._looked_at = 0
        self.files, self.loaded = Files(self), None
        self.sharded = self.kind is protocol.StateKind.SHARDED
        # `replica` stands for the bits of the model. A fault may change them on one rank, in that rank's next step.
        self.replica, self.drifts, self._last_group = 1, False, None

    @property
    def _has_copies(self):
        return not self.sharded or bool(self.session.group_size)

    def want_spare(self):
        if not self.initialized:
            super().want_spare()

    def hear(self, order):
        self._may_proceed |= isinstance(order, m.Proceed)
        self.session.hear(order)
        self.files.hear(order)

    def sigterm(self):
        if self.initialized:
            self.send(m.NoticeReport(seconds_left=SIGTERM_GRACE, source="SIGTERM"))
        else:
            self.exit(-signal.SIGTERM)

    def blame(self, error):
        published = self.session.published
        return published[0] if published and published[1].aborted else 0 if isinstance(error, PeerLost) else None

    def report_stall(self):
        """Only under --step-timeout, since the default is longer than a schedule."""
        if self.world.state.spec.step_timeout:
            thread = self.thread
            while thread and thread.__name__ not in _OWN_WAITS:
                thread = thread.gi_yieldfrom
            thread = thread or self.session.sending
            now, stood_still = self.clock.now, max(0, self.clock.now - self._looked_at - 2)
            self.moved_at, self._looked_at = now if thread else min(now, self.moved_at + stood_still), now
            seconds = now - self.moved_at
            self.send(m.Stalled(collectives=self.collectives, seconds=seconds, idle=seconds, excused=bool(thread)))

    def restore(self, group):
        yield from self.world.store.reach(self.send)
        self.loaded = self.world.store.checkpoint
        self.tracked = (stored := self.world.store.newest) or Tracked()
        self.world.invariants.check_restore(self)
        return "checkpoint" if stored else "set-up"

    def main(self):
        habits, total = self.habits, self.world.schedule.steps
        yield from self.work(self.about(habits.set_up))
        self.initialized = True
        self.send(m.Initialized())
        self.agent.sync.watching = False
        yield from self.work(self.about(habits.set_up))
        plan = BatchPlan(samples=1024, global_batch=habits.micro_batches, micro_batch=1, shuffle=False, seed=0)
        self.send(
            m.Ready(plan=plan, total_steps=total, sharded=self.sharded, group_size=self.world.schedule.group_size)
        )
        yield from self.session.admit()
        if self.tracked.in_call:
            yield from self._between_steps()
        while self.tracked.step < total and not self.left:
            yield from self._step(breaks=habits.breaks and self.tracked.step == total - 1)
            if not self.left:
                yield from self._between_steps()
        if not self.left:
            stored, self.tracked = self.tracked.finished, self.tracked._replace(finished=True)
            while not (yield from self._commit_final(stored)):
                yield from self.session.regroup()
            self.session.publish()
        yield from self.work(self.about(habits.tail))
        if habits.own_collectives:
            yield from self.session.published[1].gather("user's")
        if self.left and not (yield from self._commit_final(stored=False)):
            raise PeerLost("A worker was lost after the loop.")
        self.world.invariants.finished.add(self)

    def _step(self, breaks):
        index = self.tracked.step
        self._report(started=True)
        if self.session.overlaps:
            self.session.overlap = protocol.Overlap.NO_MICRO_BATCH
        try:
            yield from self.work(self.habits.step)
            yield from until(lambda: not self.hangs)
            for number in range(1 + (index % 3 == 2)):  # Every third step has a second pass.
                if number:
                    yield from self.work(self.habits.step / 4)
                while (yield from self.session.agree(f"step {index}, pass {number}")) is None:
                    yield from self.work(self.habits.step)
            while self.session.group_size and (yield from self.session.agree(f"clipping {index}")) is None:
                pass
            self.world.invariants.check_step(self)
            if self.drifts and self._has_copies:
                self.replica, self.drifts = self.replica + 1, False
            if self.session.group.rank == 0:
                self.files.write()
            if self.habits.own_collectives:
                yield from self.session.published[1].gather("user's")
        except (Bug, PeerLost):
            if not self._has_copies and self.session.group.aborted:
                yield from self.session.regroup()
            self._leave(index)
            raise
        self.tracked = Tracked(index + 1, finished=breaks)
        if breaks:
            self._leave(index)
        else:
            self._report(started=False)

    def _leave(self, index):
        self.left = True
        self.send(m.Left(step=index, started=True))

    def _between_steps(self):
        session = self.session
        if self.habits.call and self.tracked.step % self.habits.save_every == 0:
            yield from self._run_call()
        while True:
            group, order, over = session.group, self._open_order(), self.tracked.step >= self.world.schedule.steps
            regrouped, self._last_group = self._last_group is not group, group
            compares = (regrouped or order or over) and self._has_copies
            report = protocol.BoundaryReport(
                session.prepared(),
                request=order.request if order else 0,
                halt=bool(order and order.halt),
                fingerprint=self.replica if compares else 0,
            )
            if (reports := (yield from session.agree("boundary", report))) is None:
                continue
            boundary = protocol.decide_boundary(reports, session.group_size)
            if boundary.repair and session.group_size:
                self.world.invariants.repairs += 1
                yield from session.repair_shards(boundary.repair, group)
                continue
            if boundary.repair:
                self.world.invariants.repairs += 1
                yield from session.repair(odd=group.rank in boundary.repair)
            boundary = boundary.after_repair(regrouped=session.group is not group, over=over)
            if boundary.request:
                self._served, self._uploading = boundary.request, True
                self.world.invariants.check_replica(
                    saved := self._shard(boundary.request), self.replica, session.group_size
                )
                self.spawn(self._upload(saved, self.tracked))
            if boundary.generation:
                yield from session.admit(boundary.generation)
            if not boundary.halt:
                return
            yield from self._stand_still(group)

    def _stand_still(self, group):
        yield from until(lambda: group.aborted)

    def _run_call(self):
        self.tracked, sums = self.tracked._replace(in_call=True), None
        while sums is None:
            self.session.publish()
            self._call = self._shard(0, call=0)
            self.spawn(self._save_aside(self._call, self.session.group, self.tracked), 0.5)
            yield from self.work(self.habits.call)
            sums = yield from self.session.agree("call")
        self.tracked, self._call = self.tracked._replace(in_call=False), None

    def _save_aside(self, call, group, tracked):
        while self._call is call:
            if (order := self._open_order()) and order.halt:
                saved = call.model_copy(update={"request": order.request})
                if not group.aborted and (yield from self._write(saved, tracked, lambda: self._call is not call)):
                    self._send_after_outputs(saved)
                return
            yield 0.5

    def _open_order(self):
        order = self.session.save_order
        return order if order and order.request > self._served and not self._uploading else None

    def _upload(self, saved, tracked):
        if (yield from self._write(saved, tracked, lambda: self._superseded)):
            self._send_after_outputs(saved)
        self._uploading = False
        self.poke()

    def _commit_final(self, stored):
        group, saved = self.session.group, None if stored else self._shard(0, final=True)
        if self._progress:
            self.send(self._progress)
        if saved:
            self._superseded = True
            yield from until(lambda: not self._uploading)
            yield from self._write(saved, self.tracked, lambda: False)
        generation = self.session.generation
        self._send_after_outputs(
            m.Ended(generation=generation, world_size=group.size, step=self.tracked.step, saved=saved)
        )
        yield from until(lambda: self._may_proceed or group.aborted)
        return self._may_proceed

    def _shard(self, request, **which):
        group = self.session.group
        return m.ShardSaved(
            checkpoint=CheckpointId(run=1, generation=self.session.generation, step=self.tracked.step, **which),
            request=request,
            rank=group.rank,
            world_size=group.size,
            shard=Shard(file=f"{group.rank}/{group.size}", size=1, sha256="", pieces=()),
            layout_digest=0,
            layout=None if group.rank else _LAYOUT,
            files=self.files.position(),
        )

    def _write(self, saved, tracked, give_up):
        if written := (yield from self.world.store.reach(self.send, give_up)):
            self.world.store.shards[saved.checkpoint, saved.rank] = tracked
        return written

    def _send_after_outputs(self, message):
        self._outputs.put(lambda: self.alive and self.send(message))

    def _report(self, started):
        if self._progress is self._reported:
            self.later(self.random.uniform(0, 0.2), self._send_progress)
        self._progress = m.Progress(step=self.tracked.step, started=started)

    def _send_progress(self):
        self._reported = self._progress
        self.send(self._progress)
