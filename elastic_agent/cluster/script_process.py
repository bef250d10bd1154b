"""The script's process, launched by torchelastic."""

from __future__ import annotations

import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

from autoscaler import keeper

TORCH_VERSION = str(torch.__version__)

# It logs each failure, which the driver reports better.
logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)


class ScriptProcess:
    def __init__(self, command: list[str], env: dict[str, str], folder: Path) -> None:
        entrypoint, *args = keeper.kept([sys.executable, "-u", "-m", "elastic_agent.runner", *command])
        # On the main thread it would take over SIGTERM, which is a notice here.
        self._context = (
            ThreadPoolExecutor(1)
            .submit(
                start_processes,
                name="script",
                entrypoint=entrypoint,
                args={0: tuple(args)},
                envs={0: env},
                logs_specs=DefaultLogsSpecs(log_dir=str(folder), redirects=Std.ALL),
            )
            .result()
        )
        self._keeper = self._context.pids()[0]
        self._code: int | None = None
        self.logs = [Path(self._context.stdouts[0]), Path(self._context.stderrs[0])]

    def script_pid(self) -> int | None:
        process = keeper.command_process(self._keeper)
        return process.pid if process else None

    def exit_code(self) -> int | None:
        if self._code is None:
            try:
                if result := self._context.wait(0):
                    self._code = result.failures[0].exitcode if result.failures else 0
            except ValueError:  # The script was killed while it wrote its error file.
                self._code = 1
        return self._code

    def traceback(self) -> str | None:
        try:
            return str(
                json.loads(Path(self._context.error_files[0]).read_bytes())["message"]["extraInfo"]["py_callstack"]
            )
        except (OSError, ValueError):
            return None

    def kill(self) -> None:
        if self._code is None:
            keeper.kill_tree(self._keeper)
