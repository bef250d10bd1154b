"""The hang detector in the worker's process: a thread that sends the driver a `Stalled` report twice a second.

A report says how long ago the script last made progress, and how long ago it last showed any sign of work. The driver
compares the ranks' reports to find the one that hangs. Our own code excuses its waits through `waits.py`.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from traceback import walk_stack
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent import processes, torch_private, waits
from elastic_agent.comm import gpu_progress
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol import messages as m

_PERIOD = 0.5
_WORKING_CPU_SHARE = 0.05
# A longer gap between two looks may be a stall of the whole machine. The driver times a held GIL by the silence.
_LONGEST_GAP = 2.0
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch.utils.cpp_extension", "triton.")
# A thread in one of these packages waits for something outside the process, which may rightly take any time.
_OUTSIDE = {"subprocess", "socket", "ssl", "http", "urllib3", "fsspec", "filelock", "huggingface_hub", "boto3"}
_STEP = ("torch.nn.modules.module", "torch.autograd", "torch.optim.", "torch.utils.data.")
# These are more than a DataLoader's processes use while they wait for work, and less than a slow download uses.
_CHILD_CPU, _CHILD_SHARE, _CHILD_BYTES = 0.05, 0.001, 4096
# A script that uses no torch optimizer is taken to be past its set-up after this many collectives.
_SET_UP_COLLECTIVES = 50

_current: Watchdog | None = None


class _Call(NamedTuple):
    """One level of a stack. The frame itself is not kept, since that would keep its tensors alive."""

    module: str
    code: CodeType
    line: int


class Watchdog:
    """Watches the thread that creates it. After `init()`, progress means starting a collective of the job's group."""

    def __init__(self, send: Callable[[m.Message], None]) -> None:
        waits.reset_replay()
        self._send, self._watched, self._ended = send, threading.get_ident(), threading.Event()
        self._clock, self._cpu_used = time.pthread_getcpuclockid(self._watched), 0.0
        self._looked_at, self._replayed = time.monotonic(), waits.replay()
        self._position: object = None
        self._seconds = self._idle = 0.0
        self._stack: list[_Call] = []
        self._stack_changes = deque[bool](maxlen=4)
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        """Begins to watch, in place of the watchdog that was started before."""
        global _current
        _current = self
        self._thread.start()

    def look(self, now: float) -> None:
        elapsed, self._looked_at = min(now - self._looked_at, _LONGEST_GAP), now
        if replaying := self._replayed != (replayed := waits.replay()):
            self._replayed = replayed
            self._send(m.Replaying(done=replayed[0], total=replayed[1]))
        position, details = self._progress()
        if position is None:
            return
        excused = replaying or self._is_waiting()
        stacks = {} if excused or position != self._position else _stacks()
        stack, cpu_used = stacks.get(self._watched, []), self._cpu_seconds()
        self._stack_changes.append(stack != self._stack)
        # A thread that waits for the GPU spins, which is no work unless the GPU gets on.
        computes = cpu_used - self._cpu_used > _WORKING_CPU_SHARE * _PERIOD and details.get("gpu_stuck_after") is None
        self._position, self._stack, self._cpu_used = position, stack, cpu_used
        if stacks:
            self._seconds += elapsed
            self._idle = 0.0 if computes or self._is_working(stacks) else self._idle + elapsed
        else:
            self._seconds = self._idle = 0.0
        self._report(m.Stalled(seconds=self._seconds, idle=self._idle, excused=excused, **details))

    def _run(self) -> None:
        processes.mark_as_watchdog()
        while not self._ended.wait(_PERIOD) and _current is self:
            self.look(time.monotonic())

    def _progress(self) -> tuple[object, dict[str, Any]]:
        """Returns a value that changes with any progress, or None before there is a group, and fields of the report."""
        position, gpu = Group.position, gpu_progress.current
        stuck = gpu.stuck_after(position[1]) if position and gpu else None
        return position, {"collectives": position and position[1], "summing": Group.summing, "gpu_stuck_after": stuck}

    def _is_waiting(self) -> bool:
        return waits.reason_of(self._watched) == "waiting"

    def _cpu_seconds(self) -> float:
        return time.clock_gettime(self._clock)

    def _is_working(self, stacks: dict[int, list[_Call]]) -> bool:
        # On CUDA the backward pass is compiled on another thread.
        compiling = any(call.module.startswith(_COMPILERS) for stack in stacks.values() for call in stack)
        return compiling or sum(self._stack_changes) > 1 or waits.reason_of(self._watched) is not None

    def _report(self, stalled: m.Stalled) -> None:
        self._send(stalled)


