"""Keeps the first generation's schedule when the script works its lengths out from the world size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from elastic_agent.integrations import batches
from elastic_agent.protocol.errors import UsageError

_PROBES = (0, 1, 2, 3, *(digit * 10**power for power in range(7) for digit in (5, 10, 20)))


def describe(scheduler: Any, workers: int) -> list[dict[str, Any]]:
    """What `state_dict` leaves out: the functions of a LambdaLR, by their numbers and a few of their values."""
    return [
        {"values": _probe(functions[index], workers), "numbers": _numbers(functions[index])}
        for functions, index in _functions(scheduler)
    ]


def hold(scheduler: Any, described: list[dict[str, Any]], workers: int, world_size: int) -> None:
    """`workers` is the world size of the first generation."""
    for (functions, index), saved in zip(_functions(scheduler), described, strict=True):
        function = functions[index]
        candidates = [function]
        if not batches.wanted:
            candidates.append(_stretched(function, world_size, workers))
            if isinstance(function, functools.partial):
                candidates.insert(1, functools.partial(function, **saved["numbers"]))
        same = [each for each in candidates if all(map(_close, _probe(each, workers), saved["values"]))]
        if not same:
            raise UsageError(
                "The learning rate schedule is not the one that the job was saved with. Give its lengths in optimizer "
                "steps, without the number of processes, and submit under a new --name."
            )
        functions[index] = same[0]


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
