"""Keeps a job's status at the foot of a terminal, below whatever is printed meanwhile.

Rich draws it, but not with `rich.live`. That erases by counting lines upwards, and leaves stray text once a narrowed
window has wrapped them. Here the cursor rests on an empty line above the view, and all below it is erased.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.segment import Segments

from elastic_agent.cli.render import panel
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.status import JobStatus

_ERASE_BELOW, _WRAP_OFF, _WRAP_ON = "\r\x1b[J", "\x1b[?7l", "\x1b[?7h"
_WORRYING_SILENCE = 15.0


def possible() -> bool:
    return sys.stdout.isatty() and not Console(force_terminal=True).is_dumb_terminal


@contextlib.contextmanager
def view(status: JobStatus, feed: Callable[[], JobStatus | None]) -> Iterator[None]:
    """Shows `status`, and then what `feed` returns each second. Off a terminal it does nothing."""
    if not possible():
        yield
        return
    screen, over = Screen(Console(file=sys.stdout, force_terminal=True), status), threading.Event()

    def repeat(task: Callable[[], None], pause: float) -> None:
        while not over.wait(pause):
            with contextlib.suppress(ElasticError, OSError):  # The command meets these too, and reports them.
                task()

    with contextlib.ExitStack() as stack:
        stack.callback(screen.close)
        stack.callback(over.set)
        stack.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, lambda *_: screen.suspend()))
        stack.enter_context(contextlib.redirect_stdout(_Above(screen)))
        if sys.stderr.isatty():
            stack.enter_context(contextlib.redirect_stderr(_Above(screen)))
        # Each has its own thread, so that a cluster that does not answer cannot freeze the view.
        for task in ((lambda: screen.update(feed()), 1.0), (screen.draw, 0.25)):
            threading.Thread(target=repeat, args=task, daemon=True).start()
        screen.draw()
        yield


class Screen:
    def __init__(self, console: Console, status: JobStatus) -> None:
        self.terminal, self._console = console.file, console
        self._status, self._heard = status, time.monotonic()
        self._lock, self._closed = threading.RLock(), False
        self._source: object = None
        self._frame = ""

    def update(self, status: JobStatus | None) -> None:
        if status and status != self._status:
            self._status, self._heard = status, time.monotonic()

    def draw(self, above: str = "") -> None:
        with self._lock:
            if self._closed or self._in_background():
                self._source = None
                self._write(above)
            elif self._render() or above:
                self._write(_ERASE_BELOW + above + self._frame)

    def suspend(self) -> None:
        """Handles Ctrl-Z. The view is erased first, or the shell's prompt would land on it."""
        with self._lock:
            os.write(self.terminal.fileno(), _ERASE_BELOW.encode())  # A signal may have interrupted `write`.
            self._source = None
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # The terminal may be gone.
            self._closed = True
            if not self._in_background():
                self._write(_ERASE_BELOW)

    def _render(self) -> bool:
        """Draws the frame again if anything in it has changed, and returns whether it did."""
        status, (width, height) = self._status, self._console.size
        age = time.monotonic() - self._heard
        silence = int(age) if status.updated and age > _WORRYING_SILENCE else None
        if (source := (status, silence, width, height)) == self._source:
            return False
        lines = list(itertools.islice(panel.lines(self._console, status, silence, width - 1), max(0, height - 4)))
        with self._console.capture() as captured:
            for line in lines:
                self._console.line()
                self._console.print(Segments(line), end="")
        # Terminals disagree on the width of some characters, and a wrapped line would spoil the count.
        self._frame = f"{_WRAP_OFF}{captured.get()}{_WRAP_ON}\r\x1b[{len(lines)}A" if lines else ""
        self._source = source
        return True

    def _in_background(self) -> bool:
        """Whether the command is a background job, in which case the shell owns the screen."""
        try:
            return os.tcgetpgrp(self.terminal.fileno()) != os.getpgrp()
        except OSError:  # No shell controls this terminal.
            return False

    def _write(self, text: str) -> None:
        if text:
            self.terminal.write(text)
            self.terminal.flush()


class _Above(io.TextIOBase):
    """Stands in for standard output, and prints whole lines above the view."""

    def __init__(self, screen: Screen) -> None:
        self._screen, self._unfinished = screen, ""

    def write(self, text: str) -> int:
        lines, end, self._unfinished = (self._unfinished + text).rpartition("\n")
        if end:
            self._screen.draw(lines + end)
        return len(text)

    def fileno(self) -> int:
        return self._screen.terminal.fileno()
