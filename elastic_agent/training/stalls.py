"""Tells the driver what the training thread is doing and how long ago it started a collective."""

from __future__ import annotations

import faulthandler
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Literal

from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import STACK_SIGNAL
from elastic_agent.training.group import Group

_PERIOD = 0.5
_WORKING = 0.05  # Of one processor.
_JOBS_OWN_WAITS = {"Link.formation", "Link._wait", "Saver._persist", "Saver.save_final", "Group.wait_until_abandoned"}
_REGROUPING = {"ElasticMembership._regroup", "Generations.enter"}
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch.utils.cpp_extension", "triton.")


def watch(send: Callable[[m.Message], None]) -> None:
    # This needs no GIL, so it shows a thread that holds it too.
    faulthandler.register(STACK_SIGNAL, file=2)
    threading.Thread(target=_watch, args=(threading.get_ident(), send), daemon=True).start()


def _watch(thread: int, send: Callable[[m.Message], None]) -> None:
    position, moved_at, busy_at, place = Group.position, 0.0, 0.0, 0
    changes, clock, spent = deque[bool](maxlen=4), time.pthread_getcpuclockid(thread), 0.0
    while True:
        time.sleep(_PERIOD)
        now, moved = time.monotonic(), position != Group.position
        if (position := Group.position) is None:
            continue
        before, (place, doing) = place, (0, None) if moved else _look(thread)
        changes.append(place != before)
        if moved or doing == "waiting":
            moved_at = now
        # Code that works uses the processor, or is somewhere else at most looks. Code that waits in vain is neither.
        spent_before, spent = spent, time.clock_gettime(clock)
        if moved or doing or sum(changes) > 1 or spent - spent_before > _WORKING * _PERIOD:
            busy_at = now
        send(m.Stalled(collectives=position[1], seconds=now - moved_at, idle=now - busy_at, excused=doing == "waiting"))


def _look(thread: int) -> tuple[int, Literal["waiting", "long work"] | None]:
    """Where the thread is, and what it does. No frame is kept, since that would keep its tensors."""
    stacks = {
        ident: [frame for frame, _ in walk_stack(top)]
        for ident, top in sys._current_frames().items()
        if ident != threading.get_ident()
    }
    frames = stacks.get(thread, [])
    place = hash(tuple((frame.f_code, frame.f_lineno) for frame in frames))
    ours = {frame.f_code.co_qualname for frame in frames if _module(frame).startswith("elastic_agent.")}
    if ours & (_JOBS_OWN_WAITS | _REGROUPING):
        return place, "waiting"
    # On CUDA the backward pass is compiled on another thread.
    compiling = any(_module(frame).startswith(_COMPILERS) for stack in stacks.values() for frame in stack)
    return place, "long work" if compiling or "Loop._run_call" in ours else None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
