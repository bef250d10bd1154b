"""Restart mode: the workers start together as one group, and a loss, a join or a notice restarts them all.

This is what torchrun does, so it suits any script. Every job begins in this mode, and `_switch_to_in_place` leaves it
when the script calls `init()`.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Callable
from typing import Literal

from elastic_agent.control import checkpointing, faults, files, gpus, progress
from elastic_agent.control.context import Context
from elastic_agent.control.inplace.framework import FrameworkMode
from elastic_agent.control.inplace.mode import InPlaceMode
from elastic_agent.control.mode import HangWatch, LastFiles, Mode, Place
from elastic_agent.control.network import partitions
from elastic_agent.control.restart import file_checkpoints, from_zero, stopping, worker_group
from elastic_agent.control.restart.save_pattern import SavePattern
from elastic_agent.control.restart.worker_group import WorkerGroup
from elastic_agent.control.state import RUNNING, UNPREPARED, Agent, JobPhase, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId

# A script that shows no sign of training, and does not call `init()`, counts as training after this long.
_SET_UP = 30.0
# How long a worker's own exception waits for a notice that would explain it.
_NOTICE_LAG = 0.5
_UNSAVED_WARNING = 600.0
# A restart costs the steps since the last checkpoint, so this is long. It is still within NCCL's own ten minutes.
_SHORTEST_HANG_TIMEOUT = 300.0


class RestartMode(Mode):
    """`generation` counts the launches of a worker group."""

    unneeded_phases = (Phase.IDLE, *UNPREPARED)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.group: WorkerGroup | None = None
        self.notes: dict[str, str] = {}  # What workers have left for the run's later workers: see `m.Note`.
        self.last_launched: list[int] = []  # The last group's agents, until the next launch is prepared.
        self.starts = from_zero.Starts()
        # For file_checkpoints.py:
        self.round: file_checkpoints.FileRound | None = None
        self.rounds = 0
        self.held: Literal["save", "other files"] | None = None  # What is uploaded, and awaits the rest of its save.
        self.pattern = SavePattern()
        self.saved_at = -math.inf

    @property
    def launched(self) -> WorkerGroup | None:
        """The group, once its workers have been launched."""
        return self.group if self.group and self.group.launched_at is not None else None

    @property
    def members(self) -> list[Agent]:
        agents = self.state.agents
        return [agents[number] for number in self.group.agents if number in agents] if self.group else []

    @property
    def holders(self) -> list[Agent]:
        return self.members if self.state.phase is JobPhase.TRAINING else []

    @property
    def connected(self) -> list[Agent]:
        return self.members if self.launched else []

    @property
    def may_grow(self) -> bool:
        return not self.starts.forbids_growth(self.state)

    @property
    def world_size(self) -> int:
        return len(self.group.agents) if self.group else 0

    @property
    def attached(self) -> bool:
        """Whether every worker has a framework's adapter in its training loop, which saves on request."""
        return all(agent.worker.attached and agent.phase in RUNNING for agent in self.members)

    @property
    def storing(self) -> bool:
        """Whether files or a checkpoint are on their way to storage, so that the next launch must wait for them."""
        return bool(self.round or self.state.files.committing or self.state.checkpoints.committing)

    def on_loss(self, context: Context, phase: Phase) -> None:
        if phase in RUNNING:
            if self.state.files.adapted and self.state.spec.max_workers == 1:
                text = (
                    "With --workers 1 no other worker has the state, so the script restarts from its last checkpoint."
                )
                context.warn_once(text, "info")
            self.restart_all(context)

    def interrupt(self, context: Context) -> None:
        if not (self.group and (self.group.signalled or self.group.halted)):  # Or else it is ending, perhaps saving.
            self.restart_all(context)

    def end_generation(self, context: Context) -> None:
        self.group = self.state.timed_from = None
        checkpointing.withdraw_request(context)
        self.state.enter(JobPhase.FORMING)

    def admit(self, context: Context) -> None:
        worker_group.advance_launch(context, self)
        group, waiting = self.launched, [agent.worker.initialized for agent in self.members if agent.phase in RUNNING]
        if group and len(waiting) == len(group.agents) and all(waiting) and not (self.round or group.in_trouble):
            state, size = self.state, len(waiting)  # The job may have been scaled during the set-up.
            if group.signalled or not state.fewest_workers <= size == state.allowed(min(size, state.most_workers)):
                return self.restart_all(context)
            state.mode = FrameworkMode(context, self, all(each and each.joinable for each in waiting))

    def drain(self, context: Context) -> None:
        if (group := self.launched) and not group.in_trouble and self.state.in_phase(*RUNNING):
            stopping.advance(context, self, group)

    def store_files(self, context: Context) -> None:
        file_checkpoints.advance(context, self)

    def on_message(self, context: Context, agent: Agent, message: m.Message) -> None:
        state, group = self.state, self.group
        match message:
            case m.Logged():
                progress.report(context, message, sets_step=bool(group))
            case m.Captured():
                file_checkpoints.note_captured(context, self, agent, message)
            case m.Uploaded():
                file_checkpoints.note_uploaded(context, self, agent, message)
            case m.Initialized(framework=True):
                agent.worker.initialized = message
            case m.Initialized():
                self._switch_to_in_place(context)
            case m.Restored() if group:
                worker_group.note_restored(context, self, group, agent, message)
            case m.Started() if group:
                self._note_start(context, group)
                state.distributed |= message.distributed
            case m.FirstStep() if group:
                state.files.trained = True
                if not agent.worker.attached:
                    from_zero.note_first_step(context, self.starts, group, message)
                    if not state.files.adapted:
                        checkpointing.refuse_unsuited_options(context, "own saves")
            case m.Attached() if group:
                self._note_start(context, group)
                agent.worker.attached, agent.worker.replaying = message.attached, None
                state.files.adapted = state.files.trained = state.distributed = True
                context.send([agent], m.FilesNoted(tree=state.files.tree))  # In case it is cut off from the driver.
                checkpointing.refuse_unsuited_options(context, "framework")
            case m.Damaged() if message.checkpoint == state.files.checkpoint:
                worker_group.skip_checkpoint(context, self, message.checkpoint, message.reason)
            case m.Note():
                self.notes[message.name] = message.text
            case m.StartOver() if group and not group.as_submitted:
                worker_group.start_over(context, self)
            case m.WorldSizes():
                self._note_sizes(context, message)
            case m.Failing() if group:
                agent.worker.failing = message
                group.note_trouble(context.now)
            case m.Exited() if group:
                self._note_exit(context, group, agent, message)

    def on_tick(self, context: Context) -> None:
        group = self.launched
        self.starts.note_tick(context.now, running=bool(group))
        if not group or group.launched_at is None:
            return
        if self.state.phase is JobPhase.FORMING and context.now - group.launched_at > _SET_UP:
            self._begin_training()
        long_running = group.started_at is not None and context.now - group.started_at > _UNSAVED_WARNING
        if long_running and not (group.stop or group.in_trouble or self.attached or self.state.files.has_save):
            context.warn_once(
                f"The script has made no save in {_UNSAVED_WARNING / 60:g} minutes. Unless it saves to storage of its "
                "own, a preemption would cost all of its steps."
            )

    @property
    def logged_generation(self) -> int:
        return 0

    def _note_start(self, context: Context, group: WorkerGroup) -> None:
        if group.started_at is None:
            group.started_at, self.state.files.current = context.now, True
            self.state.retrying = False
            progress.announce(context, len(group.agents))
            self._begin_training()

    def _begin_training(self) -> None:
        for agent in self.state.in_phase(Phase.SETTING_UP):
            agent.phase = Phase.MEMBER  # Its `since` stays, in case this turns out to be the set-up before `init()`.
        self.state.enter(JobPhase.TRAINING)

    def _switch_to_in_place(self, context: Context) -> None:
        """The workers keep running, and each is admitted to a generation once its set-up is over."""
        state, group = self.state, self.group
        if state.files.adapter_checkpoint:
            cause = "The job's checkpoint is that of a framework's training, and the script now calls init()."
            return context.finish("failed", f"{cause} Undo the change, or start over under another --name.")
        for agent in self.members:
            agent.worker.rank, agent.worker.generation, agent.worker.group_launch = None, None, 0
            if agent.phase is Phase.MEMBER:
                agent.phase = Phase.SETTING_UP
        if group and group.signalled:
            self.restart_all(context)
        elif group and group.in_trouble:
            self._blame(context)
        self.end_generation(context)
        state.mode = InPlaceMode(state)
        files.rewind(state, checkpoint=state.files.checkpoint)

    def _note_sizes(self, context: Context, suited: m.WorldSizes) -> None:
        """Limits add up, and last for the run: a script that has got past one meets it again after a restart."""
        state, listed, most = self.state, self.state.spec.world_sizes, self.state.spec.max_workers or math.inf
        state.suited_sizes = tuple(size for size in suited.sizes if size in (state.suited_sizes or suited.sizes))
        sizes = " or ".join(map(str, suited.sizes))
        text = f"The script suits only a world size of {sizes}: {suited.reason.rstrip('.')}."
        if not any(size <= most and (size in listed or not listed) for size in state.suited_sizes):
            return context.finish("failed", f"{text} Give --workers one of those.")
        context.warn_once(text, "info")
        if state.mode.world_size not in state.suited_sizes:
            state.mode.restart_all(context)

    def _note_exit(self, context: Context, group: WorkerGroup, agent: Agent, exited: m.Exited) -> None:
        if agent.node.id in self.state.notices and not group.signalled:  # It may have had SIGTERM from its node.
            stopping.plan(context, self, group)
            stopping.send_sigterm(context, self, group)
        if -exited.code in (signal.SIGKILL, signal.SIGTERM) and not (group.signalled or agent.worker.failing):
            return faults.note_crash(context, agent, exited)
        agent.worker.exited = exited
        context.move(agent, Phase.DONE)
        if exited.code:
            group.note_trouble(context.now)

    def recover(self, context: Context) -> None:
        if not (group := self.launched):
            return
        members, storing = self.members, self.storing
        lost = len(members) < len(group.agents)
        if lost and not group.captured_last:
            self.restart_all(context)  # A rank that had exited took its files with it.
        elif group.trouble_at is not None and not group.signalled:
            # A loss or a notice that explains the trouble may be heard of only after it.
            own_fault = len(members) == 1 or any(agent.worker.raised for agent in members)
            timeout = _NOTICE_LAG if own_fault else self.state.spec.heartbeat_timeout + 1
            if lost or any(agent.node.id in self.state.notices for agent in members):
                self.restart_all(context)
            elif context.now - group.trouble_at > timeout and not storing:  # A failure may end the job.
                self._blame(context)
        elif all(agent.phase is Phase.DONE for agent in members) and not self.round:
            if not group.captured_last:
                file_checkpoints.begin_round(context, self, group, "last")
            elif group.signalled:
                self.restart_all(context)
            elif not storing:
                context.finish("succeeded")

    def _blame(self, context: Context) -> None:
        """Counts a failure against the worker that most likely caused the others' errors."""
        members = self.members
        crashed = [a for a in members if a.worker.exited and a.worker.exited.code and not a.worker.failing]
        suspects = [*(a for a in members if a.worker.raised), *crashed, *(a for a in members if a.worker.failing)]
        if not suspects:
            self.restart_all(context)
        elif gpus.blames_in_worker_group(context, suspects[0]):
            if self.group and not self.state.outcome:
                self.restart_all(context)
        elif failing := suspects[0].worker.failing:
            faults.fail(context, suspects[0], "raised an exception", failing.traceback)
        elif exited := suspects[0].worker.exited:
            faults.note_crash(context, suspects[0], exited)

    def on_partition(self, context: Context, excluded: list[Agent], move_state: bool) -> None:
        """Open connections may work where new ones do not, so a group that still makes progress is left to run."""
        running, timeout = self.state.in_phase(*RUNNING), self.state.spec.heartbeat_timeout
        workers = (agent.worker for agent in running)
        moving = all(w.stall and context.now - w.stalled_at + w.stall.seconds < timeout for w in workers)
        if partitions.spans(running, self.state.network.cut) and not moving:
            self.interrupt(context)

    @property
    def checkpoint_writers(self) -> list[Agent]:
        group = self.launched
        willing = group and self.attached and not (group.in_trouble or group.signalled or group.halted)
        return self.members if willing else []

    @property
    def halting(self) -> bool:
        return bool(self.group and self.group.stop)

    def on_committed(self, context: Context, checkpoint: CheckpointId, halted: bool) -> None:
        self.state.setbacks, self.held = 0, None
        # `download` goes by the newest version.
        if files.is_unlisted(self.state) and not files.guards_result(self.state):
            self.state.files.unlisted = False
            files.commit(context, resumable=False)
        if halted and self.group:
            self.group.halted = True

    @property
    def has_unsaved_work(self) -> bool:
        return bool((self.group and self.group.started_at is not None) or self.storing)

    def postpone(self, later: Callable[[float], float]) -> None:
        self.pattern.postpone(later)
        if (group := self.group) and group.trouble_at is not None:
            group.trouble_at = later(group.trouble_at)
        if group and (stop := group.stop) and stop.deadline is not None and not stop.for_notice:
            stop.since, stop.deadline = later(stop.since), stop.deadline + later(stop.since) - stop.since

    def hang_watch(self) -> HangWatch:
        group, members = self.launched, self.members
        ending = not group or group.trouble_at is not None or (group.stop and group.stop.deadline is not None)
        ranks = [] if ending or self.state.in_phase(Phase.DONE) else members
        step_time = max((agent.worker.stall.step_time or 0 for agent in members if agent.worker.stall), default=0)
        return HangWatch(ranks, step_time, _SHORTEST_HANG_TIMEOUT, opaque=True)

    def awaited(self) -> tuple[list[Agent], Place]:
        return self.state.in_phase(*RUNNING), "on any worker"

    def last_files(self) -> LastFiles:
        resumable = not self.state.files.adapted
        return LastFiles(
            stored_on_success=True, resumable=resumable, mid_save=self.held == "save", round=self.rounds + 1
        )

    def describe(self, now: float) -> str | None:
        if (group := self.group) and self.state.phase is JobPhase.TRAINING:
            if group.stop:
                return "Waiting for the scripts to save and stop."
            if group.resize_since is not None and not self.attached:
                return f"Waiting up to {stopping.NEXT_SAVE:g} s for the script's next save, to change the world size."
        elif (self.round or (group and group.restoring)) and not self.state.in_phase(Phase.DONE):
            return files.MOVING
        return None
