"""`python -m elastic_agent.verify.fork_server`: imports torch once, and forks a worker process for each request.

forks.py is its client. multiprocessing's fork server would not do, since a program can have only one and it cannot run
under a subreaper.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch._dynamo

from elastic_agent.runner.script import main
from elastic_agent.verify import records


def _serve() -> tuple[list[str], dict[str, str], Path]:
    """Forks a worker for each line of input, and a parent that records its exit code. Only the workers return."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # Otherwise each child's first garbage collection would copy all of this memory.
    print(f"ready {torch.cuda.device_count()}", flush=True)
    for line in sys.stdin:
        command, env, folder = json.loads(line)
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not (worker := os.fork()):
            return command, env, Path(folder)
        os.setpgid(worker, worker)
        print(worker, flush=True)
        code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        with contextlib.suppress(FileNotFoundError):  # A killed worker's folder is removed at once.
            records.write_atomically(Path(folder, "exit-code"), str(code).encode())
        os._exit(0)
    sys.exit()


if __name__ == "__main__":
    command, env, folder = _serve()
    os.environ.update(env)
    for descriptor, path in enumerate([Path(os.devnull), folder / "stdout", folder / "stderr"]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
    sys.exit(main(command))
