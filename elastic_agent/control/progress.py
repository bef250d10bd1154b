"""How far the job has come, and the numbers that its script logs."""

from __future__ import annotations

from elastic_agent.control.actions import Report
from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.history import has_room


def note_progress(state: State, agent: Agent, progress: m.Progress, now: float) -> None:
    if not agent.worker.left:
        agent.worker.position = progress.step, progress.started
    if state.timed_from is None or progress.step > state.timed_from[0]:
        if state.timed_from:
            # One slow step raises the estimate at once, and it comes down gradually.
            measured = (now - state.timed_from[1]) / (progress.step - state.timed_from[0])
            state.step_time = max(measured, 0.9 * (state.step_time or 0))
        state.timed_from = progress.step, now
    _advance(state, progress.step, now)


def note_stalled(state: State, agent: Agent, stalled: m.Stalled, now: float) -> None:
    worker = agent.worker
    worker.stall, worker.progressed_at = (now, stalled), max(worker.progressed_at, now - stalled.seconds)
    if stalled.since_step is not None:
        state.stepped_at = max(state.stepped_at or 0.0, now - stalled.since_step)
        if stalled.since_step < 1:
            worker.replaying = None


def note_logged(context: Context, agent: Agent, logged: m.Logged) -> None:
    if agent.worker.early_logs is None:
        _report(context, logged)
    else:
        agent.worker.early_logs.append(logged)


def report_early_logs(context: Context) -> None:
    """All members have entered the generation, and each sent what it had logged before that."""
    for agent in context.state.members:
        early, agent.worker.early_logs = agent.worker.early_logs, None
        for logged in early or ():
            _report(context, logged)


def _report(context: Context, logged: m.Logged) -> None:
    """Each metric is reported once for a step, however many ranks log it and however often the step is redone."""
    state, fresh = context.state, []
    for row in logged.rows:
        values = {}
        for name, value in row.values.items():
            if has_room(state.logged, name):
                if row.step >= state.step or not state.gang:  # A Progress may have overtaken it.
                    state.metrics[name] = value
                if row.step > state.logged.get(name, -1):
                    state.logged[name], values[name] = row.step, value
        if values:
            fresh.append(m.Row(step=row.step, values=values))
        if state.gang:
            state.total_steps = row.total or state.total_steps
            _advance(state, row.step, context.now)
    if fresh:
        context.actions.append(Report(tuple(fresh)))


def _advance(state: State, step: int, now: float) -> None:
    if step > state.step:
        state.step, state.stepped_at = step, now
    if step > state.furthest_step:
        state.furthest_step, state.setbacks = step, 0
