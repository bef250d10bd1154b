"""Finds the state that a script keeps from step to step and does not track, and tracks it.

Optimizers, schedulers and scalers exist to hold state, so they are tracked from the start. Any other tensor, generator,
number in an object, or object with `state_dict()` may as well be a constant, such as a dataset or a frozen teacher. It
is adopted, which makes it part of the state, once some rank has seen it change. The ranks look before each checkpoint
and each join.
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
from elastic_agent.recovery.state import Tracked
from elastic_agent.training.guards.latecomers import Latecomers, refusal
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
from elastic_agent.training.variables import Place, ScriptVariables, held_by, is_data, is_ignored


class Untracked:
    """`found` is what `find` gave when the set-up was over.

    Under Horovod, a generator that differs between the ranks stays each rank's own.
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
        # Those inside a tracked object of the script's own are here too, since their settings count.
        self.trainers = {place.name: value for place, value in found if _is_trainer(value)}
        self.latecomers = Latecomers(script, found, tracked, ignore, advice)
        found = [(place, value) for place, value in found if not is_ignored(place.name, ignore)]
        self._track_trainers(found)
        self._watch(found)

    def watch_plain_values(self, found: list[tuple[Place, Any]], source: SourceCode) -> None:
        """Under Horovod these are each rank's own, and are not watched."""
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
        """The first state has been loaded, and a sharded model has its values."""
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
        """Around the job's own reading of samples. The list that it gives then has the generators that were used."""
        states, used = [(each, each.save()) for each in self.generators()], list[Place]()
        yield used
        for generator, state in states:
            if generator.save() != state:
                used.append(generator.place)
                generator.load(state)

    def changes(self) -> list[int]:
        """A code for each value that has changed on this rank and is not adopted yet."""
        waiting = (each for name, each in self._watched.items() if name not in self._adopted)
        if changed := [each for each in waiting if _has_changed(each)]:
            covered = self._tracked.covers()
            changed = [each for each in changed if not isinstance(each, WatchedTensor) or self._is_own(each, covered)]
        trained = self._trained() if changed else set()
        return [self._code(each, trained) for each in changed]

    def adopt(self, changes: list[list[int]]) -> None:
        """Takes every rank's `changes()`."""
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
        """Gives the names that this script has no place for."""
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
            """An optimizer that the set-up used for something else does not."""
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
            with contextlib.suppress(Exception):  # Any object may be here.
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
        """What is tracked, or is part of a tracked object whose `state_dict()` answers for it."""
        objects = [each.value if isinstance(each, InPlace) else each for each in self._tracked.of_type(object)]
        wrappers = (each for each in objects if not isinstance(each, torch.nn.Module | torch.optim.Optimizer))
        return held_by(wrappers) | set(map(id, objects))

    def _is_own(self, watched: WatchedTensor, covered: Callable[[torch.Tensor], bool]) -> bool:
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
        """It fits a float64. For what must be equal on all ranks, it depends on the value too."""
        state = None
        if isinstance(watched, WatchedGenerator) and self._own_randomness:
            state = watched.mark()
        elif isinstance(watched, WatchedTensor) and watched.is_parameter:
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                state = watched.mark() if id(watched.place.get()) in trained else None
        return int.from_bytes(hashlib.blake2b(repr((watched.place.name, state)).encode(), digest_size=6).digest())


def find(script: ScriptVariables, tracked: Tracked, dataset: object) -> list[tuple[Place, Any]]:
    """Call it in the script's own call stack. From now on the script's containers may be as long as a model's state."""
    sizes = [len([*each.parameters(), *each.buffers()]) for each in tracked.of_type(torch.nn.Module)]
    script.most_items += sum(sizes)
    named = dict(tracked.named(object))
    found = list(script.walk(_needs_no_walk, named))
    if dataset is not None and not any(value is dataset for _, value in found):  # No variable names it.
        return list(script.walk(_needs_no_walk, named | {"the dataset": dataset}))
    return found


def _needs_no_walk(value: object) -> bool:
    return _is_trainer(value) or is_data(value)


def _is_trainer(value: object) -> bool:
    return issubclass(type(value), torch.optim.Optimizer | LRScheduler | torch.amp.GradScaler)


def _inner_parts(value: Any) -> list[Any]:
    """The schedulers inside a scheduler, and the optimizer that another one wraps."""
    if isinstance(value, LRScheduler):
        return list(parts_of(value))[1:]
    wrapped = vars(value).values() if isinstance(value, torch.optim.Optimizer) else ()
    return [each for each in wrapped if isinstance(each, torch.optim.Optimizer)]


def _is_closed(value: object) -> bool:
    """Whether its `state_dict()` says all. Asking a loader for its state may start it."""
    return has_state_dict(value) and not isinstance(value, type | torch.nn.Module | Dataset | DataLoader | Sampler)


def _has_changed(watched: Watched) -> bool:
    with contextlib.suppress(Exception):  # The script may have put anything in that place by now.
        return watched.changed()
    return False
