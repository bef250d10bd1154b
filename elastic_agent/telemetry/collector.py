"""Watches the driver's state and messages, and enters the run's history in its job_log."""

from __future__ import annotations

import time

from elastic_agent.control.events import SpendSeen
from elastic_agent.control.state import State
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.history import LONGEST_NAME, MOST_METRICS
from elastic_agent.protocol.spec import Run
from elastic_agent.telemetry import status
from elastic_agent.telemetry.job_log import JobLog


class MetricsCollector:
    def __init__(self, run: Run, state: State, job_log: JobLog) -> None:
        self._run, self._state, self._job_log = run, state, job_log
        self._metric_history, self._goodput = job_log.marks.lineage, job_log.marks.goodput
        self._node_spans, self._meter = job_log.marks.holdings, job_log.marks.meter
        self._meter.before = run.spent_before
        self._metric_history.resumed = run.steps_before > 0
        self._goodput.furthest = max(self._goodput.furthest, run.steps_before)

    def hear(self, sender: int, message: m.Message) -> None:
        state, lineage = self._state, self._metric_history
        if isinstance(message, m.Entered) and (rewind := lineage.note_entry(state, message, time.time())):
            self._job_log.add_points(rewind)
            self.tick()
        elif isinstance(message, m.Logged) and (agent := state.agents.get(sender)):
            warned = lineage.overflowed
            self._job_log.add_points(lineage.note_logged(state, agent, message, time.time()))
            if lineage.overflowed and not warned:
                limits = f"{MOST_METRICS:,} metrics, with names of up to {LONGEST_NAME} characters"
                self._job_log.add("warning", f"A run keeps {limits}. The script logs others, which are left out.")

    def tick(self) -> None:
        self._goodput.observe(self._state, time.monotonic())
        self._job_log.add_moments(self._node_spans.resized(self._state, time.time()))

    def survey(self) -> None:
        self._job_log.add_moments(self._node_spans.changed(self._state, time.time()))

    def read_meter(self) -> SpendSeen:
        return self._meter.read(self._state, time.time())

    def figures(self) -> dict[str, object]:
        """Fields of the job's status."""
        state, spent = self._state, self._goodput.spent
        pace = self._goodput.step_time if status.is_formed(state) else None
        plan, total = state.reference and state.reference.plan, state.total_steps
        # An epoch's last step may be short.
        batch = plan and (plan.samples / plan.steps_per_epoch if plan.samples else plan.global_batch)
        spending = self._meter.spending
        return {
            **(spending.figures() if spending else {}),
            "run_id": self._run.lasting_id,
            "time_spent": spent,
            "goodput": spent.goodput,
            "samples_per_second": batch / pace if batch and pace else None,
            "seconds_left": max(0, total - state.step) * pace if total and pace else None,
        }
