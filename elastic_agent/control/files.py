"""Keeps track of the job's files. The driver holds no list of them, only a tree that says where the lists are.

This module has what all scripts share, and the answers to those that recover in place.
"""

from __future__ import annotations

from elastic_agent.control.actions import CommitVersion
from elastic_agent.control.context import Context
from elastic_agent.control.state import RUNNING, Agent, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.versions import Tree, VersionInfo, resumable, worth_keeping

# How often, at most, the files of a job that recovers in place are listed for `download`.
_LISTED_EVERY = 4.0
_MOST_REMEMBERED = 1000


def change(state: State, **fields: object) -> None:
    tree = state.sync.tree
    state.sync.tree = tree.model_copy(update=fields | {"serial": tree.serial + 1})


def rewind(state: State, checkpoint: CheckpointId | None = None, version: VersionInfo | None = None) -> None:
    """With neither, to the folder as it was submitted."""
    sync, place = state.sync, (version.run, version.number) if version else None
    sync.tree = Tree(serial=sync.tree.serial + 1, first_stream=sync.streams + 1, version=place, checkpoint=checkpoint)
    sync.in_memory, sync.gang_started, sync.unlisted, sync.first_steps = False, False, False, {}


def rewind_to_newest(state: State) -> None:
    """To what a script that starts now would resume from."""
    checkpoint, version = state.sync.checkpoint, next(iter(resumable(state.sync.versions)), None)
    saves = [each.run for each in resumable(state.sync.versions) if each.has_save]
    if state.elastic or (checkpoint and checkpoint.run >= max(saves, default=0)):
        rewind(state, checkpoint=checkpoint)
    else:
        rewind(state, version=version)


def new_stream(state: State) -> int:
    state.sync.streams += 1
    return state.sync.streams


def note_stored(state: State, position: tuple[int, int]) -> None:
    (stream, number), tree = position, state.sync.tree
    if stream >= tree.first_stream and number > tree.spans.get(stream, (0, 0))[1]:
        change(state, spans=tree.up_to({stream: number}).spans)


def note_writing(state: State, writing: m.Writing) -> None:
    wrote = state.sync.wrote
    wrote[writing.path] = wrote.pop(writing.path, writing.creates)
    if len(wrote) > _MOST_REMEMBERED:
        del wrote[next(iter(wrote))]


def restore_order(state: State, number: int, **fields: object) -> m.Restore:
    sync = state.sync
    rewinds = not sync.in_memory
    tree = Tree(checkpoint=sync.checkpoint) if rewinds and state.elastic else sync.tree
    order = m.Restore(number=number, tree=tree, rewinds=rewinds, trained=sync.trained)
    return order.model_copy(update=fields | {"wrote": dict(sync.wrote) if rewinds else {}})


def commit(context: Context, news: str | None = None, **fields: object) -> VersionInfo:
    """Has the tree as it is now stored as the next version."""
    state, sync = context.state, context.state.sync
    sync.commits, sync.committing = sync.commits + 1, sync.committing + 1
    info = VersionInfo(
        run=state.run,
        number=sync.commits,
        generation=state.generations.number,
        has_save=False,
        adapted=sync.adapted,
        trained=sync.trained,
        first_weights=state.starts.weights,
    ).model_copy(update=fields)
    sync.versions, sync.listed = worth_keeping([info, *sync.versions]), (sync.tree.serial, context.now)
    context.actions.append(CommitVersion(info, sync.tree, news))
    return info


def guards_result(state: State) -> bool:
    """A finished job's files stay in place for `download` until a later run has made a save of its own."""
    sync = state.sync
    return bool(sync.versions and sync.versions[0].final) and not (sync.checkpoint and sync.checkpoint.run == state.run)


def prepare_launch(context: Context, agent: Agent) -> bool:
    """For a script that recovers in place. False while the last scripts on its node may still be writing."""
    state = context.state
    neighbours = [other for other in state.agents.values() if other.node.id == agent.node.id]
    running = [other for other in neighbours if other.phase in RUNNING]
    if not running and any(other.phase is Phase.KILLING for other in neighbours):
        return False
    if not running:
        _note_if_lost(state)
        if state.saves.committing and not state.sync.in_memory:
            return False  # The newest checkpoint is about to appear.
        state.sync.restores += 1
    agent.restore = running[0].restore if running else state.sync.restores
    context.send([agent], restore_order(state, agent.restore))
    return True


