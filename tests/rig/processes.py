"""Starts real worker processes in milliseconds, by forking them from a process that has already imported torch."""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import sys
from multiprocessing import forkserver
from unittest import mock

_context = multiprocessing.get_context("forkserver")


@functools.cache
def _server(preload):
    server = forkserver.ForkServer()
    server.set_forkserver_preload(
        ["torch._dynamo", "elastic_agent.runner.script", "tests.rig.quick_boto3", __name__, *preload]
    )
    return server


def _main(command, env, folder):
    from elastic_agent.runner.script import main

    gc.freeze()  # Otherwise the first garbage collection would copy all of the parent's memory.
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("fork", force=True)
    sys.modules["torch"].set_num_threads(1)
    try:
        sys.exit(main(command))
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them.


class ForkedScript:
    """Stands in for WorkerProcess."""

    def __init__(self, command, env, folder, preload=()):
        self.logs = [folder / "stdout", folder / "stderr"]
        for log in self.logs:
            log.touch()
        self._process = _context.Process(target=_main, args=(command, dict(os.environ) | env, str(folder)))
        with mock.patch.object(forkserver, "connect_to_new_process", _server(tuple(preload)).connect_to_new_process):
            self._process.start()

    def worker_pid(self):
        return self._process.pid

    def exit_code(self):
        return self._process.exitcode

    def traceback(self):
        return None

    def signal(self, number):
        if self._process.exitcode is None:
            for send in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError):
                    send(self._process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)

    def wait(self):
        self._process.join()
        return self._process.exitcode, "".join(log.read_text() for log in self.logs)
