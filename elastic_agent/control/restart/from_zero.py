"""Notices a restarted script that begins again from step 0, so that the job stops paying for the same steps."""

from __future__ import annotations

from dataclasses import dataclass

from elastic_agent.control.context import Context
from elastic_agent.control.restart.worker_group import WorkerGroup
from elastic_agent.control.state import State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.file_kinds import named_like_a_model

_MOST_RESTARTS = 3
# After wasting this many seconds of training, a script gets no further try.
_MUCH = 600.0


@dataclass
class Starts:
    """How the script has begun each time that it was launched."""

    count: int = 0
    from_zero: int = 0  # Restarts from step 0 in a row.
    ignores_saves: bool = False
    wasted: float = 0.0
    since: float | None = None  # When the running workers took their first step.
    last_trained: float = 0.0

    def note_tick(self, now: float, running: bool) -> None:
        if not running:
            self.since = None
        elif self.since is not None:
            self.last_trained = now - self.since

    def forbids_growth(self, state: State) -> bool:
        """Growing takes a restart, which would cost such a script all of its steps again."""
        return self.ignores_saves or (self.from_zero > 0 and not state.files.has_save)


def note_first_step(context: Context, starts: Starts, group: WorkerGroup, first: m.FirstStep) -> None:
    """Rank 0 is at its first step. Weights that equal those of a start with no save show that it has not resumed."""
    state = context.state
    same_weights = first.weights is not None and first.weights == state.files.first_weights
    if state.files.first_weights is None and not group.latest_save:
        state.files.first_weights = first.weights
    starts.count += 1
    finished = any(version.final for version in state.files.versions)
    if first.loaded_a_save and not same_weights:
        starts.from_zero, starts.wasted, starts.ignores_saves = 0, 0.0, False
    elif starts.count > 1:
        starts.from_zero, starts.wasted = starts.from_zero + 1, starts.wasted + starts.last_trained
        starts.ignores_saves |= bool(group.latest_save)
        _judge(context, starts, group)
    elif group.latest_save and named_like_a_model(group.latest_save) and not finished:
        cause = "The script began at step 0, and would overwrite what an earlier run saved."
        context.finish("failed", f"{cause} {_remedy(state, group)}")
    starts.last_trained, starts.since = 0.0, context.now


def _judge(context: Context, starts: Starts, group: WorkerGroup) -> None:
    state = context.state
    much = starts.wasted >= _MUCH and (group.latest_save or starts.from_zero > 1)
    times = "once" if starts.from_zero == 1 else f"{starts.from_zero} times"
    cause = f"The script has restarted from step 0 {times}, which has cost {starts.wasted:.0f} s of training."
    if much or starts.from_zero >= _MOST_RESTARTS:
        context.finish("failed", f"{cause} {_remedy(state, group)}")
    else:
        context.record("warning", f"{cause} The job does not grow until it resumes. {_remedy(state, group)}")


def _remedy(state: State, group: WorkerGroup) -> str:
    if not group.latest_save:
        return (
            "It had made no save. Have it save more often and load its last save when it starts, with --resume-args if "
            "that takes a flag."
        )
    if state.spec.resume_args:
        return f"It had {group.latest_save}, and did not resume with --resume-args. Correct them, and submit it again."
    return (
        f"It had {group.latest_save}, and did not resume from it. Submit it again with the flag that makes it, as in "
        "--resume-args '--resume {latest}', or start over under another --name."
    )
