"""Reduces a metric to what a chart's width can show. Each column keeps its extremes, so no spike is lost."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Columns(NamedTuple):
    """The columns that hold at least one value, from left to right."""

    places: NDArray[np.float64]
    lows: NDArray[np.float64]
    means: NDArray[np.float64]
    highs: NDArray[np.float64]


def reduce(places: NDArray[np.float64], values: NDArray[np.float64], width: int) -> Columns:
    """`places` run from 0 to 1, in any order, since a clock may be set back."""
    column = np.rint(places * width).astype(np.intp)
    counts = np.bincount(column)
    lows, highs = np.full(len(counts), np.inf), np.full(len(counts), -np.inf)
    np.minimum.at(lows, column, values)
    np.maximum.at(highs, column, values)
    used = np.flatnonzero(counts)
    means = np.bincount(column, values)[used] / counts[used]
    return Columns(used / width, lows[used], means.clip(lows[used], highs[used]), highs[used])
