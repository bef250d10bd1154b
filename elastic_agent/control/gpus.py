"""Excludes nodes whose GPU or NCCL does not work, and stops replacing them once all new nodes seem to be alike.

Workers check themselves first (recovery/gpu_check.py). A check of one rank cannot show everything, so a newcomer also
takes the blame for CUDA's and NCCL's errors until its first step. None of this counts toward --max-failures.
"""

from __future__ import annotations

import re
import signal

from elastic_agent.control import faults, notices, placement
from elastic_agent.control.context import Context
from elastic_agent.control.state import Agent, Phase, State, without
from elastic_agent.protocol import messages as m

MOST_BAD_NODES = 3
# After so many seconds of training, a job that has stopped asking for nodes tries again.
_FORGOTTEN_AFTER = 3600.0
# Without peers that could train on, an error of NCCL's must come this often, since it may well be a passing one.
_REPEATS = 3
# Newcomers that were suspected together come back this far apart, so that each is judged alone.
_APART = 30.0
_GPU_ERROR = re.compile(r"^[\w.]+: (.*(?:CUDA|CUBLAS|CUDNN|cuDNN|NCCL)(?!.*device-side assert).*)", re.MULTILINE)
_REMEDY = (
    "Check that the nodes' image has an NVIDIA driver and a CUDA build of torch that suit each other. For an error of "
    "NCCL's, add --env NCCL_DEBUG=INFO to see why, or --workers 1 to do without it. To train on CPUs, add "
    "--gpus-per-worker 0."
)


def note_check(context: Context, agent: Agent, checked: m.GpuChecked) -> None:
    state, gpus = context.state, context.state.gpus
    if not checked.problem:
        gpus.proven = True
        gpus.doubts.pop(agent.id, None)
        # A script with no torch optimizer shows no steps, so the check is all that its node can show.
        if not (state.mode.reports_steps or any(other.has_stepped for other in state.agents.values())):
            gpus.bad_nodes, gpus.hopeless = [], None
    elif checked.certain:
        _exclude(context, [agent], checked.problem)
    else:
        gpus.doubts[agent.id] = checked.problem


def note_progress(state: State, agent: Agent, progress: m.Progress) -> None:
    worker = agent.worker
    if not (agent.has_stepped or progress.spared) and worker.entered and progress.step > worker.entered_at:
        agent.has_stepped, state.gpus.bad_nodes, state.gpus.hopeless = True, [], None


def note_stalled(state: State, agent: Agent, stalled: m.Stalled) -> None:
    """In restart mode, a step time shows that the script has been through a whole step."""
    if not (agent.has_stepped or state.mode.reports_steps) and stalled.step_time is not None:
        agent.has_stepped, state.gpus.bad_nodes, state.gpus.hopeless = True, [], None


def watch(context: Context) -> None:
    """A doubt is held against a node only once another has shown that it can do better."""
    state, gpus = context.state, context.state.gpus
    for number, problem in list(gpus.doubts.items()) if gpus.proven else ():
        agent = state.agents.get(number)
        # A script that runs in restart mode has shown that it can do without what its node lacks.
        if agent and (state.mode.reports_steps or agent not in state.mode.holders):
            _exclude(context, [agent], problem)
        if number not in state.agents:
            del gpus.doubts[number]
    gpus.bad_nodes = [at for at in gpus.bad_nodes if state.trained_for - at < _FORGOTTEN_AFTER]
    gpus.enough_tried = _has_tried_enough(state)


def blame_for_nccl(context: Context, first: Agent, reason: str) -> None:
    """NCCL has failed with no loss to explain it, on the `first` agent before any other."""
    state, members = context.state, context.state.mode.members
    newcomers = [agent for agent in members if not agent.has_stepped]
    veterans, nodes = without(members, newcomers), list(dict.fromkeys(agent.node.id for agent in newcomers))
    if not nodes or (len(veterans) < state.fewest_workers and state.setbacks + 1 < _REPEATS):
        return
    problem = f"NCCL failed before its first step: {reason.removeprefix(m.NCCL_FAILED).rstrip('.')}"
    if not veterans and _has_tried_enough(state):
        context.finish("failed", f"The nodes keep failing: {problem}. {_REMEDY}")
    elif first in newcomers or len(nodes) == 1:
        node = first.node.id if first in newcomers else nodes[0]
        _exclude(context, [agent for agent in newcomers if agent.node.id == node], problem)
    else:
        for agent in newcomers if veterans else ():
            pause = _APART * (1 + nodes.index(agent.node.id))
            placement.refuse(context, agent, f"{agent} tries again in {pause:g} s, since {problem}.", pause)


