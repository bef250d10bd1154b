"""The memory in which a worker with no state receives one, from its peers or from a checkpoint.

Most of it is the live tensors that the set-up has made, so a transfer that breaks off leaves them half overwritten.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.fingerprint import is_plain
from elastic_agent.checkpoint.restore import Allocate
from elastic_agent.checkpoint.stateful import InPlace
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.protocol.manifest import Layout, TensorEntry
from elastic_agent.recovery.state_transfer import claims_for

_SMALL = 2**14  # Sending this much costs no more than comparing it.
_OPTIMIZER_STATE = re.compile(r"\.state\.\d+\.")


class Room:
    """`claims` has the digests of the tensors that are filled already, and need not be sent if they are right."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self.claims: dict[str, str] = {}
        self._filled: dict[str, torch.Tensor] = {}
        self._touched: dict[tuple[object, ...], list[torch.Tensor]] = defaultdict(list)
        self._overwritten: set[str] = set()  # The objects that may no longer be as the set-up left them.

    def claim_frozen(
        self, own: FlatState, modules: Iterable[torch.nn.Module], optimizers: Iterable[torch.optim.Optimizer]
    ) -> None:
        """Claims the modules' tensors that no optimizer trains. Whether they have changed is for the holders to say."""
        trained = set(_trained(optimizers))
        tensors = (each for module in modules for each in itertools.chain(module.parameters(), module.buffers()))
        frozen = {each.data_ptr() for each in tensors if each not in trained and is_plain(each)}
        named = zip(own.layout.tensors, own.tensors, strict=True)
        entries = tuple(entry for entry, each in named if is_plain(each) and each.data_ptr() in frozen)
        # Another object may begin with a module's tensor, and must not be received into the module's memory.
        room = zip(entries, self._allocate(own.layout.model_copy(update={"tensors": entries})), strict=True)
        self._claim({entry.name: each for entry, each in room if each.data_ptr() in frozen})

    def claim_committed(self, own: FlatState) -> None:
        """Claims a commit's frozen tensors. Where `allocate` gives other memory, the commit itself stays whole."""
        frozen = [pair for pair in zip(own.layout.tensors, own.tensors, strict=True) if pair[0].role == "frozen"]
        room = self._allocate(own.layout.model_copy(update={"tensors": tuple(entry for entry, _ in frozen)}))
        self._claim({entry.name: place.copy_(each) for (entry, each), place in zip(frozen, room, strict=True)})

    def claim_all(self, state: FlatState) -> None:
        """Keeps a checkpoint that has been read, so that only what rank 0 changes in loading it is sent again."""
        self._claim({entry.name: each for entry, each in zip(state.layout.tensors, state.tensors, strict=True)})

    def withdraw(self, name: str) -> None:
        """Gives up a claim, since its tensor is about to be overwritten."""
        self.claims.pop(name, None)

    def touch_for(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Makes room for the usual optimizers' state on a CPU, whose page faults take longer than its transfer."""
        for optimizer in optimizers:
            for group in () if getattr(optimizer, "state", True) else optimizer.param_groups:
                moments = 2 if "betas" in group else int(bool(group.get("momentum")))
                for each in group["params"]:
                    if each.requires_grad and each.is_cpu and is_plain(each) and each.nbytes > _SMALL:
                        room = (torch.zeros(each.shape, dtype=each.dtype, device="cpu") for _ in range(moments))
                        self._touched[tuple(each.shape), each.dtype] += room

    def allocate(self, layout: Layout) -> list[torch.Tensor]:
        """Returns the tensors to receive into. Call `note_writes` before the first is written to."""
        found = [self._ready_for(entry) for entry in layout.tensors]
        self._touched.clear()
        missing = tuple(entry for entry, each in zip(layout.tensors, found, strict=True) if each is None)
        for entry in missing:
            self.withdraw(entry.name)
        allocated = iter(self._allocate(layout.model_copy(update={"tensors": missing})))
        return [next(allocated) if each is None else each for each in found]

    def note_writes(self, layout: Layout) -> None:
        self._overwritten |= _objects_in(layout)

    def is_spoiled(self, replaced_by: FlatState | None) -> bool:
        """Whether an object would be left half overwritten if only this state were loaded."""
        return bool(self._overwritten - (_objects_in(replaced_by.layout) if replaced_by else set()))

    def _claim(self, tensors: dict[str, torch.Tensor]) -> None:
        self._filled = {name: each for name, each in tensors.items() if each.nbytes > _SMALL}
        self.claims = claims_for(self._filled)

    def _ready_for(self, entry: TensorEntry) -> torch.Tensor | None:
        kind = tuple(entry.shape), tree.dtype_named(entry.dtype)
        if (filled := self._filled.get(entry.name)) is not None and (tuple(filled.shape), filled.dtype) == kind:
            return filled
        if self._touched.get(kind) and not entry.on_gpu and _OPTIMIZER_STATE.search(entry.name):
            self.withdraw(entry.name)
            return self._touched[kind].pop()
        return None


def live_tensors(objects: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Names, as a state does, the objects' tensors for which being overwritten is the same as being loaded.

    A module and an `InPlace` copy what they load into their tensors, and an optimizer adopts it. But any other object's
    `load_state_dict` might clear its tensors first.
    """
    found: dict[str, torch.Tensor] = {}
    others: dict[str, torch.Tensor] = {}
    for name, value in objects.items():
        if isinstance(value, torch.nn.Module):
            own = {_memory(each) for each in itertools.chain(value.parameters(), value.buffers()) if is_plain(each)}
            found |= {key: each for key, each in _named({name: value.state_dict()}).items() if _memory(each) in own}
        elif isinstance(value, InPlace):
            others |= _named({name: value.state_dict()})
        elif getattr(type(value), "load_state_dict", None) is torch.optim.Optimizer.load_state_dict:
            others |= _named({name: {"state": value.state_dict().get("state")}})
    # What shares its memory here may have come apart on the holders since their set-up.
    users = Counter(map(_memory, [*found.values(), *others.values()]))
    return found | {key: each for key, each in others.items() if users[_memory(each)] == 1}


def _named(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    layout, tensors = tree.split(state)
    return {entry.name: each for entry, each in zip(layout.tensors, tensors, strict=True) if is_plain(each)}


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _trained(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[torch.Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return (each for group in groups for each in group["params"] if each.requires_grad)


def _objects_in(layout: Layout) -> set[str]:
    return {entry.name.partition(".")[0] for entry in layout.tensors}
