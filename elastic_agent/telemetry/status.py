"""The driver's state as users see it."""

from __future__ import annotations

from elastic_agent.control import faults, idleness, placement
from elastic_agent.control.network import partitions
from elastic_agent.control.restart.worker_group import NEXT_SAVE
from elastic_agent.control.state import RUNNING, Agent, Phase, State
from elastic_agent.protocol.messages import Replaying
from elastic_agent.protocol.status import JobState, JobStatus, WorkerStatus

# A script that shows no sign of training, and does not call `init()`, counts as running after this long.
_SET_UP = 30.0


def status(state: State, now: float) -> JobStatus:
    job_state, reason = _condition(state, now)
    if not state.outcome and not state.saves.failing:
        reason = replay(state) or _stuck(state, now) or reason
    saved_at = state.saves.committed_at
    gang = state.gang_members if _gang_runs(state, now) else []
    ranked = {agent.id: agent for agent in state.members + gang}
    agents = tuple(
        WorkerStatus(
            id=agent.id,
            state=_worker_state(state, agent, agent.id in ranked),
            rank=agent.worker.rank if agent.id in ranked else None,
            node=agent.node.id,
            address=agent.node.address,
            pid=agent.worker.pid,
            actor_pid=agent.hello.pid if agent.hello else None,
            seconds_left=round(a.deadline - now, 1) if (a := state.notices.get(agent.node.id)) else None,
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
        world_size=len(state.holders or gang),
        min_workers=state.spec.min_workers,
        max_workers=state.spec.max_workers,
        generation=state.generations.number if state.elastic else state.launches,
        failures=state.failures,
        workers=agents,
        checkpoint_step=state.saves.step,
        checkpoint_age=None if saved_at is None else round(now - saved_at, 1),
        metrics=state.metrics,
        seconds_since_step=None if state.outcome or state.stepped_at is None else round(now - state.stepped_at, 1),
        budget=state.spec.budget,
    )


def is_formed(state: State, now: float) -> bool:
    """Whether a group is in place to take steps."""
    if state.outcome or state.gang:
        return not state.outcome and _gang_runs(state, now)
    return state.elastic and state.generations.announced[0] >= state.generations.floor


def present(state: State) -> list[Agent]:
    """Less those that are only being tried on a lost node, which Ray goes on listing."""
    return [agent for agent in state.agents.values() if state.expects(agent)]


def replay(state: State) -> str | None:
    running = state.in_phase(*RUNNING)
    if not (slowest := min((a.worker.replaying for a in running if a.worker.replaying), key=_done, default=None)):
        return None
    total = f" of {slowest.total:,}" if slowest.total else ""
    return f"Replaying the data up to where it was saved: {slowest.done:,}{total}."


def _done(replaying: Replaying) -> int:
    return replaying.done


def _stuck(state: State, now: float) -> str | None:
    if idleness.stuck_for(state, now) is None:
        return None
    return f"The script shows no sign of work. To see where it waits: elastic-train stacks {state.spec.name}"


def _worker_state(state: State, agent: Agent, ranked: bool) -> str:
    if agent.node.id in state.network.excluded and not ranked:
        return "left out"
    if agent.phase is Phase.MEMBER and not agent.worker.entered:
        return "joining"
    return "training" if ranked and agent.phase is Phase.SETTING_UP else agent.phase.value


def _gang_runs(state: State, now: float) -> bool:
    gang = state.gang
    if not gang or gang.launched_at is None:
        return False
    return gang.started_at is not None or now - gang.launched_at > _SET_UP


def _gang_news(state: State) -> str | None:
    assert state.gang
    if state.gang.stop:
        return "Waiting for the scripts to save and stop."
    if state.gang.resize_since is not None and not state.gang_attached:
        return f"Waiting up to {NEXT_SAVE:g} s for the script's next save, to change the world size."
    return None


def _condition(state: State, now: float) -> tuple[JobState, str | None]:
    if state.outcome:
        return state.outcome
    storage_trouble = f"{failing.what} is failing: {failing.reason}." if (failing := state.saves.failing) else None
    if state.cancelled_at is not None:
        return "stopping", storage_trouble or "Saving a last checkpoint."
    if _gang_runs(state, now):
        return "running", storage_trouble or _gang_news(state) or _left_out(state)
    if state.loop_over or state.in_phase(Phase.DONE) or (state.generations.live and state.holders):
        return "running", storage_trouble or _resharding(state) or _slow_regroup(state, now) or _left_out(state)
    if not state.surveyed:
        return "starting", "Looking at the cluster."
    placed = [agent for agent in present(state) if agent.node.id not in state.network.excluded]
    if state.holders:
        kept = f" Step {state.step} is kept in memory."
    else:
        kept = "" if state.saves.step is None else f" It will resume from the checkpoint at step {state.saves.step}."
    if len(placed) < state.fewest_workers:
        crowded = "Other jobs have the rest." if state.grant.share is not None else None
        why = (
            f" {news}"
            if (news := partitions.news(state) or state.grant.impossible or state.grant.news or crowded)
            else ""
        )
        cpus, gpus = placement.worker_shape(state)
        room = "a free GPU" if gpus else f"{cpus:g} free CPU{'s' * (cpus != 1)}"
        return (
            "waiting",
            f"Waiting for a node with {room}: the job has {len(placed)} of {state.fewest_workers} workers.{kept}{why}",
        )
    if state.generations.live:
        doing = "Loading the job's state."
    elif state.sync.capture or state.sync.committing or (state.gang and state.gang.restoring):
        doing = "Moving the job's files through storage."
    elif state.in_phase(Phase.SETTING_UP):
        doing = "Waiting for the script's set-up."
    else:
        doing = "Waiting for workers to start."
    return "waiting" if state.generations.announced[0] else "starting", storage_trouble or doing + kept


def _left_out(state: State) -> str | None:
    return partitions.news(state) if state.network.excluded else None


def _resharding(state: State) -> str | None:
    due = state.sharded and state.halting and not state.loop_over
    return "Saving a checkpoint, to restart with other workers." if due else None


def _slow_regroup(state: State, now: float) -> str | None:
    if (late := faults.stragglers(state)) and now - state.generations.ordered_at > state.spec.heartbeat_timeout:
        return f"Waiting for {late[0]} to regroup: it is still in the script's own code."
    return None
