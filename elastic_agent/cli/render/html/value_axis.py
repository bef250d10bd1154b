"""A chart's vertical axis, for any finite numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Sums and differences of numbers within these bounds neither overflow nor vanish.
LARGEST, _SMALLEST = 1e290, 1e-290
# A peak this many times the median would flatten the rest of a linear chart.
_TOWERING = 20


@dataclass(frozen=True)
class ValueAxis:
    low: float  # If the axis is logarithmic, these three are exponents.
    high: float
    apart: float
    logarithmic: bool = False

    @classmethod
    def fitting(cls, values: NDArray[np.float64]) -> ValueAxis:
        low, high = float(values.min()), float(values.max())
        if low > _SMALLEST and high > _TOWERING * float(np.median(values)):
            low, high = math.log10(low), math.log10(high)
            return cls(low, high, math.ceil((high - low) / 5), logarithmic=True)
        if high - low <= max(abs(high) * 1e-9, _SMALLEST):
            room = abs(high) / 2 if abs(high) > _SMALLEST else 1
            low, high = low - room, high + room
        apart = _round_up((high - low) / 5)
        return cls(math.floor(low / apart) * apart, math.ceil(high / apart) * apart, apart)

    @classmethod
    def counting(cls, most: int) -> ValueAxis:
        apart = round(_round_up(max(1, most / 4)))
        return cls(0, max(1, math.ceil(most / apart)) * apart, apart)

    def heights(self, values: ArrayLike) -> NDArray[np.float64]:
        """Where the values lie on the axis, from 0 to 1."""
        plain = np.asarray(values, float)
        levels: NDArray[np.float64] = np.log10(plain) if self.logarithmic else plain
        return (levels - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[float, str]]:
        first, last = math.ceil(self.low / self.apart - 1e-3), math.floor(self.high / self.apart + 1e-3)
        marks = [index * self.apart for index in range(first, last + 1)]
        values = [10.0**mark for mark in marks] if self.logarithmic else marks
        if self.logarithmic and self.high - self.low < 2.5:
            values += [value for power in range(first - 1, last + 1) if self._holds(value := 3 * 10.0**power)]
        labels = (f"{value:.11g}" if 1e-4 <= abs(value) < 1e6 else _scientific(value) for value in values)
        return list(zip(self.heights(values).tolist(), labels, strict=True))

    def _holds(self, value: float) -> bool:
        return self.low <= math.log10(value) <= self.high


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(each * power for each in (1, 2, 5, 10, 20) if each * power >= value)


def _scientific(value: float) -> str:
    return np.format_float_scientific(value, 10, trim="-", exp_digits=1).replace("+", "") if value else "0"
