"""Gathers a worker group, puts the job's newest files on its nodes, and launches it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from elastic_agent.control import checkpointing, files, launching, placement
from elastic_agent.control.actions import ListCheckpoints
from elastic_agent.control.context import Context
from elastic_agent.control.state import RUNNING, UNPREPARED, Agent, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.versions import resumable

if TYPE_CHECKING:
    from elastic_agent.control.restart.mode import RestartMode

# How long idle agents wait for others that are still starting.
GATHER = 5.0


@dataclass
class Stop:
    """A planned end of a worker group."""

    since: float
    deadline: float | None = None
    for_notice: bool = False


@dataclass
class WorkerGroup:
    """Workers that start and stop together."""

    agents: list[int]  # In rank order.
    in_charge: list[int]  # One agent on each node, which handles that node's files.
    restoring: set[int] = field(default_factory=set)
    streams: dict[str, int] = field(default_factory=dict)  # By node, once the restore has been ordered.
    as_submitted: bool = True  # No stored file is restored.
    latest_save: str | None = None  # The path of the script's own newest save, among the restored files.
    launched_at: float | None = None
    started_at: float | None = None  # When the script showed that it trains.
    resize_since: float | None = None
    trouble_at: float | None = None  # When a rank failed, perhaps only because of a loss.
    stop: Stop | None = None
    signalled: bool = False  # The workers have been sent SIGTERM.
    signalled_mid_save: bool = False
    halted: bool = False  # The workers have saved on request, and stand still.
    captured_last: bool = False

    @property
    def in_trouble(self) -> bool:
        """Whether a rank has failed. An error after SIGTERM is no bug of the script's."""
        return self.trouble_at is not None and not self.signalled

    def note_trouble(self, now: float) -> None:
        self.trouble_at = now if self.trouble_at is None else self.trouble_at


def advance_launch(context: Context, mode: RestartMode) -> None:
    state = context.state
    if mode.launched or not launching.may_launch(state):
        return
    if mode.group and not _still_fits(state, mode.group, len(mode.members)):
        mode.group = None
    if not (group := mode.group or _gather(context, mode)):
        return
    if not (group.streams or mode.storing or state.checkpoints.listing):
        last, mode.last_launched = mode.last_launched, []
        if last and state.files.adapted and state.agents.keys().isdisjoint(last):
            # They may only have been cut off from the driver, and then have committed a last checkpoint.
            state.checkpoints.listing = True
            context.actions.append(ListCheckpoints())
        else:
            _order_restore(context, mode, group)
    if group.streams and not group.restoring:
        _launch(context, mode, group)


def note_restored(context: Context, mode: RestartMode, group: WorkerGroup, agent: Agent, restored: m.Restored) -> None:
    if restored.number != agent.restore or agent.id not in group.restoring:
        return
    if restored.damage and (checkpoint := context.state.files.tree.checkpoint):
        return skip_checkpoint(context, mode, checkpoint, restored.damage)
    if restored.damage:
        return _skip_version(context, mode, restored.damage)
    group.restoring.remove(agent.id)
    group.latest_save = restored.latest_save


def start_over(context: Context, mode: RestartMode) -> None:
    """The script has begun at step 0 among the files of later steps."""
    context.record("info", "Restarting the scripts in the folder as it was submitted, since they begin at step 0.")
    mode.restart_all(context)
    files.rewind(context.state)
    mode.round = mode.held = context.state.files.checkpoint = None
    context.state.files.older = ()
    context.state.files.versions = [files.commit(context, is_empty=True)]


def _still_fits(state: State, group: WorkerGroup, size: int) -> bool:
    """A loss or a `scale` may come while the group's files are being restored."""
    return state.fewest_workers <= size <= state.most_workers and len(group.agents) == size == state.allowed(size)


