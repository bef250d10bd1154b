"""Notices a restarted script that begins again from step 0, so that the job stops paying for the same steps."""

from __future__ import annotations

from elastic_agent.control.context import Context
from elastic_agent.control.restart.state import Gang
from elastic_agent.control.state import State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.file_kinds import named_like_a_model

_MOST_RESTARTS = 3
# Training that is worth more than a second try.
_MUCH = 600.0


def note_first_step(context: Context, gang: Gang, first: m.FirstStep) -> None:
    """Rank 0's. A script that an adapter saves for is not asked."""
    state, starts = context.state, context.state.starts
    same_weights = first.weights is not None and first.weights == starts.weights
    if starts.weights is None and not gang.latest_save:
        starts.weights = first.weights
    starts.count += 1
    finished = any(version.final for version in state.sync.versions)
    if first.loaded_a_save and not same_weights:
        starts.from_zero, starts.wasted, starts.ignores_saves = 0, 0.0, False
    elif starts.count > 1:
        starts.from_zero, starts.wasted = starts.from_zero + 1, starts.wasted + starts.last_trained
        starts.ignores_saves |= bool(gang.latest_save)
        _judge(context, gang)
    elif gang.latest_save and named_like_a_model(gang.latest_save) and not finished:
        cause = "The script began at step 0, and would overwrite what an earlier run saved."
        context.finish("failed", f"{cause} {_remedy(state, gang)}")
    starts.last_trained, starts.since = 0.0, context.now


def note_tick(context: Context) -> None:
    starts, gang = context.state.starts, context.state.gang
    if not (gang and gang.launched_at is not None):
        starts.since = None
    elif starts.since is not None:
        starts.last_trained = context.now - starts.since


def forbids_growth(state: State) -> bool:
    """Growing takes a restart, which would cost all of its steps again."""
    return state.starts.ignores_saves or (state.starts.from_zero > 0 and not state.sync.has_save)


def _judge(context: Context, gang: Gang) -> None:
    state, starts = context.state, context.state.starts
    much = starts.wasted >= _MUCH and (gang.latest_save or starts.from_zero > 1)
    times = "once" if starts.from_zero == 1 else f"{starts.from_zero} times"
    cause = f"The script has restarted from step 0 {times}, which has cost {starts.wasted:.0f} s of training."
    if much or starts.from_zero >= _MOST_RESTARTS:
        context.finish("failed", f"{cause} {_remedy(state, gang)}")
    else:
        context.record("warning", f"{cause} The job does not grow until it resumes. {_remedy(state, gang)}")


def _remedy(state: State, gang: Gang) -> str:
    if not gang.latest_save:
        return (
            "It had made no save. Have it save more often and load its last save when it starts, with --resume-args if "
            "that takes a flag."
        )
    if state.spec.resume_args:
        return f"It had {gang.latest_save}, and did not resume with --resume-args. Correct them, and submit it again."
    return (
        f"It had {gang.latest_save}, and did not resume from it. Submit it again with the flag that makes it, as in "
        "--resume-args '--resume {latest}', or start over under another --name."
    )
