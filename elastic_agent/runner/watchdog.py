"""Tells the driver how long a script that has not called `init()` has gone with no collective and no step."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent import torch_private
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol import messages as m
from elastic_agent.recovery import restart_client, watchdog
from elastic_agent.runner.idleness import Idleness

# A script that uses no torch optimizer is taken to be past its set-up after so many collectives.
_SET_UP_COLLECTIVES = 50
# A longer gap between looks may be a stall of the whole machine. The driver times a held GIL by its silence.
_LONGEST_LOOK = 2.0


class Standstill:
    """Watches the calling thread, from a thread of its own."""

    def __init__(self, send: Callable[[m.Message], None]) -> None:
        self._send, self._over = send, threading.Event()
        self._stepped_at: float | None = None
        self._step_time: float | None = None
        register_optimizer_step_pre_hook(self._note_step)
        # A script may take the GIL before the first look, and the driver times only those that have reported.
        send(m.Stalled(collectives=0, seconds=0, idle=0))
        self._thread = threading.Thread(target=self._watch, args=(Idleness(),), daemon=True)
        self._thread.start()

    def end(self) -> None:
        """A thread that comes back from torch while Python shuts down aborts the process."""
        self._over.set()
        self._thread.join()

    def _note_step(self, *_: object) -> None:
        if torch.compiler.is_compiling():  # Anything else would break the graph.
            return
        before, self._stepped_at = self._stepped_at, time.monotonic()
        if before is not None:
            self._step_time = max(self._stepped_at - before, 0.9 * (self._step_time or 0))

    def _watch(self, idleness: Idleness) -> None:
        watchdog.name_watchdog()
        position: object = None
        seconds, idle, looked_at = 0.0, 0.0, time.monotonic()
        while not self._over.wait(watchdog.PERIOD):
            if not (saves := restart_client.current()):  # It has called init(), which has its own watch.
                return
            elapsed, looked_at = min(time.monotonic() - looked_at, _LONGEST_LOOK), time.monotonic()
            groups = torch_private.collectives_started()
            training = self._stepped_at is not None or sum(groups.values()) >= _SET_UP_COLLECTIVES
            if horovod := Group.position:
                groups["horovod"] = horovod[1]
            before, position = position, (groups, self._stepped_at)
            excused = saves.storing
            if position != before or excused:
                seconds, idle, doing = 0.0, 0.0, "working"
                idleness.note_progress()
            else:
                doing = idleness.look()
                seconds, idle = seconds + elapsed, 0.0 if doing == "working" else idle + elapsed
            self._send(
                m.Stalled(
                    collectives=sum(groups.values()),
                    seconds=seconds,
                    idle=idle,
                    excused=excused,
                    groups=groups,
                    training=training,
                    in_step=doing == "idle in a step",
                    step_time=self._step_time,
                    since_step=self._stepped_at and time.monotonic() - self._stepped_at,
                )
            )
        if restart_client.current():  # Its exit handlers are no hang. Only --idle-timeout bounds them.
            self._send(m.Stalled(collectives=0, seconds=0, idle=0, excused=True))
