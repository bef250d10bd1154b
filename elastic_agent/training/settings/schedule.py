"""Applies new settings to one optimizer and its schedulers, after they have loaded a checkpoint.

Most of torch's schedulers compute each rate from the previous one. So a new schedule is replayed from its beginning to
the checkpoint's position. If the script had also scaled the rate by hand, the same factor is applied to the result.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from elastic_agent import torch_private
from elastic_agent.training.settings.values import copied, differences, merged, plain

# Holds the optimizer's parameter groups, without the parameters, under "groups", and each scheduler's state by name.
State = dict[str, Any]

_RATES = torch_private.LAST_RATES
# The entries of torch's schedulers that change as they step. All others are settings.
PROGRESS = {
    *torch_private.SCHEDULER_PROGRESS,
    "last_epoch",
    "T_cur",
    "T_i",
    "best",
    "num_bad_epochs",
    "cooldown_counter",
}


class Inapplicable(Exception):
    """Raised when a new setting cannot take effect. The message says why."""


class Schedule:
    """One optimizer with its schedulers. `set_up` is their state as the script's set-up left it."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedulers: dict[str, Any]) -> None:
        self._optimizer, self._schedulers = optimizer, schedulers
        self._fresh = self._state()
        self.set_up: State = plain(self._fresh)

    def rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self._optimizer.param_groups]

    def curves(self) -> dict[str, list[float | None]]:
        """Samples each LambdaLR's function up to the current step, since its state dict does not hold the function."""
        return {
            name: [_sample(function, part.last_epoch * at // 32) for at in range(33) for function in part.lr_lambdas]
            for name, scheduler in self._schedulers.items()
            for part in parts_of(scheduler)
            if isinstance(part, LambdaLR)
        }

    def guess_set_up(self) -> State:
        """Infers the set-up behind a loaded checkpoint that has no record. Unknown values come from this set-up."""
        loaded = plain(self._state())
        groups = []
        for now, then in zip(self.set_up["groups"], loaded["groups"], strict=False):
            stepped = {"lr", "momentum", "betas"} if "base_momentum" in then else {"lr"}
            groups.append(now | {key: then[key] for key in now if key in then and key not in stepped})
            if now.get("initial_lr") and "initial_lr" in then:
                groups[-1]["lr"] *= then["initial_lr"] / now["initial_lr"]
        guess = self.set_up | {"groups": groups}
        for name, scheduler in self._schedulers.items():
            if type(scheduler).__module__.startswith("torch."):
                guess[name] = _with_progress_of(self.set_up[name], loaded[name])
        return guess

    def apply(self, old: State, new: State, same_kinds: bool) -> None:
        """Moves the loaded state from the `old` set-up's settings to the `new` set-up's."""
        loaded, count = self._state(), len(new["groups"])
        if len(old["groups"]) != count:
            raise Inapplicable(f"the optimizer has {count} parameter groups, and had {len(old['groups'])}")
        result = copied(merged(loaded, old, new))
        for at, group in enumerate(result["groups"][:count]):
            if group.get("lr") is not None:
                group["lr"] = self._rescaled(float(loaded["groups"][at]["lr"]), old["groups"][at], new["groups"][at])
        stepped = {name: each for name, each in self._schedulers.items() if _steps_by_itself(each)}
        has_function = any(isinstance(part, LambdaLR) for each in stepped.values() for part in parts_of(each))
        if stepped and (has_function or not same_kinds or any(differences(old, new))):
            before = self._run(old, loaded, stepped) if same_kinds else loaded
            # A scheduler that is stepped in some other way, such as by fractions of an epoch, keeps its position.
            if all(_same_position(before[name], loaded[name]) for name in stepped):
                after = self._run(new, loaded, stepped)
                result |= {name: after[name] for name in stepped}
                expected = [float(group["lr"]) for group in before["groups"]]
                if has_function and len(stepped) == 1:  # The old lambda is gone, but its last value is known.
                    expected = plain(loaded[next(iter(stepped))].get(_RATES, expected))
                for at in range(count):
                    result["groups"][at] = _continued(loaded["groups"][at], expected[at], before, after, at)
        result["groups"][count:] = [_added(group, loaded, result) for group in loaded["groups"][count:]]
        if any(differences(plain(loaded), plain(result))):
            for name in self._schedulers.keys() & result.keys():
                if _RATES in result[name]:
                    result[name] = result[name] | {_RATES: [group["lr"] for group in result["groups"]]}
        self._load(result)

    def _rescaled(self, rate: float, old: State, new: State) -> float:
        before, now = (float(group["initial_lr" if "initial_lr" in group else "lr"]) for group in (old, new))
        if before == now:
            return rate
        plateaus = [each for each in self._schedulers.values() if isinstance(each, ReduceLROnPlateau)]
        floor = min(now, *(min(each.min_lrs) for each in plateaus)) if plateaus else 0.0
        return float(max(now * (rate / before), floor) if before else now)

    def _run(self, set_up: State, loaded: State, stepped: dict[str, Any]) -> State:
        """Replays a set-up's schedulers to the position of the loaded ones, and returns the state that they reach."""
        self._load(merged(self._fresh, self.set_up, set_up))
        with self._without_added_groups(), warnings.catch_warnings(action="ignore"):
            try:
                for name, scheduler in stepped.items():
                    target = torch_private.scheduler_position(loaded[name])
                    # A LambdaLR does not depend on earlier rates, so it can skip ahead.
                    if type(scheduler) is LambdaLR:
                        scheduler.last_epoch = max(scheduler.last_epoch, target - 1)
                    for _ in range(target - torch_private.scheduler_position(scheduler.state_dict())):
                        scheduler.step()
            except (ValueError, ArithmeticError, LookupError) as error:
                raise Inapplicable(f"{name} cannot reach its step {target}: {str(error).rstrip('.')}") from error
            return self._state()

    @contextlib.contextmanager
    def _without_added_groups(self) -> Iterator[None]:
        groups, count = self._optimizer.param_groups, len(self._fresh["groups"])
        added, groups[count:] = groups[count:], []
        try:
            yield
        finally:
            groups += added

    def _state(self) -> State:
        groups = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in self._optimizer.param_groups
        ]
        states = {name: dict(scheduler.state_dict()) for name, scheduler in self._schedulers.items()}
        return dict(copied(states | {"groups": groups}))

    def _load(self, state: State) -> None:
        state = copied(state)
        for name, scheduler in self._schedulers.items():
            scheduler.load_state_dict(state[name])
        for group, values in zip(self._optimizer.param_groups, state["groups"], strict=False):
            for key, value in values.items():
                if isinstance(group.get(key), torch.Tensor):  # A compiled step keeps a reference to the tensor.
                    group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
                else:
                    group[key] = value


def parts_of(scheduler: Any) -> Iterator[Any]:
    """Yields the scheduler, and then all the schedulers that are nested in it."""
    yield scheduler
    for part in torch_private.inner_schedulers(scheduler):
        yield from parts_of(part)


def _steps_by_itself(scheduler: Any) -> bool:
    """Whether it is a torch scheduler whose `step()` needs no argument, so that it can be replayed."""
    if not isinstance(scheduler, LRScheduler):
        return False
    return all(
        parameter.default is not parameter.empty or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        for parameter in inspect.signature(scheduler.step).parameters.values()
    )


def _same_position(one: State, other: State) -> bool:
    ignored = set(torch_private.SCHEDULER_PROGRESS)
    return all(ignored & set(path) for path, _, _ in differences(plain(one), plain(other)))


def _continued(loaded: State, expected: float, before: State, after: State, at: int) -> State:
    """Moves a parameter group to its new schedule. `expected` is the rate that the old schedule alone would give."""
    group: State = merged(loaded, plain(before["groups"][at]), plain(after["groups"][at]))
    rate, scheduled = float(loaded["lr"]), float(after["groups"][at]["lr"])
    if scheduled == expected:
        return group | {"lr": rate}
    untouched = not expected or math.isclose(rate, expected, rel_tol=1e-9)
    return group | {"lr": scheduled if untouched else scheduled * rate / expected}


def _added(group: State, loaded: State, result: State) -> State:
    """Updates a group that was added during training: options that equalled the first group's change with them."""
    was, now = plain(loaded["groups"][0]), plain(result["groups"][0])
    changed = {path[0] for path, _, _ in differences(was, now)} & group.keys()
    if "lr" in changed and plain(group["lr"]) != was["lr"]:
        raise Inapplicable("the script added a parameter group during training, whose new rate cannot be told")
    return group | {key: now[key] for key in changed if plain(group[key]) == was[key]}


def _with_progress_of(fresh: Any, loaded: Any) -> Any:
    if type(fresh) is dict and type(loaded) is dict:
        start = {
            key: value if key in PROGRESS or key not in loaded else _with_progress_of(value, loaded[key])
            for key, value in fresh.items()
        }
        return start | ({"T_i": start["T_0"]} if "T_0" in start else {})  # Warm restarts begin with the period T_0.
    if type(fresh) is list and type(loaded) is list and len(fresh) <= len(loaded):
        return list(map(_with_progress_of, fresh, loaded))
    return loaded


def _sample(function: Any, position: int) -> float | None:
    # The function is the user's, and need not be defined everywhere.
    with contextlib.suppress(Exception):
        return float(f"{float(function(position)):.9g}")
    return None
