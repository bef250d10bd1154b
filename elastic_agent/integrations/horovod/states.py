"""The state that an elastic function keeps through resizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from elastic_agent.integrations.horovod import world
from elastic_agent.integrations.horovod.commits import CommittedState
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery.state import OWN_KEY
from elastic_agent.recovery.state_transfer import broadcast_state


class ObjectState:
    """Each keyword becomes an attribute: a plain value, or an object with `state_dict()` and `load_state_dict()`."""

    def __init__(self, bcast_object: object = None, get_rank: object = None, **kwargs: Any) -> None:
        for name in kwargs:
            if name == OWN_KEY or hasattr(ObjectState, name):
                raise UsageError(f"{type(self).__name__} cannot have a value named {name!r}. Choose another name.")
        vars(self).update(kwargs)
        self._committed = CommittedState(self, kwargs)
        self._reset_callbacks: list[Callable[[], object]] = []
        # Replaced while the job has a driver. Its argument says whether the state has just been committed.
        self._sync_boundary: Callable[[bool], None] = lambda committed: None

    def __init_subclass__(cls) -> None:
        for name in ("save", "restore", "sync"):
            if getattr(cls, name) is not getattr(ObjectState, name):
                raise UsageError(
                    f"{cls.__name__} overrides {name}(), which is not supported: checkpoints would miss what it "
                    "keeps. Give the state an object with state_dict() and load_state_dict() instead."
                )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def commit(self) -> None:
        """After a loss the workers go on from here. Joins, notices and checkpoints take effect here too."""
        self._committed.step += 1
        self.save()
        self._sync_boundary(True)

    def check_host_updates(self) -> None:
        """Like `commit`, but it copies the state only when something takes effect."""
        self._committed.step += 1
        self._sync_boundary(False)

    def save(self) -> None:
        self._committed.commit()

    def restore(self) -> None:
        self._committed.load(self._committed.last.state)

    def sync(self) -> None:
        """Every worker takes rank 0's state."""
        world.meet("state.sync()")
        self._committed.merge()
        own = self._committed.copy().state if world.rank() == 0 else None
        self._committed.load(broadcast_state(world.group(), 0, own))

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def reset(self) -> None:
        """Subclasses override this to act on a change of the workers."""


class TorchState(ObjectState):
    def __init__(
        self, model: torch.nn.Module | None = None, optimizer: torch.optim.Optimizer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, **kwargs)
