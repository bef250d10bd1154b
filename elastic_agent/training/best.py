"""Follows the metric that was given to `job.keep_best`, so that all ranks agree on the steps that improve it."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.manifest import Best
from elastic_agent.recovery import metrics
from elastic_agent.recovery.state import Tracked


class BestWatch:
    """A value counts once a commit point has carried it to all ranks, so one rank may log it alone."""

    def __init__(self) -> None:
        self.metric: str | None = None
        self._mode: Literal["min", "max"] = "min"
        self.pending = math.nan  # The best value that this rank has logged since the last `settle`.
        self._warned = False

    def follow(self, metric: str, mode: str) -> None:
        if not isinstance(metric, str) or not metric or str(mode).lower() not in ("min", "max"):
            raise UsageError(
                'job.keep_best() takes the name of a logged metric and mode="min" or "max", as in '
                f'job.keep_best("val_loss", mode="min"). It was given {metric!r} and {mode!r}.'
            )
        if self.metric:
            raise UsageError(f"job.keep_best() already follows {self.metric!r}, and a job has one best checkpoint.")
        self.metric, self._mode = metric, "min" if mode.lower() == "min" else "max"

    def note(self, values: Mapping[str, float | None]) -> None:
        """None stands for a value that is not finite, which is never the best."""
        if self.metric and (value := values.get(self.metric)) is not None:
            self.pending = self._best_of([self.pending, value])

    def settle(self, tracked: Tracked, values: Iterable[float]) -> None:
        """Takes each rank's `pending`. A new best makes a checkpoint of this step due."""
        value, self.pending = self._best_of(values), math.nan
        if self.metric and not math.isnan(value):
            old = self._so_far(tracked)
            if not old or self._best_of([old.value, value]) != old.value:
                tracked.best = Best(metric=self.metric, mode=self._mode, value=value, step=tracked.step)
                tracked.owes_checkpoint = True
                metrics.add(tracked.step, {self.metric: value})  # The rank that logged it may never report it.

    def warning(self, tracked: Tracked, logged: Collection[str], over: bool) -> str | None:
        """Says once that the metric is missing: at the end, or as soon as a name is logged that looks like it."""
        if not self.metric or self._warned or self._so_far(tracked):
            return None
        names = [name.lower() for name in logged]
        if not over and (self.metric in logged or not difflib.get_close_matches(self.metric.lower(), names, 1, 0.85)):
            return None
        self._warned = True
        return (
            f"job.keep_best() has no best checkpoint, since the script has logged no finite value of {self.metric!r}. "
            f"It has logged {', '.join(logged) or 'nothing'}. Give job.keep_best() a name that job.log() is given in a "
            "step, or in an every, every_epoch or at_end function. A value that is logged after a loop does not count."
        )

    def _so_far(self, tracked: Tracked) -> Best | None:
        """A script that now follows another metric begins anew."""
        return best if (best := tracked.best) and (best.metric, best.mode) == (self.metric, self._mode) else None

    def _best_of(self, values: Iterable[float]) -> float:
        numbers = [value for value in values if not math.isnan(value)]
        return (min if self._mode == "min" else max)(numbers, default=math.nan)
