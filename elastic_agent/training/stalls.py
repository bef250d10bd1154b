"""Tells the driver what the training thread is doing while it starts no collective."""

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
_JOBS_OWN_WAITS = {"Link.formation", "Link._wait", "Saver._persist", "Saver.save_final", "Group.wait_until_abandoned"}
_REGROUPING = {"ElasticMembership._regroup", "Generations.enter"}
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch.utils.cpp_extension", "triton.")


def watch(send: Callable[[m.Message], None]) -> None:
    # This needs no GIL, so it shows a thread that holds it too.
    faulthandler.register(STACK_SIGNAL, file=2)
    threading.Thread(target=_watch, args=(threading.get_ident(), send), daemon=True).start()


def _watch(thread: int, send: Callable[[m.Message], None]) -> None:
    position, moved_at, busy_at = Group.position, 0.0, 0.0
    frame: FrameType | None = None
    changes = deque[bool](maxlen=4)
    while True:
        time.sleep(_PERIOD)
        now = time.monotonic()
        if position is None or position != Group.position:
            position, moved_at, busy_at, frame = Group.position, now, now, None
            changes.clear()
            continue
        before, frame = frame, sys._current_frames().get(thread)
        changes.append(frame is not before)
        # Code that works is in another call at most looks. Code that polls for what never comes is not.
        if (doing := _doing(frame)) or sum(changes) > 1:
            busy_at = now
        moved_at = now if doing == "waiting" else moved_at
        send(m.Stalled(collectives=position[1], seconds=now - moved_at, idle=now - busy_at, excused=doing == "waiting"))


def _doing(innermost: FrameType | None) -> Literal["waiting", "long work"] | None:
    frames = [frame for frame, _ in walk_stack(innermost)] if innermost else []
    modules = [frame.f_globals.get("__name__") or "" for frame in frames]
    ours = {
        f.f_code.co_qualname for f, module in zip(frames, modules, strict=True) if module.startswith("elastic_agent.")
    }
    if ours & (_JOBS_OWN_WAITS | _REGROUPING):
        return "waiting"
    return "long work" if "Loop._run_call" in ours or any(name.startswith(_COMPILERS) for name in modules) else None
