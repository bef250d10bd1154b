"""Keeps the file tree in step with the training state, and tells each worker which stream its changes go to."""

from __future__ import annotations

from typing import TYPE_CHECKING

from elastic_agent.control import files
from elastic_agent.control.context import Context
from elastic_agent.control.state import RUNNING, Agent, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.versions import Tree

if TYPE_CHECKING:
    from elastic_agent.control.inplace.mode import InPlaceMode

# How often, at most, the files are listed as a version for `download`.
_LISTED_EVERY = 4.0


def restore_before_launch(context: Context, mode: InPlaceMode, agent: Agent) -> bool:
    """Orders the agent to put the job's files in place. Returns False if the launch has to wait."""
    state, known = context.state, context.state.files
    neighbours = [other for other in state.agents.values() if other.node.id == agent.node.id]
    running = [other for other in neighbours if other.phase in RUNNING]
    if not running:
        if any(other.phase is Phase.KILLING for other in neighbours):
            return False  # The node's last workers may still be writing.
        _note_if_lost(mode)
        if state.checkpoints.committing and not known.current:
            return False  # The newest checkpoint is about to appear.
        known.restores += 1
    agent.restore = running[0].restore if running else known.restores
    tree = known.tree if known.current else Tree(checkpoint=known.checkpoint)
    context.send([agent], files.restore_order(state, agent.restore, tree))
    return True


def note_entry(mode: InPlaceMode, agent: Agent, entered: m.Entered) -> None:
    """Must be called before the worker counts as a holder of the state."""
    state, known = mode.state, mode.state.files
    _note_if_lost(mode)
    known.trained = True
    if not agent.worker.entered:
        agent.worker.entered_at = entered.step
    if entered.source in ("checkpoint", "set-up"):
        files.rewind(state, checkpoint=entered.checkpoint)
        known.checkpoint, known.current = entered.checkpoint, True
    elif entered.source == "kept" and all(number < entered.generation for number, _ in known.tree.regroups):
        files.change(state, regroups=(*known.tree.regroups, (entered.generation, entered.commits)))


def serve(context: Context, mode: InPlaceMode) -> None:
    """Answers the workers that wait for the tree, and keeps what `download` gives up to date."""
    state, known = context.state, context.state.files
    asking = [agent for agent in state.agents.values() if agent.worker.tree_wanted]
    if asking and not known.current:
        if mode.live and not all(member.worker.entered for member in mode.members):
            return  # The rank that has loaded the state is yet to say which checkpoint that was.
        # The state has come from a rank that was lost before the driver heard from it.
        if all(agent.worker.entered_at == (known.checkpoint.step if known.checkpoint else 0) for agent in asking):
            files.rewind(state, checkpoint=known.checkpoint)
        known.current = True
    for agent in asking:
        request, agent.worker.tree_wanted = agent.worker.tree_wanted, 0
        context.send([agent], m.TreeGiven(request=request, tree=known.tree, stream=_stream_of(state, agent)))
    due = context.now - known.listed[1] >= _LISTED_EVERY and not known.committing
    if due and known.current and files.is_unlisted(state) and not files.guards_result(state):
        known.unlisted, members = False, mode.members
        files.commit(context, resumable=False, generation=mode.generation)
        heirs = [agent for agent in members if agent.node.id != members[0].node.id]  # The first may become rank 0.
        context.send(heirs[:1], m.FilesNoted(tree=known.tree, prefetch=True))


def _stream_of(state: State, agent: Agent) -> int:
    """The workers that run on a node together share one stream."""
    if not files.is_live(state, agent.worker.stream):
        running = [other for other in state.in_phase(*RUNNING) if other.node.id == agent.node.id]
        shared = max((other.worker.stream for other in running), default=0)
        if not files.is_live(state, shared):
            state.files.first_steps[shared := files.new_stream(state)] = agent.worker.entered_at
        agent.worker.stream = shared
    return agent.worker.stream


def _note_if_lost(mode: InPlaceMode) -> None:
    """Once no worker has the state, the job goes back to a checkpoint, and so must the files."""
    mode.state.files.current &= bool(mode.holders or mode.leavers)
