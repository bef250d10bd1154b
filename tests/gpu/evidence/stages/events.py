"""Measures what a join, a kill and a notice cost a job with a large state. The part's name is that state's size."""

import itertools
import statistics
import time

from tests.gpu.evidence.part import REHEARSAL, record
from tests.gpu.evidence.resizes import settle, tell

# Ten square layers, whose weights and two moments have four bytes each.
_BYTES_A_SQUARE = 10 * 3 * 4


def run(part, folder):
    size, width = size_of(part)
    tell(lambda stage: join_kill_and_notice(stage, size), folder, width)


def size_of(part):
    """Returns the state's bytes, and the model's width."""
    size = float(part.removesuffix("GB")) * (1e6 if REHEARSAL else 1e9)
    record(state_gb=size / 1e9)
    return size, round((size / _BYTES_A_SQUARE) ** 0.5 / 8) * 8


class EventCosts:
    def __init__(self, stage, steady):
        self._stage, self._steady, self.usual = stage, steady, {}

    def reach(self, world_size):
        yield from settle(self._stage, world_size, 2 + self._steady)  # The first steps of a group make its buckets.
        gaps = _gaps(self._stage.trace.of("a")[-self._steady - 1 :])
        self.usual[world_size] = statistics.median(gap for gap, _ in gaps)

    def measure(self, event, act, world_size):
        """The time lost is all that the steps took beyond the usual, from the event until they are usual again."""
        first, began = len(self._stage.trace.of("a")) - 1, time.monotonic()
        act()
        yield from self.reach(world_size)
        rows = self._stage.trace.of("a")[first:]
        extra = [gap - self.usual[row["world_size"]] for gap, row in _gaps(rows)]
        resized = next(row for row in rows if row["world_size"] == world_size)
        figures = {"lost_s": sum(extra), "longest_stall_s": max(extra), "resized_after_s": resized["ended"] - began}
        record(event=event, **figures, ranks=world_size, step_s=self.usual[world_size])
        record(event=event, steps=[(round(gap, 4), row["world_size"]) for gap, row in _gaps(rows)])


def join_kill_and_notice(stage, size):
    costs = EventCosts(stage, steady=2 if size > 5e9 else 5)
    reach, measure, usual = costs.reach, costs.measure, costs.usual
    yield from reach(2)
    record(event="start", ranks=2, step_s=usual[2])
    yield from measure("join", lambda: stage.add("c"), 3)
    record(newcomer_host_mb=stage.trace.of("c")[0]["usage"]["host_mb"], **stage.trace.of("a")[-1]["usage"])
    yield from measure("kill", lambda: stage.kill("b"), 2)
    # The notice leaves time for its checkpoint.
    seconds = 8 + 1.5 * size / 1e9 + 3 * usual[2]
    yield from measure("notice", lambda: stage.warn("c", seconds=seconds), 1)
    record(notice_s=seconds, checkpoint_step=stage.status().checkpoint_step)


def _gaps(rows):
    return [(later["ended"] - earlier["ended"], later) for earlier, later in itertools.pairwise(rows)]
