"""The driver's state machine. The same events at the same times always give the same actions.

`decide` first records the event in the state, and then runs the policies, each of which moves the job toward what it
should be. A new event goes in `_learn`, a new message in `_hear_agent` or a mode's `on_message`, and a new policy in
`_policies`.
"""

from __future__ import annotations

from collections.abc import Callable

from elastic_agent.control import (
    budget,
    checkpointing,
    closing,
    events,
    faults,
    files,
    gpus,
    hangs,
    idleness,
    notices,
    placement,
    progress,
)
from elastic_agent.control.actions import Action
from elastic_agent.control.context import Context
from elastic_agent.control.mode import Mode
from elastic_agent.control.network import partitions, probing
from elastic_agent.control.preparing import data_copies, installs
from elastic_agent.control.restart.mode import RestartMode
from elastic_agent.control.state import RUNNING, Agent, Need, Phase, State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import JobSpec, worker_range

# These are frequent, so the policies wait for the next tick to act on them.
_ROUTINE = {m.Beat, m.StoreEntries, m.Progress, m.Arrived, m.Output, m.Logged, m.Stalled, m.Probed, m.Replaying}
# In a large job, these are frequent too.
_AT_START = m.Hello, m.Warm, m.DataProgress, m.Installing


def new_state(spec: JobSpec, run: int = 1) -> State:
    state = State(spec, run)
    state.mode = RestartMode(state)  # Until the script calls init(), it may be any torchrun script.
    return state


def decide(state: State, event: events.Event, now: float) -> list[Action]:
    """Advances `state` by one event. The job is over once `state.over` says so."""
    context = Context(state, now)
    if state.outcome:
        if state.closing:
            closing.handle(context, state.closing, event)
        return context.actions
    faults.excuse_stall(context)
    _learn(context, event)
    if not _can_wait(state, event):
        for policy in _policies(state.mode):
            if state.outcome is None:
                policy(context)
    if state.closing:
        closing.handle(context, state.closing, None)
    return context.actions


def _policies(mode: Mode) -> tuple[Callable[[Context], None], ...]:
    """The policies in the order in which they run. Those that remove workers come before those that add them."""
    return (
        partitions.keep_connected,  # First, so that no worker is blamed for a failure of the network.
        gpus.watch,  # Likewise for a failure of a node's GPU.
        mode.recover,
        mode.drain,
        mode.store_files,  # Before `admit`: a worker may need its files before it can enter the next generation.
        budget.finish_cancel,  # After `store_files`, whose uploads it waits for.
        notices.release_unneeded,
        placement.place_agents,  # After all releases, so that replacements are requested at once.
        installs.order_installs,
        mode.admit,
        checkpointing.request_if_due,  # Last, so that a new generation's members get the request after their ranks.
    )


def _can_wait(state: State, event: events.Event) -> bool:
    """Whether the policies may wait for the next tick.

    They look at every agent, so a large job cannot afford to run them for each agent's message. Workers that are lost
    together then also cost one generation, and not one each.
    """
    batched = state.large and state.mode.acts_at_ticks
    if isinstance(event, events.Received):
        message = event.message
        return type(message) in _ROUTINE or batched or (state.large and isinstance(message, _AT_START))
    if isinstance(event, events.SpendSeen):
        return state.cancelled_at is None
    return isinstance(event, events.AgentGone) and batched


def _learn(context: Context, event: events.Event) -> None:
    state = context.state
    match event:
        # Whatever a released agent says or does is ignored.
        case events.Received() if event.agent in state.agents:
            _hear_agent(context, state.agents[event.agent], event.message)
        case events.AgentGone() if event.agent in state.agents:
            faults.lose_agent(context, state.agents[event.agent], event.cause)
        case events.Tick():
            # Workers that stand still are put down to a loss, a partition, a hang or idleness, in that order.
            faults.watch(context)
            state.mode.on_tick(context)
            partitions.watch(context)
            if not probing.in_doubt(state):
                hangs.watch(context)
            idleness.watch(context)
        case events.StacksRequested():
            context.send(state.in_phase(*RUNNING), m.ShowStacks(request=event.request))
        case events.DriverRestarted():
            faults.take_over(context)
        case events.NodesSeen():
            state.nodes = {node.id: node for node in event.nodes}
            state.unconfirmed_nodes &= state.nodes.keys()
            placement.note_grant(context, event.grant)
            for node in event.nodes:
                if node.drains_in is not None:
                    notices.note_preemption(context, node.id, node.drains_in, "Ray")
        case events.ScaleRequested():
            sizes = {"min_workers": event.fewest, "max_workers": event.most, "world_sizes": event.sizes}
            state.spec = state.spec.model_copy(update=sizes)
            context.record("info", f"The job is now to have {worker_range(event.fewest, event.most, event.sizes)}.")
            state.mode.on_scale(context)
        case events.Committed():
            files.note_checkpoint(context, event.checkpoint, event.tree, event.has_files)
            checkpointing.note_committed(context, event.checkpoint)
        case events.VersionCommitted():
            files.note_committed(context, event.commit)
        case events.VersionsRead():
            files.note_versions(context, event)
        case events.CheckpointsListed():
            checkpointing.note_listed(state, event.checkpoints)
        case events.CommitFailed():
            checkpointing.note_storage_failure(context, event.reason)
        case events.SpendSeen():
            budget.note_spend(context, event)
        case events.CancelRequested() if state.cancelled_at is None:
            state.cancelled_at = context.now


