"""Puts the page together."""

from __future__ import annotations

from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.html import tables, words
from elastic_agent.cli.render.html.answers import answers, gist
from elastic_agent.cli.render.html.charts import Charts
from elastic_agent.cli.render.html.markup import tag
from elastic_agent.cli.render.html.past import Past
from elastic_agent.cli.render.html.time_axis import TimeAxis

OPENING = "<!DOCTYPE html><!-- elastic-train report -->"
_MOST_CHARTS, _LONGEST_TRACEBACK = 25, 20_000


def render(past: Past) -> str:
    status, axis = past.status, TimeAxis(past)
    charts, reason = Charts(past, axis), status.reason or ""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{status.name}: {status.state}"),
        tag("style", files(__package__).joinpath("style.css").read_text("utf-8")),
    )
    period = f"Started {words.moment(axis.start, '%b %-d, %H:%M')}"
    if status.ended:
        period += f", ended {words.moment(axis.end, '%b %-d, %H:%M')}"
    written = f"As of {words.moment(past.now, '%b %-d %Y, %H:%M %Z')}"
    traceback = tag("section", tag("h2", "The reason in full"), tag("pre", words.shortened(reason, _LONGEST_TRACEBACK)))
    body = tag(
        "main",
        tag("header", tag("h1", status.name), tag("p.note", f"{period}. {written}.")),
        answers(past),
        *(tag("p.caveat", text) for text in _caveats(past)),
        traceback if gist(reason) != reason.strip() else None,
        _over_time(past, charts),
        tables.time_spent(past.timeline.time_spent),
        _other_metrics(past, charts),
        tables.events(past),
        tag("footer.note", "For a newer page, run ", tag("code", f"elastic-train report {status.name}"), " again."),
    )
    return OPENING + tostring(tag("html", head, tag("body", body), lang="en"), "unicode", method="html")


def _caveats(past: Past) -> list[str]:
    found = list(past.damage[:3])
    if len(past.damage) > 3:
        found.append(f"So are {len(past.damage) - 3:,} more.")
    if not past.has_history:
        found.append("The release that ran this job kept no history, so there are only its last values and events.")
    elif runs := past.unrecorded_runs:
        found.append(f"Charts, times and preemptions leave out {phrases.count(len(runs), 'run')} that kept no history.")
    return found


def _over_time(past: Past, charts: Charts) -> Element | None:
    figures = [charts.metric(past.names[0], wide=True)] if past.metrics else []
    if past.timeline.world_sizes:
        figures.append(charts.world_size())
    if past.has_history:
        figures += charts.marks()
    none = None
    if past.has_history and not past.metrics:
        none = tag("p.note", "No metrics are stored. A script logs them with ", tag("code", "job.log"), ".")
    if figures:
        figures += charts.time_labels(), charts.key()
    return tag("section", tag("h2", "Over time"), none, *figures) if past.has_history else None


def _other_metrics(past: Past, charts: Charts) -> Element | None:
    if not past.metrics:
        return tag("section", tag("h2", "Last values"), tables.last_values(past, past.names)) if past.names else None
    drawn, listed = past.names[1:_MOST_CHARTS], past.names[_MOST_CHARTS:]
    more = tag("details", tag("summary", phrases.count(len(listed), "more metric")), tables.last_values(past, listed))
    grid = tag("div.metrics", *map(charts.metric, drawn))
    return tag("section", tag("h2", "Other metrics"), grid, more if listed else None) if drawn else None
