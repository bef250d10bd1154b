"""Computes the geometry of the report's charts: SVG paths, ticks and marks. figures.html draws them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.html import columns
from elastic_agent.cli.render.html.past import Past, Setback
from elastic_agent.cli.render.html.time_axis import TimeAxis
from elastic_agent.cli.render.html.value_axis import LARGEST, ValueAxis
from elastic_agent.jobstore.history.series import Series

SIDE = 1000  # Lines are drawn in a square of this size.
_WIDE, _NARROW = 500, 250  # How many columns a chart has.
_FEW_POINTS = 40  # Up to this many points each get a dot.
_FLAGS = 20  # How many places there are for flagging values that are not finite.
_FEW_MARKS, _BARS = 40, 100  # If there are more marks than the first number, they are counted in bars.


class Plot(NamedTuple):
    note: str
    ticks: list[tuple[float, str]]
    paths: dict[str, str]  # By CSS class, from back to front.
    not_finite: list[float]


class Charts:
    def __init__(self, past: Past, axis: TimeAxis) -> None:
        self._axis, preemptions = axis, past.timeline.preemptions
        self.few_marks = len(preemptions) + len(past.failures) <= _FEW_MARKS
        self.rules = set(_x(axis.places([span.end or span.start for span in preemptions] if self.few_marks else [])))
        sizes = [(each.time, each.size) for each in past.timeline.world_sizes]
        if sizes and not past.status.ended and (size := past.status.world_size):
            sizes[-1] = axis.end, size  # The stored timeline ends even a running job with a size of 0.
        self._resized = np.maximum.accumulate(axis.places([when for when, _ in sizes]))
        self._sizes = np.array([size for _, size in sizes], float)
        self.idle = self._idle_spans()

    def metric(self, series: Series, wide: bool) -> Plot:
        places, values = self._axis.places(series.times), np.asarray(series.values)
        finite = np.isfinite(values)
        paths, ticks, notes = {}, [], [extremes(series)]
        if finite.any():
            shown = values[finite].clip(-LARGEST, LARGEST)
            scale = ValueAxis.fitting(shown)
            paths = self._curve(columns.reduce(places[finite], shown, _WIDE if wide else _NARROW), scale)
            ticks = scale.ticks()
            notes.append("log scale" * scale.logarithmic)
        _, firsts = np.unique(np.rint(places[~finite] * _FLAGS), return_index=True)
        return self._plot(" · ".join(filter(None, notes)), ticks, paths, places[~finite][firsts].tolist())

    def world_size(self) -> Plot:
        places, sizes = self._resized, self._sizes
        scale = ValueAxis.counting(int(sizes.max()))
        # In each column the line comes in at the size before, touches both extremes, and leaves at the size after.
        found = columns.reduce(places, sizes, _WIDE)
        after = sizes[np.searchsorted(np.rint(places * _WIDE), np.rint(found.places * _WIDE), "right") - 1]
        levels = zip(*(_y(scale.heights(each)) for each in (found.lows, found.highs, after)), strict=True)
        xs = _x(found.places)
        steps = (f"H{x}" + "".join(f"V{y}" for y, _ in itertools.groupby(ys)) for x, ys in zip(xs, levels, strict=True))
        line = f"M{xs[0]} {SIDE}{''.join(steps)}"
        paths = {"area": f"{line}V{SIDE}z", "dense" if len(xs) > _WIDE / 2 else "line": line}
        return self._plot(f"at most {phrases.count(int(sizes.max()), 'worker')}", scale.ticks(), paths, [])

    def binned(self, marks: list[Setback]) -> dict[float, list[Setback]]:
        """Groups the marks that would overlap, by their place on the time axis."""
        bins, marks = defaultdict(list), sorted(marks)
        for place, mark in zip(self._axis.places([mark.time for mark in marks]).tolist(), marks, strict=True):
            bins[round(place, 2) if self.few_marks else min(int(place * _BARS), _BARS - 1) / _BARS].append(mark)
        return bins

    def _curve(self, found: columns.Columns, scale: ValueAxis) -> dict[str, str]:
        xs = _x(found.places)
        lows, means, highs = (_y(scale.heights(each)) for each in (found.lows, found.means, found.highs))
        dots = list(range(len(xs))) if len(xs) <= _FEW_POINTS else []
        gaps = [(pause.left + pause.right) / 2 for pause in self._axis.pauses]
        if not dots:  # Without dots, a line across a time with no workers would pass for values.
            gaps += ((left + right) / 2 / SIDE for left, right in self.idle)
        cuts = np.searchsorted(found.places, gaps)
        line = band = ""
        for part in itertools.starmap(slice, itertools.pairwise(sorted({0, *cuts.tolist(), len(xs)}))):
            line += _path(xs[part], means[part])
            band += _path(xs[part] + xs[part][::-1], highs[part] + lows[part][::-1]) + "z"
            dots += [part.start] * (len(xs[part]) == 1)
        dotted = "".join(f"M{xs[index]} {means[index]}h.01" for index in dots)
        return {"band": band if lows != highs else "", "line": line, "dots": dotted}

    def _plot(self, note: str, ticks: list[tuple[float, str]], paths: dict[str, str], not_finite: list[float]) -> Plot:
        backdrop = {
            "idle": "".join(f"M{left} 0H{right}V{SIDE}H{left}z" for left, right in self.idle),
            "grid": "".join(f"M0 {y}H{SIDE}" for y in _y(np.array([height for height, _ in ticks]))),
            "rule": "".join(f"M{x} 0V{SIDE}" for x in self.rules),
        }
        return Plot(note, ticks, backdrop | paths, not_finite)

    def _idle_spans(self) -> list[tuple[int, int]]:
        """The times with no workers that are wide enough to shade. The world size's line shows the others."""
        if not len(self._sizes):
            return []
        edges = _x(np.array([0, *self._resized, 1]))
        spans = zip(itertools.pairwise(edges), [0, *self._sizes], strict=True)
        return [(left, right) for (left, right), size in spans if not size and right - left > 2]


def extremes(series: Series) -> str:
    values = np.asarray(series.values)
    finite = np.isfinite(values)
    parts = []
    if finite.sum() == 1:
        parts.append(f"one value, at step {series.steps[finite.argmax()]:,}")
    elif finite.all() and values.min() == values.max():
        parts.append("never changed")
    elif finite.any():
        low, high = np.where(finite, values, np.inf).argmin(), np.where(finite, values, -np.inf).argmax()
        parts += [
            f"{word} {phrases.number(values[index])} at step {series.steps[index]:,}"
            for word, index in (("lowest", low), ("highest", high))
        ]
    if not finite.all():
        times = phrases.count(int((~finite).sum()), "time")
        parts.append(f"not finite (!) {times}, first at step {series.steps[finite.argmin()]:,}")
    return " · ".join(parts)


def _x(places: NDArray[np.float64]) -> list[int]:
    return list(np.rint(places * SIDE).astype(int).tolist())


def _y(heights: NDArray[np.float64]) -> list[int]:
    return _x(1 - heights)


def _path(xs: list[int], ys: list[int]) -> str:
    return "M" + " ".join(f"{x} {y}" for x, y in zip(xs, ys, strict=True))
