"""Shows once what several workers say at about the same time."""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from elastic_agent.protocol.status import LogEntry

_WINDOW = 2.0
_REMARK = re.compile(r"Worker (\d+) \([^()]*\): (.*)", re.DOTALL)


@dataclass
class _Chorus:
    first: LogEntry
    key: object
    ranks: dict[int, int | None] = field(default_factory=dict)  # Of those that repeat it, by worker.

    def entry(self) -> LogEntry:
        if not (self.ranks and self.first.text.strip()):
            return self.first
        ranks = sorted(rank for rank in self.ranks.values() if rank is not None)
        count, plural = len(self.ranks), "s" * (len(self.ranks) > 1)
        who = f"rank{plural} {_ranges(ranks)}" if len(ranks) == count else f"{count} more worker{plural}"
        return self.first.model_copy(update={"text": f"{self.first.text}  [also {who}]"})


def merged(entries: Iterable[LogEntry]) -> Iterator[LogEntry]:
    """A line that one worker prints twice is still shown twice."""
    held: deque[_Chorus] = deque()
    alike: dict[object, deque[_Chorus]] = {}
    for entry in entries:
        while held and abs(entry.time - held[0].first.time) > _WINDOW:
            alike[(oldest := held.popleft()).key].popleft()
            if not alike[oldest.key]:
                del alike[oldest.key]
            yield oldest.entry()
        worker, text = _speech(entry)
        earlier = alike.setdefault(key := (entry.run, entry.topic, entry.generation, text), deque())
        # From the newest, back to the last that this worker took part in.
        unsung = [*itertools.takewhile(lambda each: _lacks(each, worker), reversed(earlier))]  # noqa: B023
        if worker is not None and unsung:
            unsung[-1].ranks[worker] = entry.rank
        else:
            held.append(_Chorus(entry, key))
            earlier.append(held[-1])
    yield from (chorus.entry() for chorus in held)


def _speech(entry: LogEntry) -> tuple[int | None, str]:
    remark = _REMARK.fullmatch(entry.text) if entry.topic == "warning" else None
    return (int(remark[1]), remark[2]) if remark else (entry.worker, entry.text)


def _lacks(chorus: _Chorus, worker: int | None) -> bool:
    return worker not in chorus.ranks and worker != _speech(chorus.first)[0]


def _ranges(numbers: list[int]) -> str:
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
