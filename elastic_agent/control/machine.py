"""The driver's state machine. The same events at the same times always give the same actions."""

from __future__ import annotations

from elastic_agent.control import (
    budget,
    checkpointing,
    closing,
    decay,
    ending,
    events,
    faults,
    files,
    hangs,
    idleness,
    launching,
    placement,
    preemption,
    progress,
)
from elastic_agent.control.actions import Action
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import drain, generations
from elastic_agent.control.network import partitions, probing
from elastic_agent.control.restart import file_checkpoints, from_zero, restoring, worker_group
from elastic_agent.control.state import RUNNING, Agent, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import worker_range

# After each event, in this order, each moves the job toward what it should be.
_POLICIES = (
    partitions.keep_connected,
    faults.restart_casualties,
    worker_group.steer,
    file_checkpoints.advance,
    files.serve,
    ending.check,
    preemption.tidy,
    drain.plan_evacuation,
    drain.see_off,
    placement.place_agents,
    launching.launch_workers,
    generations.form_generation,
    generations.relay_posts,
    checkpointing.request_saves,
)
# Frequent, and the next tick sees to whatever follows from them.
_ROUTINE = {m.Beat, m.Post, m.Progress, m.Arrived, m.Output, m.Logged, m.Stalled, m.Probed, m.Replaying}


def decide(state: State, event: events.Event, now: float) -> list[Action]:
    """Advances `state`. The job is over once `state.over` says so."""
    context = Context(state, now)
    if state.outcome:
        if state.closing:
            closing.handle(context, state.closing, event)
        return context.actions
    faults.excuse_stall(context)
    _learn(context, event)
    if not _can_wait(state, event):
        for policy in _POLICIES:
            if state.outcome is None:
                policy(context)
    if state.closing:
        closing.handle(context, state.closing, None)
    return context.actions


def _can_wait(state: State, event: events.Event) -> bool:
    """The policies look at every worker, so in a large job they must not run for each of them in context.

    Workers that are lost together then cost one generation, too.
    """
    if isinstance(event, events.Received):
        message = event.message
        return type(message) in _ROUTINE or (state.large and (state.elastic or isinstance(message, m.Hello | m.Warm)))
    if isinstance(event, events.SpendSeen):
        return state.cancelled_at is None
    return isinstance(event, events.AgentGone) and state.large and state.elastic


def _learn(context: Context, event: events.Event) -> None:
    state = context.state
    match event:
        # Whatever a dropped worker says or does is ignored.
        case events.Received() if event.agent in state.agents:
            _hear_agent(context, state.agents[event.agent], event.message)
        case events.AgentGone() if event.agent in state.agents:
            faults.lose_agent(context, state.agents[event.agent], event.cause)
        case events.Tick():
            faults.watch(context)
            from_zero.note_tick(context)
            partitions.watch(context)
            if not probing.in_doubt(state):
                hangs.watch(context)
            idleness.watch(context)
            decay.forget(state)
        case events.StacksRequested():
            context.send(state.in_phase(*RUNNING), m.ShowStacks(request=event.request))
        case events.DriverRestarted():
            faults.take_over(context)
        case events.NodesSeen():
            state.nodes = {node.id: node for node in event.nodes}
            state.unconfirmed_nodes &= state.nodes.keys()
            state.grant, state.surveyed = event.grant, True
            for node in event.nodes:
                if node.drains_in is not None:
                    preemption.warn(context, node.id, node.drains_in, "Ray")
        case events.ScaleRequested():
            sizes = {"min_workers": event.fewest, "max_workers": event.most, "world_sizes": event.sizes}
            state.spec = state.spec.model_copy(update=sizes)
            context.record("info", f"The job is now to have {worker_range(event.fewest, event.most, event.sizes)}.")
            if len(state.members) < state.fewest_workers and state.generations.live and not state.loop_over:
                generations.suspend(context)
        case events.Committed():
            files.note_checkpoint(context, event.checkpoint, event.tree, event.has_files)
            checkpointing.note_committed(context, event.checkpoint)
            ending.note_committed(context, event.checkpoint)
        case events.VersionCommitted():
            file_checkpoints.note_committed(context, event.commit)
        case events.VersionsRead():
            restoring.note_versions(context, event.versions, event.damage, event.checkpoint)
        case events.CommitFailed():
            checkpointing.note_storage_failure(context, event.reason)
        case events.SpendSeen():
            budget.note_spend(context, event)
        case events.CancelRequested() if state.cancelled_at is None:
            state.cancelled_at = context.now


