"""Puts the job's progress, and the reason for any wait, into its log."""

from __future__ import annotations

import time

from elastic_agent.control.state import State
from elastic_agent.protocol import messages as m
from elastic_agent.telemetry import status
from elastic_agent.telemetry.job_log import JobLog


class ProgressLog:
    def __init__(self, state: State, job_log: JobLog) -> None:
        self._state, self._job_log = state, job_log
        self._shown_step, self._shown_replay, self._shown_preparing = state.step, "", ""
        self._began, self._shown_at = time.monotonic(), 0.0
        self._shown_reason: str | None = None

    def look(self) -> None:
        now = time.monotonic()
        shown = status.status(self._state, now)
        reason = shown.reason if shown.state in ("starting", "waiting") else self._state.grant.news
        if reason and reason not in (self._shown_reason, status.replay(self._state), status.preparing(self._state)):
            self._job_log.add("info", reason)
        self._shown_reason = reason
        if now - self._shown_at >= min(30, max(1, (now - self._began) / 10)):  # Often at first, rarely overnight.
            self._shown_at = now
            self.show_progress()

    def show_progress(self) -> None:
        state = self._state
        if (replay := status.replay(state)) and replay != self._shown_replay:
            self._shown_replay = replay
            self._job_log.add("progress", replay)
        if (preparing := status.preparing(state)) and preparing != self._shown_preparing:
            self._shown_preparing = preparing
            self._job_log.add("progress", preparing)
        if state.step != self._shown_step and (state.reference or state.step):
            self._shown_step = state.step
            progress = m.Progress(step=state.step, metrics=state.metrics)
            self._job_log.add("progress", progress.describe(state.total_steps))
