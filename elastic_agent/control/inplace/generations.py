"""Who trains together, and when that changes."""

from __future__ import annotations

import math

from elastic_agent.control import placement, progress
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import selection
from elastic_agent.control.state import Agent, Phase, State, without
from elastic_agent.protocol import messages as m

# How long a ready worker waits for others that are still starting, so that they cause one resize.
GATHER_AT_START = 5.0
GATHER_WHILE_TRAINING = 10.0
# A retry at a smaller world size could step around the rank that failed.
_GATHER_FOR_RETRY = 120.0


def accept_ready(context: Context, agent: Agent, ready: m.Ready) -> None:
    state = context.state
    if state.reference is None:
        state.reference, state.total_steps = ready, ready.total_steps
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
    if difference := _difference(ready, state.reference):
        reason = f"{agent} is refused, since its data differs from its peers': {difference}."
        if state.has_trained:
            placement.bar(context, agent, reason, math.inf)
        else:
            context.finish("failed", f"{reason} Give every node the same data.")
        return
    state.longest_set_up = max(state.longest_set_up, context.now - agent.since)
    context.move(agent, Phase.READY)


def note_entry(context: Context, agent: Agent, entered: m.Entered) -> None:
    state, generations = context.state, context.state.generations
    if entered.source == "peer" and not agent.worker.entered:
        agent.worker.early_logs = []
    agent.worker.entered = entered.generation
    if entered.source in ("checkpoint", "set-up"):
        if entered.source == "checkpoint":
            context.record("resume", f"Resumed from the checkpoint at step {entered.step}.")
            state.saves.resume_from(entered.step)
            state.saves.failing = None
        elif state.step:
            context.record("resume", "Started again from step 0: there was no checkpoint yet.")
        state.step, state.metrics = entered.step, {}
        state.furthest_step = max(state.furthest_step, entered.step)
    if generations.live and settled(state):
        progress.report_early_logs(context)
        if generations.announced[0] != generations.number:
            announce(context, generations.number, len(generations.roster), f" at step {entered.step}")


def note_post(context: Context, post: m.Post) -> None:
    context.state.generations.posts.setdefault(post.generation, {})[post.key] = post.value
    if not context.state.large:
        relay_posts(context)


def relay_posts(context: Context) -> None:
    """Every rank needs every other's, so in a large job those of a tick share one message."""
    state, generations = context.state, context.state.generations
    for number, values in generations.posts.items():
        if number >= generations.floor:
            # A worker that is to leave still trains in the generation before, which may be opening a group.
            context.send(state.members + state.in_phase(Phase.LEAVING), m.Posts(generation=number, values=values))
    generations.posts = {}


def announce(context: Context, generation: int, size: int, when: str = "") -> None:
    before = context.state.generations.announced[1]
    context.record("resize", f"World size {f'{before} -> {size}' if before not in (0, size) else size}{when}.")
    context.state.generations.announced = generation, size


def settled(state: State) -> bool:
    return all(agent.worker.entered == state.generations.number for agent in state.members)


def depends_on(state: State, phase: Phase) -> bool:
    """Whether the members' collectives may be waiting for a worker in this phase."""
    met = all(agent.worker.arrived == state.generations.number for agent in state.members)
    return phase is Phase.MEMBER or (phase is Phase.LEAVING and not met)


def recall_leavers(context: Context) -> None:
    for leaver in context.state.in_phase(Phase.LEAVING):
        context.move(leaver, Phase.MEMBER)
        context.state.generations.roster.insert(0, leaver.id)


def end_generation(context: Context) -> None:
    state = context.state
    if state.sharded:
        context.kill_workers(state.members)
    state.generations.outgrown = False
    state.generations.floor = state.generations.number + 1
    state.generations.broken = state.timed_from = None
    for agent in state.in_phase(Phase.LEAVING):
        context.release(agent)
    if state.saves.open:  # Its shards may never all arrive.
        state.saves.open, state.saves.due = None, context.now