class RestartWatchdog(Watchdog):
    """Watches a script that has not called `init()`. Progress is a collective of any group, or an optimizer step.

    Nothing is known about such a script's loop, so work on any thread or in any child process counts.
    """

    _stepped_at: float | None = None
    _step_time: float | None = None
    _progress_at = 0.0
    _gpu: gpu_progress.GpuProgress | None = None
    _children: processes.Usage | None = None  # What the child processes had used when they last worked.

    def start(self) -> None:
        register_optimizer_step_pre_hook(self._note_step)
        # A script may take the GIL before the first look, and the driver only times workers that have reported.
        self._send(m.Stalled(collectives=0, seconds=0, idle=0))
        super().start()

    def end(self) -> None:
        """Stops the thread, which would abort the process if it came back from torch while Python shuts down."""
        self._ended.set()
        self._thread.join()
        if _current is self:  # The script's exit handlers are no hang. Only --idle-timeout bounds them.
            self._send(m.Stalled(collectives=0, seconds=0, idle=0, excused=True))

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():  # Reading the clock would break the graph.
            return
        before, self._stepped_at = self._stepped_at, time.monotonic()
        if before is not None:
            self._step_time = max(self._stepped_at - before, 0.9 * (self._step_time or 0))
        if not self._gpu and _current is self and (device := _gpu_of(optimizer)):
            self._gpu = gpu_progress.GpuProgress(device)
            self._gpu.watch()

    def _progress(self) -> tuple[object, dict[str, Any]]:
        groups, stepped_at = torch_private.collectives_started(), self._stepped_at
        training = stepped_at is not None or sum(groups.values()) >= _SET_UP_COLLECTIVES
        if horovod := Group.position:
            groups["horovod"] = horovod[1]
        pace = {"step_time": self._step_time, "since_step": stepped_at and time.monotonic() - stepped_at}
        return (groups, stepped_at), {
            "collectives": sum(groups.values()),
            "groups": groups,
            "training": training,
            "gpu_stuck_for": self._gpu.stuck_for() if self._gpu else 0.0,
        } | pace

    def _is_waiting(self) -> bool:
        return any(waits.reason_of(thread.ident or 0) == "waiting" for thread in threading.enumerate())

    def _cpu_seconds(self) -> float:
        return time.process_time() - time.thread_time()

    def _is_working(self, stacks: dict[int, list[_Call]]) -> bool:
        theirs = [stack for thread, stack in stacks.items() if waits.reason_of(thread) != "listening"]
        waits_outside = any(call.module.partition(".")[0] in _OUTSIDE for stack in theirs for call in stack)
        return self._stack_changes[-1] or waits_outside or super()._is_working(stacks) or self._children_work()

    def _children_work(self) -> bool:
        before, now = self._children, processes.usage(processes.descendants(os.getpid()))
        working = (
            before is None
            or now.newest_start > self._progress_at - 2 * _PERIOD  # The script may be waiting for a new child.
            or abs(now.cpu_seconds - before.cpu_seconds) > _CHILD_CPU + _CHILD_SHARE * (now.seen_at - before.seen_at)
            or abs(now.bytes_moved - before.bytes_moved) > _CHILD_BYTES
        )
        if working:
            self._children = now
        return working

    def _report(self, stalled: m.Stalled) -> None:
        if not stalled.seconds:
            self._children, self._progress_at = None, processes.uptime()
        # A thread in torch.distributed waits for a peer, whatever the counts say: gloo counts sends and receives too.
        stuck = stalled.idle and self._stack and not self._stack[0].module.startswith("torch.distributed")
        in_step = bool(stuck) and any(call.module.startswith(_STEP) for call in self._stack)
        self._send(stalled.model_copy(update={"in_step": in_step}))


def _gpu_of(optimizer: torch.optim.Optimizer) -> torch.device | None:
    """The current device will not do, since a script need not set it, and to use another would take memory there."""
    first = next((parameter for group in optimizer.param_groups for parameter in group["params"]), None)
    return first.device if first is not None and first.is_cuda else None


def _stacks() -> dict[int, list[_Call]]:
    """Returns the stacks of the other threads, with the innermost call first."""
    return {
        thread: [_Call(str(frame.f_globals.get("__name__")), frame.f_code, line) for frame, line in walk_stack(top)]
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
    }
