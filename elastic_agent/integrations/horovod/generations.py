"""An elastic function's dealings with the driver.

In each generation the workers compare their last commits, and all take the newest. Any commit will do, since it
holds the records of every worker that had a part in it. So a commit needs no agreement.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal

from elastic_agent import waits
from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.fingerprint import COMPARE_EVERY, repair_report
from elastic_agent.checkpoint.shards import Snapshot, take_snapshot
from elastic_agent.comm.process_group import Group, own_row
from elastic_agent.integrations.horovod import objects, replicas, world
from elastic_agent.integrations.horovod.commits import CommittedState, StateCommit
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost, UsageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.training.guards import Safeguards

_NO_STATE = -1
# An elastic function keeps its length to itself, so only the script's arguments can show a new one.
_LENGTH = re.compile(r"[\w-]*(?:epoch|step|iter)[\w-]*[ =]\d+", re.IGNORECASE)


class HostsUpdatedInterrupt(Exception):
    """The workers change as planned, and the state has been committed."""


class ElasticRun:
    def __init__(self, ledger: CommittedState, link: AgentClient) -> None:
        self._ledger, self._link, self._checkpointer = ledger, link, Checkpointer(link)
        self._number = self._agreed = self._entered_at = 0
        self._holding = False
        self._source: Literal["kept", "peer", "checkpoint", "set-up"] = "peer"
        self._set_up_for: tuple[int, int] | None = world.rank(), world.size()
        self._group: Group | None = None
        length = {"the length": _LENGTH.findall(" ".join(link.setup.run.spec.args))}
        self._guards = Safeguards(ledger.current(), link, self._checkpointer, world.size(), length, horovod=True)
        self._begun, self._voted_at = False, 0
        link.broken_generation = lambda: self._number if self.broken else None
        link.send(m.Ready())

    @property
    def broken(self) -> bool:
        return self._group is not None and self._group.aborted

    @waits.declared("waiting")
    def enter(self) -> bool:
        """Move to the next generation with the newest commit. False if every worker is just as it was set up."""
        ledger, link = self._ledger, self._link
        link.adopt(self._agreed)
        self._agreed = 0
        rendezvous = link.rendezvous()
        link.send(m.Arrived(generation=rendezvous.number))
        self._number, self._group = rendezvous.number, rendezvous.everyone
        group = rendezvous.everyone
        while True:
            moved = self._set_up_for != (group.rank(), group.size())
            rows = group.table([ledger.last.step if self._holding else _NO_STATE, world.local_rank(), moved])
            steps, local_ranks, moves = map(list, zip(*rows, strict=True))
            link.retire_before(rendezvous)
            if max(steps) != _NO_STATE:
                break
            if group.rank() == 0:
                self._begin_job()
        world.move_to(group, local_ranks)
        ledger.load(objects.share_state(ledger.last.state, steps.index(max(steps))))
        ledger.step, self._holding, self._set_up_for = ledger.last.step, True, None
        loaded = self._checkpointer.loaded
        link.enter(m.Entered(generation=self._number, step=ledger.step, source=self._source, checkpoint=loaded), group)
        self._source, self._entered_at, self._voted_at = "kept", ledger.step, ledger.step
        self._guards.steps.world_size = group.size()
        self._guards.steps.record_next(None)
        if not self._begun:
            self._guards.begin(reporting=True)
            self._begun = True
        return any(moves)

    def before_function(self) -> None:
        """The reset callbacks may have replaced an optimizer."""
        self._ledger.current()
        self._guards.steps.watch(self._guards.objects())

    def vote(self, committed: bool) -> None:
        """Agree on a checkpoint or a new generation. Raises HostsUpdatedInterrupt if the function must start again."""
        ledger, order = self._ledger, self._checkpointer.open_order()
        self._link.progress = m.Progress(step=ledger.step)
        ballot = self._link.prepared(), order.request if order else 0, bool(order and order.halt)
        ballots = world.meet("state.commit()" if committed else "state.check_host_updates()", *ballot)
        generation, request, halt = (votes[0] if len(set(votes)) == 1 else 0 for votes in zip(*ballots, strict=True))
        halting, at_commit = request and halt, committed
        # On entry all have just loaded one state. The first step after that shows what the reset callbacks did.
        steps = ledger.step - self._entered_at
        due = steps and (steps == 1 or request or generation or ledger.step % COMPARE_EVERY == 0)
        if ledger.step != self._voted_at:
            self._voted_at = ledger.step
            self._guards.end_step(world.rank(), None)
        adopted = bool(steps and (request or generation or steps.bit_count() == 1)) and self._adopt()
        if ((due and self._repair()) or adopted) and committed:
            ledger.last = ledger.copy()
        self._guards.steps.begin()
        if not committed and (generation or halting):
            ledger.commit()
            committed = True
        if request:
            if not steps:  # The commit that all have just loaded may never have been checked.
                self._guards.require_finite(ledger.step)
            if not committed:  # A periodic checkpoint must not move the point that restore() goes back to.
                ledger.merge()
            snapshot = self._snapshot(ledger.last if committed else ledger.copy())
            self._checkpointer.save_in_background(checkpoint := self._checkpoint(final=False), request, snapshot)
            if at_commit:  # Only there has the script promised to go on with the next step.
                self._guards.steps.record_next(checkpoint)
        if halting:
            world.group().wait_until_aborted()
            raise HostsUpdatedInterrupt
        if generation:
            self._agreed = generation
            raise HostsUpdatedInterrupt

    def store_final(self, returned: tuple[Any] | None) -> None:
        """The function is over. Unless its value is stored too, a resume must run it again from the last commit."""
        ledger = self._ledger
        storable = returned is not None and _can_store(returned)
        if world.meet("the end of the hvd.elastic.run function", storable)[0][0]:
            self._repair(at_end=True)
            ledger.merge()
            ledger.returned = returned if storable else None
            final = ledger.copy()
        else:
            self._guards.require_finite(ledger.step)
            final = ledger.last
            if world.rank() == 0:
                text = (
                    "The elastic function gave no value that can be stored, so the final checkpoint is its last commit."
                )
                self._link.send(m.Warn(text=text))
        self.end(self._checkpointer.save_final(self._checkpoint(final=True), self._snapshot(final)))

    def end(self, saved: m.ShardSaved | None) -> None:
        group, step = world.group(), self._ledger.step
        self._link.send(m.Progress(step=step))
        self._link.send(m.Ended(generation=self._number, world_size=group.size(), step=step, saved=saved))
        if not self._link.wait_to_proceed(group):
            raise PeerLost("A worker was lost before the final checkpoint was complete.")

    def _adopt(self) -> bool:
        """Collective. Whether untracked values have changed, which are part of the state from now on."""
        self._ledger.current()
        changes = self._guards.changes(state_leaves=True)
        if width := max(count for (count,) in world.group().table([len(changes)])):
            self._guards.untracked.adopt([list(map(int, row)) for row in _gathered(changes, width)])
        return width > 0

    def _repair(self, at_end: bool = False) -> bool:
        """Collective. Whether this rank differed from its peers. The job ends if none of them is finite."""
        guards, parts = self._guards, list(self._ledger.current().objects.values())
        problem = guards.finite.problem()
        rows = _gathered([bool(problem), guards.steps.rates()], 2)
        if problem and all(bad for bad, _ in rows):
            raise guards.not_finite(problem, self._ledger.step)
        guards.steps.compare([rates for _, rates in rows], self._ledger.step)
        odd = replicas.equalize(parts, at_end, finite=not problem) if world.size() > 1 else []
        if world.rank() in odd:
            self._link.send(m.Warn(text=repair_report(self._ledger.step, len(odd), world.size())))
        return world.rank() in odd

    def _begin_job(self) -> None:
        if state := self._checkpointer.read_newest():
            self._ledger.load(state)
            self._ledger.step, self._set_up_for = self._ledger.last.step, None
            self._guards.restored(finished=self._ledger.returned is not None)
        self._ledger.last = self._ledger.copy()
        self._holding, self._source = True, "checkpoint" if state else "set-up"

    def _snapshot(self, commit: StateCommit) -> Snapshot:
        return take_snapshot(
            self._ledger.as_on_rank_0(commit.state), world.rank(), world.size(), self._checkpointer.staging()
        )

    def _checkpoint(self, final: bool) -> CheckpointId:
        return CheckpointId(
            run=self._link.setup.run.number, generation=self._number, step=self._ledger.step, final=final
        )


def _gathered(values: Sequence[float], width: int) -> list[list[float]]:
    rows: list[list[float]] = world.group().sum(own_row(world.group(), values, width)).view(-1, width).tolist()
    return rows


def _can_store(value: object) -> bool:
    try:
        tree.split(value)
    except UsageError:
        return False
    return True
