"""Keeps the workers at one point of the job through losses and joins.

The job is a sequence of units: a step's gradient, a call of the user's, a vote, an admission. Each
ends in a small sum over all ranks, which no rank can get past unless all have finished the unit's
work. So after a loss, if any survivor got past it, the others take its sum and go on. If none did,
all do the unit again.
"""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

import torch
import torch.distributed as dist

from elastic_agent import waits
from elastic_agent.comm import default_group
from elastic_agent.comm.process_group import Group
from elastic_agent.comm.rendezvous import Rendezvous
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.recovery import state_transfer
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.state import Tracked

CommitPoint = Literal["step", "call", "boundary"]

_NO_STATE = -1


def launched_group() -> Group:
    """The processes that torchrun started together, or this one alone."""
    if not dist.is_torchelastic_launched():
        return Group(dist.HashStore(), 0, 1, "127.0.0.1")
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Group(dist.PrefixStore(f"elastic_agent/{attempt}", store), rank, size, None)


class Membership(ABC):
    group: Group
    rank: int
    world_size: int

    @abstractmethod
    def admit(self, generation: int = 0) -> None:
        """Between steps: move to the generation, and give its newcomers the state or take it from a peer."""

    @abstractmethod
    def recover(self, error: Exception) -> torch.Tensor | None:
        """Regroup. Gives the unit's sum if a survivor has it, and None if the unit must be done again."""

    @abstractmethod
    def forget_state(self) -> None:
        """The next admission gives this rank its peers' state."""

    def prepared(self) -> int:
        """The generation that this rank is ready to move to, or 0."""
        return 0

    def agree(self, point: CommitPoint, ballot: torch.Tensor) -> torch.Tensor | None:
        """End a unit with the sum of all ranks' float64 ballots. None if it must be done again."""
        try:
            self.group.confirm()
            return self._close(self.group.sum(ballot))
        except PeerLost as error:
            return self.recover(error)

    def publish(self) -> None:
        """Let the user's own collectives use the group."""
        default_group.install(self.group)
        self._show(self.group.size())

    def _show(self, world_size: int) -> None:
        self.rank, self.world_size = self.group.rank(), world_size

    def _close(self, tally: torch.Tensor) -> torch.Tensor:
        return tally


