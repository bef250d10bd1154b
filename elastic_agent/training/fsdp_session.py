"""A sharded script takes part in one generation. The driver restarts it for the next, from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

import torch

from elastic_agent.checkpoint import catalog
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.parallel import fsdp_state
from elastic_agent.parallel.fsdp_gradients import ShardedGradients
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import DamagedCheckpoint, PeerLost
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.membership import ElasticMembership, FixedMembership, launched_group
from elastic_agent.recovery.state import Tracked
from elastic_agent.storage import Storage
from elastic_agent.training.session import DriverDuties, Duties


def duties_for(tracked: Tracked, shards: ShardedGradients, link: AgentClient | None) -> Duties:
    if link:
        return _ShardedDuties(tracked, shards, link)
    duties = Duties(tracked)
    duties.membership = _FixedShards(tracked, shards)
    return duties


class _FixedShards(FixedMembership):
    def __init__(self, tracked: Tracked, shards: ShardedGradients) -> None:
        super().__init__(tracked)
        self._shards = shards

    def admit(self, generation: int = 0) -> None:
        self.group = launched_group()
        self.publish()
        self._shards.cut(self.group, resuming=False)


class ShardedMembership(ElasticMembership):
    def __init__(
        self, tracked: Tracked, shards: ShardedGradients, link: AgentClient, checkpointer: Checkpointer
    ) -> None:
        super().__init__(tracked, link, checkpointer)
        self._shards = shards

    def admit(self, generation: int = 0) -> None:
        rendezvous = self._rendezvous = self._link.rendezvous()
        self._link.send(m.Arrived(generation=rendezvous.number))
        self.group = rendezvous.everyone
        self.publish()
        try:
            checkpoints = self._list_checkpoints()
            self._mesh = self._shards.cut(self.group, resuming=bool(checkpoints))
            if checkpoints:
                self._tracked.load(self._read_newest(checkpoints))
            self.on_restore(self._checkpointer.loaded if checkpoints else None)
            self.group.table([0])  # So that the driver hears of all entries at once.
        except PeerLost as error:
            self.recover(error)
        self._source = "peer" if self.rank else "checkpoint" if checkpoints else "set-up"  # One rank tells of it.
        self._report_entry()

    def recover(self, error: Exception) -> NoReturn:
        assert self._rendezvous
        self._rendezvous.end(str(error))
        self._link.rendezvous()  # No other comes: the driver ends this process.
        raise error

    def _list_checkpoints(self) -> list[CheckpointId]:
        """Rank 0's list, since a commit may come between two listings."""
        found = self._checkpointer.retrying(catalog.committed) if self.rank == 0 else []
        text = torch.tensor([*" ".join(each.folder for each in found).encode()], dtype=torch.uint8, device="cpu")
        folders = bytes(self.group.spread(text, 0).tolist()).decode().split()
        return [*filter(None, map(CheckpointId.from_folder, folders))]

    def _read_newest(self, checkpoints: list[CheckpointId]) -> FlatState:
        def warn(text: str) -> None:
            if self.rank == 0:
                self._link.send(m.Warn(text=text))

        def read(storage: Storage) -> FlatState | None:
            return catalog.read_newest(storage, self._read_together, warn, among=checkpoints)

        state = self._checkpointer.retrying(read)
        assert state
        return state

    def _read_together(self, _: Storage, checkpoint: CheckpointId) -> FlatState:
        """Damage that one rank finds in its rows makes all of them pass the checkpoint over."""

        def read(storage: Storage) -> FlatState:
            return fsdp_state.read_own(storage, checkpoint, self._tracked, self._mesh)

        damage = b""
        try:
            state = self._checkpointer.retrying(read)
        except DamagedCheckpoint as error:
            damage = str(error).encode()
        if finders := [rank for rank, (length,) in enumerate(self.group.table([len(damage)])) if length]:
            text = self.group.spread(torch.tensor([*damage], dtype=torch.uint8, device="cpu"), finders[0])
            raise DamagedCheckpoint(bytes(text.tolist()).decode())
        self._checkpointer.loaded = checkpoint
        return state


class _ShardedDuties(DriverDuties):
    compares_replicas = False

    def __init__(self, tracked: Tracked, shards: ShardedGradients, link: AgentClient) -> None:
        super().__init__(tracked, link)
        self.membership = ShardedMembership(tracked, shards, link, self._checkpointer)

    def begin(self, describe: Callable[[], m.Ready]) -> None:
        self._link.send(describe().model_copy(update={"sharded": True}))
        self.membership.admit()

    def leave(self, position: m.Left) -> None:
        if self.membership.group.aborted:  # The loss surfaced in the script's forward pass or its clipping.
            self.membership.recover(PeerLost())
        super().leave(position)
