"""Tells the --notify webhook when a job has waited long for nodes, and when it has ended.

The journal records a post before it is sent, so a restarted driver never repeats one. The URL is not in the journal.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from elastic_agent.control.state import State
from elastic_agent.driver import webhook
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.status import JobStatus
from elastic_agent.telemetry import status
from elastic_agent.telemetry.job_log import JobLog

LONG_WAIT = 600.0
_LOOK_EVERY = 0.5
_STORE_WITHIN = 5.0


@dataclass
class Posts:
    """What the journal keeps for the notifier."""

    waited: float = 0.0  # Seconds with too few nodes since the job last trained.
    told_of_wait: bool = False
    told_of_end: bool = False


class Notifier:
    def __init__(
        self, url: str, posts: Posts, state: State, job_log: JobLog, write_journal: Callable[[], None]
    ) -> None:
        self._url, self._posts, self._state = url, posts, state
        self._job_log, self._write_journal = job_log, write_journal
        self.finished = posts.told_of_end

    async def watch(self, current: Callable[[], JobStatus]) -> None:
        """Posts once for each long wait. Runs until it is cancelled."""
        posts = self._posts
        while True:
            began = time.monotonic()
            await asyncio.sleep(_LOOK_EVERY)
            if status.is_formed(self._state):
                posts.waited, posts.told_of_wait = 0.0, False
            elif status.lacks_nodes(self._state):
                posts.waited += time.monotonic() - began
                if posts.waited >= LONG_WAIT and not posts.told_of_wait:
                    posts.told_of_wait = True
                    await self._post(current(), f"has waited {LONG_WAIT / 60:g} minutes for nodes")

    async def tell_of_end(self, result: JobStatus) -> None:
        if not self._posts.told_of_end:
            self._posts.told_of_end = True
            cancelled = "was stopped for its budget" if self._state.cancelled_for else "was cancelled"
            await self._post(result, cancelled if result.state == "cancelled" else result.state)
            self._write_journal()  # This publishes any warning before the job shows as ended.
            # The rest of the log was stored with the result. A warning is not worth holding up the job's end for long.
            with contextlib.suppress(ElasticError, TimeoutError):
                await asyncio.wait_for(self._job_log.store_log(), _STORE_WITHIN)
        self.finished = True

    async def _post(self, job: JobStatus, news: str) -> None:
        self._write_journal()
        step = f" at step {job.step:,}" if job.step else ""
        spend = f" It has cost ${job.spend:,.2f}." if job.spend else ""
        try:
            await webhook.post(self._url, f"Job {job.name} {news}{step}.{spend}\n{job.reason or ''}".strip())
        except webhook.NotPosted as error:
            self._job_log.add("warning", f"A post to the --notify URL failed: {error}. Check the URL for the next run.")
