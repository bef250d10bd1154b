"""Keeps the first generation's schedule when the script works its lengths out from the world size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

DEPENDS_ON_SIZE = "the learning rate schedule may depend on the world size"
_PROBES = (0, 1, 2, 3, *(digit * 10**power for power in range(7) for digit in (5, 10, 20)))


def describe(scheduler: Any, workers: int, world_size: int) -> list[dict[str, Any]]:
    """Describes a LambdaLR's functions, which `state_dict` leaves out, by their numbers and some of their values."""
    return [
        {"values": _probe(functions[index], workers), "numbers": _numbers(functions[index])}
        | {"pace": workers, "world_size": world_size}
        for functions, index in _functions(scheduler)
    ]


def hold(
    scheduler: Any, described: list[dict[str, Any]], workers: int, world_size: int, typed: Collection[str]
) -> bool:
    """Brings back the described functions if the present ones differ only by the world size. Returns whether it did.

    `workers` is the world size of the first generation. `typed` has the arguments that are new in this submission.
    """
    found, held = _functions(scheduler), []
    for (functions, index), saved in zip(found, described, strict=False):
        function, then = functions[index], saved.get("world_size", workers)
        candidates = [function]
        numbers, old = _numbers(function), saved["numbers"]
        if numbers and all(derived(old.get(name), now, world_size / then, typed) for name, now in numbers.items()):
            candidates.append(functools.partial(function, **{name: old[name] for name in numbers}))
        elif not numbers:
            candidates.append(_stretched(function, world_size, then))
        pace = saved.get("pace", workers)
        held += [each for each in candidates if all(map(_close, _probe(each, pace), saved["values"]))][:1]
    if not len(held) == len(found) == len(described):
        return False
    for (functions, index), function in zip(found, held, strict=True):
        functions[index] = function
    return True


def derived(before: float | None, now: float, ratio: float, typed: Collection[str]) -> bool:
    """Returns whether a length is the same, or has only followed a world size that is `ratio` times what it was."""
    if before is None or before == now or ratio == 1 or f"{now:g}" in typed or str(now) in typed:
        return before == now
    return any(math.isclose(now, before * ratio**power, rel_tol=0.1, abs_tol=1) for power in (1, -1))


def _functions(scheduler: Any) -> list[tuple[list[Callable[[int], float]], int]]:
    functions = getattr(scheduler, "lr_lambdas", [])
    inner = [each for child in getattr(scheduler, "_schedulers", []) for each in _functions(child)]
    return [(functions, index) for index in range(len(functions))] + inner


def _stretched(function: Callable[[int], float], world_size: int, workers: int) -> Callable[[int], float]:
    return lambda tick: function(tick * world_size // workers)


def _numbers(function: Callable[[int], float]) -> dict[str, int | float]:
    return {name: value for name, value in getattr(function, "keywords", {}).items() if type(value) in (int, float)}


def _probe(function: Callable[[int], float], workers: int) -> list[float]:
    values = []
    for step in _PROBES:
        try:
            values.append(float(function(step * workers)))
        except Exception:  # A schedule need not be defined beyond its end.
            values.append(math.nan)
    return values


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, abs_tol=1e-12) or (math.isnan(a) and math.isnan(b))
