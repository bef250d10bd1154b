"""Puts a job's figures into words. What is not known is left out, so a phrase may be empty."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elastic_agent.protocol.status import JobStatus, WorkerStatus


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def number(value: float | None) -> str:
    return f"{value:.5g}" if value is not None and math.isfinite(value) else "not finite"


def span(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "an unknown time"
    if (whole := max(0, round(seconds))) < 180:
        return f"{whole} s"
    hours, minutes = divmod(round(whole / 60), 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def duration(seconds: float) -> str:
    """Like `span`, with fractions of a second, since a stall is often that short."""
    if 0 < seconds < 0.01:
        return "<0.01 s"
    return f"{seconds:.2g} s" if seconds < 10 else span(seconds)


def moment(when: float, form: str = "%b %-d, %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(when))


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def time_left(status: JobStatus) -> str:
    return "" if status.seconds_left is None or status.ended else f"{span(status.seconds_left)} left"


def last_step(status: JobStatus) -> str:
    return "" if status.seconds_since_step is None or status.ended else f"{span(status.seconds_since_step)} ago"


def speed(status: JobStatus) -> str:
    parts = []
    if (rate := status.samples_per_second) is not None:
        parts.append(f"{rate:{',.0f' if rate >= 100 else '.3g'}} samples/s")
    if status.goodput is not None:
        parts.append(f"goodput {status.goodput:.1%}")
    return ", ".join(parts)


def spend(status: JobStatus) -> str:
    if status.spend is None and status.budget is None and status.spending is None:
        return ""
    text = dollars(status.spend)
    if status.spend is None and status.spending and status.spending.known:
        text += f", at least {dollars(status.spending.known)}"
    if status.budget is not None:
        text += f", budget {dollars(status.budget)}"
    return text if status.on_demand_spend is None else f"{text} ({dollars(status.on_demand_spend)} on demand)"


def checkpoint(status: JobStatus) -> str:
    unnumbered = "none yet" if status.checkpoint_age is None else "the script's own"
    text = unnumbered if status.checkpoint_step is None else f"step {status.checkpoint_step}"
    return text if status.checkpoint_age is None or status.ended else f"{text}, {span(status.checkpoint_age)} old"


def machine(worker: WorkerStatus) -> str:
    market = None if worker.spot is None else "spot" if worker.spot else "on demand"
    return " ".join(filter(None, [worker.instance_type, market]))


def notices(worker: WorkerStatus) -> list[str]:
    found = []
    if worker.seconds_left is not None:
        found.append(f"preempted in {span(worker.seconds_left)}")
    elif worker.at_risk:
        found.append("at risk of preemption")
    if worker.watcher_blind:
        found.append(f"blind to notices: {worker.watcher_blind}")
    return found
