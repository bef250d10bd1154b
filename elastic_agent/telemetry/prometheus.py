"""Exports a job's figures with Ray's Prometheus metrics, where each name starts with `ray_elastic_train_`."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable

from ray.util.metrics import Gauge

from elastic_agent.protocol.status import JobStatus

_PERIOD = 2.0
_FIELDS = {
    "step": ("step", "Finished steps."),
    "world_size": ("world_size", "Workers that train."),
    "goodput": ("goodput", "The share of the time with workers that went into kept steps."),
    "samples_per_second": ("samples_per_second", "The recent pace."),
    "checkpoint_age": ("checkpoint_age_seconds", "Since the newest checkpoint."),
}


async def keep_exporting(status: Callable[[], JobStatus]) -> None:
    # Not `job`, which Prometheus takes for the scrape's own label.
    gauges = {field: Gauge(f"elastic_train_{name}", text, ("job_name",)) for field, (name, text) in _FIELDS.items()}
    logged = Gauge("elastic_train_metric", "The newest value given to job.log.", ("job_name", "metric"))
    while True:
        tags = {"job_name": (now := status()).name}
        for field, gauge in gauges.items():
            if (figure := getattr(now, field)) is not None:
                gauge.set(figure, tags)
        for name, value in now.metrics.items():
            label = name.encode("ascii", "backslashreplace").decode()  # Ray takes nothing else.
            logged.set(math.nan if value is None else value, tags | {"metric": label})
        await asyncio.sleep(_PERIOD)
