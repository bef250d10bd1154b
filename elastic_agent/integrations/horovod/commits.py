"""Keeps the values of a Horovod `State`, and the copy of them that `commit()` last made."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.integrations.horovod import sampler, world
from elastic_agent.protocol.manifest import Layout
from elastic_agent.recovery.state import OWN_KEY, Tracked
from elastic_agent.recovery.state_transfer import broadcast_state

RETURNED = "elastic_agent.returned"


class StateCommit(NamedTuple):
    step: int
    state: FlatState


class _Attribute:
    """Gives a plain value the methods of a module."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name

    def state_dict(self) -> dict[str, Any]:
        return {"value": getattr(self._owner, self._name)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        setattr(self._owner, self._name, state["value"])


class CommittedState:
    def __init__(self, owner: object, names: Collection[str]) -> None:
        self._owner, self._names = owner, list(names)
        # Calls of commit() and check_host_updates(). The driver's steps are the points where it can change the job.
        self.step = 0
        # The function's value in a tuple, once it has returned one.
        self.returned: tuple[Any] | None = None
        self.tracked = Tracked(self.parts(), None, _device())
        self.last = self.copy()

    def current(self) -> Tracked:
        self.tracked.objects.update(self.parts())
        self.tracked.step, self.tracked.finished = self.step, self.returned is not None
        return self.tracked

    def copy(self) -> StateCommit:
        tracked = self.current()
        return StateCommit(self.step, _cloned(tracked.capture()))

    def merge(self) -> None:
        """Collective. Gives each sampler the indices that all ranks have processed."""
        for part in self.parts().values():
            if isinstance(part, sampler.ElasticSampler):
                sampler.merge_records(part)

    def commit(self) -> None:
        """Collective. Whoever gets through has a commit that all can go on from, whether or not the others do."""
        # The script may have caught the error of a collective, and gone on without it.
        world.group().confirm_on_all_ranks()
        self.merge()
        self.last = self.copy()

    def load(self, state: FlatState) -> None:
        """Makes the given state both the live one and the last commit."""
        tracked = self.current()
        tracked.load(_cloned(state))  # Optimizers and plain values keep the tensors that they are given.
        self.last = StateCommit(tracked.step, state)
        for part in tracked.objects.values():
            if isinstance(part, torch.nn.Module | torch.optim.Optimizer):
                part.zero_grad()  # The gradients belong to a step that is given up.

    def as_on_rank_0(self, state: FlatState) -> FlatState:
        """Collective. Each rank stores a part of a checkpoint, so all must start from the same state.

        Parameters and optimizers are alike already. Buffers and everything else are taken from rank 0.
        """
        states = tree.join(*state)
        own = {OWN_KEY: states[OWN_KEY]}
        for name, part in self.current().objects.items():
            if isinstance(part, torch.nn.Module):
                parameters = dict(part.named_parameters(remove_duplicate=False))
                own[name] = {key: value for key, value in states[name].items() if key not in parameters}
            elif not isinstance(part, torch.optim.Optimizer):
                own[name] = states[name]
        for name, theirs in tree.join(*broadcast_state(world.group(), 0, tree.split(own))).items():
            if own[name] is states[name]:
                states[name] = theirs
            else:
                states[name].update(theirs)
        roles = {entry.name: entry.role for entry in state.layout.tensors}
        layout, tensors = tree.split(states, lambda name, _: roles.get(name, "other"))
        return FlatState(layout.model_copy(update={"peft": state.layout.peft}), tensors)

    def parts(self) -> dict[str, Any]:
        """The values are looked up each time, since a script may replace its model or optimizer."""
        values = {name: getattr(self._owner, name) for name in self._names}
        return {
            name: value if hasattr(value, "load_state_dict") else _Attribute(self._owner, name)
            for name, value in values.items()
        } | {RETURNED: _Attribute(self, "returned")}


class LastCommit:
    """The last commit, as the state that the session sends and receives. Receiving leaves the live state alone."""

    def __init__(self, state: CommittedState) -> None:
        self._state, self._set_up = state, state.last.state.layout

    @property
    def step(self) -> int:
        return self._state.last.step

    def capture(self) -> FlatState:
        return self._state.last.state

    def allocate(self, layout: Layout) -> list[torch.Tensor]:
        """The set-up's commit is of no more use, so its frozen parameters spare fetching those that are equal."""
        own, tensors = self.capture(), tree.allocate(layout)
        entries = zip(own.layout.tensors, own.tensors, strict=True) if own.layout is self._set_up else ()
        frozen = {(entry.name, entry.dtype, entry.shape): each for entry, each in entries if entry.role == "frozen"}
        return [frozen.get((e.name, e.dtype, e.shape), new) for e, new in zip(layout.tensors, tensors, strict=True)]

    def load(self, state: FlatState) -> None:
        self._state.last = StateCommit(tree.join(*state)[OWN_KEY]["step"], state)


def _cloned(state: FlatState) -> FlatState:
    return FlatState(state.layout, [tensor.clone() for tensor in state.tensors])


def _device() -> torch.device:
    return torch.device("cuda", world.local_rank()) if torch.cuda.is_available() else torch.device("cpu")
