"""Starts a worker's process as torchelastic would, under a subreaper that leaves no descendant behind.

It does not use torchelastic itself, since importing torch in the agent would hold up each new node for seconds.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from autoscaler import subreaper

# Names the Python that has the job's packages, if that is not the agent's.
PYTHON_VARIABLE = "ELASTIC_TRAIN_PYTHON"


class WorkerProcess:
    def __init__(self, command: list[str], env: dict[str, str], folder: Path) -> None:
        self.logs = [folder / "stdout.log", folder / "stderr.log"]
        self._error_file = folder / "error.json"
        python = env.get(PYTHON_VARIABLE, sys.executable)
        with self.logs[0].open("wb") as stdout, self.logs[1].open("wb") as stderr:
            self._subreaper = subprocess.Popen(
                subreaper.wrapped([python, "-u", "-m", "elastic_agent.runner", *command]),
                env=os.environ | env | {"TORCHELASTIC_ERROR_FILE": str(self._error_file)},
                cwd=folder,  # `python -m` would otherwise import from the submitted folder, and not from its copy.
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def worker_pid(self) -> int | None:
        process = subreaper.command_process(self._subreaper.pid)
        return process.pid if process else None

    def exit_code(self) -> int | None:
        return self._subreaper.poll()

    def traceback(self) -> str | None:
        try:
            return str(json.loads(self._error_file.read_bytes())["message"]["extraInfo"]["py_callstack"])
        except (OSError, ValueError):  # There is no error file, or the worker was killed while writing it.
            return None

    def kill(self) -> None:
        if self._subreaper.poll() is None:
            subreaper.kill_tree(self._subreaper.pid)
            self._subreaper.poll()
