"""Says how many samples each step takes, where `global_batch` is a function of the step's index."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from elastic_agent.data import generators
from elastic_agent.protocol.errors import UsageError, whole_number

# In a longer job, only this many steps are asked in the search for the largest batch.
_MOST_ASKED = 100_000


class BatchSizes:
    """Remembers each step's size from when it was prefetched, to refuse a function that then gives another."""

    def __init__(self, function: Callable[[int], int]) -> None:
        self._function = function
        self._given: dict[int, int] = {}

    def ask(self, step: int) -> int:
        return whole_number(f"global_batch({step})", self._function(step))

    def __call__(self, step: int) -> int:
        if (size := self.ask(step)) != self._given.setdefault(step, size):
            raise UsageError(
                f"global_batch({step}) gave {self._given[step]} and then {size}. It is called ahead of the step and by "
                "each new worker, so it must depend only on the step's index."
            )
        return size

    def largest(self, first: int, total: int | None) -> int:
        """The largest batch from step `first` on. With no `total`, the function may fail beyond the job's last step."""
        sizes = [self.ask(first)] if total != first else [1]
        steps = range(first, first + _MOST_ASKED if total is None else total)
        with generators.isolated(), contextlib.suppress(*([Exception] if total is None else [])):
            for step in steps[:: -1 - len(steps) // _MOST_ASKED][::-1]:
                sizes.append(self.ask(step))
        return max(sizes)

    def forget_before(self, step: int) -> None:
        self._given = {each: size for each, size in self._given.items() if each >= step}
