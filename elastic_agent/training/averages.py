"""Averages a script's metrics over all workers' micro-batches. They are added in order, so the split does not matter.

A worker with no micro-batch does not know the metrics' names. So the workers first sum how much each micro-batch has to
say, and then a vector in which each has a place of that length for its names and numbers.
"""

from __future__ import annotations

import array
import itertools
import json
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.protocol.errors import UsageError

Sum = Callable[[torch.Tensor], torch.Tensor | None]


class Averages:
    """Collects this rank's metrics for `count` micro-batches."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._rows: dict[int, list[tuple[str, Any, Any]]] = {}  # Each name, sum and weight. Tensors are read last.
        self._words: dict[int, torch.Tensor] = {}

    def add(self, number: int, samples: int, values: Mapping[str, Any], caller: str) -> None:
        rows = [(str(name), *_sum_and_weight(name, value, samples, caller)) for name, value in values.items()]
        self._rows.setdefault(number, []).extend(rows)

    def lengths(self) -> torch.Tensor:
        """Returns the first vector to sum."""
        lengths = torch.zeros(self._count, dtype=torch.float64, device="cpu")
        for number, rows in self._rows.items():
            text = json.dumps([[name, float(total), float(weight)] for name, total, weight in rows]).encode()
            self._words[number] = torch.frombuffer(bytearray(text + b" " * (-len(text) % 4)), dtype=torch.int32)
            lengths[number] = len(self._words[number])
        return lengths

    def combine(self, lengths: torch.Tensor, summed: Sum) -> dict[str, float] | None:
        """Takes the sum of all ranks' `lengths`. Returns None if a rank was lost before its numbers were shared."""
        starts = [0, *itertools.accumulate(map(int, lengths.tolist()))]
        if not starts[-1]:
            return {}
        own = torch.zeros(starts[-1], dtype=torch.float64, device="cpu")
        for number, words in self._words.items():
            own[starts[number] : starts[number + 1]] = words
        while (shared := summed(own)) is None:  # A peer that was behind comes here too, and does not start over.
            pass
        if not shared.all():
            return None
        text, totals = array.array("i", shared.int().tolist()).tobytes(), dict[str, tuple[float, float]]()
        for start, end in itertools.pairwise(starts):
            for name, total, weight in json.loads(text[4 * start : 4 * end] or "[]"):
                before = totals.get(name, (0.0, 0.0))
                # A mean over nothing may be NaN.
                totals[name] = (before[0] + total, before[1] + weight) if weight else before
        return {name: total / weight if weight else math.nan for name, (total, weight) in totals.items()}


def _sum_and_weight(name: str, value: Any, samples: int, caller: str) -> tuple[Any, Any]:
    is_pair = isinstance(value, tuple) and len(value) == 2
    parts = [_number(each) for each in (value if is_pair else [value])]
    if any(each is None or (is_pair and each.numel() != 1) for each in parts):
        raise UsageError(
            f"{caller} cannot average {name!r}. Give the micro-batch's mean, a tensor with a value for each sample "
            "or token, or a pair of a mean and its weight."
        )
    if is_pair:
        return parts[0] * parts[1].to(parts[0].device), parts[1]
    return (parts[0].sum(), parts[0].numel()) if parts[0].dim() else (parts[0] * samples, samples)


def _number(value: Any) -> Any:
    if isinstance(value, Real) or (tree.is_numpy(value) and value.dtype.kind in "biuf"):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    is_real = isinstance(value, torch.Tensor) and not value.is_complex()
    return value.detach().to(torch.float64, copy=True) if is_real else None
