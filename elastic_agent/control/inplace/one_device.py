"""Keeps a job with `init(bitwise=True)` on workers that round alike, and on one model of device across its runs."""

from __future__ import annotations

import math

from elastic_agent.control import placement
from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.arithmetic import Arithmetic, Pin

_ADVICE = " Run it on workers of one kind, or leave bitwise=True out, which a resume may do too."


def admits(context: Context, agent: Agent, ready: m.Ready) -> bool:
    """Checks a worker that is ready, and releases it if it would round differently. The first one sets the terms."""
    state, pin, arithmetic = context.state, context.state.pin, ready.bitwise
    if state.reference:
        difference = _difference(ready, state.reference)
    elif arithmetic and pin and arithmetic.device != pin.arithmetic.device:
        difference = arithmetic.difference(pin.arithmetic)
        state.pin = pin.model_copy(update={"revision": state.spec.revision})  # The changed script is bitwise too.
    else:
        _begin(context, agent, arithmetic)
        return True
    if difference:
        _refuse(context, agent, f"{agent} is refused, since the job is bitwise and {difference}.")
    return not difference


def _difference(ready: m.Ready, reference: m.Ready) -> str | None:
    if not (ready.bitwise and reference.bitwise):
        return "only some workers' scripts ask for it" if ready.bitwise or reference.bitwise else None
    # Any job refuses data that differs by more than rounding.
    data, wanted = ready.data, reference.data
    rounded = (
        "its samples differ in their last bits" if data and wanted and data != wanted and data.matches(wanted) else None
    )
    return ready.bitwise.difference(reference.bitwise) or rounded


def _begin(context: Context, agent: Agent, arithmetic: Arithmetic | None) -> None:
    state, earlier = context.state, context.state.pin
    gpu_model = agent.node.gpu_model if state.gpus_per_worker else None
    state.pin = Pin(arithmetic=arithmetic, gpu_model=gpu_model, revision=state.spec.revision) if arithmetic else None
    if not arithmetic:
        if earlier:
            context.record("resume", "This run turns bitwise off, so its rounding depends on the workers.")
        return
    context.record("info", f"The job is bitwise, and keeps to {arithmetic.device}.")
    # A checkpoint that came by --from does not say how the other job summed.
    if not earlier and state.files.checkpoint and not state.spec.start_from:
        context.record("resume", "This run turns bitwise on. The steps before it were summed in any order.")
    elif earlier and (difference := arithmetic.difference(earlier.arithmetic)):
        context.record("warning", f"In this run {difference}, so it may round differently from the one before.")


def _refuse(context: Context, agent: Agent, reason: str) -> None:
    state = context.state
    if state.has_trained or _may_find_others(state, agent):
        placement.exclude(context, agent, reason, math.inf)
    else:
        context.finish("failed", reason + _ADVICE)


def _may_find_others(state: State, refused: Agent) -> bool:
    """Whether the fleet will bring the right model of GPU, or enough nodes are left to try."""
    if state.gpu_model and state.gpu_model != refused.node.gpu_model:
        return True
    untried = (node for node in state.nodes.values() if node.id not in {*state.excluded_until, refused.node.id})
    return sum(placement.room_on(state, node) for node in untried) >= state.fewest_workers
