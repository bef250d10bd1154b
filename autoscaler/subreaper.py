"""`python -m autoscaler.subreaper OWNER_PID COMMAND...`: runs a command that leaves no process behind.

When the command or the owner ends, every descendant is killed, daemons included. There are two subreapers,
one inside the other, so that either cleans up if the other is killed. Linux only.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import sys
import time
from importlib.util import find_spec

if find_spec("psutil") is None:
    import ray  # noqa: F401 (puts Ray's own copy of psutil on the path)

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# SIGHUP ends the tree. The others are for the command, which gets them too when a whole tree is signalled.
_BLOCKED = {signal.SIGCHLD, signal.SIGHUP, signal.SIGTERM, signal.SIGINT}


def wrapped(command: list[str]) -> list[str]:
    """The command line that runs `command` under subreapers owned by this process."""
    return [sys.executable, "-m", "autoscaler.subreaper", str(os.getpid()), *command]


def command_process(pid: int) -> psutil.Process | None:
    """The process that runs the command below the outer subreaper `pid`, or None until it has started."""
    with contextlib.suppress(psutil.NoSuchProcess, ValueError):
        process = psutil.Process(pid)
        for _ in range(2):
            process = min(process.children(), key=lambda child: child.create_time())
        return process
    return None


def kill_tree(pid: int) -> None:
    """Kills a subreaper and all its descendants. If this is interrupted, the subreaper finishes the work itself."""
    with contextlib.suppress(psutil.NoSuchProcess):
        outer = psutil.Process(pid)
        deadline = time.monotonic() + 15
        while outer.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            outer.send_signal(signal.SIGHUP)  # It is repeated, since under nohup a starting process ignores it.
            outer.resume()
            time.sleep(0.005)


def _kill_descendants(pid: int) -> None:
    """Repeats until none is left, since one may fork meanwhile. A process stuck in the kernel is given up on."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline and (alive := _living_descendants(pid)):
        for process in alive:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)


def _living_descendants(pid: int) -> list[psutil.Process]:
    alive = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
    return alive


def _watch(owner: int, child: int) -> int:
    while os.getppid() == owner and signal.SIGHUP not in signal.sigpending():
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            return os.waitstatus_to_exitcode(status)
        if not pid:
            # The result is ignored, since after a SIGSTOP Python may report a signal that never came.
            signal.sigtimedwait({signal.SIGCHLD}, 0.05)
    return -signal.SIGKILL


def _supervise(owner: int, command: list[str], subreapers: int) -> None:
    prctl = ctypes.CDLL(None).prctl
    if not subreapers:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execvp(command[0], command)
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)  # A stopped subreaper could not clean up.
    signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
    me = os.getpid()
    if not (child := os.fork()):
        _supervise(me, command, subreapers - 1)
    code = _watch(owner, child)
    _kill_descendants(me)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if code < 0:  # Die of the same signal, so that the owner sees how the command ended.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        os.kill(me, -code)
    os._exit(code)


if __name__ == "__main__":
    _supervise(int(sys.argv[1]), sys.argv[2:], subreapers=2)
