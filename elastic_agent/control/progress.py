"""How far the job has come, and the numbers that its script logs."""

from __future__ import annotations

from elastic_agent.control.actions import Report
from elastic_agent.control.state import State, Turn, Worker
from elastic_agent.protocol import messages as m


def note_progress(state: State, worker: Worker, progress: m.Progress, now: float) -> None:
    if not worker.script.left:
        worker.script.position = progress.step, progress.started
    if state.timed_from is None or progress.step > state.timed_from[0]:
        if state.timed_from:
            # One slow step raises the estimate at once, and it comes down gradually.
            measured = (now - state.timed_from[1]) / (progress.step - state.timed_from[0])
            state.step_time = max(measured, 0.9 * (state.step_time or 0))
        state.timed_from = progress.step, now
    _advance(state, progress.step, progress.metrics)


def note_logged(turn: Turn, logged: m.Logged) -> None:
    """Each metric is reported once for a step, however many ranks log it and however often the step is redone."""
    state, fresh = turn.state, []
    for row in logged.rows:
        if values := {name: value for name, value in row.values.items() if row.step > state.logged.get(name, -1)}:
            state.logged.update(dict.fromkeys(values, row.step))
            fresh.append(m.Row(step=row.step, values=values))
        if state.gang:
            state.total_steps = row.total or state.total_steps
            _advance(state, row.step, row.values)
        elif row.step >= state.step:
            state.metrics.update(row.values)
    if fresh:
        turn.actions.append(Report(tuple(fresh)))


def _advance(state: State, step: int, metrics: dict[str, float | None]) -> None:
    if step >= state.step:
        state.step = step
        state.metrics.update(metrics)
    if step > state.furthest_step:
        state.furthest_step, state.setbacks = step, 0
