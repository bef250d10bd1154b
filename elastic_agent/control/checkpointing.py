"""When checkpoints are taken, and when one is complete."""

from __future__ import annotations

import math

from elastic_agent.control import files
from elastic_agent.control.actions import Commit
from elastic_agent.control.context import Context
from elastic_agent.control.inplace import drain, generations
from elastic_agent.control.state import Phase, State, StorageTrouble
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import UNEQUAL_STATE
from elastic_agent.protocol.manifest import CheckpointId, Manifest

_SHORTEST_AUTO_INTERVAL = 30.0
_LONGEST_AUTO_INTERVAL = 900.0
_ASSUMED_BETWEEN_LOSSES = 4 * 3600.0
# The share of a background upload's duration that training is taken to lose to it.
_UPLOAD_DRAG = 0.1
# Whoever still fails retries and reports more often than this.
_FAILURE_FORGOTTEN = 600.0


def interval(state: State) -> float:
    """Young's formula, which balances the cost of saving against the steps that a total loss would undo."""
    saves = state.saves
    between_losses = (state.trained_for + _ASSUMED_BETWEEN_LOSSES) / (state.total_losses + 1)
    best = math.sqrt(2 * (saves.pause + _UPLOAD_DRAG * saves.duration) * between_losses)
    return state.spec.checkpoint_every or min(max(best, _SHORTEST_AUTO_INTERVAL), _LONGEST_AUTO_INTERVAL)


def request_saves(context: Context) -> None:
    state, saves = context.state, context.state.saves
    if saves.failing and context.now - saves.failing.last > _FAILURE_FORGOTTEN:
        saves.failing = None
    if not (state.generations.live and state.holders) or state.loop_over:
        return
    if saves.open and not saves.asked <= {agent.id for agent in state.in_phase(Phase.MEMBER, Phase.LEAVING)}:
        # A worker has gone after its last step, but before its shard was stored.
        if saves.open.halt:
            return generations.end_generation(context)
        saves.open, saves.due = None, context.now
    if saves.due is None:
        saves.due = context.now + interval(state)
    halt = state.halting
    if (saves.open is None and context.now >= saves.due) or (halt and not (saves.open and saves.open.halt)):
        saves.requests += 1
        saves.asked.clear()
        saves.open, saves.asked_at, saves.due = m.Save(request=saves.requests, halt=halt), context.now, math.inf
    if saves.open:
        voters = state.members + ([] if generations.settled(state) else state.in_phase(Phase.LEAVING))
        unasked = [agent for agent in voters if agent.worker.save_request != saves.open.request]
        context.send(unasked, saves.open)
        for agent in unasked:
            agent.worker.save_request = saves.open.request
            saves.asked.add(agent.id)


def collect_shard(context: Context, saved: m.ShardSaved) -> None:
    saves = context.state.saves
    if saves.newest and saved.checkpoint.order <= saves.newest.order:
        return
    shards = saves.shards.setdefault((saved.checkpoint, saved.world_size), {})
    shards[saved.rank] = saved
    if len(shards) == saved.world_size:
        commit(context, list(shards.values()))


def commit(context: Context, shards: list[m.ShardSaved]) -> None:
    saves, shards = context.state.saves, sorted(shards, key=lambda saved: saved.rank)
    first = shards[0]
    if any(saved.layout_digest != first.layout_digest for saved in shards):
        context.finish("failed", UNEQUAL_STATE)
        return
    assert first.layout
    saves.newest, saves.pause = first.checkpoint, max(saved.pause for saved in shards)
    saves.committing[first.checkpoint] = first.request
    saves.shards = {key: found for key, found in saves.shards.items() if key[0].order > first.checkpoint.order}
    manifest = Manifest(checkpoint=first.checkpoint, layout=first.layout, shards=tuple(s.shard for s in shards))
    context.actions.append(Commit(manifest, files.at_checkpoint(context.state, shards)))


def note_committed(context: Context, checkpoint: CheckpointId) -> None:
    state, saves = context.state, context.state.saves
    request = saves.committing.pop(checkpoint)
    saves.step, saves.committed_at, saves.failing = checkpoint.step, context.now, None
    context.record(
        "checkpoint",
        f"Saved {'the final' if checkpoint.final else 'a'} checkpoint at step {checkpoint.step}.",
    )
    if saves.open and saves.open.request == request:
        halted, saves.open, saves.duration = saves.open.halt, None, context.now - saves.asked_at
        saves.due = min(saves.due or math.inf, saves.asked_at + interval(state))
        if halted:
            state.step = checkpoint.step
            if state.cancelled_at is not None:
                context.finish("cancelled")
            elif not state.loop_over:
                drain.after_halt(context)


def note_storage_failure(context: Context, reason: str, own_disk: bool = False) -> None:
    saves, what = context.state.saves, "Storing the job's files" if own_disk else "Storage"
    if saves.failing is None:
        context.record("warning", f"{what} is failing, and will be retried: {reason}.")
    saves.failing = StorageTrouble(saves.failing.first if saves.failing else context.now, context.now, reason, what)
    if context.now - saves.failing.first > (limit := context.state.spec.storage_timeout):
        context.finish("failed", f"{what} has been failing for {limit:g} s (--storage-timeout): {reason}.")
