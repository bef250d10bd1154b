"""Turns what restarted scripts write on their nodes into versions in storage.

Every node copies its changes aside. Only if all could, with no rank dead in mid-write, are they uploaded and
made part of the next version.
"""

from __future__ import annotations

from elastic_agent.control import faults, files
from elastic_agent.control.actions import CommitVersion
from elastic_agent.control.context import Context
from elastic_agent.control.restart.save_pattern import by_save
from elastic_agent.control.restart.state import FileRound, Gang, Held
from elastic_agent.control.state import Agent, Phase
from elastic_agent.protocol import messages as m


def capture_last(context: Context, gang: Gang) -> None:
    if not context.state.sync.capture:
        _begin(context, gang, "last")


def advance(context: Context) -> None:
    state, sync, gang = context.state, context.state.sync, context.state.gang
    if capture := sync.capture:
        orphaned = not capture.accepted and capture.gang is not gang
        if orphaned or state.elastic or not capture.awaited <= state.agents.keys():
            sync.capture = None
            if capture.gang is gang:  # The other nodes may count their changes as stored.
                faults.restart_all(context)
        return
    if not gang or gang.launched_at is None or (gang.trouble_at is not None and not gang.signalled):
        return
    members = state.gang_members
    saved = [question for agent in members if (question := agent.worker.saved)]
    activities = {agent.activity for agent in members}
    in_set_up = sync.tree.checkpoint and gang.started_at is None  # The script is expected to call init().
    if len(saved) == len(gang.agents):
        _begin(context, gang, "save", saved[0])
    elif "writing" in activities or in_set_up or not _tidy(context) or all(a.phase is Phase.DONE for a in members):
        return
    elif "settled" in activities:
        _begin(context, gang, "at rest")
    elif sync.held and gang.pattern.overdue(context.now):
        gang.pattern.end_save()
        _commit_held(context)


def note_captured(context: Context, agent: Agent, captured: m.Captured) -> None:
    state, capture = context.state, context.state.sync.capture
    if not capture or captured.number != capture.number or capture.gang is not state.gang:
        return
    capture.answers[agent.id] = captured
    if not capture.awaited <= capture.answers.keys():
        return
    gang, members = capture.gang, state.gang_members
    whole = all(answer.whole for answer in capture.answers.values())
    capture.accepted = whole and _tidy(context)
    context.send(members, m.Verdict(number=capture.number, accepted=capture.accepted))
    gang.captured_last = capture.purpose == "last" and whole
    if not capture.accepted:
        state.sync.capture = None
        return
    if capture.saved:
        gang.halted = bool(gang.stop and 0 < gang.stop.request <= capture.saved.request)
        gang.request = 0 if capture.saved.request >= gang.request else gang.request
        state.saves.pause = capture.saved.seconds + context.now - capture.began_at
        for member in members:
            member.worker.saved = None
        if not gang.halted:
            context.send(members, m.Proceed())
    capture.awaited = {agent for agent, answer in capture.answers.items() if answer.changed}
    _merge_if_complete(context, capture)


def note_uploaded(context: Context, agent: Agent, uploaded: m.Uploaded) -> None:
    if (capture := context.state.sync.capture) and uploaded.number == capture.number:
        capture.uploads.append(uploaded.files)
        capture.awaited.discard(agent.id)
        _merge_if_complete(context, capture)


def note_committed(context: Context, commit: CommitVersion) -> None:
    state, saves = context.state, context.state.saves
    state.sync.committing -= 1
    saves.failing = None
    if commit.news:
        saves.step, saves.committed_at, state.setbacks = commit.version.step, context.now, 0
        context.record("checkpoint", f"Saved {commit.news}.")


def _begin(context: Context, gang: Gang, purpose: m.Purpose, saved: m.Saved | None = None) -> None:
    sync, members = context.state.sync, context.state.gang_members
    sync.captures += 1
    capture = sync.capture = FileRound(
        sync.captures, gang, purpose, context.now, {agent.id for agent in members}, saved
    )
    # A script that ends well without having trained was not fetching a dataset to train on.
    well = not gang.signalled and all(agent.worker.exited and not agent.worker.exited.code for agent in members)
    for agent in members:
        agent.activity = "clean"  # It reports anew.
        rank = gang.in_charge.index(agent.id) if agent.id in gang.in_charge else None
        order = m.Capture(number=capture.number, purpose=purpose, rank=rank, datasets_too=well and not sync.trained)
        context.send([agent], order)


def _tidy(context: Context) -> bool:
    """No rank has ended in a way that could leave half a file."""
    workers = [agent.worker for agent in context.state.gang_members]
    return all(s.exited.tidy if s.exited else not s.raised for s in workers)


def _merge_if_complete(context: Context, capture: FileRound) -> None:
    if capture.awaited:
        return
    state, sync, gang = context.state, context.state.sync, capture.gang
    sync.capture = None
    if capture.uploads and not capture.saved:
        _hold(context, capture)
        if not state.gang_attached:
            state.saves.duration = context.now - capture.began_at
    for position in capture.uploads:
        files.note_stored(state, position)
    if capture.saved:
        state.saves.duration, sync.held = state.saves.pause + context.now - capture.began_at, None
        _commit(context, f"a checkpoint at step {capture.saved.step}", has_save=True, step=capture.saved.step)
    elif sync.adapted or gang.pattern.complete or (capture.purpose == "last" and _finished_its_save(context, gang)):
        _commit_held(context)


def _finished_its_save(context: Context, gang: Gang) -> bool:
    """A script that ends by its own choice has, whatever its earlier saves were like."""
    workers = [agent.worker for agent in context.state.gang_members if gang is context.state.gang]
    chose = any(worker.exited and worker.exited.code >= 0 and not worker.failing for worker in workers)
    # SIGTERM may reach one rank before a save and another after it.
    cut_short = any(worker.failing or (worker.exited and worker.exited.code < 0) for worker in workers)
    return gang.halted or (chose and not gang.signalled_mid_save and not (cut_short and gang.pattern.sharded))


def _hold(context: Context, capture: FileRound) -> None:
    sync, pattern = context.state.sync, capture.gang.pattern
    answers = [capture.answers.get(agent) for agent in capture.gang.in_charge]
    has_save = any(answer and answer.has_save for answer in answers)
    # Pictures and the like are no part of a save, unless they come with one or while one is incomplete.
    named = [(node, path) for node, answer in enumerate(answers) if answer for path in answer.saved]
    saves = by_save(named) if has_save or not pattern.complete else []
    # With parts of several saves, some may be those that the held one still lacks.
    if len(saves) == 1 and has_save and pattern.begins_another(saves[0], capture.began_at):
        _commit_held(context)
    for parts in saves:
        pattern.add(parts, capture.began_at, context.now)
    sync.held = Held(has_save or bool(sync.held and sync.held.has_save))


def _commit_held(context: Context) -> None:
    state, sync = context.state, context.state.sync
    held, sync.held = sync.held, None
    if held and sync.adapted:
        if not files.guards_result(state):
            _commit(context, resumable=False)
    elif held:
        sync.saved_at = context.now if held.has_save else sync.saved_at
        _commit(context, "a new version of the script's files" if held.has_save else None, has_save=held.has_save)


def _commit(context: Context, news: str | None = None, **fields: object) -> None:
    """The next version starts from this one."""
    version, spans = files.commit(context, news, **fields), context.state.sync.tree.spans
    spans = {stream: (last, last) for stream, (_, last) in spans.items()}
    files.change(context.state, version=(version.run, version.number), checkpoint=None, spans=spans)
