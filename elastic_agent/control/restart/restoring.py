"""Puts the newest version of the job's files on every node, before scripts that restart together are launched."""

from __future__ import annotations

from elastic_agent.control import faults, files, placement
from elastic_agent.control.context import Turn
from elastic_agent.control.restart.state import Gang
from elastic_agent.control.state import Worker
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.versions import VersionInfo, resumable

_START_OVER = "Restore one from a backup, or start over under another --name."


def note_versions(turn: Turn, versions: list[VersionInfo], damage: list[str], checkpoint: CheckpointId | None) -> None:
    state, sync = turn.state, turn.state.sync
    for text in damage:
        turn.record("warning", f"Skipped the stored version {text}.")
    sync.versions, sync.checkpoint = versions, checkpoint
    sync.adapted = any(version.adapted for version in versions)
    sync.trained = bool(checkpoint) or any(version.trained for version in versions)
    state.starts.weights = versions[0].first_weights if versions else None
    if damage and not (sync.has_save or checkpoint):
        turn.finish("failed", f"Every stored version of the job's files is damaged. {_START_OVER}")


def restore_before_launch(turn: Turn, gang: Gang) -> None:
    """With nothing to fetch, the launch need not wait: each worker carries its orders out in turn."""
    state, sync = turn.state, turn.state.sync
    files.rewind_to_newest(state)
    sync.restores += 1
    gang.as_submitted = sync.tree.empty or any(version.is_empty for version in resumable(sync.versions)[:1])
    gang.restoring = set() if sync.tree.empty else set(gang.workers)
    gang.streams = {state.workers[worker].node.id: files.new_stream(state) for worker in gang.in_charge}
    for worker in state.gang_members:
        worker.restore = sync.restores
        fields = {"stream": gang.streams[worker.node.id], "watch": worker.id in gang.in_charge}
        turn.send([worker], files.restore_order(state, sync.restores, cuts_logs=not sync.adapted, **fields))


def note_restored(turn: Turn, worker: Worker, restored: m.Restored) -> None:
    state, gang = turn.state, turn.state.gang
    if restored.number != worker.restore:
        return
    if restored.problem and not state.has_trained:
        turn.finish("failed", f"{worker} {restored.problem}.")
    elif restored.problem:
        placement.bar(turn, worker, f"{worker} {restored.problem}.", placement.PAUSE_AFTER_PROBLEM)
        if gang and worker.id in gang.workers:
            faults.restart_all(turn)
    elif gang and worker.id in gang.restoring:
        if restored.damage:
            return _step_back(turn, restored.damage)
        gang.restoring.remove(worker.id)
        gang.latest_save = restored.latest_save


def start_over(turn: Turn) -> None:
    """The script has begun at step 0 among the files of later steps."""
    state = turn.state
    if state.gang and not state.gang.as_submitted:
        turn.record("info", "Restarting the scripts in the folder as it was submitted, since they begin at step 0.")
        faults.restart_all(turn)
        files.rewind(state)
        state.sync.capture = state.sync.held = None
        state.sync.versions = [files.commit(turn, is_empty=True)]


def _step_back(turn: Turn, damage: str) -> None:
    sync = turn.state.sync
    sync.versions.remove(resumable(sync.versions)[0])
    if not sync.has_save:
        turn.finish("failed", f"Every stored version of the job's files is damaged: {damage}. {_START_OVER}")
    else:
        turn.record("warning", f"Skipped the newest stored version of the job's files: {damage}.")
        faults.restart_all(turn)
