"""What the commands print. Plain lines: a script's output must never be read as markup or terminal codes."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterable

from elastic_agent.protocol.messages import Progress
from elastic_agent.protocol.status import JobStatus, LogEntry

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(text: str) -> None:
    print(_as_text(text), flush=True)


def complain(text: str) -> None:
    print(_as_text(text), file=sys.stderr, flush=True)


def _as_text(text: str) -> str:
    return _CONTROLS.sub("\ufffd", _COLOURS.sub("", text))


class LogPrinter:
    """Prints each entry once, however often it is offered, and remembers what the job survived."""

    def __init__(self) -> None:
        self._last = (0, 0)
        self._setbacks: list[LogEntry] = []

    def show(self, entries: Iterable[LogEntry]) -> None:
        for entry in entries:
            if (entry.run, entry.number) > self._last:
                self._last = entry.run, entry.number
                if entry.topic in ("loss", "failure", "resume"):
                    self._setbacks.append(entry)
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


def describe_cancelled(status: JobStatus) -> str:
    if status.checkpoint_step is None and status.checkpoint_age is not None:
        saved = f"Submit it with --name {status.name} to resume from its last save."
    elif status.checkpoint_step is None:
        saved = "This run saved no checkpoint."
    else:
        saved = f"Submit it with --name {status.name} to resume from step {status.checkpoint_step}."
    return " ".join(filter(None, [f"Job {status.name} was cancelled.", status.reason, saved]))


def describe(status: JobStatus) -> str:
    unnumbered = "none yet" if status.checkpoint_age is None else "the script's own"
    checkpoint = unnumbered if status.checkpoint_step is None else f"step {status.checkpoint_step}"
    if status.checkpoint_age is not None and not status.ended:
        checkpoint += f", {status.checkpoint_age:.0f} s old"
    lines = [
        f"Job {status.name}: {status.state}",
        f"  progress    {Progress(step=status.step, metrics=status.metrics).describe(status.total_steps)}",
        f"  world size  {status.world_size} (generation {status.generation})",
        f"  checkpoint  {checkpoint}",
        f"  storage     {status.storage or 'not known yet'}",
    ]
    for worker in status.workers:
        rank = "" if worker.rank is None else f"rank {worker.rank}, "
        lines.append(f"  worker {worker.id:<4} {worker.state}: {rank}node {worker.address} ({worker.node[:8]})")
        if worker.seconds_left is not None:
            lines[-1] += f", preempted in {max(0, worker.seconds_left):.0f} s"
        elif worker.at_risk:
            lines[-1] += ", at risk of preemption"
        if worker.watcher_blind:
            lines[-1] += f", blind to notices: {worker.watcher_blind}"
    return "\n".join(lines + ([status.reason] if status.reason else []))


def _line(entry: LogEntry) -> str:
    clock = time.strftime("%H:%M:%S", time.localtime(entry.time))
    if entry.topic != "output":
        return f"{clock} {entry.text}"
    source = f"worker {entry.worker}" if entry.rank is None else f"rank {entry.rank}, generation {entry.generation}"
    return f"{clock} [{source}] {entry.text}"
