"""What the loop does for the driver: progress and checkpoints. Without a driver, it only prints progress."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from elastic_agent.checkpoint.shards import Snapshot, take_snapshot
from elastic_agent.data.feed import Feed
from elastic_agent.parallel import ddp
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.membership import ElasticMembership, FixedMembership, Membership
from elastic_agent.recovery.state import RollbackPoint, Tracked
from elastic_agent.training.guards import Safeguards
from elastic_agent.training.variables import ScriptVariables

_PRINT_PERIOD = 5.0
_CALL_POLL = 0.5


class Duties:
    """Under plain `python` or `torchrun`."""

    compares_replicas = may_join_peers = False

    def __init__(self, tracked: Tracked) -> None:
        self.membership: Membership = FixedMembership(tracked)
        self._printed = time.monotonic()

    def guard(self, feed: Feed) -> Safeguards | None:
        """The set-up is over. Only a job that can lose a worker needs safeguards."""
        return None

    def begin(self, describe: Callable[[], m.Ready]) -> None:
        self.membership.admit()

    def report(self, progress: m.Progress) -> None:
        if self.membership.rank == 0 and time.monotonic() - self._printed > _PRINT_PERIOD:
            self._printed = time.monotonic()
            print(progress.describe(), file=sys.stderr)

    def open_order(self) -> m.Save | None:
        return None

    def save(self, request: int) -> None:
        raise AssertionError("No save is ever ordered without a driver.")

    def remark(self, text: str) -> None:
        """A warning in the job's log."""

    def before_call(self) -> None:
        """A function of the user's is about to run. If it must run again, what it wrote to files is undone."""

    def store_outputs(self, insist: bool) -> None:
        """Wait until the files that the script has written would outlive this node."""

    @contextlib.contextmanager
    def during_call(self, number: int, before: RollbackPoint) -> Iterator[None]:
        """If the job must halt meanwhile, save the state from before the call: a notice cannot wait for it."""
        yield

    def end(self, stored: bool) -> None:
        """The loop is over. `stored` if the state is that of the final checkpoint already."""

    def leave(self, position: m.Left) -> None:
        """The script has left the loop early."""

    def script_succeeded(self) -> None:
        """The script has run to its last line."""


class DriverDuties(Duties):
    compares_replicas = may_join_peers = True

    def __init__(self, tracked: Tracked, link: AgentClient) -> None:
        self._tracked, self._link = tracked, link
        self._checkpointer = Checkpointer(link)
        self.membership: ElasticMembership = ElasticMembership(tracked, link, self._checkpointer)
        self._left_with: Snapshot | None = None
        self._safeguards: Safeguards | None = None
        self._left_problem: str | None = None

    def guard(self, feed: Feed) -> Safeguards:
        # A set-up can learn the world size only from the environment.
        world_size = int(os.environ.get("WORLD_SIZE", 1)) if ScriptVariables.running().mentions("WORLD_SIZE") else None
        tracked = self._tracked
        guards = self._safeguards = Safeguards(
            tracked, self._link, self._checkpointer, world_size, {"the number of steps": feed.total}, feed.dataset
        )
        guards.untracked.latecomers.batch_sizes |= {feed.plan.micro_batch, feed.plan.global_batch}

        def on_restore(checkpoint: CheckpointId | None) -> None:
            if checkpoint:
                guards.restored(tracked.finished and (tracked.stopped or feed.over(tracked.step)))
            if not checkpoint or checkpoint.run != self._link.setup.run.number:
                with guards.untracked.generators_kept():
                    feed.survey()

        self.membership.on_restore = on_restore
        return guards

    def begin(self, describe: Callable[[], m.Ready]) -> None:
        ddp.warm_up()
        self._link.send(describe())
        self.membership.admit()

    def report(self, progress: m.Progress) -> None:
        self._link.progress = progress

    def open_order(self) -> m.Save | None:
        return self._checkpointer.open_order()

    def save(self, request: int) -> None:
        self._checkpointer.save_in_background(checkpoint := self._checkpoint(final=False), request, self._snapshot())
        if self._safeguards:
            self._safeguards.steps.record_next(checkpoint)

    def remark(self, text: str) -> None:
        self._link.send(m.Warn(text=text))

    def before_call(self) -> None:
        self._link.before_call(self.membership.generation, self.membership.unit, self.membership.group)

    def store_outputs(self, insist: bool) -> None:
        self._link.store_outputs(self.membership.group, insist)

    @contextlib.contextmanager
    def during_call(self, number: int, before: RollbackPoint) -> Iterator[None]:
        group, over, copying = self.membership.group, threading.Event(), threading.Lock()
        checkpoint = self._checkpoint(final=False).model_copy(update={"call": number})
        complete = self._safeguards is None or self._safeguards.is_complete()

        def watch() -> None:
            while not over.wait(_CALL_POLL):
                if (order := self.open_order()) and order.halt:
                    with copying:
                        if over.is_set():  # The loop may have put a newer snapshot in the same memory.
                            return
                        snapshot = take_snapshot(before.state, group.rank(), group.size(), self._checkpointer.staging())
                        usable = complete and not self._problem() and before.intact() and not group.aborted
                    if usable:
                        self._checkpointer.save_aside(checkpoint, order.request, snapshot, over)
                    return

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            with copying:  # Training must not change the tensors under a copy.
                over.set()

    def end(self, stored: bool) -> None:
        while not self._commit_final(None if stored else self._snapshot()):
            self.membership.recover(PeerLost())

    def leave(self, position: m.Left) -> None:
        # This may be an exception in mid-step, so the copy is stored only if the script goes on to succeed.
        self._link.send(position)
        self._left_with, self._left_problem = self._snapshot(), self._problem()

    def script_succeeded(self) -> None:
        if self._safeguards and self._left_problem:
            raise self._safeguards.not_finite(self._left_problem, self._tracked.step - 1)
        if self._left_with and not self._commit_final(self._left_with):
            raise PeerLost("A worker was lost after the loop.")

    def _commit_final(self, snapshot: Snapshot | None) -> bool:
        group = self.membership.group
        if self._link.progress:
            self._link.send(self._link.progress)
        self._link.send(
            m.Ended(
                generation=self.membership.generation,
                world_size=group.size(),
                step=self._tracked.step,
                saved=self._checkpointer.save_final(self._checkpoint(final=True), snapshot) if snapshot else None,
            )
        )
        return self._link.wait_to_proceed(group)

    def _problem(self) -> str | None:
        return self._safeguards.finite.problem() if self._safeguards else None

    def _snapshot(self) -> Snapshot:
        group = self.membership.group
        return take_snapshot(self._tracked.capture(), group.rank(), group.size(), self._checkpointer.staging())

    def _checkpoint(self, final: bool) -> CheckpointId:
        return CheckpointId(
            run=self._link.setup.run.number,
            generation=self.membership.generation,
            step=self._tracked.step,
            final=final,
        )
