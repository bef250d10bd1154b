"""Stops a job while its budget still covers the stopping, and limits how long any cancelled job takes to stop."""

from __future__ import annotations

import math

from elastic_agent.control.context import Context
from elastic_agent.control.events import SpendSeen
from elastic_agent.control.state import State
from elastic_agent.protocol.spec import CANCEL_DEADLINE

# How long a job with a budget goes on while AWS gives no price.
BLIND_FOR = 300.0


def time_to_stop(state: State) -> float:
    """Seconds for the step and the upload that may be under way, and then for a last checkpoint."""
    return max(CANCEL_DEADLINE, 2 * (state.step_time or 0) + 3 * state.checkpoints.duration)


def stop_allowance(state: State) -> float:
    """A budget has set money aside for a slow stop, but a user who cancels is waiting."""
    return time_to_stop(state) if state.cancelled_for else CANCEL_DEADLINE


def finish_cancel(context: Context) -> None:
    """Ends a cancelled job that has nothing left to save, or no time left for it."""
    state = context.state
    if state.cancelled_at is None:
        return
    if not state.mode.has_unsaved_work:
        context.finish("cancelled")
    elif context.now - state.cancelled_at > (allowed := stop_allowance(state)):
        context.finish("cancelled", f"No last checkpoint was saved within {allowed:.0f} s.")


def note_spend(context: Context, seen: SpendSeen) -> None:
    state, budget, spending = context.state, context.state.spec.budget, seen.spending
    if not seen.problem:
        state.unpriced_since = None
    elif state.unpriced_since is None:
        state.unpriced_since = context.now
        threat = f" Its budget cannot be kept, so it stops in {BLIND_FOR / 60:g} minutes unless that changes."
        context.record("warning", f"The job's spend is unknown: {seen.problem}.{threat if budget else ''}")
    if budget is None or state.cancelled_at is not None:
        return
    if spending and (needed := spending.known + spending.reserve) >= budget:
        _stop(
            context,
            f"Its budget of ${budget:,.2f} is used up: it has spent ${spending.known:,.2f}, and a last save and "
            f"ending its nodes may cost ${spending.reserve:,.2f}. "
            f"To go on, give it a larger one, such as --budget {math.ceil(max(2 * budget, 1.5 * needed))}: "
            "a budget is for all of a job's runs together.",
        )
    elif state.unpriced_since is not None and context.now - state.unpriced_since >= BLIND_FOR:
        _stop(
            context,
            f"Its budget of ${budget:,.2f} cannot be kept: {seen.problem}. "
            "Put that right, or go on with --budget none.",
        )
    elif seen.no_prices:
        context.warn_once(
            f"The budget of ${budget:,.2f} will NOT stop this run: only a cluster that `ray up` started on AWS has "
            "prices."
        )
    elif state.surveyed and spending and not spending.whole and not seen.problem:
        context.warn_once(
            f"The budget of ${budget:,.2f} does not count the part of the job's earlier runs that had no price."
        )


def _stop(context: Context, reason: str) -> None:
    context.state.cancelled_at, context.state.cancelled_for = context.now, reason
    context.record("warning", f"The job is stopping. {reason}")
