"""Starts worker processes in milliseconds, by forking them from a server that has already imported torch."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from autoscaler import subreaper
from elastic_agent.protocol.errors import ElasticError


class Forked:
    """A handle on a forked worker, with the interface that the agent expects of a worker process."""

    def __init__(self, pid: int, logs: list[Path], exit_file: Path) -> None:
        self._pid, self.logs, self._exit_file = pid, logs, exit_file
        self._killed = False

    def worker_pid(self) -> int:
        return self._pid

    def exit_code(self) -> int | None:
        return int(self._exit_file.read_text()) if self._exit_file.exists() else None

    def traceback(self) -> None:
        return None

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)


class Forks:
    """The client of one fork server. The server and all of its workers end on `close`, or when this process ends."""

    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        self._errors = folder / "errors"
        with self._errors.open("w") as errors:
            self._server = subprocess.Popen(
                subreaper.wrapped([sys.executable, "-u", "-m", "elastic_agent.verify.fork_server"]),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=folder,
                # CUDA does not survive a fork, so the server must count the GPUs without initializing it.
                env=os.environ | env | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                start_new_session=True,  # Ctrl-C should reach only this process, which cleans up.
            )

    @functools.cached_property
    def gpus(self) -> int:
        """The number of GPUs that the server sees. Reading it waits until the server is ready."""
        while not (line := self._answer()).startswith(b"ready "):  # An import may print.
            pass
        return int(line.split()[1])

    def launch(self, command: list[str], env: dict[str, str], folder: Path) -> Forked:
        assert self._server.stdin and self.gpus >= 0
        for log in (logs := [folder / "stdout", folder / "stderr"]):
            log.touch()
        os.write(self._server.stdin.fileno(), json.dumps([command, env, str(folder)]).encode() + b"\n")
        return Forked(int(self._answer()), logs, folder / "exit-code")

    def close(self) -> None:
        with self._server:
            subreaper.kill_tree(self._server.pid)

    def _answer(self) -> bytes:
        assert self._server.stdout
        if line := self._server.stdout.readline():
            return bytes(line)
        cause = self._errors.read_text(errors="replace").strip().rpartition("\n")[2] or "it was killed"
        raise ElasticError(f"A process that imports torch has ended ({cause}). Check that torch works on this machine.")
