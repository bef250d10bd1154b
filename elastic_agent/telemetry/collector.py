"""The driver loop's one way into telemetry: it collects the run's history and figures, and never raises."""

from __future__ import annotations

import functools
import time
import traceback
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from elastic_agent.control.events import SpendSeen
from elastic_agent.control.state import State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.history import LONGEST_NAME, MOST_METRICS
from elastic_agent.protocol.spec import Run
from elastic_agent.protocol.status import JobStatus
from elastic_agent.telemetry import status
from elastic_agent.telemetry.job_log import JobLog
from elastic_agent.telemetry.progress_log import ProgressLog

P = ParamSpec("P")
T = TypeVar("T")


def _harmless(
    method: Callable[Concatenate[MetricsCollector, P], T],
) -> Callable[Concatenate[MetricsCollector, P], T | None]:
    """A bug in telemetry must not stop training, so the method logs each error once and returns None."""

    @functools.wraps(method)
    def guarded(self: MetricsCollector, /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            if (place := traceback.format_tb(error.__traceback__)[-1]) not in self._broken:
                self._broken.add(place)
                trace = "".join(traceback.format_exception(error)).rstrip()
                self._job_log.add("warning", f"The job's figures may be incomplete. Training goes on.\n{trace}")
            return None

    return guarded


class MetricsCollector:
    def __init__(self, run: Run, state: State, job_log: JobLog) -> None:
        self._run, self._state, self._job_log, self._kept = run, state, job_log, job_log.kept
        self._kept.meter.before = run.spent_before
        self._kept.metric_history.resumed = run.steps_before > 0
        self._kept.goodput.furthest = max(self._kept.goodput.furthest, run.steps_before)
        self._progress_log = ProgressLog(state, job_log)
        self._broken: set[str] = set()  # The places in the code whose errors have been logged.

    @_harmless
    def hear(self, sender: int, message: m.Message) -> None:
        state, history = self._state, self._kept.metric_history
        if isinstance(message, m.Entered) and (rewind := history.note_entry(state, message, time.time())):
            self._job_log.add_points(rewind)
            self.tick()
        elif isinstance(message, m.Logged) and (agent := state.agents.get(sender)):
            warned = history.overflowed
            self._job_log.add_points(history.note_logged(state, agent, message, time.time()))
            if history.overflowed and not warned:
                limits = f"{MOST_METRICS:,} metrics, with names of up to {LONGEST_NAME} characters"
                self._job_log.add("warning", f"A run keeps {limits}. The script logs others, which are left out.")

    @_harmless
    def tick(self) -> None:
        self._kept.goodput.observe(self._state, time.monotonic())
        self._job_log.add_moments(self._kept.node_spans.resized(self._state, time.time()))

    @_harmless
    def survey(self) -> None:
        self._job_log.add_moments(self._kept.node_spans.changed(self._state, time.time()))

    @_harmless
    def log_progress(self, last: bool = False) -> None:
        (self._progress_log.show_progress if last else self._progress_log.look)()

    def read_meter(self) -> SpendSeen:
        return self._spend() or SpendSeen(None, problem="the cost meter has failed")

    def status(self) -> JobStatus:
        state = self._state
        condition, reason = state.outcome or ("running", None)
        shown = self._status() or JobStatus(name=state.spec.name, state=condition, reason=reason, step=state.step)
        known = {"storage": self._run.storage, "updated": time.time()}
        return shown.model_copy(update=known | (self.figures() or {}))

    @_harmless
    def figures(self) -> dict[str, object]:
        """The fields of the job's status that the driver's state does not hold."""
        state, goodput, spending = self._state, self._kept.goodput, self._kept.meter.spending
        pace = goodput.step_time if status.is_formed(state) else None
        plan, total = state.reference and state.reference.plan, state.total_steps
        # An epoch's last step may be short.
        batch = plan and (plan.samples / plan.steps_per_epoch if plan.samples else plan.global_batch)
        return {
            **(spending.figures() if spending else {}),
            "run_id": self._run.lasting_id,
            "time_spent": goodput.spent,
            "goodput": goodput.spent.goodput,
            "samples_per_second": batch / pace if batch and pace else None,
            "seconds_left": max(0, total - state.step) * pace if total and pace else None,
        }

    @_harmless
    def _spend(self) -> SpendSeen:
        return self._kept.meter.read(self._state, time.time())

    @_harmless
    def _status(self) -> JobStatus:
        return status.status(self._state, time.monotonic())
