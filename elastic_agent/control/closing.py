"""Once a job's outcome is known, its scripts are ended and their last files stored, whatever that outcome is."""

from __future__ import annotations

from elastic_agent.control import events, files
from elastic_agent.control.actions import ReleaseAgent, Send
from elastic_agent.control.budget import time_to_stop
from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, Closing, State
from elastic_agent.protocol import messages as m


def handle(context: Context, closing: Closing, event: events.Event | None) -> None:
    """`event` is None in the context that has ended the job."""
    state = context.state
    match event:
        case None:
            _begin(context, closing)
        case events.Received(message=m.LastStored() as stored):
            files.note_stored(state, stored.files)
            _release(context, closing, event.agent)
        case events.Received(message=m.StorageFailed(reason=reason)) | events.CommitFailed(reason=reason):
            closing.trouble = reason
        case events.Received() if event.agent in closing.agents:
            closing.agents[event.agent].heard = context.now
        case events.AgentGone():
            closing.lost |= event.agent in closing.agents
            _release(context, closing, event.agent)
        case events.VersionCommitted():
            state.sync.committing -= 1
        case events.DriverRestarted():
            for agent in closing.agents.values():
                agent.heard = context.now
        case events.Tick():
            silent = [a.id for a in closing.agents.values() if context.now - a.heard > 2 * state.spec.heartbeat_timeout]
            for number in silent:
                closing.lost = True
                _release(context, closing, number)
    _advance(context, closing)


def _begin(context: Context, closing: Closing) -> None:
    state, sync = context.state, context.state.sync
    # A script that has trained to its end has stored its files before it said so.
    due = not _succeeded(state) or (state.elastic and state.reference is None)
    streams: dict[str, int] = {}
    for agent in sorted(closing.agents.values(), key=lambda agent: -agent.worker.stream):
        if not (due and _may_store(state) and _has_files(state, agent)):
            _release(context, closing, agent.id)
            continue
        if agent.node.id not in streams:
            current = agent.worker.stream >= max(1, sync.tree.first_stream)
            streams[agent.node.id] = agent.worker.stream if current else files.new_stream(state)
        order = m.StoreLast(
            stream=streams[agent.node.id],
            round=0 if state.elastic else sync.captures + 1,
            datasets_too=_succeeded(state) and not sync.trained,
        )
        context.actions.append(Send((agent.id,), order))


def _has_files(state: State, agent: Agent) -> bool:
    """Its script is one of those that the tree goes on with, or else the job has had no others."""
    return agent.worker.launched and (
        agent.worker.stream >= max(1, state.sync.tree.first_stream) or not state.sync.trained
    )


def _may_store(state: State) -> bool:
    """What `download` has is not replaced with half a save, nor with the files of an earlier step."""
    sync = state.sync
    if _succeeded(state):
        return True
    gone_back = sync.trained and not (sync.in_memory or (not state.elastic and sync.gang_started))
    return not (gone_back or files.guards_result(state) or (sync.held and sync.held.has_save) or state.saves.failing)


def _advance(context: Context, closing: Closing) -> None:
    state, sync = context.state, context.state.sync
    if not closing.agents and not closing.listed:
        closing.listed = True
        if _succeeded(state) and closing.lost:
            state.outcome = "failed", "A worker was lost before its last files were stored. Submit the job again."
        elif _succeeded(state) and not (sync.tree.empty and not sync.versions):
            files.commit(context, final=True, resumable=not (state.elastic or sync.adapted))
        elif files.is_unlisted(state) and _may_store(state):
            files.commit(context, resumable=False)
    limit = state.spec.storage_timeout if _succeeded(state) else time_to_stop(state)
    late = context.now - closing.since > limit or (not _succeeded(state) and (closing.trouble or state.saves.failing))
    if closing.agents or sync.committing:
        if not late:
            return
        why = f": {closing.trouble}" if closing.trouble else ""
        if _succeeded(state):
            state.outcome = "failed", f"Its last files could not be stored in {limit:g} s (--storage-timeout){why}."
        else:
            context.record("warning", f"The job's last files could not be stored{why}.")
    for number in list(closing.agents):
        _release(context, closing, number)
    state.closing = None


def _succeeded(state: State) -> bool:
    return bool(state.outcome and state.outcome[0] == "succeeded")


def _release(context: Context, closing: Closing, agent: int) -> None:
    if closing.agents.pop(agent, None):
        context.actions.append(ReleaseAgent(agent))
