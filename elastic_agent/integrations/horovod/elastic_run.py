"""Runs an elastic function through the job's session: its entries, its commits and its end.

After a loss every worker goes back to the newest commit that any of them has. Any commit will do, since it holds the
records of every worker that had a part in it. So a commit needs no agreement.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from elastic_agent import waits
from elastic_agent.checkpoint import tree
from elastic_agent.comm.process_group import own_row
from elastic_agent.integrations.horovod import replicas, world
from elastic_agent.integrations.horovod.commits import CommittedState, LastCommit, StateCommit
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost, UsageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery import gpu_check, protocol
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.recovery.session import Session, repair_report
from elastic_agent.training.guards import Safeguards

# An elastic function keeps its length to itself, so only the script's arguments can show a new one.
_LENGTH = re.compile(r"[\w-]*(?:epoch|step|iter)[\w-]*[ =]\d+", re.IGNORECASE)


class HostsUpdatedInterrupt(Exception):
    """The workers change as planned, and the state has been committed."""


class ElasticRun:
    def __init__(self, state: CommittedState, client: AgentClient) -> None:
        self._state = state
        # Horovod's collectives use `world.group()`, so torch's default group stays the script's own.
        self._session = Session(LastCommit(state), client, protocol.StateKind.ROLLED_BACK, install=lambda group: None)
        self._session.on_restore = self._begin_job
        self._next_generation = self._entered_at = self._synced_at = 0
        self._set_up_for: tuple[int, int] | None = world.rank(), world.size()
        length = {"the length": _LENGTH.findall(" ".join(client.setup.run.spec.args))}
        self._guards = Safeguards(
            state.current(), client, self._session.checkpointer, world.size(), length, horovod=True
        )
        self._begun = False
        chosen = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
        gpu_check.prove(chosen or gpu_check.claim(client.setup, client.send), client.setup, client.send)
        self._session.prepare((), ())
        client.send(m.Ready())

    @property
    def broken(self) -> bool:
        return self._session.broken_generation() is not None

    def regroup(self) -> None:
        """Moves to the next generation, and takes its newest commit."""
        generation, self._next_generation = self._next_generation, 0
        self._session.admit(generation)

    @waits.declared("waiting")
    def enter(self) -> bool:
        """Collective. Goes back to the last commit. False means that every worker is as it was set up."""
        state, group = self._state, self._session.group
        set_up_for, self._set_up_for = self._set_up_for, None
        rows = group.gather_rows([world.local_rank(), set_up_for != (group.rank(), group.size())])
        world.move_to(group, [local_rank for local_rank, _ in rows])
        state.load(state.last.state)  # This comes after the move, since a sampler splits its rest by the new rank.
        state.step = self._entered_at = self._synced_at = state.last.step
        self._guards.steps.world_size = group.size()
        self._guards.steps.record_next(None)
        if not self._begun:
            self._guards.begin(reporting=True)
            self._begun = True
        return any(moved for _, moved in rows)

    def before_function(self) -> None:
        """The reset callbacks may have replaced an optimizer."""
        self._state.current()
        self._guards.steps.watch(self._guards.objects())

    def sync_boundary(self, committed: bool) -> None:
        """Agrees on a checkpoint or a new generation. Raises HostsUpdatedInterrupt if the function must start again."""
        state, session = self._state, self._session
        session.report(m.Progress(step=state.step))
        mine = session.boundary_report()
        call = "state.commit()" if committed else "state.check_host_updates()"
        rows = world.meet(call, mine.generation, mine.request, mine.halt)
        boundary = protocol.decide_boundary([protocol.BoundaryReport(*row) for row in rows])
        milestone = session.checkpointer.is_milestone(state.step)
        if self._check(state_leaves=bool(boundary.request or boundary.generation or milestone)) and committed:
            state.last = state.copy()
        self._guards.steps.begin()
        interrupted = boundary.halt or boundary.generation
        if interrupted and not committed:
            state.commit()
        if boundary.request or milestone:
            session.checkpointer.wait_for_upload()
            if state.step == self._entered_at:  # The commit that all have just loaded may never have been checked.
                self._guards.require_finite(state.step)
            if committed or interrupted:
                saved = state.last
            else:  # A periodic checkpoint must not move the point that restore() goes back to.
                state.merge()
                saved = state.copy()
            checkpoint = session.save(boundary.request, state.step, state.as_on_rank_0(saved.state))
            if committed:  # Only at a commit has the script promised to go on with the next step.
                self._guards.steps.record_next(checkpoint)
            if milestone:  # After a loss the function is entered again, at this step or an earlier one.
                session.client.wait_for_commit(checkpoint, session.group)
        if boundary.halt:
            world.group().wait_until_aborted()
        if interrupted:
            self._next_generation = boundary.generation
            raise HostsUpdatedInterrupt

    def store_final(self, returned: tuple[Any] | None) -> None:
        """The function is over. Unless its value is stored too, a resume must run it again from the last commit."""
        state = self._state
        storable = returned is not None and _can_store(returned)
        if world.meet("the end of the hvd.elastic.run function", storable)[0][0]:
            self._repair(at_end=True)
            state.merge()
            state.returned = returned if storable else None
            self.end(state.copy())
            return
        self._guards.require_finite(state.step)
        if world.rank() == 0:
            self._session.warn(
                "The elastic function gave no value that can be stored, so the final checkpoint is its last commit."
            )
        self.end(state.last)

    def end(self, final: StateCommit | None) -> None:
        state, session = self._state, self._session
        session.report(m.Progress(step=state.step))
        if not session.finish(state.step, session.snapshot(state.as_on_rank_0(final.state)) if final else None):
            raise PeerLost("A worker was lost before the final checkpoint was complete.")

    def _check(self, state_leaves: bool) -> bool:
        """Collective. Runs the safeguards that are due, and returns whether they changed this rank's state."""
        step = self._state.step
        if step != self._synced_at:
            self._synced_at = step
            self._guards.end_step(world.rank())
        # On entry all have just loaded one state. The first step after that shows what the reset callbacks did.
        if not (steps := step - self._entered_at):
            return False
        adopted = (state_leaves or steps.bit_count() == 1) and self._adopt()
        repaired = (state_leaves or steps == 1 or step % protocol.COMPARE_EVERY == 0) and self._repair()
        return adopted or repaired

    def _adopt(self) -> bool:
        """Collective. Returns whether untracked values have changed. Those are part of the state from now on."""
        self._state.current()
        changes = self._guards.changes(state_leaves=True)
        if width := max(count for (count,) in world.group().gather_rows([len(changes)])):
            self._guards.untracked.adopt([list(map(int, row)) for row in _gathered(changes, width)])
        return width > 0

    def _repair(self, at_end: bool = False) -> bool:
        """Collective. Returns whether this rank differed from its peers. The job ends if none of them is finite."""
        guards, parts = self._guards, list(self._state.current().objects.values())
        problem = guards.finite.problem()
        rows = _gathered([bool(problem), guards.steps.rates()], 2)
        if problem and protocol.is_beyond_repair([bool(bad) for bad, _ in rows], self._session.kind):
            raise guards.not_finite(problem, self._state.step)
        guards.steps.compare([rates for _, rates in rows], self._state.step)
        odd = replicas.equalize(parts, at_end, finite=not problem) if world.size() > 1 else []
        if world.rank() in odd:
            self._session.warn(repair_report(self._state.step, len(odd), world.size()))
        return world.rank() in odd

    def _begin_job(self, checkpoint: CheckpointId | None) -> None:
        state = self._state
        if checkpoint:
            state.load(state.last.state)
            state.step, self._set_up_for = state.last.step, None
            self._guards.restored(finished=state.returned is not None)
        state.last = state.copy()


def _gathered(values: Sequence[float], width: int) -> list[list[float]]:
    rows: list[list[float]] = world.group().sum(own_row(world.group(), values, width)).view(-1, width).tolist()
    return rows


def _can_store(value: object) -> bool:
    try:
        tree.split(value)
    except UsageError:
        return False
    return True
