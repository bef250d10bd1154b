"""Turns the files that a script writes on its nodes into versions in storage, which a restart resumes from.

The driver leads a round, in which every node copies its changes aside. They are uploaded, and become part of the next
version, only if all nodes could do so and no rank has died in mid-write.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from elastic_agent.control import files
from elastic_agent.control.context import Context
from elastic_agent.control.restart.save_pattern import by_save
from elastic_agent.control.restart.worker_group import WorkerGroup
from elastic_agent.control.state import Agent, Phase
from elastic_agent.protocol import messages as m

if TYPE_CHECKING:
    from elastic_agent.control.restart.mode import RestartMode


@dataclass
class FileRound:
    number: int
    group: WorkerGroup
    purpose: m.Purpose
    began_at: float
    awaited: set[int]  # The agents whose copies are awaited, and then those whose uploads are.
    accepted: bool = False
    answers: dict[int, m.Captured] = field(default_factory=dict)
    uploads: list[m.Position] = field(default_factory=list)


def advance(context: Context, mode: RestartMode) -> None:
    state, group, members = context.state, mode.launched, mode.members
    if current := mode.round:
        orphaned = not current.accepted and current.group is not group
        if orphaned or not current.awaited <= state.agents.keys():
            mode.round = None
            if current.group is group:  # The other nodes may count their changes as stored.
                mode.restart_all(context)
        return
    if not group or group.in_trouble:
        return
    activities = {agent.activity for agent in members}
    in_set_up = state.files.tree.checkpoint and group.started_at is None  # The script is expected to call init().
    if "writing" in activities or in_set_up or not _tidy(mode) or all(a.phase is Phase.DONE for a in members):
        return
    if "settled" in activities:
        begin_round(context, mode, group, "at rest")
    elif mode.held and mode.pattern.overdue(context.now):
        mode.pattern.end_save()
        _commit_held(context, mode)


def begin_round(context: Context, mode: RestartMode, group: WorkerGroup, purpose: m.Purpose) -> None:
    members = mode.members
    mode.rounds += 1
    mode.round = FileRound(mode.rounds, group, purpose, context.now, {agent.id for agent in members})
    # A script that ends well without having trained was not fetching a dataset to train on.
    ended_well = not group.signalled and all(a.worker.exited and not a.worker.exited.code for a in members)
    datasets_too = ended_well and not context.state.files.trained
    for agent in members:
        agent.activity = "clean"  # The agent reports anew after the round.
        rank = group.in_charge.index(agent.id) if agent.id in group.in_charge else None
        context.send([agent], m.Capture(number=mode.rounds, purpose=purpose, rank=rank, datasets_too=datasets_too))


def note_captured(context: Context, mode: RestartMode, agent: Agent, captured: m.Captured) -> None:
    current = mode.round
    if not current or captured.number != current.number or current.group is not mode.group:
        return
    current.answers[agent.id] = captured
    if not current.awaited <= current.answers.keys():
        return
    group, members = current.group, mode.members
    whole = all(answer.whole for answer in current.answers.values())
    current.accepted = whole and _tidy(mode)
    context.send(members, m.Verdict(number=current.number, accepted=current.accepted))
    group.captured_last = current.purpose == "last" and whole
    if not current.accepted:
        mode.round = None
        return
    current.awaited = {number for number, answer in current.answers.items() if answer.changed}
    _end_if_uploaded(context, mode, current)


def note_uploaded(context: Context, mode: RestartMode, agent: Agent, uploaded: m.Uploaded) -> None:
    if (current := mode.round) and uploaded.number == current.number:
        current.uploads.append(uploaded.files)
        current.awaited.discard(agent.id)
        _end_if_uploaded(context, mode, current)


def _tidy(mode: RestartMode) -> bool:
    """Whether no rank has ended in a way that could leave half a file."""
    return all(a.worker.exited.tidy if a.worker.exited else not a.worker.raised for a in mode.members)


def _end_if_uploaded(context: Context, mode: RestartMode, ended: FileRound) -> None:
    if ended.awaited:
        return
    state, seconds = context.state, context.now - ended.began_at
    mode.round = None
    if ended.uploads:
        _hold(context, mode, ended)
        if not mode.attached:
            state.checkpoints.duration = seconds
    for position in ended.uploads:
        files.note_stored(state, position)
    if state.files.adapted or mode.pattern.complete or (ended.purpose == "last" and _finished(mode, ended.group)):
        _commit_held(context, mode)


def _finished(mode: RestartMode, group: WorkerGroup) -> bool:
    """A script that ends by its own choice has finished its save, whatever files its earlier saves had."""
    workers = [agent.worker for agent in mode.members if group is mode.group]
    chose = any(worker.exited and worker.exited.code >= 0 and not worker.failing for worker in workers)
    # SIGTERM may reach one rank before a save and another after it.
    cut_short = any(worker.failing or (worker.exited and worker.exited.code < 0) for worker in workers)
    return chose and not group.signalled_mid_save and not (cut_short and mode.pattern.sharded)


def _hold(context: Context, mode: RestartMode, ended: FileRound) -> None:
    """Keeps a round's uploads out of any version until the save that they belong to is complete."""
    answers = [ended.answers.get(number) for number in ended.group.in_charge]
    has_save = any(answer and answer.has_save for answer in answers)
    # Pictures and the like are no part of a save, unless they come with one or while one is incomplete.
    named = [(node, path) for node, answer in enumerate(answers) if answer for path in answer.saved]
    saves = by_save(named) if has_save or not mode.pattern.complete else []
    # With parts of several saves, some may be those that the held one still lacks.
    if len(saves) == 1 and has_save and mode.pattern.begins_another(saves[0], ended.began_at):
        _commit_held(context, mode)
    for parts in saves:
        mode.pattern.add(parts, ended.began_at, context.now)
    mode.held = "save" if has_save or mode.held == "save" else "other files"


def _commit_held(context: Context, mode: RestartMode) -> None:
    held, mode.held = mode.held, None
    if held and context.state.files.adapted:
        if files.guards_result(context.state):
            return
        if mode.launched and not any(agent.worker.attached for agent in mode.members):
            _commit(context, resumable=False)
        else:  # A checkpoint may be under way, and its files must not start from a version of a later step.
            files.commit(context, resumable=False)
    elif held == "save":
        mode.saved_at = context.now
        _commit(context, "a new version of the script's files", has_save=True)
    elif held:
        _commit(context)


def _commit(context: Context, news: str | None = None, **fields: object) -> None:
    """Commits a version, and makes later trees start from it."""
    version, spans = files.commit(context, news, **fields), context.state.files.tree.spans
    spans = {stream: (last, last) for stream, (_, last) in spans.items()}
    files.change(context.state, version=(version.run, version.number), checkpoint=None, spans=spans)
