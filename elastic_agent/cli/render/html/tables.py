"""Where the time went, the events, and the metrics that get no chart."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.html import words
from elastic_agent.cli.render.html.charts import extremes
from elastic_agent.cli.render.html.markup import tag
from elastic_agent.cli.render.html.past import Past
from elastic_agent.protocol.status import LogEntry, TimeSpent

_SHOWN_EVENTS, _MOST_EVENTS, _LONGEST_EVENT = 12, 400, 500
# When events are too many, these go first.
_ROUTINE = {"checkpoint": 3, "info": 2, "resize": 2, "notice": 2, "loss": 1, "resume": 1}


def time_spent(spent: TimeSpent) -> Element | None:
    uses = (
        ("Training", "steps taken for the first time", spent.training),
        ("Stalls", "regrouping and restarting", spent.stalled),
        ("Redone steps", "after a return to a checkpoint", spent.redone),
        ("Waiting", "too few nodes", spent.waiting),
        ("Start-up", "new workers setting up", spent.starting),
    )
    if not (total := sum(seconds for _, _, seconds in uses)):
        return None
    rows = (
        tag(
            "tr",
            tag("th", use, tag("small", meaning), scope="row"),
            tag("td", tag("div.bar", tag("i", style=f"width:{seconds / total:.2%}") if seconds else None)),
            tag("td.figure", words.duration(seconds)),
            tag("td.figure", words.percent(seconds / total)),
        )
        for use, meaning, seconds in uses
    )
    return tag("section", tag("h2", "Where the time went"), tag("table.time", *rows))


def last_values(past: Past, names: list[str]) -> Element:
    rows = (
        tag(
            "tr",
            tag("th", name, scope="row"),
            tag("td.figure", phrases.number(past.last_value(name))),
            tag("td.note", extremes(past.metrics[name])) if name in past.metrics else None,
        )
        for name in names
    )
    return tag("table.values", *rows)


def events(past: Past) -> Element | None:
    if not (newest_first := past.timeline.events[::-1]):
        return None
    recent = [entry for entry in newest_first if entry.topic != "checkpoint"][:_SHOWN_EVENTS]
    by_weight = sorted(newest_first, key=lambda entry: _ROUTINE.get(entry.topic, 0))
    kept = sorted(by_weight[:_MOST_EVENTS], key=lambda entry: (entry.run, entry.number), reverse=True)
    more = None
    if len(kept) == len(newest_first) > len(recent):
        more = tag("details", tag("summary", f"All {phrases.count(len(kept), 'event')}"), _listed(kept))
    elif len(kept) < len(newest_first):
        note = tag("p.note", tag("code", f"elastic-train events {past.status.name}"), " has them all.")
        title = f"The {len(kept)} most serious of {len(newest_first):,} events"
        more = tag("details", tag("summary", title), note, _listed(kept))
    return tag("section", tag("h2", "Latest events"), _listed(recent), more)


def _listed(entries: list[LogEntry]) -> Element:
    def item(entry: LogEntry) -> Element:
        topic = "lost" if entry.topic == "loss" else entry.topic  # On this page, loss is a metric.
        text = tag("span", words.shortened(entry.text, _LONGEST_EVENT))
        return tag(f"li.{topic}", tag("time", words.moment(entry.time)), tag("b", topic), text)

    return tag("ol.events", *map(item, entries))
