"""Decides when a checkpoint is due, collects its shards, and commits it. All of this is the same in both modes."""

from __future__ import annotations

import math
from typing import Literal

from elastic_agent.control import files
from elastic_agent.control.actions import Commit
from elastic_agent.control.context import Context
from elastic_agent.control.state import State, StorageTrouble
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import UNEQUAL_STATE
from elastic_agent.protocol.manifest import KEPT, CheckpointId, Manifest

_SHORTEST_AUTO_INTERVAL = 30.0
_LONGEST_AUTO_INTERVAL = 900.0
_ASSUMED_BETWEEN_LOSSES = 4 * 3600.0
# The share of a background upload's duration that training is taken to lose to it.
_UPLOAD_DRAG = 0.1
# A write that still fails is retried and reported more often than this.
_FAILURE_FORGOTTEN = 600.0


def interval(state: State) -> float:
    """Young's formula, which balances the cost of saving against the steps that a total loss would undo."""
    between_losses = (state.trained_for + _ASSUMED_BETWEEN_LOSSES) / (state.total_losses + 1)
    best = math.sqrt(2 * (state.checkpoints.pause + _UPLOAD_DRAG * state.checkpoints.duration) * between_losses)
    return state.spec.checkpoint_every or min(max(best, _SHORTEST_AUTO_INTERVAL), _LONGEST_AUTO_INTERVAL)


def _is_due(state: State, now: float) -> bool:
    """A checkpoint is due when its time has come, or when the members are to halt, which replaces an open request."""
    request, due = state.checkpoints.open, state.checkpoints.due
    if state.mode.halting:
        return not (request and request.halt)
    return request is None and due is not None and now >= due


def request_if_due(context: Context) -> None:
    state, checkpoints = context.state, context.state.checkpoints
    if checkpoints.failing and context.now - checkpoints.failing.last > _FAILURE_FORGOTTEN:
        checkpoints.failing = None
    if not (writers := state.mode.checkpoint_writers):
        return
    if checkpoints.due is None:
        checkpoints.due = context.now + interval(state)
    if _is_due(state, context.now):
        checkpoints.requests += 1
        checkpoints.open = m.Save(
            request=checkpoints.requests, halt=state.mode.halting, at_boundary=checkpoints.at_boundary
        )
        checkpoints.asked, checkpoints.asked_at, checkpoints.due = set(), context.now, math.inf
    if checkpoints.open:  # Workers that join while the request is open get it too.
        context.send([agent for agent in writers if agent.id not in checkpoints.asked], checkpoints.open)
        checkpoints.asked.update(agent.id for agent in writers)


def save_soon(context: Context) -> None:
    """Makes a checkpoint due now, or as soon as the open request has been answered."""
    context.state.checkpoints.due = context.now


def withdraw_request(context: Context) -> None:
    """The open request may never get all of its shards, so the next generation is asked again."""
    if context.state.checkpoints.open:
        context.state.checkpoints.open = None
        save_soon(context)


def reset_timer(state: State) -> None:
    """The workers start from what is stored, so a whole interval passes before the next checkpoint."""
    state.checkpoints.due = None


def collect_shard(context: Context, saved: m.ShardSaved) -> None:
    checkpoints = context.state.checkpoints
    if checkpoints.newest and saved.checkpoint.order <= checkpoints.newest.order:
        return
    shards = checkpoints.shards.setdefault((saved.checkpoint, saved.world_size), {})
    shards[saved.rank] = saved
    if len(shards) < saved.world_size:
        return
    if m.replicas_agree(shards.values(), context.state.group_size):
        commit(context, list(shards.values()))
    else:
        del checkpoints.shards[saved.checkpoint, saved.world_size]
        note_dropped(context, saved.request, "the workers' parameters differed while it was copied")


def note_dropped(context: Context, request: int, reason: str) -> None:
    """A snapshot that was copied in the background is not sound. At a boundary, the ranks can repair or explain it."""
    checkpoints = context.state.checkpoints
    if not checkpoints.open or checkpoints.open.request != request:
        return
    context.record(
        "info",
        f"A checkpoint is taken again, because {reason}. From now on, training waits while the state is copied.",
    )
    checkpoints.at_boundary = True
    withdraw_request(context)


