"""Turns the driver's state into the status that users see."""

from __future__ import annotations

from elastic_agent.control import files, idleness, placement
from elastic_agent.control.network import partitions
from elastic_agent.control.preparing import needs
from elastic_agent.control.state import RUNNING, Agent, JobPhase, Need, Phase, State
from elastic_agent.protocol.status import JobState, JobStatus, WorkerStatus, describe_bytes


def status(state: State, now: float) -> JobStatus:
    job_state, reason = _condition(state, now)
    if not state.outcome and not state.checkpoints.failing:
        reason = replay(state) or _stuck(state, now) or reason
        has_other_news = job_state == "stopping" or lacks_nodes(state) or (job_state == "running" and reason)
        if not has_other_news:
            reason = preparing(state) or reason
    saved_at = state.checkpoints.committed_at
    holders = set(state.mode.holders)
    ranked = {agent.id: agent for agent in state.mode.members if agent.phase is Phase.MEMBER or agent in holders}
    agents = tuple(
        WorkerStatus(
            id=agent.id,
            state=_agent_state(state, agent, agent.id in ranked, agent in holders),
            rank=agent.worker.rank if agent.id in ranked else None,
            node=agent.node.id,
            address=agent.node.address,
            pid=agent.worker.pid,
            actor_pid=agent.hello.pid if agent.hello else None,
            seconds_left=round(n.deadline - now, 1) if (n := state.notices.get(agent.node.id)) else None,
            at_risk=agent.node.id in state.at_risk,
            watcher_blind=agent.blind,
            instance_type=it.instance_type if (it := state.nodes.get(agent.node.id, agent.node).machine) else None,
            spot=it.spot if it else None,
        )
        for agent in (ranked | state.agents).values()
    )
    return JobStatus(
        name=state.spec.name,
        state=job_state,
        reason=reason,
        step=state.step,
        total_steps=state.total_steps,
        world_size=len(holders),
        min_workers=state.spec.min_workers,
        max_workers=state.spec.max_workers,
        generation=state.mode.generation,
        failures=state.failures,
        workers=agents,
        checkpoint_step=state.checkpoints.step,
        checkpoint_age=None if saved_at is None else round(now - saved_at, 1),
        metrics=state.metrics,
        seconds_since_step=None if state.outcome or state.stepped_at is None else round(now - state.stepped_at, 1),
        budget=state.spec.budget,
        pin=state.pin,
    )


def is_formed(state: State) -> bool:
    """Whether a generation is in place to take steps."""
    return state.phase in (JobPhase.TRAINING, JobPhase.FINISHING)


def present(state: State) -> list[Agent]:
    """The job's agents, without those that are only being tried on a lost node that Ray goes on listing."""
    return [agent for agent in state.agents.values() if state.expects(agent)]


def lacks_nodes(state: State) -> bool:
    """Whether a job that is not ending has too few agents to train with."""
    ending = state.outcome or state.cancelled_at is not None
    return state.surveyed and not ending and len(_placed(state)) < state.fewest_workers


def replay(state: State) -> str | None:
    replaying = (agent.worker.replaying for agent in state.in_phase(*RUNNING) if agent.worker.replaying)
    if not (slowest := min(replaying, key=lambda each: each.done, default=None)):
        return None
    total = f" of {slowest.total:,}" if slowest.total else ""
    return f"Replaying the data up to where it was saved: {slowest.done:,}{total}."


def preparing(state: State) -> str | None:
    return " ".join(filter(None, [_installing(state), _copying(state)])) or None


def _installing(state: State) -> str | None:
    busy = [agent for agent in needs.waiting_for(state, Need.PACKAGES) if agent.installing is not None]
    if not (busy and state.packages):
        return None
    nodes, doing = len({agent.node.id for agent in busy}), next((a.installing for a in busy if a.installing), None)
    return f"Installing the packages of {state.packages.source} on {nodes} node{'s' * (nodes != 1)}" + (
        f": {doing}." if doing else "."
    )


def _copying(state: State) -> str | None:
    """How far the slowest node has come with its --data."""
    reports = {agent.node.id: agent.copying for agent in needs.waiting_for(state, Need.DATA) if agent.copying}
    if not (going := [report for report in reports.values() if not report.whole]):
        return None
    slowest = min(going, key=lambda report: (not report.trouble, report.done / (report.size or 1)))
    amount = f"{describe_bytes(slowest.done)} of {describe_bytes(slowest.size)}" if slowest.digest else "listing it"
    trouble = f" The node {slowest.trouble}, and tries again." if slowest.trouble else ""
    return f"Copying {slowest.url} to {len(going)} node{'s' * (len(going) != 1)}: {amount}.{trouble}"


def _placed(state: State) -> list[Agent]:
    return [agent for agent in present(state) if agent.node.id not in state.network.excluded]


def _stuck(state: State, now: float) -> str | None:
    if idleness.stuck_for(state, now) is None:
        return None
    return f"The script shows no sign of work. To see where it waits: elastic-train stacks {state.spec.name}"


def _agent_state(state: State, agent: Agent, ranked: bool, holds_state: bool) -> str:
    if agent.node.id in state.network.excluded and not ranked:
        return "left out"
    if agent.needs:
        return agent.needs[0].value
    return "joining" if agent.phase is Phase.MEMBER and not holds_state else agent.phase.value


def _condition(state: State, now: float) -> tuple[JobState, str | None]:
    if state.outcome:
        return state.outcome
    storage_trouble = (
        f"{failing.what} is failing: {failing.reason}." if (failing := state.checkpoints.failing) else None
    )
    if state.cancelled_at is not None:
        return "stopping", storage_trouble or "Saving a last checkpoint."
    doing, holders = state.mode.describe(now), state.mode.holders
    if is_formed(state) or state.in_phase(Phase.DONE) or (holders and state.mode.connected):
        return "running", storage_trouble or doing or (partitions.news(state) if state.network.excluded else None)
    if not state.surveyed:
        return "starting", "Looking at the cluster."
    if holders:
        kept = f" Step {state.step} is kept in memory."
    else:
        kept = (
            ""
            if state.checkpoints.step is None
            else f" It will resume from the checkpoint at step {state.checkpoints.step}."
        )
    if lacks_nodes(state):
        placed = _placed(state)
        crowded = "Other jobs have the rest." if state.grant.share is not None else None
        news = partitions.news(state) or state.grant.impossible or state.grant.news or crowded
        cpus, gpus = placement.worker_shape(state)
        room = "a free GPU" if gpus else f"{cpus:g} free CPU{'s' * (cpus != 1)}"
        lack = f"Waiting for a node with {room}: the job has {len(placed)} of {state.fewest_workers} workers.{kept}"
        return "waiting", f"{lack} {news}" if news else lack
    starting = "the script's set-up" if state.in_phase(Phase.SETTING_UP) else "workers to start"
    if needs.waiting_for(state, Need.DATA) and not state.in_phase(Phase.SETTING_UP):
        starting = "the nodes to copy --data"
    doing = doing or (files.MOVING if state.files.committing else f"Waiting for {starting}.")
    return "waiting" if state.announced_size else "starting", storage_trouble or doing + kept
