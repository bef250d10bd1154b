"""Draws metrics, world size and preemptions over time. Lines are SVG that stretches; text is HTML that does not."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.html import columns, words
from elastic_agent.cli.render.html.markup import tag
from elastic_agent.cli.render.html.past import Past
from elastic_agent.cli.render.html.time_axis import TimeAxis
from elastic_agent.cli.render.html.value_axis import LARGEST, ValueAxis
from elastic_agent.jobstore.history.series import Series
from elastic_agent.protocol.history import NodeSpan

_SIDE = 1000  # Of the square that lines are drawn in.
_WIDE, _NARROW = 500, 250  # Columns.
_FEW_POINTS = 40  # Each gets a dot.
_FLAGS = 20  # For values that are not finite.
_FEW_MARKS, _BARS = 40, 100  # More marks than that are counted in bars.


class Charts:
    def __init__(self, past: Past, axis: TimeAxis) -> None:
        self._past, self._axis, self._pauses = past, axis, axis.pauses
        preemptions = past.timeline.preemptions
        self._few_marks = len(preemptions) + len(past.failures) <= _FEW_MARKS
        self._rules = axis.places([span.end or span.start for span in preemptions] if self._few_marks else [])
        sizes = [(each.time, each.size) for each in past.timeline.world_sizes]
        if sizes and not past.status.ended and (size := past.status.world_size):
            sizes[-1] = axis.end, size  # The reader ends every run with a 0.
        self._resized = np.maximum.accumulate(axis.places([when for when, _ in sizes]))
        self._sizes = np.array([size for _, size in sizes], float)
        self._idle = self._idle_spans()

    def metric(self, name: str, wide: bool = False) -> Element:
        series = self._past.metrics[name]
        places, values = self._axis.places(series.times), np.asarray(series.values)
        finite = np.isfinite(values)
        drawn, ticks, notes = [], [], [extremes(series)]
        if finite.any():
            shown = values[finite].clip(-LARGEST, LARGEST)
            scale = ValueAxis.fitting(shown)
            drawn = self._curve(columns.reduce(places[finite], shown, _WIDE if wide else _NARROW), scale)
            ticks = scale.ticks()
            notes.append("log scale" * scale.logarithmic)
        _, firsts = np.unique(np.rint(places[~finite] * _FLAGS), return_index=True)
        flags = [tag("span.nan", "!", style=_left(place), title="not finite") for place in places[~finite][firsts]]
        note = " · ".join(filter(None, notes))
        caption = tag("figcaption", tag("b", name), tag("span.value", phrases.number(values[-1])), tag("small", note))
        plot = self._plot(f"{name}: {note}", ticks, drawn, flags)
        return tag("figure.wide" if wide else "figure", caption, plot, None if wide else self.time_labels())

    def world_size(self) -> Element:
        places, sizes = self._resized, self._sizes
        scale = ValueAxis.counting(int(sizes.max()))
        # In each column the line comes in at the size before, touches both extremes, and leaves at the size after.
        found = columns.reduce(places, sizes, _WIDE)
        after = sizes[np.searchsorted(np.rint(places * _WIDE), np.rint(found.places * _WIDE), "right") - 1]
        levels = zip(*(_y(scale.heights(each)) for each in (found.lows, found.highs, after)), strict=True)
        xs = _x(found.places)
        steps = (f"H{x}" + "".join(f"V{y}" for y, _ in itertools.groupby(ys)) for x, ys in zip(xs, levels, strict=True))
        line = f"M{xs[0]} {_SIDE}{''.join(steps)}"
        note = f"at most {phrases.count(int(sizes.max()), 'worker')}"
        drawn = [
            tag("path.area", d=f"{line}V{_SIDE}z"),
            tag("path.dense" if len(xs) > _WIDE / 2 else "path.line", d=line),
        ]
        caption = tag("figcaption", tag("b", "World size"), tag("small", note))
        return tag("figure.sizes", caption, self._plot(f"World size: {note}", scale.ticks(), drawn))

    def marks(self) -> list[Element]:
        """A lane for each kind, so that position and shape tell them apart."""
        nodes: dict[str | None, list[tuple[float, str]]] = defaultdict(list)
        for span in self._past.timeline.preemptions:
            nodes[span.ending].append((span.end or span.start, _node(span)))
        lanes = (
            ("warned", "▼", "Preempted with notice", nodes["preempted"]),
            ("unwarned", "✕", "Lost without notice", nodes["lost"]),
            ("failed", "◆", "Script failed", [(when, "") for when in self._past.failures]),
        )
        return [self._lane(*lane) for lane in lanes if lane[-1]]

    def time_labels(self) -> Element:
        ticks = self._axis.ticks()
        return tag("div.times", *(tag("span", hour, tag("b", date), style=_left(at)) for at, hour, date in ticks))

    def key(self) -> Element:
        paused = words.duration(sum(pause.seconds for pause in self._pauses))
        entries = {
            "band": "mean and range" * bool(self._past.metrics),
            "rule": "preemption" * bool(len(self._rules)),
            "idle": "no workers training" * bool(self._idle),
            "pause": f"between runs ({paused}, cut out)" * bool(self._pauses),
        }
        return tag("p.key", *(tag("span", tag(f"i.{kind}"), text) for kind, text in entries.items() if text))

    def _curve(self, found: columns.Columns, scale: ValueAxis) -> list[Element]:
        xs = _x(found.places)
        lows, means, highs = (_y(scale.heights(each)) for each in (found.lows, found.means, found.highs))
        dots = list(range(len(xs))) if len(xs) <= _FEW_POINTS else []
        gaps = [(pause.left + pause.right) / 2 for pause in self._pauses]
        if not dots:  # Without dots, a line across a time with no workers would pass for values.
            gaps += ((left + right) / 2 / _SIDE for left, right in self._idle)
        cuts = np.searchsorted(found.places, gaps)
        line = band = ""
        for part in itertools.starmap(slice, itertools.pairwise(sorted({0, *cuts.tolist(), len(xs)}))):
            line += _path(xs[part], means[part])
            band += _path(xs[part] + xs[part][::-1], highs[part] + lows[part][::-1]) + "z"
            dots += [part.start] * (len(xs[part]) == 1)
        return [
            tag("path.band", d=band if lows != highs else ""),
            tag("path.line", d=line),
            tag("path.dots", d="".join(f"M{xs[index]} {means[index]}h.01" for index in dots)),
        ]

    def _plot(
        self, label: str, ticks: list[tuple[float, str]], drawn: list[Element], over: Iterable[Element] = ()
    ) -> Element:
        picture = tag(
            "svg",
            tag("path.idle", d="".join(f"M{left} 0H{right}V{_SIDE}H{left}z" for left, right in self._idle)),
            tag("path.grid", d="".join(f"M0 {y}H{_SIDE}" for y in _y(np.array([height for height, _ in ticks])))),
            tag("path.rule", d="".join(f"M{x} 0V{_SIDE}" for x in set(_x(self._rules)))),
            *drawn,
            viewBox=f"0 0 {_SIDE} {_SIDE}",
            preserveAspectRatio="none",
            role="img",
            aria_label=label,
        )
        pauses = (
            tag("i.pause", style=f"{_left(left)};width:{right - left:.2%}", title=f"{words.duration(seconds)} later")
            for left, right, seconds in self._pauses
        )
        labels = (tag("span.tick", text, style=f"bottom:{height:.1%}", title=text) for height, text in ticks)
        return tag("div.plot", *pauses, picture, *labels, *over)

    def _lane(self, kind: str, shape: str, title: str, marks: list[tuple[float, str]]) -> Element:
        bins: dict[float, list[tuple[float, str]]] = defaultdict(list)
        marks = sorted(marks)
        for place, mark in zip(self._axis.places([when for when, _ in marks]).tolist(), marks, strict=True):
            bins[round(place, 2) if self._few_marks else min(int(place * _BARS), _BARS - 1) / _BARS].append(mark)
        most, drawn = max(map(len, bins.values())), []
        for place, own in bins.items():
            if self._few_marks:
                told = "\n".join(f"{words.moment(when)} {what}" for when, what in own)
                number = tag("sub", str(len(own))) if len(own) > 1 else None
                drawn.append(tag("span", shape, number, style=_left(self._axis.place(own[0][0])), title=told))
            else:
                told = f"{len(own):,} from {words.moment(own[0][0])} to {words.moment(own[-1][0])}"
                drawn.append(tag("i", style=f"{_left(place)};height:{len(own) / most:.0%}", title=told))
        note = f"{len(marks):,}" + f" · the tallest bar is {most:,}" * (not self._few_marks)
        caption = tag("figcaption", tag("b", tag("span.shape", shape), title), tag("small", note))
        return tag(f"figure.{kind}", caption, tag("div.lane", *drawn))

    def _idle_spans(self) -> list[tuple[int, int]]:
        """Those that are wide enough to see. The line of the world size shows the others."""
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


def _node(span: NodeSpan) -> str:
    return " ".join(filter(None, [span.address, span.instance_type, span.zone]))


def _left(place: float) -> str:
    return f"left:{place:.2%}"


def _x(places: NDArray[np.float64]) -> list[int]:
    return list(np.rint(places * _SIDE).astype(int).tolist())


def _y(heights: NDArray[np.float64]) -> list[int]:
    return _x(1 - heights)


def _path(xs: list[int], ys: list[int]) -> str:
    return "M" + " ".join(f"{x} {y}" for x, y in zip(xs, ys, strict=True))
