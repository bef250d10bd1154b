"""Finds the state that a script keeps from step to step without tracking it, and tracks it.

Optimizers, schedulers and scalers exist to hold state, so they are tracked from the start. Any other tensor, generator,
number in an object, or object with `state_dict()` may be a constant, such as a dataset or a frozen teacher. Such a
value is only watched, and is adopted into the job's state once some rank has seen it change. The ranks look for changes
before each checkpoint and each join.
"""

from __future__ import annotations

import contextlib
import hashlib
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.stateful import InPlace, generator_state, has_state_dict
from elastic_agent.protocol.spec import is_ignored
from elastic_agent.recovery.state import Tracked
from elastic_agent.training.guards.late_state import LateStateCheck, refusal
from elastic_agent.training.guards.plain import WatchedHistory, WatchedNumber, outline
from elastic_agent.training.guards.source import SourceCode
from elastic_agent.training.guards.watched import (
    Watched,
    WatchedGenerator,
    WatchedObject,
    WatchedTensor,
    is_tensor,
)
from elastic_agent.training.settings.schedule import parts_of
from elastic_agent.training.variables import Place, ScriptVariables, held_by, is_data


class Untracked:
    """Watches and adopts a script's untracked values. `found` is the result of `find` at the end of the set-up.

    Under Horovod, a generator that differs between the ranks is not adopted, so each rank keeps its own.
    """

    def __init__(
        self,
        tracked: Tracked,
        script: ScriptVariables,
        found: list[tuple[Place, Any]],
        ignore: Collection[str],
        advice: str,
        horovod: bool,
    ) -> None:
        self._tracked, self._ignore, self._own_randomness = tracked, ignore, horovod
        self._watched: dict[str, Watched] = {}
        self._adopted: dict[str, Watched] = {}
        # This includes those inside a tracked object of the script's, since their settings are compared too.
        self.trainers = {place.name: value for place, value in found if _is_trainer(value)}
        self.late_state = LateStateCheck(script, found, tracked, ignore, advice)
        found = [(place, value) for place, value in found if not is_ignored(place.name, ignore)]
        self._track_trainers(found)
        self._watch(found)

    def watch_plain_values(self, found: list[tuple[Place, Any]], source: SourceCode) -> None:
        """Also watches numbers and histories. This is not for Horovod, where each rank has its own."""
        held, variables = self._held(), {place.root.partition(" in ")[0] for place, _ in found}
        outlines: dict[int, dict[Any, object]] = {}
        # The sizes of torch's layers are many, and never change.
        layers = {kind for _, value in found if issubclass(kind := type(value), torch.nn.Module)}
        sizes = {name for kind in layers for name in getattr(kind, "__constants__", ())}
        for place, value in found:
            is_size = place.in_module and type(value) is not float and place.name.rpartition(".")[2] in sizes
            if is_size or is_ignored(place.name, self._ignore):
                continue
            with contextlib.suppress(Exception):
                if WatchedHistory.suits(value) and id(value) not in held:
                    self._watched[place.name] = WatchedHistory(place)
                elif place.holder and WatchedNumber.suits(value):
                    holder = place.holder()
                    # A closure may share its variable with a running function.
                    shared = isinstance(holder, types.FunctionType) and place.last_word in variables
                    if not (shared or (isinstance(holder, dict | list) and id(holder) in held)):
                        if id(holder) not in outlines:
                            outlines[id(holder)] = outline(holder)
                        self._watched[place.name] = WatchedNumber(place, value, outlines[id(holder)], source)

    def begin(self) -> None:
        """Notes the initial values. Call it when the first state is loaded and a sharded model has its values."""
        for name, watched in list(self._watched.items()):
            try:
                if name not in self._adopted:
                    watched.begin()
            except Exception:
                del self._watched[name]

    def generators(self) -> list[WatchedGenerator]:
        return [each for each in self._watched.values() if isinstance(each, WatchedGenerator)]

    @contextlib.contextmanager
    def generators_kept(self) -> Iterator[list[Place]]:
        """Undoes the block's draws from the script's generators. The yielded list then names those that were used."""
        states, used = [(each, each.save()) for each in self.generators()], list[Place]()
        yield used
        for generator, state in states:
            if generator.save() != state:
                used.append(generator.place)
                generator.load(state)

    def changes(self) -> list[int]:
        """Returns a hash for each watched value that has changed on this rank and is not adopted yet."""
        waiting = (each for name, each in self._watched.items() if name not in self._adopted)
        if changed := [each for each in waiting if _has_changed(each)]:
            covered = self._tracked.covers()
            changed = [each for each in changed if not isinstance(each, WatchedTensor) or self._is_own(each, covered)]
        trained = self._trained() if changed else set()
        return [self._code(each, trained) for each in changed]

    def adopt(self, changes: list[list[int]]) -> None:
        """Adopts the values that any rank saw change. `changes` holds each rank's `changes()`."""
        ranks, trained = Counter(code for codes in changes for code in codes), self._trained()
        for name, watched in list(self._watched.items()):
            if name in self._adopted or not (count := ranks[self._code(watched, trained)]):
                continue
            if count < len(changes) and isinstance(watched, WatchedGenerator) and self._own_randomness:
                del self._watched[name]
            elif count < len(changes) and isinstance(watched, WatchedTensor) and watched.is_parameter:
                remedy = "Change it alike on every rank, and replicate it like the model if an optimizer trains it"
                raise refusal(watched.place, "differs between the workers", remedy)
            else:
                self._adopted[name] = watched

    def state_dict(self) -> dict[str, Any]:
        return {name: self._adopted[name].save() for name in sorted(self._adopted)}

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Loads the adopted values, and returns the names of those that could not be loaded into this script."""
        self._adopted = {}
        for name, value in state.items():
            with contextlib.suppress(LookupError, AttributeError, RuntimeError, ValueError, TypeError):
                self._watched[name].load(value)
                self._adopted[name] = self._watched[name]
        return [name for name in state if name not in self._adopted and not is_ignored(name, self._ignore)]

    def _track_trainers(self, found: list[tuple[Place, Any]]) -> None:
        tracked = self._tracked
        parameters = {id(each) for module in tracked.of_type(torch.nn.Module) for each in module.parameters()}

        def belongs(value: Any) -> bool:
            """False for an optimizer of other parameters than the tracked modules', and for its scheduler."""
            groups = getattr(value.optimizer if isinstance(value, LRScheduler) else value, "param_groups", None)
            return groups is None or any(id(each) in parameters for group in groups for each in group["params"])

        wanted = [(place, value) for place, value in found if _is_trainer(value)]
        inner = {id(part) for _, value in wanted for part in _inner_parts(value)}
        held = self._held() if wanted else set()
        for place, value in wanted:
            if id(value) not in held and id(value) not in inner and belongs(value):
                tracked.add_found(place.name, value)

    def _watch(self, found: list[tuple[Place, Any]]) -> None:
        held, covered = self._held(), self._tracked.covers()
        closed: tuple[str, ...] = ()
        first_names: dict[int, WatchedTensor] = {}
        for place, value in found:
            if isinstance(value, int | float | str | None) or id(value) in held or place.name.startswith(closed):
                continue
            # The value may be any object, and may raise anything when it is inspected.
            with contextlib.suppress(Exception):
                if is_tensor(value) and not (isinstance(value, torch.Tensor) and covered(value)):
                    watched = WatchedTensor(place, value)
                    if first_names.setdefault(id(value), watched) is watched:
                        self._watched[place.name] = watched
                    else:
                        first_names[id(value)].has_alias = True
                elif generator_state(value) is not None:
                    self._watched[place.name] = WatchedGenerator(place, value)
                elif _is_closed(value):
                    tree.split(value.state_dict())
                    self._watched[place.name] = WatchedObject(place, value)
                    closed += (f"{place.name}.",)

    def _held(self) -> set[int]:
        """Returns the ids of the tracked objects, and of the objects in them that their `state_dict()` covers."""
        objects = [each.value if isinstance(each, InPlace) else each for each in self._tracked.of_type(object)]
        wrappers = (each for each in objects if not isinstance(each, torch.nn.Module | torch.optim.Optimizer))
        return held_by(wrappers) | set(map(id, objects))

    def _is_own(self, watched: WatchedTensor, covered: Callable[[torch.Tensor], bool]) -> bool:
        """Whether a changed tensor is state of its own, and not part of a tracked object or an alias of a scalar."""
        if tree.is_sharded(watched.tensor()):
            return True
        if covered(watched.tensor()):
            return False
        if watched.has_alias and watched.replaced():
            if watched.tensor().numel() > 1:
                remedy = "Give each a tensor of its own, with .clone()"
                raise refusal(watched.place, "began as the same tensor as another variable", remedy)
            return False
        return True

    def _trained(self) -> set[int]:
        groups = (group for each in self.trainers.values() for group in getattr(each, "param_groups", ()))
        return {id(parameter) for group in groups for parameter in group["params"]}

    def _code(self, watched: Watched, trained: set[int]) -> int:
        """Hashes the name to 48 bits, which fit a float64. A value that must be equal on all ranks is hashed too."""
        state = None
        if isinstance(watched, WatchedGenerator) and self._own_randomness:
            state = watched.mark()
        elif isinstance(watched, WatchedTensor) and watched.is_parameter:
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                state = watched.mark() if id(watched.place.get()) in trained else None
        return int.from_bytes(hashlib.blake2b(repr((watched.place.name, state)).encode(), digest_size=6).digest())


