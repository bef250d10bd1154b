"""The process group of a sharded model's device mesh, which outlives the generations.

FSDP2 and every DTensor keep their group for good, and an exception in the middle of FSDP's hooks leaves it unusable. So
they are given this stand-in. It hands each collective to the present generation, and decides what a loss does to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist

from elastic_agent import torch_private
from elastic_agent.comm.process_group import COLLECTIVES, Group
from elastic_agent.comm.work import DeviceWork, HostWork
from elastic_agent.protocol.errors import PeerLost

# What the script is running: a pass over micro-batches, an `every` call, or the rest of a step.
Activity = Literal["pass", "call", "step"]
Commit = Callable[[Callable[[], None]], None]


class ShardGroup(dist.ProcessGroup):
    """The `size` ranks of `everyone` that hold one copy of the model. What a loss does depends on the `activity`:

    - A pass runs again, so its collectives give harmless values and it ends as usual.
    - A call runs again too. Only FSDP's own collectives give such values, and `check` raises once FSDP has returned.
    - The rest of a step runs once. Each collective in it is given to `commit`, which repeats it among the survivors.
    - Anywhere else, or with no `commit`, the collective raises PeerLost.
    """

    def __init__(self, everyone: Group, size: int) -> None:
        super().__init__(everyone.rank() % size, size)  # type: ignore[call-arg, arg-type, unused-ignore]
        self.everyone = everyone
        self.activity: Activity | None = None
        self.commit: Commit | None = None
        self._spoiled: Group | None = None

    def register(self) -> None:
        """Makes this group known to torch, which forgets all groups whenever the default one is replaced."""
        first = dist.get_rank() - self.rank()
        torch_private.register_group(self, range(first, first + self.size()))

    def check(self) -> None:
        if self.activity == "call" and self._spoiled is self.everyone:
            raise PeerLost("A worker was lost during the forward pass.")

    def getBackendName(self) -> str:
        return "elastic"

    def getGroupName(self) -> str:
        return "shards"

    def _start(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work:
        if self.activity == "step" and self.commit:
            return self._start_once(self.commit, method, args, kwargs)
        fsdp = torch_private.BACKEND_METHODS.get(method) in torch_private.SHARDED_COLLECTIVES
        if self.activity == "pass" or (self.activity == "call" and fsdp):
            return self._start_or_pretend(method, args, kwargs)
        return self._forward(method, args, kwargs)

    def _forward(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work:
        work: dist.Work = getattr(self.everyone.split(self.size()).within, method)(*args, **kwargs)
        return work

    def _start_once(self, commit: Commit, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work:
        """Works on copies, since a collective that is interrupted spoils its tensors."""
        outputs: list[torch.Tensor] = []

        def attempt() -> None:
            copies = _copied(args)
            outputs[:] = _tensors(copies[:1])
            self._forward(method, copies, kwargs).wait()

        commit(attempt)
        for target, output in zip(_tensors(args[:1]), outputs, strict=True):
            target.detach().copy_(output)
        return _done(args)

    def _start_or_pretend(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work:
        def wait() -> None:
            try:
                inner.wait()
            except PeerLost:
                self._pretend(method, args)

        try:
            inner = self._forward(method, args, kwargs)
        except PeerLost:
            self._pretend(method, args)
            return _done(args)
        return DeviceWork(inner, wait)

    def _pretend(self, method: str, args: tuple[Any, ...]) -> None:
        """Gathers this rank's own rows from everyone. Unlike stray bytes, they trip no assertion of the script's."""
        self._spoiled = self.everyone
        for output, own in zip(_tensors(args[:1]), _tensors(args[1:2]), strict=False):
            if "gather" in method and output.numel() == self.size() * own.numel():
                output.detach().view(self.size(), own.numel()).copy_(own.detach().flatten().clone())
            else:
                output.detach().zero_()


def _done(args: tuple[Any, ...]) -> dist.Work:
    (work := HostWork(args[0] if args else None)).settle(None)
    return work


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _copied(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_copied, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _collective(method: str) -> Callable[..., dist.Work]:
    def start(group: ShardGroup, *args: Any, **kwargs: Any) -> dist.Work:
        return group._start(method, args, kwargs)

    return start


for _name in COLLECTIVES:
    setattr(ShardGroup, _name, _collective(_name))
