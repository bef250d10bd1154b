"""When checkpoints are taken, and when one is complete."""

from __future__ import annotations

from elastic_agent.control.actions import Commit
from elastic_agent.control.state import State, StorageTrouble, Turn
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import UNEQUAL_STATE
from elastic_agent.protocol.manifest import CheckpointId, Manifest

SHORTEST_AUTO_INTERVAL = 30.0
LONGEST_AUTO_INTERVAL = 600.0
# Whoever still fails retries and reports more often than this.
FAILURE_FORGOTTEN = 600.0


def interval(state: State) -> float:
    auto = min(max(10 * state.saves.duration, SHORTEST_AUTO_INTERVAL), LONGEST_AUTO_INTERVAL)
    return state.spec.checkpoint_every or auto


def request_saves(turn: Turn) -> None:
    state, saves = turn.state, turn.state.saves
    if saves.failing and turn.now - saves.failing.last > FAILURE_FORGOTTEN:
        saves.failing = None
    if not (state.generations.live and state.holders) or state.loop_over:
        return
    if saves.due is None:
        saves.due = turn.now + interval(state)
    halt = state.cancelled_at is not None
    if (saves.open is None and turn.now >= saves.due) or (halt and not (saves.open and saves.open.halt)):
        saves.requests += 1
        saves.open, saves.asked_at = m.Save(request=saves.requests, halt=halt), turn.now
    if saves.open:
        unasked = [worker for worker in state.members if worker.script.save_request != saves.open.request]
        turn.send(unasked, saves.open)
        for worker in unasked:
            worker.script.save_request = saves.open.request


def collect_shard(turn: Turn, saved: m.ShardSaved) -> None:
    saves = turn.state.saves
    if saves.newest and saved.checkpoint.order <= saves.newest.order:
        return
    shards = saves.shards.setdefault((saved.checkpoint, saved.world_size), {})
    shards[saved.rank] = saved
    if len(shards) == saved.world_size:
        commit(turn, list(shards.values()))


def commit(turn: Turn, shards: list[m.ShardSaved]) -> None:
    saves, shards = turn.state.saves, sorted(shards, key=lambda saved: saved.rank)
    first = shards[0]
    if any(saved.layout_digest != first.layout_digest for saved in shards):
        turn.finish("failed", UNEQUAL_STATE)
        return
    assert first.layout
    saves.newest = first.checkpoint
    saves.committing[first.checkpoint] = first.request
    saves.shards = {key: found for key, found in saves.shards.items() if key[0].order > first.checkpoint.order}
    manifest = Manifest(checkpoint=first.checkpoint, layout=first.layout, shards=tuple(s.shard for s in shards))
    turn.actions.append(Commit(manifest))


def note_committed(turn: Turn, checkpoint: CheckpointId) -> None:
    state, saves = turn.state, turn.state.saves
    request = saves.committing.pop(checkpoint)
    saves.step, saves.committed_at, saves.failing = checkpoint.step, turn.now, None
    turn.record(
        "checkpoint",
        f"Saved {'the final' if checkpoint.final else 'a'} checkpoint at step {checkpoint.step}.",
    )
    if saves.open and saves.open.request == request:
        if saves.open.halt:
            state.step = checkpoint.step
            turn.finish("cancelled")
        saves.open, saves.duration = None, turn.now - saves.asked_at
        saves.due = saves.asked_at + interval(state)


def note_storage_failure(turn: Turn, reason: str) -> None:
    saves = turn.state.saves
    if saves.failing is None:
        turn.record("warning", f"Storage is failing, and will be retried: {reason}.")
    saves.failing = StorageTrouble(saves.failing.first if saves.failing else turn.now, turn.now, reason)
    if turn.now - saves.failing.first > (limit := turn.state.spec.storage_timeout):
        turn.finish("failed", f"Storage has been failing for {limit:g} s (--storage-timeout): {reason}.")
