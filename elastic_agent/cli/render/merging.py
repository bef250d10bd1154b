"""Merges the log lines that several workers print at about the same time into one line."""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from elastic_agent.protocol.status import LogEntry

_WINDOW = 2.0
_WARNING = re.compile(r"Worker (\d+) \([^()]*\): (.*)", re.DOTALL)


@dataclass
class _SharedLine:
    first: LogEntry
    key: object
    ranks: dict[int, int | None] = field(default_factory=dict)  # The rank of each other worker that printed it.

    def entry(self) -> LogEntry:
        if not (self.ranks and self.first.text.strip()):
            return self.first
        ranks = sorted(rank for rank in self.ranks.values() if rank is not None)
        count, plural = len(self.ranks), "s" * (len(self.ranks) > 1)
        who = f"rank{plural} {_ranges(ranks)}" if len(ranks) == count else f"{count} more worker{plural}"
        return self.first.model_copy(update={"text": f"{self.first.text}  [also {who}]"})


def merged(entries: Iterable[LogEntry]) -> Iterator[LogEntry]:
    """A line that one worker prints twice is still shown twice."""
    held: deque[_SharedLine] = deque()
    alike: dict[object, deque[_SharedLine]] = {}
    for entry in entries:
        while held and abs(entry.time - held[0].first.time) > _WINDOW:
            alike[(oldest := held.popleft()).key].popleft()
            if not alike[oldest.key]:
                del alike[oldest.key]
            yield oldest.entry()
        worker, text = _worker_and_text(entry)
        earlier = alike.setdefault(key := (entry.run, entry.topic, entry.generation, text), deque())
        # The entry joins the oldest equal line that came after this worker last printed the same.
        joinable = [*itertools.takewhile(lambda each: _lacks(each, worker), reversed(earlier))]  # noqa: B023
        if worker is not None and joinable:
            joinable[-1].ranks[worker] = entry.rank
        else:
            held.append(_SharedLine(entry, key))
            earlier.append(held[-1])
    yield from (line.entry() for line in held)


def _worker_and_text(entry: LogEntry) -> tuple[int | None, str]:
    warning = _WARNING.fullmatch(entry.text) if entry.topic == "warning" else None
    return (int(warning[1]), warning[2]) if warning else (entry.worker, entry.text)


def _lacks(line: _SharedLine, worker: int | None) -> bool:
    return worker not in line.ranks and worker != _worker_and_text(line.first)[0]


def _ranges(numbers: list[int]) -> str:
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
