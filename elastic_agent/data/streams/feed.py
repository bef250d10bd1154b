"""Feeds a job from a stream. Every rank cuts the whole stream into the same steps, and parses only its own rows."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic_agent import waits
from elastic_agent.data import seeds
from elastic_agent.data.feed import Collate, Feed, Outline, Unusable, marks_match
from elastic_agent.data.shuffle import Permutation
from elastic_agent.data.sizes import BatchSizes
from elastic_agent.data.streams.iterable import IterableSource, summarize
from elastic_agent.data.streams.opening import open_source
from elastic_agent.data.streams.outages import OutagePolicy
from elastic_agent.data.streams.reader import Reader
from elastic_agent.data.streams.sampling import BatchBuilder
from elastic_agent.data.streams.source import Cursor, Stream, Window
from elastic_agent.protocol.batches import BatchPlan, DataDigest
from elastic_agent.protocol.errors import UsageError


class _Position(NamedTuple):
    """A place in the stream: a window, and how many of its rows earlier steps have taken."""

    cursor: Cursor
    taken: int = 0


class _Run(NamedTuple):
    """Consecutive positions in the shuffled order of one window."""

    window: Window
    order: Permutation | range
    positions: range


@dataclass(frozen=True)
class _Batch:
    """The rows of one step, which may come from several windows."""

    runs: list[_Run]

    def __len__(self) -> int:
        return sum(len(run.positions) for run in self.runs)

    def row(self, at: int) -> Any:
        for window, order, positions in self.runs:
            if at < len(positions):
                return window[order[positions[at]]]
            at -= len(positions)
        raise IndexError(at)


class StreamFeed(Feed):
    start_method = "fork"  # The feed holds connections, so it cannot be pickled for a spawned process.

    def __init__(
        self,
        stream: Stream,
        plan: BatchPlan,
        total: int | None,
        epochs: int,
        outages: OutagePolicy,
        ahead: bool,
        sizes: BatchSizes | None = None,
    ) -> None:
        source = open_source(stream, plan.seed, plan.shuffle, outages)
        self._source, self._builder, self._outages = source, BatchBuilder(source, stream), outages
        self.plan, self.total, self._epochs = plan.model_copy(update={"stream": source.description}), total, epochs
        self._identity = source.identity()
        self._identity_mark = float(zlib.crc32(self._identity.encode()))
        self._reader = Reader(source, outages, ahead)
        # These are keyed by step, and reach from the current step to the furthest one that has been prefetched.
        self._starts = {plan.first_step: _Position(Cursor(0))}
        self._batches: dict[int, _Batch] = {}
        self._marks: dict[int, float] = {}
        self._sizes = sizes
        self._peeked: dict[int, tuple[_Batch, _Position]] = {}  # With drop_last, a step was cut to see if it is full.

    def ends_before(self, step: int) -> bool:
        if self.total is not None:
            return step >= self.total
        return self._start(step).cursor.epoch >= self._epochs

    def begins_epoch(self, step: int) -> bool:
        cursor, taken = self._start(step)
        return not (cursor.number or taken)

    def outline(self, step: int) -> Outline:
        self._size(step)  # A function must still give the size that was prefetched.
        return Outline(self._start(step).cursor.epoch, self.plan.divide(range(len(self._batch(step)))))

    def keys(self, step: int, positions: range) -> list[Any]:
        return list(map(self._batch(step).row, positions))

    def fetch(self, keys: list[Any], collate: Collate) -> Any:
        return self._builder.micro_batch(keys, collate)

    @waits.declared("waiting")
    def explain(self, unusable: Unusable) -> UsageError:
        """Names the file and line of the rows that failed, which may take reading most of a file."""
        places = self._outages.persist(lambda: " and ".join(map(self._source.locate, unusable.keys)))
        return UsageError(f"{places}: {unusable.cause}")

    def digest(self) -> DataDigest:
        return self._source.digest()

    def mark(self, step: int) -> float:
        if not isinstance(self._source, IterableSource):
            # Sharded ranks get no state from each other, so nothing else compares their files.
            return self._identity_mark
        if self.ends_before(step):
            return 0.0
        self._batch(step)
        return self._marks[step]

    def state(self, step: int) -> dict[str, Any]:
        cursor, taken = self._start(step)
        return {"identity": self._identity, "cursor": list(cursor), "taken": taken, "mark": self._marks.get(step)}

    def load(self, state: dict[str, Any], step: int) -> None:
        if difference := self._source.difference(state["identity"]):
            raise UsageError(
                f"This worker's data is not what the job has been reading: {difference}. "
                "Give every node the data that the job began with, or start over under another --name."
            )
        start, known = _Position(Cursor(*state["cursor"]), state["taken"]), self._starts.get(step)
        if known is None or (known.cursor[:2], known.taken) != (start.cursor[:2], start.taken):
            self._starts, self._batches, self._peeked = {step: start}, {}, {}
            self._marks = {} if state["mark"] is None else {step: state["mark"]}

    def begin_at(self, step: int) -> None:
        self._starts, self._batches, self._peeked, self._marks = {step: _Position(Cursor(0))}, {}, {}, {}

    def forget_before(self, step: int) -> None:
        self._start(step)
        if self._sizes:
            self._sizes.forget_before(step)
        for by_step in (self._starts, self._batches, self._marks):
            for earlier in [each for each in by_step if each < step]:
                del by_step[earlier]

    def close(self) -> None:
        self._reader.close()

    def _start(self, step: int) -> _Position:
        for earlier in range(max(self._starts), step):
            self._batch(earlier)
        return self._starts[step]

    def _batch(self, step: int) -> _Batch:
        if step not in self._batches:
            start = self._start(step)
            batch, end = self._peeked.pop(step) if step in self._peeked else self._cut(start, self._size(step))
            if self.plan.drop_last:
                end = self._past_a_short_batch(step, batch, end)
            if isinstance(self._source, IterableSource):
                self._note_mark(step, batch)
            self._batches[step], self._starts[step + 1] = batch, end
        return self._batches[step]

    def _size(self, step: int) -> int:
        return self._sizes(step) if self._sizes else self.plan.global_batch

    def _past_a_short_batch(self, step: int, batch: _Batch, end: _Position) -> _Position:
        """Returns where the next step begins, if an epoch's short last batch is dropped."""
        if len(batch) < self._size(step):
            raise UsageError(
                f"With drop_last, the stream has too few rows for the global batch of step {step}. "
                "Lower global_batch, or pass drop_last=False."
            )
        if end.cursor.number or end.taken:
            size = len(batch) if step + 1 == self.total else self._size(step + 1)
            following, after = self._cut(end, size)
            if len(following) < size:
                return after
            self._peeked[step + 1] = following, after
        return end

    def _cut(self, start: _Position, wanted: int) -> tuple[_Batch, _Position]:
        """Returns the step that begins at `start`, and the position of the next row or else of the next epoch."""
        (cursor, taken), runs = start, []
        while cursor.epoch == start.cursor.epoch:
            window = self._reader.window(cursor)
            if positions := range(len(window))[taken : taken + wanted]:
                seed = seeds.derive(self.plan.seed, "window", cursor.epoch, cursor.number)
                order = Permutation(len(window), seed) if self.plan.shuffle else range(len(window))
                runs.append(_Run(window, order, positions))
            taken, wanted = taken + len(positions), wanted - len(positions)
            if taken < len(window):
                break
            cursor, taken = window.following, 0
        if not runs:
            place = " where the job left off" if start.cursor.number or start.taken else ""
            raise UsageError(f"The stream given to job.steps() has no rows in epoch {start.cursor.epoch}{place}.")
        return _Batch(runs), _Position(cursor, taken)

    def _note_mark(self, step: int, batch: _Batch) -> None:
        digest = summarize([batch.row(at) for at in (0, len(batch) // 2, len(batch) - 1)])
        # The sum of the floats is compared with a tolerance, since processors round differently.
        mark = int(digest.exact[:7], 16) + 1000 * len(batch) + math.log1p(digest.sums[0])
        if not marks_match(self._marks.setdefault(step, mark), mark):
            raise UsageError(
                f"The stream gives other rows for step {step} than it gave the job before. Its data has changed, "
                "or its order depends on something that its state_dict() does not hold."
            )
