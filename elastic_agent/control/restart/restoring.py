"""Puts the newest version of the job's files on every node, before scripts that restart together are launched."""

from __future__ import annotations

from elastic_agent.control import faults, files, placement
from elastic_agent.control.context import Context
from elastic_agent.control.restart.state import Gang
from elastic_agent.control.state import Agent
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.versions import VersionInfo, resumable

_START_OVER = "Restore one from a backup, or start over under another --name."


def note_versions(
    context: Context, versions: list[VersionInfo], damage: list[str], checkpoint: CheckpointId | None
) -> None:
    state, sync = context.state, context.state.sync
    for text in damage:
        context.record("warning", f"Skipped the stored version {text}.")
    sync.versions, sync.checkpoint = versions, checkpoint
    sync.adapted = any(version.adapted for version in versions)
    sync.trained = bool(checkpoint) or any(version.trained for version in versions)
    state.starts.weights = versions[0].first_weights if versions else None
    if damage and not (sync.has_save or checkpoint):
        context.finish("failed", f"Every stored version of the job's files is damaged. {_START_OVER}")


def restore_before_launch(context: Context, gang: Gang) -> None:
    """With nothing to fetch, the launch need not wait: each worker carries its orders out in context."""
    state, sync = context.state, context.state.sync
    files.rewind_to_newest(state)
    sync.restores += 1
    gang.as_submitted = sync.tree.empty or any(version.is_empty for version in resumable(sync.versions)[:1])
    gang.restoring = set() if sync.tree.empty else set(gang.agents)
    gang.streams = {state.agents[agent].node.id: files.new_stream(state) for agent in gang.in_charge}
    for agent in state.gang_members:
        agent.restore = sync.restores
        fields = {"stream": gang.streams[agent.node.id], "watch": agent.id in gang.in_charge}
        context.send([agent], files.restore_order(state, sync.restores, cuts_logs=not sync.adapted, **fields))


def note_restored(context: Context, agent: Agent, restored: m.Restored) -> None:
    state, gang = context.state, context.state.gang
    if restored.number != agent.restore:
        return
    if restored.problem and not state.has_trained:
        context.finish("failed", f"{agent} {restored.problem}.")
    elif restored.problem:
        placement.bar(context, agent, f"{agent} {restored.problem}.", placement.PAUSE_AFTER_PROBLEM)
        if gang and agent.id in gang.agents:
            faults.restart_all(context)
    elif gang and agent.id in gang.restoring:
        if restored.damage:
            return _step_back(context, restored.damage)
        gang.restoring.remove(agent.id)
        gang.latest_save = restored.latest_save


def start_over(context: Context) -> None:
    """The script has begun at step 0 among the files of later steps."""
    state = context.state
    if state.gang and not state.gang.as_submitted:
        context.record("info", "Restarting the scripts in the folder as it was submitted, since they begin at step 0.")
        faults.restart_all(context)
        files.rewind(state)
        state.sync.capture = state.sync.held = None
        state.sync.versions = [files.commit(context, is_empty=True)]


def _step_back(context: Context, damage: str) -> None:
    sync = context.state.sync
    sync.versions.remove(resumable(sync.versions)[0])
    if not sync.has_save:
        context.finish("failed", f"Every stored version of the job's files is damaged: {damage}. {_START_OVER}")
    else:
        context.record("warning", f"Skipped the newest stored version of the job's files: {damage}.")
        faults.restart_all(context)
