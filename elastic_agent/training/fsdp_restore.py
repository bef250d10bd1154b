"""Divides a sharded model among a generation's ranks, and has each rank read its own rows of the newest checkpoint."""

from __future__ import annotations

from collections.abc import Callable

from elastic_agent.checkpoint import catalog
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.comm.process_group import Group
from elastic_agent.parallel import fsdp_state
from elastic_agent.parallel.fsdp_gradients import ShardedGradients
from elastic_agent.protocol.errors import DamagedCheckpoint
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.state import Tracked
from elastic_agent.storage import Storage


def shard_and_read(
    shards: ShardedGradients, tracked: Tracked, checkpointer: Checkpointer, group: Group
) -> FlatState | None:
    """Collective. Returns None if the job has no checkpoint."""
    # All ranks use rank 0's list, since a commit may come between two listings.
    listed = checkpointer.retrying(catalog.committed) if group.rank() == 0 else []
    folders = group.broadcast_bytes(" ".join(each.folder for each in listed).encode(), 0).decode().split()
    checkpoints = [*filter(None, map(CheckpointId.from_folder, folders))]
    mesh = shards.shard(group, resuming=bool(checkpoints))
    if not checkpoints:
        return None

    def read_together(_: Storage, checkpoint: CheckpointId) -> FlatState:
        """Damage that one rank finds in its rows makes all of them pass the checkpoint over."""
        damage = b""
        try:
            state = checkpointer.retrying(lambda storage: fsdp_state.read_own(storage, checkpoint, tracked, mesh))
        except DamagedCheckpoint as error:
            damage = str(error).encode()
        if finders := [rank for rank, (length,) in enumerate(group.gather_rows([len(damage)])) if length]:
            raise DamagedCheckpoint(group.broadcast_bytes(damage, finders[0]).decode())
        checkpointer.loaded = checkpoint
        return state

    warn: Callable[[str], None] = checkpointer.warn if group.rank() == 0 else lambda text: None
    return checkpointer.retrying(lambda storage: catalog.read_newest(storage, read_together, warn, among=checkpoints))