def suspend(context: Context) -> None:
    """Too few members are left to train on. They keep the state, or save it if it is sharded."""
    if context.state.sharded and context.state.holders:
        context.state.generations.outgrown = True
    else:
        end_generation(context)


def form_generation(context: Context) -> None:
    state, generations = context.state, context.state.generations
    members = state.members
    if state.loop_over or any(agent.worker.left for agent in members):
        return
    if state.saves.committing and not state.holders:
        return  # The newest checkpoint is about to appear.
    wanted = selection.wanted(state, context.now)
    newcomers = without(wanted, members)
    if generations.live:
        leaving = without(members, wanted)
        patient = not leaving and (not newcomers or _gathering(context, newcomers, GATHER_WHILE_TRAINING))
        if not settled(state) or state.halting or patient or not selection.can_carry_on(state, wanted):
            return
        if state.sharded:
            generations.outgrown = True
        else:
            for agent in leaving:
                context.move(agent, Phase.LEAVING)
            context.send(leaving, m.Depart(generation=generations.number + 1))
            _order(context, wanted, planned=True)
    elif state.sharded and _restarting(context):
        return
    elif len(members) >= state.fewest_workers or (state.holders and state.halting):
        # Newcomers would make the survivors wait for a state transfer, so they come in the next one.
        if state.halting or state.allowed(len(members)) == len(members):
            _order(context, members, planned=False)
        else:
            _order_allowed(context, members + newcomers)
    elif len(members + newcomers) >= state.fewest_workers:
        if members or not _gathering(context, newcomers, _GATHER_FOR_RETRY if state.retrying else GATHER_AT_START):
            _order_allowed(context, members + newcomers)
    elif members and not generations.suspended:
        generations.suspended = True
        context.send(members, m.Suspend())


def _gathering(context: Context, ready: list[Agent], patience: float) -> bool:
    state = context.state
    coming = state.in_phase(Phase.REQUESTED, Phase.IDLE, Phase.SETTING_UP, Phase.KILLING)
    return selection.any_expected(state, coming) and context.now - min(agent.since for agent in ready) < patience


def _restarting(context: Context) -> bool:
    """Without the last members, the shards might not fit, and their return would cost another restart."""
    state = context.state
    patience = max(_GATHER_FOR_RETRY, 2 * state.longest_set_up)
    coming = state.in_phase(Phase.KILLING, Phase.IDLE, Phase.SETTING_UP)
    return any(agent.was_member and context.now - agent.since < patience for agent in coming)


def _order_allowed(context: Context, agents: list[Agent]) -> None:
    """Members for whom no allowed world size has room start over, and then stand by."""
    size = context.state.allowed(min(len(agents), context.state.most_workers))
    surplus = sorted(agents, key=lambda agent: not agent.worker.entered)[size:]
    context.kill_workers([agent for agent in surplus if agent.phase is Phase.MEMBER])
    _order(context, without(agents, surplus), planned=False)


def _order(context: Context, agents: list[Agent], planned: bool) -> None:
    generations = context.state.generations
    generations.number += 1
    generations.roster = [agent.id for agent in agents]
    generations.ordered_at, generations.suspended = context.now, False
    context.state.retrying = False
    for rank, agent in enumerate(agents):
        context.move(agent, Phase.MEMBER)
        agent.was_member = True
        agent.worker.rank, agent.worker.generation = rank, generations.number
        context.send(
            [agent],
            m.Generation(number=generations.number, rank=rank, world_size=len(agents), planned=planned),
        )


def _difference(ready: m.Ready, reference: m.Ready) -> str | None:
    if not (ready.plan and reference.plan):
        return None
    if ready.total_steps != reference.total_steps and ready.plan == reference.plan:
        return f"it would take {ready.total_steps} steps, not {reference.total_steps}"
    if ready.plan == reference.plan and ready.data and reference.data and not ready.data.matches(reference.data):
        return "the samples have other values"
    return ready.plan.difference(reference.plan)