class FixedMembership(Membership):
    """Under plain `python` or `torchrun`, where nobody joins and a loss is the launcher's business."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked

    def admit(self, generation: int = 0) -> None:
        self.group = launched_group()
        if dist.is_torchelastic_launched():
            if self.group.rank() == 0:
                state_transfer.send_state(self.group, [0], self._tracked.capture())
            else:
                self._tracked.load(state_transfer.receive_state(self.group, [0], self._tracked.allocate))
        self.publish()

    def forget_state(self) -> None:
        raise AssertionError("Replicas are compared only under a driver.")

    def recover(self, error: Exception) -> torch.Tensor | None:
        raise PeerLost(
            "A peer has exited. If it left the steps loop with `break`, call job.stop() there instead. "
            "To survive lost workers, run the script with `elastic-train submit`."
        ) from error


class ElasticMembership(Membership):
    def __init__(self, tracked: Tracked, link: AgentClient, checkpointer: Checkpointer) -> None:
        self._tracked, self._link, self._checkpointer = tracked, link, checkpointer
        self._closed = _NO_STATE  # How many units have ended since the state was loaded.
        self._forgotten = _NO_STATE  # What that was, while this rank's state is being repaired.
        self._tally = torch.zeros(0, dtype=torch.float64, device="cpu")
        self._source: Literal["kept", "peer", "checkpoint", "set-up"] = "peer"
        self._rendezvous: Rendezvous | None = None
        self._published: tuple[int, Group] | None = None
        # Called in the process that begins the job's state, with the checkpoint that it has read, if any.
        self.on_restore: Callable[[CheckpointId | None], None] = lambda checkpoint: None
        link.broken_generation = self._broken_generation

    @property
    def generation(self) -> int:
        return self._rendezvous.number if self._rendezvous else 0

    @property
    def unit(self) -> int:
        """The number of the unit that is under way."""
        return self._closed

    def admit(self, generation: int = 0) -> None:
        self._link.adopt(generation)
        self._regroup(admitting=True)

    def recover(self, error: Exception) -> torch.Tensor | None:
        return self._regroup(admitting=False)

    def forget_state(self) -> None:
        self._forgotten, self._closed = self._closed, _NO_STATE

    def prepared(self) -> int:
        newcomers_wait = self._rendezvous and self.group is not self._rendezvous.everyone
        return self.generation if newcomers_wait else self._link.prepared()

    def publish(self) -> None:
        super().publish()
        self._published = self.generation, self.group

    def _broken_generation(self) -> int | None:
        return self._published[0] if self._published and self._published[1].aborted else None

    def _show(self, world_size: int) -> None:
        super()._show(world_size)
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(world_size))

    def _close(self, tally: torch.Tensor) -> torch.Tensor:
        self._closed += 1
        self._tally = tally
        return tally

    @waits.declared("waiting")
    def _regroup(self, admitting: bool) -> torch.Tensor | None:
        while True:
            rendezvous = self._link.rendezvous()
            self._link.send(m.Arrived(generation=rendezvous.number))
            try:
                places = rendezvous.everyone.table([self._closed, admitting])
                self._link.retire_before(rendezvous)
                holders = [rank for rank, (closed, _) in enumerate(places) if closed != _NO_STATE]
                if not holders:
                    # A state that was only suspect is better than going back to a checkpoint.
                    suspects = rendezvous.everyone.table([self._forgotten])
                    first = max(range(len(suspects)), key=suspects.__getitem__)
                    if rendezvous.everyone.rank() == first and self._forgotten != _NO_STATE:
                        self._closed = self._forgotten
                    elif rendezvous.everyone.rank() == first:
                        self._restore()
                    continue
                ahead = max(holders, key=lambda rank: places[rank][0])
                newest = places[ahead][0]
                if all(places[rank] == [newest, True] for rank in holders):
                    self._hand_over(rendezvous, holders, newest)
                    return None
                tally = rendezvous.everyone.spread(self._tally, ahead)
            except PeerLost:
                continue
            if self._closed == _NO_STATE or (admitting and self._closed == newest):
                continue  # Wait for the holders to come to a step boundary.
            if self._closed < newest - 1:
                raise PeerLost("This worker had left the job, and its state is out of date.")
            missed = self._close(tally) if self._closed < newest else None
            self._enter(rendezvous, holders)
            return missed

    def _restore(self) -> None:
        state = self._checkpointer.read_newest(self._tracked.allocate)
        if state:
            self._tracked.load(state)
        self.on_restore(self._checkpointer.loaded if state else None)
        self._source, self._closed = "checkpoint" if state else "set-up", 0

    def _hand_over(self, rendezvous: Rendezvous, holders: list[int], newest: int) -> None:
        group = rendezvous.everyone
        rendezvous.drop_parts()
        if self._closed == _NO_STATE:
            self._tracked.load(state_transfer.receive_state(group, holders, self._tracked.allocate))
        elif len(holders) < group.size():
            # Other holders may get through and go on, so this one does too. Its next unit regroups.
            with contextlib.suppress(PeerLost):
                state_transfer.send_state(group, holders, self._tracked.capture())
        self._closed = newest + 1
        self._enter(rendezvous, list(range(group.size())))

    def _enter(self, rendezvous: Rendezvous, holders: list[int]) -> None:
        self._rendezvous, self._forgotten = rendezvous, _NO_STATE
        if len(holders) == rendezvous.everyone.size():
            self.group = rendezvous.everyone
            self.publish()
        else:
            # The code before the inner loop may have changed the state already, so a newcomer could not
            # take it up exactly. It gets no share of this step, and the state at the next boundary.
            self.group = rendezvous.part(holders)
            self._show(rendezvous.everyone.size())
        self._report_entry()

    def _report_entry(self) -> None:
        entered = m.Entered(
            generation=self.generation,
            step=self._tracked.step,
            source=self._source,
            checkpoint=self._checkpointer.loaded,
            unit=self._closed,
        )
        self._source = "kept"
        self._link.enter(entered, self.group)