def _hear_agent(context: Context, agent: Agent, message: m.Message) -> None:
    """The most frequent messages come first."""
    state, worker = context.state, agent.worker
    match message:
        case m.Beat():
            agent.heard, worker.pid, worker.idle = context.now, message.script_pid, message.idle
        case m.Logged():
            worker.progressed_at = context.now
            state.mode.on_message(context, agent, message)
        case m.Progress() | m.Stalled() if agent.phase in RUNNING:
            _hear_worker(context, agent, message)
        case m.Hello() if agent.phase is Phase.REQUESTED:
            placement.greet(context, agent, message)
        case m.Exited() if agent.phase in (*RUNNING, Phase.KILLING):
            assert agent.hello
            agent.hello = agent.hello.model_copy(update={"free_port": message.free_port})
            if agent.phase is Phase.KILLING:
                context.move(agent, Phase.IDLE)
            else:
                state.mode.on_message(context, agent, message)
        case m.DataProgress() | m.DataFailed() | m.DataReady() if Need.DATA in agent.needs:
            data_copies.hear(context, agent, message)
        case m.Installing() | m.Installed() | m.InstallFailed() if Need.PACKAGES in agent.needs:
            installs.hear(context, agent, message)
        case m.Output(from_agent=True):
            pass
        case m.Warm():
            agent.warm = True
        case m.GpuChecked():
            gpus.note_check(context, agent, message)
        case m.Probed():
            probing.note_probed(state, agent, message)
        case m.Activity():
            agent.activity = message.state
        case m.Restored(problem=str(problem)) if message.number == agent.restore:
            placement.refuse(context, agent, f"{agent} {problem}.")
        case m.Restored() | m.Captured() | m.Uploaded() | m.TreeWanted():
            state.mode.on_message(context, agent, message)
        case m.FilesStored():
            files.note_stored(state, (message.stream, message.number))
            context.send([agent], m.FilesNoted(tree=state.files.tree))
        case m.Writing():
            files.note_writing(state, message)
        case m.Warn(once=True):
            context.warn_once(message.text)
        case m.Warn():
            context.record("warning", f"{agent}: {message.text}")
        case m.NoticeReport():
            notices.note_report(context, agent, message)
        case m.StorageFailed():
            checkpointing.note_storage_failure(context, f"{agent} {message.reason}", message.own_disk)
        case m.SaveDropped():
            checkpointing.note_dropped(context, message.request, message.reason)
        case m.ShardSaved():
            checkpointing.collect_shard(context, message)
        case _ if agent.phase in RUNNING:  # What a worker says after the order to kill it no longer counts.
            _hear_worker(context, agent, message)


def _hear_worker(context: Context, agent: Agent, message: m.Message) -> None:
    state, worker = context.state, agent.worker
    worker.heard = context.now
    if not isinstance(message, m.Stalled | m.Stacks):
        worker.progressed_at = context.now
    match message:
        case m.Progress():
            progress.note_progress(state, worker, message, context.now)
            gpus.note_progress(state, agent, message)
        case m.Stalled():
            progress.note_stalled(state, worker, message, context.now)
            gpus.note_stalled(state, agent, message)
        case m.Returned():
            state.returned = message.checksum
        case m.Replaying():
            worker.replaying = None if message.done == message.total else message
        case m.MainEnded():
            worker.returned = True
        case m.HasGpu():
            worker.gpu_memory = message.memory
        case m.Refused():
            context.finish("failed", message.reason)
        case _:
            state.mode.on_message(context, agent, message)
