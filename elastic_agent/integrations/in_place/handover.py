"""Gives a newcomer rank 0's state of a framework's training. Every holder sends a part of what all have alike."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from elastic_agent import waits
from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.fingerprint import is_plain
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.protocol.manifest import Layout, TensorEntry
from elastic_agent.recovery import adapter_state, state_transfer
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.recovery.restart_client import RestartClient
from elastic_agent.recovery.session import Session

_STEP = "elastic_agent.step"


class Unshareable(Exception):
    """A newcomer could not go on from the state that its peers would send. The message says why."""


class Training(Protocol):
    """What a framework's adapter provides."""

    @property
    def step(self) -> int: ...

    def moved(self) -> None:
        """The rank, the world size and the default group may have changed. It must start no collective."""

    def share(self) -> Mapping[str, Any] | None:
        """Collective. Returns the state on rank 0, in the form that `RestartClient.save` takes."""

    def take(self, state: dict[str, Any]) -> None:
        """Gives a newcomer that state, after `moved`. It must start no collective."""

    def save(self) -> None:
        """Collective. Calls `RestartClient.save`."""


class SharedState:
    """The session's `JobState`. It holds a state only from `prepare` or `load` until the admission is over."""

    training: Training
    session: Session

    def __init__(self, job: RestartClient) -> None:
        self._job = job
        self._flat: FlatState | None = None
        self._loaded: dict[str, Any] = {}
        self.base: dict[str, torch.Tensor] = {}  # A newcomer's frozen parameters, by their names in the state.

    @property
    def step(self) -> int:
        return int(self._loaded.get(_STEP, self.training.step))

    @waits.declared("waiting")
    def prepare(self) -> None:
        """Collective. Gives every holder what only rank 0 has, such as its buffers and its callbacks' state."""
        group, state = self.session.group, self.training.share()
        state = {**state, _STEP: self.step} if state and not group.rank() else None
        flat, rank_0_only = adapter_state.split(state, self._job.replicas(frozen=True), self._job.gather)
        own = sorted(rank_0_only)
        if group.size() > 1:
            part = None if group.rank() else tree.split((flat.layout.tree, [flat.tensors[at] for at in own]))
            text, tensors = tree.join(*state_transfer.broadcast_state(group, 0, part))
            received = dict(zip(own, tensors, strict=True))
            layout = Layout(tree=text, tensors=flat.layout.tensors)
            flat = FlatState(layout, [received.get(at, each) for at, each in enumerate(flat.tensors)])
        self._flat = flat

    def release(self) -> None:
        self._flat = None

    def capture(self) -> FlatState:
        if self._flat is None:
            self._job.restart("a new worker came that could not be given the state")
        return self._flat

    def allocate(self, layout: Layout) -> list[torch.Tensor]:
        """Frozen parameters are received in place. The framework's hooks may expect the rest to be a copy."""

        def place(entry: TensorEntry) -> torch.Tensor:
            own = self.base.get(entry.name)
            fits = own is not None and (tuple(own.shape), own.dtype) == (entry.shape, tree.dtype_named(entry.dtype))
            return self.base[entry.name] if fits else tree.empty(entry, entry.shape)

        return list(map(place, layout.tensors))

    def load(self, state: FlatState, /) -> None:
        self._loaded = adapter_state.join(state)

    def taken(self) -> dict[str, Any]:
        state, self._loaded = self._loaded, {}
        return state


class FrameworkSession(Session):
    def __init__(self, job: RestartClient, client: AgentClient) -> None:
        self.state = SharedState(job)
        super().__init__(self.state, client, read=_wait_for_restart)
        self.state.session, self.checkpointer = self, job.checkpointer

    def claim_base(self, models: list[torch.nn.Module]) -> None:
        """Digests a newcomer's frozen parameters, so that the holders send only those that differ."""
        own = tree.split(adapter_state.named_models([_frozen_weights(model) for model in models]))
        self.state.base = {entry.name: each for entry, each in zip(own.layout.tensors, own.tensors, strict=True)}
        self._room.claim_frozen(own, models, ())

    def enter_as_holder(self) -> None:
        """Every rank has set the state up or loaded it already, so nothing is sent."""
        if self.generation:
            self.follow(self, m.Ready())
        else:
            self._me.load("kept")
        self.recover(PeerLost())


def _frozen_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    frozen = {id(each) for each in model.parameters() if not each.requires_grad and is_plain(each)}
    return {key: each.detach() for key, each in model.state_dict(keep_vars=True).items() if id(each) in frozen}


@waits.declared("waiting")
def _wait_for_restart(*_: object) -> None:
    """With no holder left, the driver starts all workers again, since only a set-up can load a framework's state."""
    threading.Event().wait()
