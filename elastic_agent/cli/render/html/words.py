"""Figures as the page writes them. Times are in this machine's zone."""

from __future__ import annotations

import time

from elastic_agent.cli.render import phrases


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"


def duration(seconds: float) -> str:
    """A stall is often shorter than a second."""
    if 0 < seconds < 0.01:
        return "<0.01 s"
    return f"{seconds:.2g} s" if seconds < 10 else phrases.span(seconds)


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def moment(when: float, form: str = "%b %-d, %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(when))


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
