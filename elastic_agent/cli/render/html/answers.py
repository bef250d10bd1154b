"""The first screen: is it training, what happened, and what did it cost."""

from __future__ import annotations

from xml.etree.ElementTree import Element

import numpy as np

from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.html import words
from elastic_agent.cli.render.html.markup import tag
from elastic_agent.cli.render.html.past import Past
from elastic_agent.protocol.status import JobState, JobStatus

_VERDICTS: dict[JobState, tuple[str, str, str]] = {
    "starting": ("held", "○", "Not yet: starting"),
    "running": ("well", "▶\N{VARIATION SELECTOR-15}", "Yes, training"),
    "waiting": ("held", "○", "No: waiting"),
    "stopping": ("held", "■", "No: stopping"),
    "succeeded": ("well", "✓", "It has finished"),
    "failed": ("ill", "✕", "No: it failed"),
    "cancelled": ("held", "■", "No: cancelled"),
}
_LONGEST_LINE = 240


def answers(past: Past) -> Element:
    return tag("div.answers", _state(past), _story(past), _cost(past.status))


def gist(reason: str) -> str:
    """Of a traceback, that is who failed and the exception."""
    lines = reason.strip().splitlines()
    return "\n".join(words.shortened(line, _LONGEST_LINE) for line in lines[:1] + lines[1:][-1:])


def _state(past: Past) -> Element:
    status = past.status
    mood, shape, verdict = _VERDICTS[status.state]
    progress, bar = f"Step {status.step:,}" if status.step else "No step" if status.ended else "No step yet", None
    if status.total_steps:
        progress = f"Step {status.step:,} of {status.total_steps:,}"
        bar = tag("div.bar", tag("i", style=f"width:{min(1, status.step / status.total_steps):.1%}"))
    if not status.step and (before := max(run.step for run in past.timeline.runs.values())):
        progress = f"An earlier run reached step {before:,}"
    facts = [progress]
    if not status.ended:
        facts += phrases.count(status.world_size, "worker"), phrases.time_left(status)
    if status.state != "succeeded" and status.checkpoint_step is not None:
        facts.append(f"Checkpoint at {status.checkpoint_step:,}")
    return _answer(
        "Is it training?",
        tag(f"p.verdict.{mood}", tag("span.shape", shape), verdict),
        bar,
        _facts(*facts),
        _leading_metric(past),
        tag("p.reason", gist(status.reason)) if status.reason else None,
    )


def _leading_metric(past: Past) -> Element | None:
    if not (names := past.names):
        return None
    name, series = words.shortened(names[0], 40), past.metrics.get(names[0])
    if series and not (finite := np.isfinite(series.values))[-1]:
        since = series.steps[np.flatnonzero(finite)[-1] + 1 if finite.any() else 0]
        return tag("p.alarm", "! ", tag("bdi", name), f" has not been finite since step {since:,}")
    logged = f", logged {words.duration(past.now - series.times[-1])} ago" if series and not past.status.ended else ""
    return tag("p", tag("bdi", name), f" {phrases.number(past.last_value(names[0]))}{logged}")


def _story(past: Past) -> Element:
    timeline = past.timeline
    endings, spent = [span.ending for span in timeline.preemptions], timeline.time_spent
    if not past.has_history:
        headline = "Not recorded"
    else:
        headline = phrases.count(len(endings), "preemption") if endings else "No preemptions"
    kinds = {"with notice": endings.count("preempted"), "without notice": endings.count("lost")}
    lost = {"stalled": spent.stalled, "redoing steps": spent.redone, "waiting for nodes": spent.waiting}
    failures = max(len(past.failures), sum(status.failures for status in timeline.runs.values()))
    total = sum(spent.model_dump().values())
    return _answer(
        "What happened?",
        tag("p.verdict", headline),
        _facts(
            ", ".join(f"{number:,} {kind}" for kind, number in kinds.items() if number),
            phrases.count(failures, "script failure") * bool(failures),
            phrases.count(len(timeline.runs), "run") * (len(timeline.runs) > 1),
        ),
        _facts(", ".join(f"{words.duration(seconds)} {how}" for how, seconds in lost.items() if seconds >= 0.01)),
        tag("p", f"Trained for {words.percent(spent.training / total)} of {words.duration(total)}") if total else None,
    )


def _cost(status: JobStatus) -> Element:
    spend, on_demand = status.spend, status.on_demand_spend
    if spend is None or on_demand is None:
        saving = "Saving: unknown"
    elif spend > on_demand:
        saving = f"{words.dollars(spend - on_demand)} more than on demand"
    else:
        saving = f"Saved {words.dollars(on_demand - spend)}" + (f" ({1 - spend / on_demand:.0%})" if on_demand else "")
    budget = "" if status.budget is None else f"Budget: {words.dollars(status.budget)}"
    known = status.spending.known if spend is None and status.spending else 0
    so_far = None if status.ended or spend is None else tag("small", " so far")
    return _answer(
        "What did it cost?",
        tag("p.verdict", words.dollars(spend), so_far),
        tag("p", f"At least {words.dollars(known)}: some of its time has no price") if known else None,
        tag("p", saving),
        _facts(f"On demand: {words.dollars(on_demand)}", budget),
    )


def _answer(question: str, *parts: Element | None) -> Element:
    return tag("section", tag("h2", question), *parts)


def _facts(*facts: str) -> Element | None:
    return tag("p.facts", *(tag("span", fact, " ") for fact in facts if fact)) if any(facts) else None
