"""Tells the driver what the training thread is doing and how long ago it started a collective."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType

from elastic_agent import waits
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import WATCHDOG_THREAD

PERIOD = 0.5
WORKING = 0.05  # Of one processor.
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch.utils.cpp_extension", "triton.")
# A longer gap between looks may be a stall of the whole machine, which is no fault of this rank.
_LONGEST_LOOK = 2.0


def name_watchdog() -> None:
    """For the calling thread, so that the worker does not take what it uses for the script's work."""
    with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
        name.write(WATCHDOG_THREAD)


def watch(send: Callable[[m.Message], None]) -> None:
    waits.reset_replay()
    threading.Thread(target=_watch, args=(threading.get_ident(), send), daemon=True).start()


def _watch(thread: int, send: Callable[[m.Message], None]) -> None:
    position, moved_at, busy_at, place, looked_at = Group.position, 0.0, 0.0, 0, time.monotonic()
    changes, clock, spent = deque[bool](maxlen=4), time.pthread_getcpuclockid(thread), 0.0
    name_watchdog()
    replayed = waits.replay()
    while True:
        time.sleep(PERIOD)
        if replays := replayed != (replayed := waits.replay()):
            send(m.Replaying(done=replayed[0], total=replayed[1]))
        now, moved = time.monotonic(), position != Group.position
        missed, looked_at = max(0.0, now - looked_at - _LONGEST_LOOK), now
        moved_at, busy_at = moved_at + missed, busy_at + missed
        if (position := Group.position) is None:
            continue
        before, (place, doing) = place, (0, "waiting") if replays else (0, None) if moved else _look(thread)
        changes.append(place != before)
        if moved or doing == "waiting":
            moved_at = now
        # Code that works uses the processor, or is somewhere else at most looks. Code that waits in vain is neither.
        spent_before, spent = spent, time.clock_gettime(clock)
        if moved or doing or sum(changes) > 1 or spent - spent_before > WORKING * PERIOD:
            busy_at = now
        seconds, idle, excused = now - moved_at, now - busy_at, doing == "waiting"
        send(m.Stalled(collectives=position[1], summing=Group.summing, seconds=seconds, idle=idle, excused=excused))


def _look(thread: int) -> tuple[int, waits.Reason | None]:
    """Where the thread is, and what it does."""
    threads = stacks()
    frames = threads.get(thread, [])
    return place_of(frames), waits.reason_of(thread) or ("long work" if compiling(threads) else None)


def stacks() -> dict[int, list[FrameType]]:
    """Of the other threads, innermost frame first. Keep no frame, since that would keep its tensors."""
    return {
        ident: [frame for frame, _ in walk_stack(top)]
        for ident, top in sys._current_frames().items()
        if ident != threading.get_ident()
    }


def place_of(frames: list[FrameType]) -> int:
    return hash(tuple((frame.f_code, frame.f_lineno) for frame in frames))


def compiling(threads: dict[int, list[FrameType]]) -> bool:
    """On CUDA the backward pass is compiled on another thread."""
    return any(module_of(frame).startswith(_COMPILERS) for stack in threads.values() for frame in stack)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
