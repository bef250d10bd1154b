"""Records how far the job has come, and the numbers that its script logs."""

from __future__ import annotations

from elastic_agent.control.actions import Report
from elastic_agent.control.context import Context
from elastic_agent.control.state import State, Worker
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.history import has_room


def announce(context: Context, size: int, when: str = "") -> None:
    """Logs the world size of a generation that has begun to train."""
    state, before = context.state, context.state.announced_size
    context.record("resize", f"World size {f'{before} -> {size}' if before not in (0, size) else size}{when}.")
    state.announced_size, state.has_trained = size, True


def note_progress(state: State, worker: Worker, progress: m.Progress, now: float) -> None:
    if not worker.left:
        worker.position = progress.step, progress.started
    if state.timed_from is None or progress.step > state.timed_from[0]:
        if state.timed_from:
            # One slow step raises the estimate at once, and it comes down gradually.
            measured = (now - state.timed_from[1]) / (progress.step - state.timed_from[0])
            state.step_time = max(measured, 0.9 * (state.step_time or 0))
        state.timed_from = progress.step, now
    _advance(state, progress.step, now)


def note_stalled(state: State, worker: Worker, stalled: m.Stalled, now: float) -> None:
    worker.stall, worker.stalled_at = stalled, now
    worker.progressed_at = max(worker.progressed_at, now - stalled.seconds)
    if stalled.since_step is not None:
        state.stepped_at = max(state.stepped_at or 0.0, now - stalled.since_step)
        if stalled.since_step < 1:
            worker.replaying = None


def report(context: Context, logged: m.Logged, sets_step: bool = False) -> None:
    """Reports each metric once for a step, however many ranks log it and however often the step is redone.

    With `sets_step`, the rows also say how far the job has come.
    """
    state, fresh = context.state, []
    for row in logged.rows:
        values = {}
        for name, value in row.values.items():
            if has_room(state.logged, name):
                if row.step >= state.step or not sets_step:  # A Progress may have overtaken the row.
                    state.metrics[name] = value
                if row.step > state.logged.get(name, -1):
                    state.logged[name], values[name] = row.step, value
        if values:
            fresh.append(m.Row(step=row.step, values=values))
        if sets_step:
            state.total_steps = row.total or state.total_steps
            _advance(state, row.step, context.now)
    if fresh:
        context.actions.append(Report(tuple(fresh)))


def _advance(state: State, step: int, now: float) -> None:
    if step > state.step:
        state.step, state.stepped_at = step, now
    if step > state.furthest_step:
        state.furthest_step, state.setbacks = step, 0
