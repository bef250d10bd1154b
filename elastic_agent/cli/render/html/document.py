"""Fills in page.html. Every value is escaped and cleared of control characters, so a job's own text stays text."""

from __future__ import annotations

import jinja2

from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.display import as_text
from elastic_agent.cli.render.html import charts
from elastic_agent.cli.render.html.past import Past
from elastic_agent.cli.render.html.time_axis import TimeAxis

OPENING = "<!DOCTYPE html><!-- elastic-train report -->"


def render(past: Past) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        finalize=lambda value: as_text(value) if type(value) is str else value,  # A macro's output is a subclass.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    words = phrases.count, phrases.dollars, phrases.duration, phrases.moment, phrases.number, phrases.percent
    templates.filters |= {function.__name__: function for function in (*words, phrases.shortened, charts.extremes)}
    templates.filters |= {"grouped": "{:,}".format, "share": "{:.2%}".format}
    axis = TimeAxis(past)
    page = templates.get_template("page.html")
    return OPENING + page.render(past=past, axis=axis, charts=charts.Charts(past, axis), SIDE=charts.SIDE)
