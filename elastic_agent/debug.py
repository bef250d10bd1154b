"""Debug logging for a job's driver, agents and workers, which `ELASTIC_TRAIN_DEBUG=1` turns on.

Modules log with `logging.getLogger(__name__).debug(...)`. Each line gets the process's role, generation and rank, and
goes to the job's log. Never log text that came from the user, since it may hold a secret.
"""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from elastic_agent.protocol import messages as m

VARIABLE = "ELASTIC_TRAIN_DEBUG"
# These are sent many times a second, and would bury the rest.
_ROUTINE = (m.Beat, m.Confirm, m.Stalled, m.Progress, m.Logged, m.Output, m.Replaying)


@dataclass
class _Source:
    role: str
    write: Callable[[str], object]
    generation: int | None = None
    rank: int | None = None


# A worker writes to its standard error, which its agent forwards to the job's log.
_default = _Source("worker", lambda line: sys.stderr.write(f"{line}\n"))
# Under `verify` and in tests, the driver and the agents are tasks of one process, so each task has its own source.
_current = ContextVar[_Source]("debug source")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        source = _current.get(_default)
        generation, rank = ("-" if each is None else each for each in (source.generation, source.rank))
        module = record.name.removeprefix("elastic_agent.")
        try:
            source.write(f"[debug {source.role} generation={generation} rank={rank}] {module}: {self.format(record)}")
        except Exception:
            self.handleError(record)


_handler = _Handler()


def configure(env: Mapping[str, str]) -> None:
    """Turns debug logging on or off for this process. When it is off, a root logger at DEBUG gets none of our lines."""
    logger, wanted = logging.getLogger("elastic_agent"), env.get(VARIABLE, "").lower() in ("1", "true", "yes", "on")
    logger.setLevel(logging.DEBUG if wanted else logging.INFO)
    logger.propagate = not wanted
    (logger.addHandler if wanted else logger.removeHandler)(_handler)


def send_to(role: str, write: Callable[[str], object]) -> None:
    """Routes the lines of the running task, and of the tasks and threads that it starts, to `write` on its loop."""
    loop = asyncio.get_running_loop()
    _current.set(_Source(role, lambda line: loop.is_closed() or loop.call_soon_threadsafe(write, line)))


def set_context(*, generation: int | None, rank: int | None) -> None:
    """Sets the generation and rank that later lines carry."""
    source = _current.get(_default)
    source.generation, source.rank = generation, rank


def set_context_from(launch: m.Launch) -> None:
    set_context(generation=int(launch.env.get(m.GENERATION_VARIABLE, 0)), rank=int(launch.env.get("RANK", 0)))


def log_message(logger: logging.Logger, what: str, message: m.Message) -> None:
    """Logs the message's type and its numbers. Its text is left out, since that may hold a secret."""
    if logger.isEnabledFor(logging.DEBUG) and not isinstance(message, _ROUTINE):
        numbers = ", ".join(f"{name}={value}" for name, value in message if isinstance(value, int | float))
        logger.debug("%s %s(%s)", what, type(message).__name__, numbers)
