"""Once a job has its outcome, whatever that is, ends its workers, stores their last files and releases the agents."""

from __future__ import annotations

from elastic_agent.control import events, files
from elastic_agent.control.actions import ReleaseAgent
from elastic_agent.control.budget import time_to_stop
from elastic_agent.control.context import Context
from elastic_agent.control.state import Closing, JobPhase, State
from elastic_agent.protocol import messages as m


def handle(context: Context, closing: Closing, event: events.Event | None) -> None:
    """`event` is None right after the event that has ended the job."""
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
            state.files.committing -= 1
        case events.DriverRestarted():
            for agent in closing.agents.values():
                agent.heard = context.now
        case events.Tick():
            for agent in list(closing.agents.values()):
                if context.now - agent.heard > 2 * state.spec.heartbeat_timeout:
                    closing.lost = True
                    _release(context, closing, agent.id)
    _advance(context, closing)


def _begin(context: Context, closing: Closing) -> None:
    state, last = context.state, context.state.mode.last_files()
    due = _may_store(state) and not (_succeeded(state) and last.stored_on_success)
    streams: dict[str, int] = {}
    for agent in sorted(closing.agents.values(), key=lambda agent: -agent.worker.stream):
        live = files.is_live(state, agent.worker.stream)
        # A worker's files count if the tree goes on from them, or if the job has not trained and so has no others.
        if not (due and agent.worker.launched and (live or not state.files.trained)):
            _release(context, closing, agent.id)
            continue
        if agent.node.id not in streams:
            streams[agent.node.id] = agent.worker.stream if live else files.new_stream(state)
        datasets_too = _succeeded(state) and not state.files.trained
        context.send([agent], m.StoreLast(stream=streams[agent.node.id], round=last.round, datasets_too=datasets_too))


def _may_store(state: State) -> bool:
    """What `download` has must not be replaced with half a save, nor with the files of an earlier step."""
    gone_back, mid_save = state.files.trained and not state.files.current, state.mode.last_files().mid_save
    return _succeeded(state) or not (gone_back or mid_save or files.guards_result(state) or state.checkpoints.failing)


def _advance(context: Context, closing: Closing) -> None:
    state, last = context.state, context.state.mode.last_files()
    if not closing.agents and not closing.listed:
        closing.listed = True
        if _succeeded(state) and closing.lost:
            state.outcome = "failed", "A worker was lost before its last files were stored. Submit the job again."
        elif _succeeded(state) and (state.files.versions or not state.files.tree.empty):
            files.commit(context, final=True, resumable=last.resumable, generation=last.generation)
        elif files.is_unlisted(state) and _may_store(state):
            files.commit(context, resumable=False, generation=last.generation)
    limit = state.spec.storage_timeout if _succeeded(state) else time_to_stop(state)
    late = context.now - closing.since > limit or (
        not _succeeded(state) and (closing.trouble or state.checkpoints.failing)
    )
    if closing.agents or state.files.committing:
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
    state.enter(JobPhase.ENDED)


def _succeeded(state: State) -> bool:
    return bool(state.outcome and state.outcome[0] == "succeeded")


def _release(context: Context, closing: Closing, agent: int) -> None:
    if closing.agents.pop(agent, None):
        context.actions.append(ReleaseAgent(agent))
