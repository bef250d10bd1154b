"""The time axis that all charts share. The time between runs is cut out, or a weekend's pause would be most of it."""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.html.past import Past

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_TICK_SECONDS = (
    *(unit * each for unit in (1, _MINUTE) for each in (1, 2, 5, 10, 15, 30)),
    *(_HOUR * each for each in (1, 2, 3, 6, 12)),
    *(_DAY * 2**each for each in range(13)),
)
# These are shares of the axis. Labels that are `_LABEL_ROOM` apart fit on a phone.
_PAUSE, _ALL_PAUSES, _LABEL_ROOM = 0.025, 0.15, 0.17


class Pause(NamedTuple):
    left: float
    right: float
    seconds: float


class TimeAxis:
    def __init__(self, past: Past) -> None:
        self._stretches = _stretches(past)
        self.start, self.end = self._stretches[0][0], self._stretches[-1][1]
        self._seconds = sum(end - start for start, end in self._stretches)
        cuts = len(self._stretches) - 1
        pause = min(_PAUSE, _ALL_PAUSES / max(cuts, 1))
        scale = (1 - pause * cuts) / self._seconds
        widths = [width for start, end in self._stretches for width in (pause, (end - start) * scale)]
        self._times = np.ravel(self._stretches)
        self._places = np.cumsum(widths) - pause
        pairs = itertools.pairwise(self._stretches)
        self.pauses = [Pause(self.place(end), self.place(start), start - end) for (_, end), (start, _) in pairs]

    def places(self, times: ArrayLike) -> NDArray[np.float64]:
        """Where the times lie on the axis, from 0 to 1."""
        places: NDArray[np.float64] = np.interp(np.asarray(times, float), self._times, self._places)
        return places.clip(0, 1)

    def place(self, when: float) -> float:
        return float(self.places([when])[0])

    def ticks(self) -> list[tuple[float, str, str]]:
        """Each tick has a place, a time of day, and the date if that differs from the last tick's."""
        apart = next((each for each in _TICK_SECONDS if each >= self._seconds * _LABEL_ROOM), _TICK_SECONDS[-1])
        form = "%H:%M:%S" if apart < _MINUTE else "%H:%M"
        ticks: list[tuple[float, str, str]] = []
        last_date = ""
        for start, end in self._stretches:
            zone = time.localtime(start).tm_gmtoff
            round_times = range(math.ceil((start + zone) / apart) * apart - zone, math.floor(end) + 1, apart)
            for when in round_times or [start]:
                if not ticks or self.place(when) - ticks[-1][0] >= _LABEL_ROOM * (1 - _ALL_PAUSES):
                    date = phrases.moment(when, "%b %-d")
                    ticks.append((self.place(when), phrases.moment(when, form), date * (date != last_date)))
                    last_date = date
        return ticks


def _stretches(past: Past) -> list[tuple[float, float]]:
    """The periods in which some run was alive, in order."""
    timeline = past.timeline
    signs: dict[int, list[float]] = defaultdict(list)
    for entry in timeline.events:
        signs[entry.run].append(entry.time)
    for run, status in timeline.runs.items():
        if status.updated:
            spent = status.time_spent.total if status.time_spent else 0
            signs[run] += status.updated - spent, status.updated
    spans = [(min(times), max(times)) for times in signs.values()]
    spans += ((span.start, span.end or span.start) for span in timeline.nodes)
    merged: list[tuple[float, float]] = []
    for start, end in sorted(spans) or [(past.now, past.now)]:
        if merged and start <= merged[-1][1]:
            start, before = merged.pop()
            end = max(end, before)
        merged.append((start, max(end, start + 1)))
    # A running job's metrics are read after its status.
    newest = max((series.times[-1] for series in past.metrics.values()), default=0)
    return [*merged[:-1], (merged[-1][0], max(merged[-1][1], newest))]