def _gather(context: Context, mode: RestartMode) -> WorkerGroup | None:
    state = context.state
    idle = placement.choose(state, state.in_phase(Phase.IDLE), context.now)
    if state.in_phase(*RUNNING, Phase.KILLING) or mode.round or len(idle) < state.fewest_workers:
        return None
    coming = any(map(state.expects, state.in_phase(*UNPREPARED)))
    if coming and len(idle) < state.most_workers and context.now - min(agent.since for agent in idle) < GATHER:
        return None
    if mode.held == "save":
        context.record("warning", "The newest save lacks files that earlier ones had, so the one before is used.")
    nodes = launching.by_node(idle[: state.allowed(len(idle))])
    mode.held, mode.pattern = None, mode.pattern.for_next_group(len(nodes))
    mode.group = WorkerGroup([agent.id for node in nodes for agent in node], [node[0].id for node in nodes])
    return mode.group


def _order_restore(context: Context, mode: RestartMode, group: WorkerGroup) -> None:
    """With nothing to fetch, the launch need not wait for an answer, since each agent obeys its orders in sequence."""
    state, known = context.state, context.state.files
    versions = resumable(known.versions)
    if known.checkpoint and known.checkpoint.run >= max((each.run for each in versions if each.has_save), default=0):
        files.rewind(state, checkpoint=known.checkpoint)
    else:
        files.rewind(state, version=next(iter(versions), None))
    known.restores += 1
    group.as_submitted = known.tree.empty or bool(known.tree.version and versions[0].is_empty)
    group.restoring = set() if known.tree.empty else set(group.agents)
    group.streams = {state.agents[number].node.id: files.new_stream(state) for number in group.in_charge}
    for agent in mode.members:
        agent.restore = known.restores
        fields = {"stream": group.streams[agent.node.id], "watch": agent.id in group.in_charge}
        fields["node_rank"] = list(group.streams).index(agent.node.id)
        context.send(
            [agent], files.restore_order(state, agent.restore, known.tree, cuts_logs=not known.adapted, **fields)
        )


def skip_checkpoint(context: Context, mode: RestartMode, checkpoint: CheckpointId, damage: str) -> None:
    """An adapter's checkpoint has a damaged shard or file, so its tensors and files both go back to the one before."""
    known = context.state.files
    known.checkpoint, known.older = next(iter(known.older), None), known.older[1:]
    context.record("warning", f"Skipped the checkpoint at step {checkpoint.step}: {damage}.")
    if known.has_save:
        mode.restart_all(context)
    else:
        context.finish("failed", f"Every checkpoint of the job is damaged: {damage}. {files.START_OVER}")


def _skip_version(context: Context, mode: RestartMode, damage: str) -> None:
    known = context.state.files
    known.versions.remove(resumable(known.versions)[0])
    if known.has_save:
        context.record("warning", f"Skipped the newest stored version of the job's files: {damage}.")
        mode.restart_all(context)
    else:
        context.finish("failed", f"Every stored version of the job's files is damaged: {damage}. {files.START_OVER}")


def _launch(context: Context, mode: RestartMode, group: WorkerGroup) -> None:
    state, members = context.state, mode.members
    version = next((each for each in state.files.versions if (each.run, each.number) == state.files.tree.version), None)
    checkpoint = state.files.tree.checkpoint and state.files.adapter_checkpoint
    step = checkpoint.step if checkpoint else version.step if version else None  # Older releases saved in versions.
    if step is not None:
        context.record("resume", f"Resumed from the checkpoint at step {step}.")
    elif version and group.latest_save:
        context.record("resume", f"Starting with the job's stored files. The newest save is {group.latest_save}.")
    if checkpoint or not state.files.tree.checkpoint:
        state.checkpoints.resume_from(step)
    checkpointing.reset_timer(state)
    mode.generation, mode.last_launched = mode.generation + 1, group.agents
    state.step, state.metrics, group.launched_at = step or 0, {}, context.now
    env = {m.NOTES_VARIABLE: json.dumps(mode.notes), m.AS_SUBMITTED_VARIABLE: str(int(group.as_submitted))}
    env[m.CHECKPOINT_VARIABLE] = checkpoint.folder if checkpoint else ""
    launching.launch(context, members, env)
    for rank, agent in enumerate(members):
        agent.worker.rank, agent.worker.stream = rank, group.streams[agent.node.id]
        agent.worker.generation = agent.worker.group_launch = mode.generation
