"""Turns a stream's rows into a micro-batch, or finds the rows that make this fail."""

from __future__ import annotations

import copy
import os
import traceback
from typing import Any

from elastic_agent.data.feed import Collate, Unusable
from elastic_agent.data.streams.source import Source, Stream
from elastic_agent.oom import exhausted

_MALFORMED = "Mend the file and start over, or resume with a row in its place: elastic_agent.stream(substitute=)."


class BatchBuilder:
    def __init__(self, source: Source, stream: Stream) -> None:
        self._source, self._stream = source, stream

    def micro_batch(self, rows: list[Any], collate: Collate) -> Any:
        if isinstance(samples := self._samples(rows), Unusable):
            return samples
        try:
            return collate(samples)
        except Exception as error:
            if _may_be_the_rows(error) and (misfit := self._misfit(rows, collate)):
                return misfit
            raise

    def _samples(self, rows: list[Any]) -> list[Any] | Unusable:
        samples, sample = [], self._stream.sample
        for row in rows:
            try:
                value = self._source.parse(row)
            except (ValueError, RecursionError) as error:
                if (value := copy.deepcopy(self._stream.substitute)) is None:
                    return Unusable([row], f"{error}. {_MALFORMED}")
            try:
                samples.append(sample(value) if sample else value)
            except Exception as error:
                if not _may_be_the_rows(error):
                    raise
                return Unusable([row], f"the sample function {_raised(error)}. Have it handle such rows, and resume.")
        return samples

    def _misfit(self, rows: list[Any], collate: Collate) -> Unusable | None:
        """Finds a row that fails to collate alone, or two that fail together. If all fail alone, blames no row."""
        alone = [misfit for row in rows if (misfit := self._try([row], collate))]
        if alone:
            return alone[0] if len(alone) < max(2, len(rows)) else None
        return next(filter(None, (self._try([rows[0], row], collate) for row in rows[1:])), None)

    def _try(self, rows: list[Any], collate: Collate) -> Unusable | None:
        if isinstance(samples := self._samples(rows), Unusable):  # Parse again, since `collate` may mutate samples.
            return samples
        try:
            collate(samples)
        except Exception as error:
            cause = f"collating {'them' if rows[1:] else 'it'} {_raised(error)}"
            return Unusable(rows, f"{cause}. Handle such rows in the sample function or in collate_fn, and resume.")
        return None


def _may_be_the_rows(error: Exception) -> bool:
    """I/O and out-of-memory errors are not blamed on the rows, since a restart may cure them."""
    return not (isinstance(error, OSError) or exhausted(error))


def _raised(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {error} (at {os.path.basename(frame.filename)}:{frame.lineno})"
