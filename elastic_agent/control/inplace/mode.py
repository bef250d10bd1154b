"""In-place mode: after a loss, the surviving workers keep their processes and their state.

Workers train in numbered generations, each with its own ranks and rendezvous. When a node dies:

1. The driver releases its agent and calls `on_loss`, which ends the generation.
2. `admit` sends each survivor a `Generation` message with its new rank, at once or in a large job at the next tick.
   That aborts the collective that the survivor waits in.
3. The survivors meet through `StoreEntries`, which the driver relays, and agree among themselves where to go on.
4. Each reports `Entered`, and the job is training again.

A join is planned instead. The newcomer sets up alone and reports `Ready`, and the next generation begins at a step
boundary that the members agree on.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from elastic_agent.control import checkpointing, launching, placement, progress
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import (
    drain,
    ending,
    file_streams,
    groups,
    joining,
    loops,
    one_device,
    selection,
    troubles,
)
from elastic_agent.control.mode import HangWatch, LastFiles, Mode, Place
from elastic_agent.control.state import RUNNING, UNPREPARED, Agent, JobPhase, Phase, State, without
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId

_SHORTEST_HANG_TIMEOUT = 60.0


class InPlaceMode(Mode):
    unneeded_phases = (Phase.READY, Phase.SETTING_UP, Phase.KILLING, Phase.IDLE, *UNPREPARED)
    acts_at_ticks = reports_steps = True

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.floor = 1  # Generations below this number have been ended. If it exceeds `generation`, all have.
        self.ordered_at = 0.0
        self._roster: list[Agent] = []  # The newest generation as it was ordered, with those that have since gone.
        self._announced = 0  # The last generation that all members entered.
        self._entries: dict[int, dict[str, str]] = {}  # Rendezvous entries by generation, until they are relayed.
        self._suspended = False
        self.outgrown = False  # The job is sharded, and must divide its state among other members.
        self.evacuees: set[int] = set()  # These agents leave once a checkpoint is committed.
        self.longest_set_up = 0.0
        self.broken_reason = ""
        self.nccl_failure: tuple[Agent, str] | None = None  # Who first reported one since `broken_at`, and why.
        self.diverged_at: float | None = None
        self.final: CheckpointId | None = None  # The final checkpoint, while the workers wait for its commit.
        self.loop_end: CheckpointId | None = None  # The final checkpoint of the loop that ended last.
        self.loop_ends: tuple[CheckpointId, ...] = ()  # Those of the loops that new workers pass over.

    @property
    def live(self) -> bool:
        return self.generation >= self.floor

    @property
    def members(self) -> list[Agent]:
        member = Phase.MEMBER  # Looking it up for each of 1,000 agents would be slow.
        return [] if self.state.outcome else [agent for agent in self._roster if agent.phase is member]

    @property
    def holders(self) -> list[Agent]:
        """The members whose workers have the training state. The others are newcomers."""
        return [agent for agent in self.members if agent.worker.entered]

    @property
    def leavers(self) -> list[Agent]:
        """The agents whose workers train on until the planned generation begins without them."""
        return self.state.in_phase(Phase.LEAVING)

    @property
    def connected(self) -> list[Agent]:
        return self.members + self.leavers if self.live else []

    @property
    def settled(self) -> bool:
        """Whether all members have entered the newest generation."""
        return all(agent.worker.entered == self.generation for agent in self.members)

    # A loss ends the generation.

    def on_loss(self, context: Context, phase: Phase) -> None:
        if self.depends_on(phase):
            self.interrupt(context)
        elif phase in RUNNING and self.state.in_phase(Phase.DONE):
            self.restart_all(context)

    def depends_on(self, phase: Phase) -> bool:
        """Whether the members' collectives may be waiting for a worker in this phase."""
        if phase is Phase.LEAVING:
            return any(agent.worker.arrived != self.generation for agent in self.members)
        return phase is Phase.MEMBER

    def interrupt(self, context: Context) -> None:
        state = self.state
        if state.loop_over:
            # The lost rank may not have finished the code after the loop, and no other rank will do its part.
            context.record("info", "The code after the loop runs again on every worker.")
            return self.restart_all(context)
        held = bool(self.holders)
        if state.fully_sharded and held:
            context.record("info", "The model is sharded, so every script restarts from the last checkpoint.")
        context.kill_workers([agent for agent in self.members if agent.worker.left])  # Only the loop can regroup.
        leftovers = [agent for agent in groups.broken(self) if agent.worker.entered]
        groups.disband(context, self)
        # If the remaining holders may be lost too, those on their way out are the last to have the state.
        silent_since = context.now - state.spec.heartbeat_timeout / 2
        if all(agent.node.id in state.unconfirmed_nodes or agent.heard < silent_since for agent in self.holders):
            self.recall_leavers(context)
        self.end_generation(context)
        if state.group_size and held and not self.holders:
            context.record("info", "No whole group is left, so the job goes on from the last checkpoint.")
        elif leftovers:
            context.record("info", "The other groups go on. The rest of the broken group restarts, and stands by.")

    def end_generation(self, context: Context) -> None:
        """The workers hear nothing of this until `admit` orders the next generation."""
        if self.state.fully_sharded or self.outgrown:
            context.kill_workers(self.members)
        groups.disband(context, self)
        for agent in self.leavers:
            if not groups.spares(context, agent):
                context.release(agent)
        self.floor, self.outgrown = self.generation + 1, False
        self.broken_at = self.final = self.state.timed_from = None
        checkpointing.withdraw_request(context)
        self.state.enter(JobPhase.FORMING)

    def recall_leavers(self, context: Context) -> None:
        for agent in self.leavers:
            context.move(agent, Phase.MEMBER)
            self._roster.insert(0, agent)

    # The next generation is ordered.

    def admit(self, context: Context) -> None:
        for agent in self.state.in_phase(Phase.IDLE) if launching.may_launch(self.state) else []:
            self.launch(context, agent)
        # With no holder left, the next generation must load the checkpoint that is about to be committed.
        loading_too_soon = self.state.checkpoints.committing and not self.holders
        if not (self.state.loop_over or loading_too_soon or any(agent.worker.left for agent in self.members)):
            if not (self.live or self.members):
                self.state.default_group_size = 0  # The checkpoint can be divided in any way.
            wanted = selection.wanted(self, context.now)
            (self._plan_change if self.live else self._regroup)(context, wanted)
        self._relay_entries(context)

    def launch(self, context: Context, agent: Agent) -> None:
        if file_streams.restore_before_launch(context, self, agent):
            launching.launch(context, [agent], loops.environment(self))

    def _regroup(self, context: Context, wanted: list[Agent]) -> None:
        """Orders a generation when none is live: at the start, and after a loss."""
        state, members = self.state, self.members
        newcomers = without(wanted, members)
        if state.fully_sharded and joining.awaits_old_members(self, context.now):
            return
        if len(members) >= state.fewest_workers or (self.holders and self.halting):
            # Newcomers would make the survivors wait for a state transfer, so they join in a later generation.
            if self.halting or state.allowed(len(members)) == len(members):
                self._order(context, members, planned=False)
            else:
                self._order_allowed_size(context, members + newcomers)
        elif len(members + newcomers) >= state.fewest_workers:
            if members or not joining.is_gathering(self, newcomers, context.now):
                self._order_allowed_size(context, members + newcomers)
        elif members and not self._suspended:
            self._suspended = True
            context.send(members, m.Suspend())

    def _plan_change(self, context: Context, wanted: list[Agent]) -> None:
        """Orders a generation that takes over from the live one at a step boundary, if the members are to change."""
        members = self.members
        newcomers, leaving = without(wanted, members), without(members, wanted)
        if not leaving and (not newcomers or joining.is_gathering(self, newcomers, context.now)):
            return
        if not self.settled or self.halting or not selection.can_carry_on(self, wanted):
            return
        if self.state.fully_sharded:
            self.outgrown = True
            return
        for agent in leaving:
            context.move(agent, Phase.LEAVING)
        context.send(leaving, m.Depart(generation=self.generation + 1))
        self._order(context, wanted, planned=True)

    def _order_allowed_size(self, context: Context, agents: list[Agent]) -> None:
        """Members for whom no allowed world size has room restart, and then stand by."""
        if self.state.fully_sharded and (group_size := groups.default_size(self.state, agents)):
            self.state.default_group_size, agents = group_size, placement.in_group_order(agents, group_size)
        size = self.state.allowed(min(len(agents), self.state.most_workers))
        surplus = sorted(agents, key=lambda agent: not agent.worker.entered)[size:]
        context.kill_workers([agent for agent in surplus if agent.phase is Phase.MEMBER])
        self._order(context, without(agents, surplus), planned=False)

    def _order(self, context: Context, agents: list[Agent], planned: bool) -> None:
        self.generation += 1
        if size := self.state.group_size:
            agents = groups.arrange(agents, size, self.generation)
        self._roster, self.ordered_at = agents, context.now
        self._suspended, self.state.retrying, self.state.has_trained = False, False, True
        for rank, agent in enumerate(agents):
            context.move(agent, Phase.MEMBER)
            agent.was_member, agent.worker.rank, agent.worker.generation = True, rank, self.generation
            order = m.Generation(
                number=self.generation, rank=rank, world_size=len(agents), planned=planned, group_size=size
            )
            context.send([agent], order)

    # The members meet, and enter the generation.

    def on_message(self, context: Context, agent: Agent, message: m.Message) -> None:
        worker = agent.worker
        match message:
            case m.Logged() if worker.early_logs is not None:
                worker.early_logs.append(message)
            case m.Logged():
                progress.report(context, message)
            case m.StoreEntries():
                self._entries.setdefault(message.generation, {}).update(message.values)
                if not self.state.large:
                    self._relay_entries(context)
            case m.Arrived():
                worker.arrived, worker.stall = message.generation, None
            case m.Entered():
                file_streams.note_entry(self, agent, message)
                self._note_entry(context, agent, message)
            case m.Ready() if worker.ended:
                loops.note_next(context, self, agent, message)
            case m.OtherLoop():
                loops.restart_in(context, self, message.loop_ends)
            case m.Ready():
                if one_device.admits(context, agent, message):
                    joining.accept_ready(context, self, agent, message)
            case m.TreeWanted():
                worker.tree_wanted = message.request
            case m.Broken():
                troubles.note_broken(context, self, agent, message)
            case m.Failing():
                troubles.note_failing(context, self, agent, message)
            case m.Left():
                worker.left, worker.position = True, (message.step, message.started)
            case m.Ended():
                ending.note_ended(context, self, agent, message)
            case m.Exited():
                ending.note_exit(context, self, agent, message)

    def _relay_entries(self, context: Context) -> None:
        """Every rank needs every other's rendezvous entries, so in a large job those of one tick share a message."""
        for number, values in self._entries.items():
            if number >= self.floor:
                # A leaver still trains in the generation before, which may be opening a process group.
                context.send(self.members + self.leavers, m.StoreEntries(generation=number, values=values))
        self._entries = {}

    def _note_entry(self, context: Context, agent: Agent, entered: m.Entered) -> None:
        state = self.state
        if entered.source == "peer" and not agent.worker.entered:
            agent.worker.early_logs = []
        agent.worker.entered = entered.generation
        if entered.source in ("checkpoint", "set-up"):
            if entered.source == "checkpoint":
                context.record("resume", f"Resumed from the checkpoint at step {entered.step}.")
                state.checkpoints.resume_from(entered.step)
                state.checkpoints.failing = None
            elif state.step:
                context.record("resume", "Started again from step 0: there was no checkpoint yet.")
            state.step, state.metrics = entered.step, {}
            state.furthest_step = max(state.furthest_step, entered.step)
        if not (self.live and self.settled):
            return
        for member in self.members:  # Each has sent its earlier rows before its `Entered`.
            early, member.worker.early_logs = member.worker.early_logs, None
            for logged in early or ():
                progress.report(context, logged)
        if self._announced != self.generation:
            self._announced = self.generation
            progress.announce(context, len(self.members), f" at step {entered.step}")
            if state.group_size:
                context.warn_once(f"The model is sharded within groups of {state.group_size}.", "info")
            state.enter(JobPhase.TRAINING)

    # The rest of the interface, which control/mode.py documents.

    def on_tick(self, context: Context) -> None:
        troubles.watch(context, self)

    def on_failure(self, context: Context, phase: Phase) -> None:
        if self.members and phase not in (Phase.MEMBER, Phase.LEAVING):
            # Only a newcomer has failed. The other newcomers would fail alike, and count again.
            context.kill_workers(self.state.in_phase(Phase.SETTING_UP))
        else:
            super().on_failure(context, phase)

    def on_scale(self, context: Context) -> None:
        if (size := self.state.group_size) and groups.misfit(self.state, size):
            if self.state.default_group_size:
                self.outgrown = True
                return None if self.holders else self.end_generation(context)
            context.record("warning", f"The job can have only whole groups of {size} workers, and at least one.")
        if len(self.members) < self.state.fewest_workers and self.live and not self.state.loop_over:
            # Too few members are left to train on. They keep the state in memory, or save it if it is sharded.
            if self.state.fully_sharded and self.holders:
                self.outgrown = True
            else:
                self.end_generation(context)

    def on_partition(self, context: Context, excluded: list[Agent], move_state: bool) -> None:
        stranded = [agent for agent in excluded if agent.phase in (Phase.MEMBER, Phase.LEAVING)]
        needed = any(self.depends_on(agent.phase) for agent in stranded)
        context.kill_workers(stranded)
        if needed:
            self.interrupt(context)
        if move_state and not (self.halting or self.state.loop_over):
            text = "More workers are out of reach of the state than have it. It moves by a checkpoint."
            context.record("warning", text)
            self.evacuees |= {agent.id for agent in self.holders}

    def recover(self, context: Context) -> None:
        troubles.restart_casualties(context, self)
        if not self.state.loop_over and groups.broken(self):
            self.interrupt(context)
        ending.check(context, self)

    def drain(self, context: Context) -> None:
        groups.repack(context, self)
        drain.advance(context, self)

    def store_files(self, context: Context) -> None:
        file_streams.serve(context, self)

    @property
    def checkpoint_writers(self) -> list[Agent]:
        if not (self.live and self.holders) or self.state.loop_over:
            return []
        return self.members + ([] if self.settled else self.leavers)

    @property
    def halting(self) -> bool:
        ordered = self.state.checkpoints.open and self.state.checkpoints.open.halt
        return self.state.cancelled_at is not None or bool(self.evacuees or self.outgrown or ordered)

    def on_committed(self, context: Context, checkpoint: CheckpointId, halted: bool) -> None:
        if halted:
            drain.after_halt(context, self)
        elif checkpoint == self.final:
            self.final = None
            context.send(self.members, m.Proceed())

    @property
    def has_unsaved_work(self) -> bool:
        return bool(self.holders or self.state.files.committing) and not (self.state.loop_over and self.final is None)

    def postpone(self, later: Callable[[float], float]) -> None:
        self.ordered_at = later(self.ordered_at)
        self.broken_at = self.broken_at and later(self.broken_at)
        self.diverged_at = self.diverged_at and later(self.diverged_at)

    def hang_watch(self) -> HangWatch:
        state, ranks = self.state, self.holders + self.leavers
        # A cancel and a notice have deadlines of their own. A halt to move the state out of a partition has none.
        ending = state.loop_over or (self.halting and (state.cancelled_at is not None or state.notices))
        if ending or not self.live or any(agent.worker.left for agent in ranks):
            ranks = []
        regrouping = any(max(agent.worker.arrived, agent.worker.entered) < self.floor for agent in ranks)
        step_time = state.step_time or _SHORTEST_HANG_TIMEOUT
        in_loop = self.live and not state.loop_over and not any(agent.worker.left for agent in self.holders)
        lockstep = self.holders if in_loop and all(agent.worker.entered >= self.floor for agent in self.holders) else []
        return HangWatch(ranks, step_time, _SHORTEST_HANG_TIMEOUT, self.ordered_at, regrouping, in_lockstep=lockstep)

    def awaited(self) -> tuple[list[Agent], Place]:
        if self.state.loop_over:
            return self.members, "after its loop"
        if not self.live:
            return self.state.in_phase(Phase.SETTING_UP), "before its loop"
        return self.members, "before its loop" if all(agent.worker.left for agent in self.holders) else "in its loop"

    def last_files(self) -> LastFiles:
        return LastFiles(stored_on_success=self.state.reference is not None, generation=self.generation)

    def describe(self, now: float) -> str | None:
        if not self.live or self.state.loop_over:
            return None
        if not self.holders:
            return "Loading the job's state."
        if self.state.fully_sharded and self.halting:
            return "Saving a checkpoint, to restart with other workers."
        if (late := troubles.stragglers(self)) and now - self.ordered_at > self.state.spec.heartbeat_timeout:
            return f"Waiting for {late[0]} to regroup: it is still in the script's own code."
        return None

    @property
    def forming_since(self) -> float:
        return math.inf if self.settled else self.ordered_at

    @property
    def nodes_with_state(self) -> set[str]:
        healthy = [agent for agent in self.holders if not (agent.worker.failing or agent.worker.left)]
        return {agent.node.id for agent in groups.usable(self.state, healthy) or self.holders}

    @property
    def memory_advice(self) -> str:
        reference = self.state.reference
        return super().memory_advice if reference and not reference.plan else troubles.memory_advice(self.state)
