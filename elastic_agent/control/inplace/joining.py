"""Checks a worker that has finished its set-up, and decides how long it waits for others that are still starting."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from elastic_agent.control import checkpointing, placement
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import groups
from elastic_agent.control.state import UNPREPARED, Agent, Phase
from elastic_agent.protocol import messages as m

if TYPE_CHECKING:
    from elastic_agent.control.inplace.mode import InPlaceMode

# How long a ready worker waits for others that are still starting, so that together they cause one resize.
GATHER_AT_START = 5.0
GATHER_WHILE_TRAINING = 10.0
# A retry waits longer, since at a smaller world size it could step around the rank that failed.
_GATHER_FOR_RETRY = 120.0
_LATER_LOOP = (
    "A new worker never ran the earlier loops. If a later loop's data is made from values that they computed, keep "
    "those in job.state(). Otherwise give every node the same data."
)
_TRACK_FROZEN = " Add their module to job.track(), or have every worker build it alike, after elastic_agent.init()."
_STARTING = (Phase.KILLING, Phase.IDLE, Phase.SETTING_UP)


def accept_ready(context: Context, mode: InPlaceMode, agent: Agent, ready: m.Ready) -> None:
    state = context.state
    known = state.reference and state.reference.plan
    if state.reference is None or (ready.plan and known and ready.plan.loop != known.loop):
        state.reference, state.total_steps = ready, ready.total_steps
        if not ready.plan:
            checkpointing.refuse_unsuited_options(context, "Horovod")
        if (size := ready.group_size) and groups.misfit(state, size):
            return context.finish(
                "failed",
                f"job.shard(group_size={size}) needs a multiple of {size} workers, and --workers allows none. "
                f"Submit with a range such as --workers {size}:{2 * size}, or change group_size.",
            )
        if state.spec.min_workers > state.most_workers:
            context.warn_once(
                f"A step has {state.most_workers} micro-batches, so the job uses that many workers "
                f"and not {state.spec.min_workers}. A smaller micro_batch would make room for more."
            )
    if ready.plan and ready.data is None:
        context.warn_once(
            "The dataset gives other values each time a sample is read, so a preemption will change the model. "
            "Draw its random numbers from torch's, NumPy's or Python's global generator."
        )
    if difference := difference_of(ready, state.reference):
        reason = f"{agent} is refused, since its data differs from its peers': {difference}."
        if ready.plan and ready.plan.loop and (not mode.holders or math.inf in state.retry_at.values()):
            # The script is then the likelier cause, and every newcomer would be refused in turn.
            return context.finish("failed", f"{reason} {_LATER_LOOP}")
        return placement.refuse(context, agent, reason, math.inf, advice=" Give every node the same data.")
    if ready.untracked != state.reference.untracked:
        reason = f"{agent} is refused, since frozen parameters that the script does not track differ from its peers'."
        if math.inf in state.retry_at.values():  # The script is then the likelier cause.
            return context.finish("failed", reason + _TRACK_FROZEN)
        return placement.refuse(context, agent, reason, math.inf, advice=_TRACK_FROZEN)
    mode.longest_set_up = max(mode.longest_set_up, context.now - agent.since)
    context.move(agent, Phase.READY)


def is_gathering(mode: InPlaceMode, ready: list[Agent], now: float) -> bool:
    """Whether these ready workers are to wait for others."""
    timeout = GATHER_WHILE_TRAINING if mode.live else _GATHER_FOR_RETRY if mode.state.retrying else GATHER_AT_START
    coming = any(map(mode.state.expects, mode.state.in_phase(*UNPREPARED, *_STARTING)))
    return coming and now - min(agent.since for agent in ready) < timeout


def awaits_old_members(mode: InPlaceMode, now: float) -> bool:
    """A sharded model might not fit without its last members, and their late return would cost another restart."""
    timeout = max(_GATHER_FOR_RETRY, 2 * mode.longest_set_up)
    return any(agent.was_member and now - agent.since < timeout for agent in mode.state.in_phase(*_STARTING))


def difference_of(ready: m.Ready, reference: m.Ready) -> str | None:
    if not (ready.plan and reference.plan):
        return None
    if ready.total_steps != reference.total_steps and ready.plan == reference.plan:
        return f"it would take {ready.total_steps} steps, not {reference.total_steps}"
    if ready.plan == reference.plan and ready.data and reference.data and not ready.data.matches(reference.data):
        return "the samples have other values"
    return ready.plan.difference(reference.plan)
