"""The stored form of metrics: columns of numbers, so that reading a million steps parses nothing."""

from __future__ import annotations

import math
import re
import zlib
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from elastic_agent.protocol.base import Frozen, Stored
from elastic_agent.protocol.history import Point, Rewind
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.storage import Storage
from elastic_agent.storage.fence import read_fence

_WIDTH = 8


@dataclass
class Series:
    """One metric, by rising step. NaN stands for any value that was not finite."""

    steps: array[int] = field(default_factory=lambda: array("q"))
    times: array[float] = field(default_factory=lambda: array("d"))
    values: array[float] = field(default_factory=lambda: array("d"))

    def columns(self) -> tuple[array[int], array[float], array[float]]:
        return self.steps, self.times, self.values

    def drop_from(self, step: int) -> None:
        first = bisect_left(self.steps, step)
        for column in self.columns():
            del column[first:]


class _Stretch(Frozen):
    """A stretch of training with no rollback in it. It voids the earlier values for steps after `rewind`."""

    rewind: int | None
    lengths: dict[str, int]


class _Header(Stored):
    stretches: tuple[_Stretch, ...]


def keys(storage: Storage, end: CheckpointId | None = None) -> list[str]:
    """Lists the objects of the job's line, or of the one that ends at `end`, oldest first."""
    fence, matches = read_fence(storage), (re.fullmatch(r"metrics/(\d+)-\d+\.bin", k) for k in storage.keys("metrics"))
    return [match[0] for match in matches if match and not fence.abandons_run(int(match[1]), end)]


def encode(items: Iterable[Point | Rewind]) -> bytes:
    stretches: list[tuple[int | None, dict[str, Series]]] = [(None, defaultdict(Series))]
    for item in items:
        if isinstance(item, Rewind):
            stretches.append((item.step if item.certain else None, defaultdict(Series)))
            continue
        for name, value in item.values.items():
            series = stretches[-1][1][name]
            series.steps.append(item.step)
            series.times.append(item.time)
            series.values.append(math.nan if value is None else value)
    header = _Header(
        stretches=tuple(
            _Stretch(rewind=rewind, lengths={name: len(series.steps) for name, series in metrics.items()})
            for rewind, metrics in stretches
        )
    )
    columns = (column for _, metrics in stretches for series in metrics.values() for column in series.columns())
    return header.to_json() + b"\n" + zlib.compress(b"".join(column.tobytes() for column in columns), 1)


def extend(metrics: dict[str, Series], data: bytes) -> None:
    """Appends one stored object's values to `metrics`. A damaged object raises ValueError, and adds nothing."""
    line, _, packed = data.partition(b"\n")
    header = _Header.from_json(line)
    try:
        body = memoryview(zlib.decompress(packed))
    except zlib.error as error:
        raise ValueError(error) from error
    lengths = [length for stretch in header.stretches for length in stretch.lengths.values()]
    if len(body) != 3 * _WIDTH * sum(lengths) or min(lengths, default=1) < 1:
        raise ValueError("its header does not fit its numbers")
    for stretch in header.stretches:
        if stretch.rewind is not None:
            for series in metrics.values():
                series.drop_from(stretch.rewind + 1)
        for name, length in stretch.lengths.items():
            series = metrics.setdefault(name, Series())
            series.drop_from(body[:_WIDTH].cast("q")[0])
            for column in series.columns():
                column.frombytes(body[: length * _WIDTH])
                body = body[length * _WIDTH :]
