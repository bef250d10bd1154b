"""Prints logs and statuses as plain lines, since a script's output must never be read as markup or terminal codes."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from elastic_agent.cli.render import phrases

if TYPE_CHECKING:
    from elastic_agent.protocol.status import JobStatus, LogEntry

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class OutputLost(OSError):
    """The pipe or terminal has closed, or the disk is full. What is printed after this goes nowhere."""


def say(text: str) -> None:
    _print(text, sys.stdout)


def complain(text: str) -> None:
    _print(text, sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    try:
        print(as_text(text), file=stream, flush=True)
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise OutputLost(error.errno, error.strerror) from None


def as_text(text: str) -> str:
    return _CONTROLS.sub("\ufffd", _COLOURS.sub("", text))


class LogPrinter:
    """Prints each entry once, however often it is offered, and remembers what the job survived."""

    def __init__(self, since: float = 0) -> None:
        self._since, self._last = since, (0, 0)
        self._setbacks: list[LogEntry] = []

    def show(self, entries: Iterable[LogEntry]) -> None:
        for entry in entries:
            if (entry.run, entry.number) > self._last:
                self._last = entry.run, entry.number
                self._show_new(entry)

    def _show_new(self, entry: LogEntry) -> None:
        if entry.topic in ("loss", "failure", "resume"):
            self._setbacks.append(entry)
        if entry.time >= self._since:
            say(_line(entry))

    def show_result(self, status: JobStatus) -> None:
        if status.state == "succeeded":
            say(f"Job {status.name} succeeded" + (f" after {status.step} steps." if status.step else "."))
            if any(entry.topic != "resume" for entry in self._setbacks):
                say("\n  ".join(["It survived:", *map(_line, self._setbacks)]))
        elif status.state == "cancelled":
            say(describe_cancelled(status))
        else:
            complain(f"Job {status.name} failed. {status.reason}")
        if status.spend is not None:
            say(f"It cost {phrases.spend(status)}.")
        elif status.spending and status.spending.known:
            say(f"Its cost is {phrases.spend(status)}.")


def describe_cancelled(status: JobStatus) -> str:
    if status.checkpoint_step is None and status.checkpoint_age is not None:
        saved = f"Submit it with --name {status.name} to resume from its last save."
    elif status.checkpoint_step is None:
        saved = "This run saved no checkpoint."
    else:
        saved = f"Submit it with --name {status.name} to resume from step {status.checkpoint_step}."
    return " ".join(filter(None, [f"Job {status.name} was cancelled.", status.reason, saved]))


def describe(status: JobStatus) -> str:
    from elastic_agent.protocol.messages import Progress  # Slow to import.

    # A restarted script need not say how many steps it has taken.
    progress = Progress(step=status.step, metrics=status.metrics).describe(status.total_steps)
    facts = {
        "progress": progress if status.step or status.seconds_since_step is None else "",
        "last step": phrases.last_step(status),
        "speed": ", ".join(filter(None, [phrases.speed(status), phrases.time_left(status)])),
        "world size": f"{status.world_size} (generation {status.generation})",
        "checkpoint": phrases.checkpoint(status),
        "spend": phrases.spend(status),
        "storage": status.storage or "not known yet",
    }
    for worker in status.workers:
        rank = "" if worker.rank is None else f"rank {worker.rank}"
        parts = rank, f"node {worker.address} ({worker.node[:8]})", phrases.machine(worker), *phrases.notices(worker)
        facts[f"worker {worker.id}"] = f"{worker.state}: {', '.join(filter(None, parts))}"
    lines = [f"  {label:<11} {' '.join(fact.splitlines())}" for label, fact in facts.items() if fact]
    return "\n".join(filter(None, [f"Job {status.name}: {status.state}", *lines, status.reason]))


def _line(entry: LogEntry) -> str:
    clock = phrases.moment(entry.time, "%H:%M:%S")
    if entry.topic != "output" or entry.worker is None:
        return f"{clock} {entry.text}"
    source = f"worker {entry.worker}" if entry.rank is None else f"rank {entry.rank}, generation {entry.generation}"
    return f"{clock} [{source}] {entry.text}"
