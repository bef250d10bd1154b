"""In-place mode for the length of a framework's training. integrations/in_place/ is the workers' side of this.

Only a script's set-up can load a framework's checkpoint, and it may need all ranks. So the workers come here from
restart mode with the state, and the job goes back to that mode whenever no worker has it.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from elastic_agent.control import checkpointing, launching, placement, progress
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import file_streams, joining
from elastic_agent.control.inplace.mode import InPlaceMode
from elastic_agent.control.state import RUNNING, UNPREPARED, Agent, Phase, without
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId

if TYPE_CHECKING:
    from elastic_agent.control.restart.mode import RestartMode


class FrameworkMode(InPlaceMode):
    def __init__(self, context: Context, restart: RestartMode, joinable: bool) -> None:
        """Carries the running worker group on as the same generation, with its files as they are."""
        super().__init__(state := context.state)
        self._restart, self._joinable, self._restarts = restart, joinable, state.restarts
        members = restart.members
        self.floor = self._announced = restart.generation
        self.generation, restart.group = restart.generation - 1, None
        state.reference = m.Ready()
        checkpointing.withdraw_request(context)
        self._order(context, members, planned=False)
        for agent in members:
            agent.worker.entered, agent.worker.entered_at = self.generation, state.step

    def admit(self, context: Context) -> None:
        if not (self.holders or self.leavers or self.state.loop_over):
            return self._go_back(context)
        if not self._joinable and not self.state.loop_over:
            self.outgrown = self._is_outgrown(context.now)
        super().admit(context)

    def launch(self, context: Context, agent: Agent) -> None:
        if self._joinable and file_streams.restore_before_launch(context, self, agent):
            env = {m.NOTES_VARIABLE: json.dumps(self._restart.notes), m.JOINING_VARIABLE: "1"}
            launching.launch(context, [agent], env | {m.CHECKPOINT_VARIABLE: ""})

    def _is_outgrown(self, now: float) -> bool:
        """Whether agents wait that can join only by a restart."""
        state, members = self.state, self.members
        idle = state.in_phase(Phase.IDLE)
        warm = [agent for agent in idle if agent.warm]
        chosen = placement.choose(state, members + warm, now)
        chosen = chosen[: state.allowed(len(chosen))]
        if not without(chosen, members) or len(chosen) < state.fewest_workers:
            return False
        coming = any(map(state.expects, [*without(idle, warm), *state.in_phase(*UNPREPARED)]))
        gathering = coming and now - min(agent.since for agent in warm) < joining.GATHER_WHILE_TRAINING
        return self.outgrown or not gathering or len(chosen) == state.most_workers

    def end_generation(self, context: Context) -> None:
        self.outgrown = False  # The members are to keep their state until it has been saved.
        super().end_generation(context)

    def _go_back(self, context: Context) -> None:
        state, restart = self.state, self._restart
        restart.generation, restart.last_launched = self.generation, [agent.id for agent in self._roster]
        state.mode, state.reference = restart, None
        counted = state.restarts > self._restarts
        if not (counted or state.outcome):  # A restart that is counted has been explained.
            context.record("info", "No worker has the state, so all scripts restart from the newest checkpoint.")
        restart.restart_all(context)
        state.restarts -= counted

    def on_committed(self, context: Context, checkpoint: CheckpointId, halted: bool) -> None:
        outgrown, size = self.outgrown, len(self.members)
        self.state.setbacks = 0
        super().on_committed(context, checkpoint, halted)
        if halted and outgrown:
            context.record("info", f"Restarting all scripts, so that others can join these {size}.")
            self.restart_all(context)

    def on_message(self, context: Context, agent: Agent, message: m.Message) -> None:
        state = self.state
        match message:
            case m.Fallback():
                self._fall_back(context, agent, message)
            case m.Note() | m.WorldSizes() | m.Damaged():
                self._restart.on_message(context, agent, message)
            case m.Logged() if agent.worker.entered and agent.worker.early_logs is None:
                progress.report(context, message, sets_step=True)
            case m.Ready() if agent.worker.ended:
                # A newcomer would need the results of the earlier trainings, which only a restart gives it.
                self._joinable, total = False, state.total_steps
                self.loop_end = self.loop_end or CheckpointId(run=state.run, generation=self.generation, step=0)
                super().on_message(context, agent, message)
                state.total_steps = total
            case _:
                super().on_message(context, agent, message)

    def _fall_back(self, context: Context, agent: Agent, fallback: m.Fallback) -> None:
        reason = fallback.reason.rstrip(".")
        if not fallback.joins_only:
            context.record("info", f"Restarting all scripts from the newest checkpoint, because {reason}.")
            return self.restart_all(context)
        context.warn_once(f"New workers join by a restart of all scripts, and not in place. {reason}.")
        self._joinable = False
        waiting = [each for each in self.state.in_phase(*RUNNING) if not each.worker.entered]
        newcomers = waiting + [agent] * (fallback.own_set_up and agent not in waiting)
        interrupts = not fallback.own_set_up or any(each.phase is Phase.MEMBER for each in newcomers)
        context.kill_workers(newcomers)
        if interrupts and self.live:
            self.interrupt(context)