def blames_for_exception(context: Context, agent: Agent, failing: m.Failing) -> bool:
    """Excludes a newcomer that has raised a GPU's error. If the script is at fault, the others will meet it too."""
    errors = [] if failing.exhausted else _GPU_ERROR.findall(failing.traceback)
    return bool(errors) and _blames(context, agent, f"before its first step it had this error: {errors[-1]}")


def blames_for_crash(context: Context, agent: Agent, exited: m.Exited) -> bool:
    """Likewise for a newcomer that dies of a signal, as one with broken libraries does."""
    crashed = exited.code < 0 and -exited.code not in (signal.SIGKILL, signal.SIGTERM)
    problem = f"before its first step it died of signal {-exited.code}"
    return crashed and bool(context.state.gpus_per_worker) and _blames(context, agent, problem)


def blames_in_worker_group(context: Context, suspect: Agent) -> bool:
    """Whether a failure in restart mode, which showed first on `suspect`, is a node's and not the script's."""
    state, members = context.state, context.state.mode.members
    failing, exited = suspect.worker.failing, suspect.worker.exited
    if state.gpus.proven and (doubted := next((a for a in members if a.id in state.gpus.doubts), None)):
        _exclude(context, [doubted], state.gpus.doubts[doubted.id])
        return True
    if not failing:
        return exited is not None and blames_for_crash(context, suspect, exited)
    if failing.broken is None:
        return blames_for_exception(context, suspect, failing)
    errors = _GPU_ERROR.findall(failing.traceback)
    if blamed := bool(errors) and {agent.has_stepped for agent in members} == {True, False}:
        blame_for_nccl(context, suspect, errors[-1])
        faults.count_setback(context, f"{errors[-1].rstrip('.')}. {_REMEDY}")
    return blamed


def _blames(context: Context, agent: Agent, problem: str) -> bool:
    others = (other for other in context.state.agents.values() if other.node.id != agent.node.id)
    if blamed := not agent.has_stepped and any(other.has_stepped for other in others):
        _exclude(context, [agent], problem.rstrip("."))
    return blamed


def _exclude(context: Context, agents: list[Agent], problem: str) -> None:
    state, gpus, node = context.state, context.state.gpus, agents[0].node
    if state.excluded_until.get(node.id, context.now) <= context.now:
        gpus.bad_nodes.append(state.trained_for)
    for agent in agents:
        if agent.phase is not Phase.DONE:
            faults.lose_agent(context, agent, "its node cannot train on its GPU")
    minutes = placement.EXCLUDED_FOR / 60
    placement.exclude(context, agents[0], f"Node {node.address} is avoided for {minutes:g} minutes: {problem}.")
    tried = f"{len(gpus.bad_nodes)} nodes in a row could not train on their GPUs"
    if len(state.agents) >= state.fewest_workers:
        if _has_tried_enough(state) and not gpus.enough_tried:
            context.record("warning", f"{tried}, so the job asks for no more nodes for up to an hour. {_REMEDY}")
    elif _has_tried_enough(state):
        gpus.hopeless = f"{tried}. On node {node.address}, {problem}. {_REMEDY}"
    elif not (state.has_trained or _may_find_others(state, context.now)):
        gpus.hopeless = f"On node {node.address}, {problem}. {_REMEDY}"


def _has_tried_enough(state: State) -> bool:
    """A job that needs many nodes is allowed more bad ones, as long as the rest seem to be good."""
    bad = len(state.gpus.bad_nodes)
    return bad >= MOST_BAD_NODES and bad >= MOST_BAD_NODES + min(len(state.agents), state.fewest_workers - 1)


def _may_find_others(state: State, now: float) -> bool:
    """Whether the fleet can launch other machines, or the cluster's other nodes have room for the job."""
    if state.grant.gpus is not None and not state.grant.embedded:
        return True
    avoided = notices.draining(state, now)
    room = sum(placement.room_on(state, node) for node in state.nodes.values() if node.id not in avoided)
    return room + sum(agent.node.id in avoided for agent in state.agents.values()) >= state.fewest_workers
