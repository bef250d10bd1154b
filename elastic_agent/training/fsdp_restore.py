"""Gives each rank of a sharded job its rows: the first group reads a checkpoint, and sends them to the other groups."""

from __future__ import annotations

from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.comm import default_group
from elastic_agent.comm.process_group import Group
from elastic_agent.comm.shard_group import Commit
from elastic_agent.parallel import fsdp_state
from elastic_agent.parallel.fsdp_gradients import ShardedGradients
from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery import resume, state_transfer
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.state import Tracked


class RankShards:
    """The session's `Shards`. A process shards its model once, and keeps its group and its place in it."""

    def __init__(self, model: ShardedGradients, tracked: Tracked) -> None:
        self._model, self._tracked = model, tracked
        self._size, self._grouped = 0, False
        self.commit: Commit | None = None  # How a collective outside a pass outlives a loss.

    def prepare(self, everyone: Group, group_size: int) -> None:
        self._size, self._grouped = group_size or everyone.size(), bool(group_size)
        if self._model.shards is None and everyone.rank() >= self._size:  # Groups with the state have the first ranks.
            self._shard(everyone, resuming=True)
        everyone.split(self._size)

    def use(self, group: Group) -> None:
        group.split(self._size)
        if self._model.shards is not None:
            self._model.shards.everyone = group

    def install(self, group: Group) -> None:
        default_group.install(group)
        if self._model.shards is not None:
            self._model.shards.register()

    def transfer(self, group: Group, holders: list[int]) -> FlatState | None:
        if (across := group.split(self._size).across) is None or len(holders) == group.size():
            return None
        senders = [rank // self._size for rank in holders[:: self._size]]
        if group.rank() not in holders:
            return fsdp_state.from_rows(state_transfer.receive_state(across, senders), self._model.mesh)
        state_transfer.send_state(across, senders, fsdp_state.as_rows(self._tracked.capture()))
        return None

    def start_standalone(self, everyone: Group) -> None:
        """Under plain `python` or torchrun. With fewer processes than a group needs, they are one group."""
        size = min(self._model.group_size or everyone.size(), everyone.size())
        if everyone.size() % size:
            raise UsageError(f"With group_size={size}, start a multiple of {size} processes, not {everyone.size()}.")
        self.prepare(everyone, size)
        if everyone.rank() < size:
            self._shard_first(everyone, resuming=False)
        if received := self.transfer(everyone, list(range(size))):
            self._tracked.load(received)

    def read(self, checkpointer: Checkpointer, everyone: Group) -> FlatState | None:
        """Collective in the first group. Returns None if the job has no checkpoint."""
        group, tracked = everyone.split(self._size).within, self._tracked
        checkpoints = resume.committed(checkpointer, group)
        self._shard_first(everyone, resuming=bool(checkpoints))

        def read_own(checkpoint: CheckpointId) -> FlatState:
            return resume.together(
                checkpointer, group, lambda storage: fsdp_state.read_own(storage, checkpoint, tracked, self._model.mesh)
            )

        return resume.read_newest(checkpointer, group, checkpoints, read_own)

    def _shard(self, everyone: Group, resuming: bool) -> None:
        default_group.install(everyone)
        self._model.shard(everyone, self._size, resuming).commit = self.commit if self._grouped else None

    def _shard_first(self, everyone: Group, resuming: bool) -> None:
        self._shard(everyone, resuming)
        within = everyone.split(self._size).within
        self._model.share_buffers(within)
        if not resuming:
            fsdp_state.start_alike(self._tracked, within)
