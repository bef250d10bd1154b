"""Takes a script from one `job.steps` loop to the next. See docs/reference/loops.md.

Nobody knows whether another loop will follow, so each ends as a last one does, with a final checkpoint. The workers
that ran it go on into the next. A worker that starts later passes over it, and loads that checkpoint instead.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import torch
import torch.distributed as dist

from elastic_agent import waits
from elastic_agent.checkpoint import catalog, restore
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError, UsageError
from elastic_agent.protocol.manifest import Best, CheckpointId
from elastic_agent.recovery import state_transfer
from elastic_agent.recovery.session import Session
from elastic_agent.recovery.standalone import Standalone
from elastic_agent.recovery.state import Tracked


@dataclass(frozen=True)
class Handover:
    """What the loops so far leave to the next one."""

    loops: int = 0
    steps: int = 0
    session: Session | Standalone | None = None  # The last loop's, unless this process passed over that loop.
    best: Best | None = None
    replicated: list[torch.nn.Parameter] = field(default_factory=list)
    # The ids of what the loops' bodies left in variables. A process that passed over them does not have those values.
    leftovers: Mapping[str, int] | None = None
    epochs_drawn: dict[int, int] = field(default_factory=dict)  # See `Feed.epochs_drawn`.


def pass_over(session: Session, tracked: Tracked, end: CheckpointId) -> Standalone:
    """Loads the state with which a loop ended. Returns a session in which this process runs the code after it alone."""
    try:
        state = session.checkpointer.retrying(lambda storage: restore.read_state(storage, end, tracked.allocate))
        tracked.load(state, trains_on=False)
    except DamagedCheckpoint as error:
        raise ElasticError(
            f"A new worker needs the checkpoint with which a loop ended at step {end.step}, and {error}. Restore it "
            "from a backup, or go back to an earlier checkpoint with --step."
        ) from error
    os.environ.update(RANK="0", WORLD_SIZE="1")
    (alone := Standalone(tracked)).use(Group(dist.HashStore(), 0, 1, "127.0.0.1"))
    return alone


def mark_continued(session: Session) -> None:
    """Notes that another loop has begun after the last final checkpoint."""
    key = catalog.key_of(session.client.loop_ends[-1], catalog.CONTINUED)
    session.checkpointer.retrying(lambda storage: storage.put(key, b""))


def is_continued(session: Session, end: CheckpointId) -> bool:
    """Whether a job whose newest checkpoint is final had more to do, so that new settings may still have an effect."""
    key = catalog.key_of(end, catalog.CONTINUED)
    return session.checkpointer.retrying(lambda storage: key in storage.keys(key.rpartition("/")[0]))


def start_alike(group: Group, tracked: Tracked) -> None:
    """Copies rank 0's state to the others, since the code between two loops may have done more there."""
    if group.rank():
        tracked.load(state_transfer.receive_state(group, [0], tracked.allocate))
    elif group.size() > 1:
        state_transfer.send_state(group, [0], tracked.capture())


@waits.declared("waiting")
def restart_in_other_loop(session: Session) -> NoReturn:
    """The checkpoint that was just read is another loop's. The driver starts all workers again, and tells them so."""
    loaded = session.checkpointer.loaded
    assert loaded
    manifest = session.checkpointer.retrying(lambda storage: catalog.read_manifest(storage, loaded))
    session.client.send(m.OtherLoop(loop_ends=manifest.marks.loop_ends))
    while True:
        threading.Event().wait()


@contextlib.contextmanager
def frozen(parameters: set[torch.nn.Parameter]) -> Iterator[None]:
    trained = [each for each in parameters if each.requires_grad]
    try:
        for each in trained:
            each.requires_grad_(False)
        yield
    finally:
        for each in trained:
            each.requires_grad_(True)


def refuse_updates_of(retired: set[torch.nn.Parameter], optimizer: torch.optim.Optimizer) -> None:
    """An optimizer may still hold a parameter that only an earlier loop replicated, as long as it gets no gradient."""
    if any(each in retired and each.grad is not None for group in optimizer.param_groups for each in group["params"]):
        raise UsageError(
            f"{type(optimizer).__name__} updates a parameter that is no longer in a replicated and tracked module, so "
            "each worker would train a copy of its own. Pass its module to job.replicate() and job.track()."
        )
