"""The worker's end of the Unix socket to its agent, which passes messages on to and from the driver."""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable

from elastic_agent import debug, waits
from elastic_agent.protocol import messages as m
from elastic_agent.recovery import stacks

_log = logging.getLogger(__name__)


class Connection:
    """Orders arrive on a thread of their own, so that they can end a wait of the training thread."""

    def __init__(self, path: str) -> None:
        self.changed = threading.Condition()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # The script may have set a default timeout.
        self._socket.connect(path)
        self._sending = threading.Lock()

    def send(self, message: m.Message) -> None:
        with self._sending:
            self._socket.sendall(message.encode())

    def listen(self, obey: Callable[[m.Message], None]) -> None:
        """Calls `obey` for each order, with the `changed` condition held, and then notifies its waiters."""
        threading.Thread(target=self._listen, args=(obey,), daemon=True).start()

    @waits.declared("listening")
    def _listen(self, obey: Callable[[m.Message], None]) -> None:
        try:
            for line in self._socket.makefile("rb"):
                if isinstance(order := m.decode(line), m.ShowStacks):
                    stacks.dump()
                    continue
                debug.log_message(_log, "order", order)
                with self.changed:
                    obey(order)
                    self.changed.notify_all()
        finally:
            # Without its agent this process is no part of the job, and must not act as one.
            os.kill(os.getpid(), signal.SIGKILL)