def note_entry(state: State, agent: Agent, entered: m.Entered) -> None:
    """Before the worker counts as a holder of the state."""
    sync = state.sync
    _note_if_lost(state)
    sync.trained = True
    if not agent.worker.entered:
        agent.worker.entered_at = entered.step
    if entered.source in ("checkpoint", "set-up"):
        rewind(state, checkpoint=entered.checkpoint)
        sync.checkpoint, sync.in_memory = entered.checkpoint, True
    elif entered.source == "kept" and all(number < entered.generation for number, _ in sync.tree.regroups):
        change(state, regroups=(*sync.tree.regroups, (entered.generation, entered.unit)))


def at_checkpoint(state: State, shards: list[m.ShardSaved]) -> Tree:
    """The tree without what was captured after the checkpoint's step."""
    sync, step = state.sync, shards[0].checkpoint.step
    later = {stream: 0 for stream, first in sync.first_steps.items() if first >= step}
    positions = later | dict(saved.files for saved in shards if saved.files)
    spans = sync.tree.up_to(positions).spans
    return sync.tree.model_copy(update={"spans": spans})


def note_checkpoint(context: Context, checkpoint: CheckpointId, stored: Tree, has_files: bool) -> None:
    """Later trees start from the checkpoint's own list."""
    state, tree = context.state, context.state.sync.tree
    state.sync.checkpoint = checkpoint
    if stored.first_stream != tree.first_stream or (tree.empty and not tree.regroups):
        return
    listed = state.sync.listed[0] == tree.serial
    change(
        state,
        version=None,
        checkpoint=checkpoint if has_files else None,
        spans={stream: (stored.spans.get(stream, span[:1] * 2)[1], span[1]) for stream, span in tree.spans.items()},
        regroups=tuple(each for each in tree.regroups if each[0] > checkpoint.generation),
    )
    state.sync.unlisted |= tree.changed and not listed
    if not tree.empty:  # Workers that are cut off list their last checkpoint's files from this.
        context.send(state.members, m.FilesNoted(tree=state.sync.tree))


def serve(context: Context) -> None:
    """Answers the scripts that wait for the tree, and keeps what `download` gives up to date."""
    state, sync = context.state, context.state.sync
    if not state.elastic:
        return
    asking = [agent for agent in state.agents.values() if agent.worker.tree_wanted]
    if asking and not sync.in_memory:
        if state.generations.live and not all(member.worker.entered for member in state.members):
            return  # The rank that has loaded the state is yet to say which.
        # The state has come from a rank that was lost before it was heard.
        if all(agent.worker.entered_at == (sync.checkpoint.step if sync.checkpoint else 0) for agent in asking):
            rewind(state, checkpoint=sync.checkpoint)
        sync.in_memory = True
    for agent in asking:
        request, agent.worker.tree_wanted = agent.worker.tree_wanted, 0
        context.send([agent], m.TreeGiven(request=request, tree=sync.tree, stream=stream_of(state, agent)))
    due = context.now - sync.listed[1] >= _LISTED_EVERY and not sync.committing
    if due and sync.in_memory and is_unlisted(state) and not guards_result(state):
        sync.unlisted = False
        commit(context, resumable=False)
        heirs = [agent for agent in state.members if agent.node.id != state.members[0].node.id]
        context.send(heirs[:1], m.FilesNoted(tree=sync.tree, prefetch=True))


def is_unlisted(state: State) -> bool:
    sync = state.sync
    return sync.unlisted or (sync.tree.changed and sync.listed[0] != sync.tree.serial)


def stream_of(state: State, agent: Agent) -> int:
    """The scripts that run on a node together share one."""
    sync = state.sync
    if agent.worker.stream < max(1, sync.tree.first_stream):
        running = [other for other in state.in_phase(*RUNNING) if other.node.id == agent.node.id]
        shared = max((other.worker.stream for other in running), default=0)
        if shared < max(1, sync.tree.first_stream):
            sync.first_steps[shared := new_stream(state)] = agent.worker.entered_at
        agent.worker.stream = shared
    return agent.worker.stream


def _note_if_lost(state: State) -> None:
    state.sync.in_memory &= bool(state.holders or state.in_phase(Phase.LEAVING))