def commit(context: Context, shards: list[m.ShardSaved]) -> None:
    """Orders the manifest to be written, now that every rank's shard is in storage."""
    checkpoints, shards = context.state.checkpoints, sorted(shards, key=lambda saved: saved.rank)
    first = shards[0]
    if any(saved.layout_digest != first.layout_digest for saved in shards):
        return context.finish("failed", UNEQUAL_STATE)
    assert first.layout
    checkpoints.newest, checkpoints.pause = first.checkpoint, max(saved.pause for saved in shards)
    checkpoints.committing[first.checkpoint] = first.request
    checkpoints.shards = {
        key: each for key, each in checkpoints.shards.items() if key[0].order > first.checkpoint.order
    }
    parts = tuple(saved.shard for saved in shards)
    manifest = Manifest(checkpoint=first.checkpoint, layout=first.layout, shards=parts, marks=first.marks)
    context.actions.append(Commit(manifest, files.at_checkpoint(context.state, shards)))


def note_committed(context: Context, checkpoint: CheckpointId) -> None:
    state, checkpoints = context.state, context.state.checkpoints
    request, halted = checkpoints.committing.pop(checkpoint), False
    checkpoints.step, checkpoints.committed_at, checkpoints.failing = checkpoint.step, context.now, None
    which = "the final" if checkpoint.final and not checkpoint.serial else "a"  # An adapter's script may train again.
    context.record("checkpoint", f"Saved {which} checkpoint at step {checkpoint.step}.")
    context.send(state.mode.connected, m.CheckpointStored(checkpoint=checkpoint))
    if checkpoints.open and checkpoints.open.request == request:
        halted, checkpoints.open, checkpoints.duration = checkpoints.open.halt, None, context.now - checkpoints.asked_at
        checkpoints.due = min(checkpoints.due or math.inf, checkpoints.asked_at + interval(state))
        if halted:
            state.step = checkpoint.step
            if state.cancelled_at is not None:
                return context.finish("cancelled")
    state.mode.on_committed(context, checkpoint, halted)


def note_listed(state: State, listed: tuple[CheckpointId, ...]) -> None:
    """Takes in the last checkpoint, if the lost generation's agents have committed one among themselves."""
    checkpoints = state.checkpoints
    checkpoints.listing, checkpoints.failing = False, None
    for last in listed[:1]:
        # One from an earlier generation may have been skipped as damaged.
        unknown = not checkpoints.newest or last.order > checkpoints.newest.order
        if unknown and (last.run, last.generation) == (state.run, state.mode.generation):
            checkpoints.newest = last
            state.files.add_checkpoint(last)


def refuse_unsuited_options(context: Context, kind: Literal["framework", "Horovod", "own saves"]) -> None:
    """Ends the job if an option would have no effect on this kind of script."""
    spec = context.state.spec
    given = {
        "--from": spec.start_from,
        "--step": spec.go_back_to is not None,
        "--keep-every": spec.keep_every,
        "--keep": spec.keep != KEPT,
    }
    if kind == "own saves" and (option := next(filter(given.get, given), None)):
        cause = "is for the checkpoints that the job saves, and this script saves for itself"
    elif spec.skip_data:
        option, cause = "--skip-data", "works only with job.steps()"
    elif spec.drop and kind != "Horovod":
        option, cause = "--drop", "works only with job.track() and Horovod's state"
    else:
        return
    context.finish("failed", f"{option} {cause}. Submit the job without it.")


def note_storage_failure(context: Context, reason: str, own_disk: bool = False) -> None:
    checkpoints, what = context.state.checkpoints, "Storing the job's files" if own_disk else "Storage"
    if checkpoints.failing is None:
        context.record("warning", f"{what} is failing, and will be retried: {reason}.")
    first = checkpoints.failing.first if checkpoints.failing else context.now
    checkpoints.failing = StorageTrouble(first, context.now, reason, what)
    if context.now - first > (limit := context.state.spec.storage_timeout):
        context.finish("failed", f"{what} has been failing for {limit:g} s (--storage-timeout): {reason}.")
