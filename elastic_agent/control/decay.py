"""Failures and hangs are forgotten once the job has long got past them, so unrelated ones do not add up."""

from __future__ import annotations

from elastic_agent.control.state import Incident, State

# It must also have saved since, so that a bug at one step is met again however long the way back to it takes.
_SECONDS, _STEPS = 3600.0, 1000
_HANG_SECONDS = 6 * 3600.0


def incident(state: State, now: float) -> Incident:
    return Incident(now, state.trained_for, state.step)


def forget(state: State) -> None:
    saves = state.saves

    def is_past(each: Incident) -> bool:
        saved_since = saves.committed_at is not None and saves.committed_at > each.time
        return saved_since and (saves.step is None or saves.step > each.step + 1)

    def age(each: Incident) -> float:
        return state.trained_for - each.trained_for

    def is_old(each: Incident) -> bool:
        return age(each) > _SECONDS or (saves.step or 0) > each.step + _STEPS

    state.recent_failures = [each for each in state.recent_failures if not (is_past(each) and is_old(each))]
    state.recent_hangs = [each for each in state.recent_hangs if not (is_past(each) and age(each) > _HANG_SECONDS)]
