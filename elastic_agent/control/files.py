"""Keeps track of the job's files in both modes.

The driver holds no list of files, only a tree (`protocol.versions.Tree`) that says where the lists are: a stored
version or checkpoint, and how far each node's stream of later changes has come.
"""

from __future__ import annotations

from elastic_agent.control.actions import CommitVersion
from elastic_agent.control.context import Context
from elastic_agent.control.events import VersionsRead
from elastic_agent.control.state import State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.versions import Tree, VersionInfo, resumable, worth_keeping

START_OVER = "Restore one from a backup, or start over under another --name."
MOVING = "Moving the job's files through storage."
_MOST_REMEMBERED = 1000


def note_versions(context: Context, read: VersionsRead) -> None:
    """Takes in what earlier runs of the job have stored."""
    known, versions = context.state.files, read.versions
    for text in read.damage:
        context.record("warning", f"Skipped the stored version {text}.")
    known.versions, known.checkpoint, known.older = versions, read.checkpoint, read.older
    known.adapted = bool(known.adapter_checkpoint) or any(version.adapted for version in versions)
    known.trained = bool(read.checkpoint) or any(version.trained for version in versions)
    known.first_weights = versions[0].first_weights if versions else None
    if read.damage and not (known.has_save or read.checkpoint):
        context.finish("failed", f"Every stored version of the job's files is damaged. {START_OVER}")


def change(state: State, **fields: object) -> None:
    tree = state.files.tree
    state.files.tree = tree.model_copy(update=fields | {"serial": tree.serial + 1})


def rewind(state: State, checkpoint: CheckpointId | None = None, version: VersionInfo | None = None) -> None:
    """Takes the tree back to a checkpoint or a version, or with neither to the folder as it was submitted."""
    known, place = state.files, (version.run, version.number) if version else None
    known.tree = Tree(
        serial=known.tree.serial + 1, first_stream=known.streams + 1, version=place, checkpoint=checkpoint
    )
    known.current, known.unlisted, known.first_steps = False, False, {}


def new_stream(state: State) -> int:
    state.files.streams += 1
    return state.files.streams


def is_live(state: State, stream: int) -> bool:
    """Whether the stream is part of the tree. A rewind gives up all streams before it."""
    return stream >= max(1, state.files.tree.first_stream)


def note_stored(state: State, position: m.Position) -> None:
    (stream, number), tree = position, state.files.tree
    if stream >= tree.first_stream and number > tree.spans.get(stream, (0, 0))[1]:
        change(state, spans=tree.up_to({stream: number}).spans)


def note_writing(state: State, writing: m.Writing) -> None:
    wrote = state.files.wrote
    wrote[writing.path] = wrote.pop(writing.path, writing.creates)
    if len(wrote) > _MOST_REMEMBERED:
        del wrote[next(iter(wrote))]


def restore_order(state: State, number: int, tree: Tree, **fields: object) -> m.Restore:
    known = state.files
    order = m.Restore(number=number, tree=tree, rewinds=not known.current, trained=known.trained)
    return order.model_copy(update=fields | {"wrote": {} if known.current else dict(known.wrote)})


def commit(context: Context, news: str | None = None, **fields: object) -> VersionInfo:
    """Orders the tree to be stored as the next version. `news` says what it is, if the log is to mention it."""
    known = context.state.files
    known.commits, known.committing = known.commits + 1, known.committing + 1
    info = VersionInfo(
        run=context.state.run,
        number=known.commits,
        has_save=False,
        adapted=known.adapted,
        trained=known.trained,
        first_weights=known.first_weights,
    ).model_copy(update=fields)
    known.versions, known.listed = worth_keeping([info, *known.versions]), (known.tree.serial, context.now)
    context.actions.append(CommitVersion(info, known.tree, news))
    return info


def note_committed(context: Context, order: CommitVersion) -> None:
    state, checkpoints = context.state, context.state.checkpoints
    state.files.committing -= 1
    checkpoints.failing = None
    if order.news:
        checkpoints.step, checkpoints.committed_at, state.setbacks = None, context.now, 0
        context.record("checkpoint", f"Saved {order.news}.")


def guards_result(state: State) -> bool:
    """A finished job's files stay in place for `download` until a later run has made a checkpoint of its own."""
    versions, checkpoint = state.files.versions, state.files.checkpoint
    if not (versions and versions[0].final):
        return False
    if not checkpoint or checkpoint.run != state.run:
        return True
    # A checkpoint at the step of an older release's save is only that save, migrated.
    return checkpoint.serial == 1 and any(each.step == checkpoint.step for each in resumable(versions)[:1])


def is_unlisted(state: State) -> bool:
    """Whether storage has changes that are in no version yet, so that `download` would miss them."""
    known = state.files
    return known.unlisted or (known.tree.changed and known.listed[0] != known.tree.serial)


def at_checkpoint(state: State, shards: list[m.ShardSaved]) -> Tree:
    """The tree without what was captured after the checkpoint's step."""
    later = {stream: 0 for stream, first in state.files.first_steps.items() if first >= shards[0].checkpoint.step}
    return state.files.tree.up_to(later | dict(saved.files for saved in shards if saved.files))


def note_checkpoint(context: Context, checkpoint: CheckpointId, stored: Tree, has_files: bool) -> None:
    """A checkpoint has been committed with its own list of files, so later trees start from that list."""
    state, tree = context.state, context.state.files.tree
    state.files.add_checkpoint(checkpoint)
    if stored.first_stream != tree.first_stream or (tree.empty and not tree.regroups):
        return
    state.files.unlisted = is_unlisted(state)
    change(
        state,
        version=None,
        checkpoint=checkpoint if has_files else None,
        spans={stream: (stored.spans.get(stream, span[:1] * 2)[1], span[1]) for stream, span in tree.spans.items()},
        regroups=tuple(each for each in tree.regroups if each[0] > checkpoint.generation),
    )
    if not tree.empty:  # Agents that are cut off from the driver list their last checkpoint's files from this tree.
        context.send(state.mode.members, m.FilesNoted(tree=state.files.tree))