def _hear_agent(context: Context, agent: Agent, message: m.Message) -> None:
    """The most frequent messages come first."""
    match message:
        case m.Beat():
            agent.heard, agent.worker.pid, agent.worker.idle = context.now, message.script_pid, message.idle
        case m.Logged():
            agent.worker.progressed_at = context.now
            progress.note_logged(context, agent, message)
        case m.Progress() | m.Stalled() if agent.phase in RUNNING:
            _hear_worker(context, agent, message)
        case m.Hello() if agent.phase is Phase.REQUESTED:
            agent.heard = context.now
            placement.greet(context, agent, message)
        case m.Exited() if agent.phase in (*RUNNING, Phase.KILLING):
            assert agent.hello
            agent.hello = agent.hello.model_copy(update={"free_port": message.free_port})
            if context.state.gang and agent.phase is not Phase.KILLING:
                worker_group.note_exit(context, context.state.gang, agent, message)
            else:
                ending.note_exit(context, agent, message)
        case m.Warm():
            agent.warm = True
        case m.Probed():
            probing.note_probed(context.state, agent, message)
        case m.Activity():
            agent.activity = message.state
        case m.Restored():
            restoring.note_restored(context, agent, message)
        case m.Captured():
            file_checkpoints.note_captured(context, agent, message)
        case m.Uploaded():
            file_checkpoints.note_uploaded(context, agent, message)
        case m.FilesStored():
            files.note_stored(context.state, (message.stream, message.number))
            context.send([agent], m.FilesNoted(tree=context.state.sync.tree))
        case m.TreeWanted():
            agent.worker.tree_wanted = message.request
        case m.Writing():
            files.note_writing(context.state, message)
        case m.Aside():
            context.warn_once(message.text)
        case m.Warn():
            context.record("warning", f"{agent}: {message.text}")
        case m.NoticeReport():
            preemption.note_watch(context, agent, message)
        case m.StorageFailed():
            checkpointing.note_storage_failure(context, f"{agent} {message.reason}", message.own_disk)
        case m.ShardSaved():
            checkpointing.collect_shard(context, message)
        case _ if agent.phase in RUNNING:
            _hear_worker(context, agent, message)


def _hear_worker(context: Context, agent: Agent, message: m.Message) -> None:
    state, worker = context.state, agent.worker
    worker.heard = context.now
    if not isinstance(message, m.Stalled | m.Stacks):
        worker.progressed_at = context.now
    match message:
        case m.Progress():
            progress.note_progress(state, agent, message, context.now)
        case m.Stalled():
            progress.note_stalled(state, agent, message, context.now)
        case m.Initialized():
            if state.gang:
                worker_group.dissolve(context, state.gang)
            if not state.elastic:
                state.elastic, state.sync.held = True, None
                files.rewind_to_newest(state)
        case m.Returned():
            state.returned = message.checksum
        case m.Replaying():
            worker.replaying = None if message.done == message.total else message
        case m.MainEnded():
            worker.returned = True
        case m.HasGpu():
            worker.gpu_memory = message.memory
        case m.Ready():
            generations.accept_ready(context, agent, message)
        case m.Post():
            generations.note_post(context, message)
        case m.Arrived():
            worker.arrived, worker.stall = message.generation, None
        case m.Entered():
            files.note_entry(state, agent, message)
            generations.note_entry(context, agent, message)
        case m.Broken():
            faults.note_broken(context, message)
        case m.Left():
            worker.left, worker.position = True, (message.step, message.started)
        case m.Ended():
            ending.note_ended(context, agent, message)
        case m.Refused():
            context.finish("failed", message.reason)
        case _ if state.gang:
            worker_group.hear(context, state.gang, agent, message)
        case m.Failing():
            faults.note_failing(context, agent, message)