def find(script: ScriptVariables, tracked: Tracked, dataset: object) -> list[tuple[Place, Any]]:
    """Lists the script's values, allowing containers as long as a model's state. Call it on the script's call stack."""
    sizes = [len([*each.parameters(), *each.buffers()]) for each in tracked.of_type(torch.nn.Module)]
    script.most_items += sum(sizes)
    named = dict(tracked.named(object))
    found = list(script.walk(_needs_no_walk, named))
    if dataset is not None and not any(value is dataset for _, value in found):  # No variable refers to it.
        return list(script.walk(_needs_no_walk, named | {"the dataset": dataset}))
    return found


def _needs_no_walk(value: object) -> bool:
    return _is_trainer(value) or is_data(value)


def _is_trainer(value: object) -> bool:
    return issubclass(type(value), torch.optim.Optimizer | LRScheduler | torch.amp.GradScaler)


def _inner_parts(value: Any) -> list[Any]:
    """Returns the schedulers inside a scheduler, or the optimizers that an optimizer wraps."""
    if isinstance(value, LRScheduler):
        return list(parts_of(value))[1:]
    wrapped = vars(value).values() if isinstance(value, torch.optim.Optimizer) else ()
    return [each for each in wrapped if isinstance(each, torch.optim.Optimizer)]


def _is_closed(value: object) -> bool:
    """Whether `state_dict()` covers all of the object and is safe to call. Calling a loader's may start the loader."""
    return has_state_dict(value) and not isinstance(value, type | torch.nn.Module | Dataset | DataLoader | Sampler)


def _has_changed(watched: Watched) -> bool:
    with contextlib.suppress(Exception):  # The script may have put anything in that place by now.
        return watched.changed()
    return False
