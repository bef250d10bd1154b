"""The operations that every system under test offers, and the record of what its nodes did."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from autoscaler import subreaper
from benchmarks.history import Life, Step
from benchmarks.jobs.workload import CHECKPOINT, NODE, NOTES, WORKLOAD, Workload

# A peer trains on through a notice until this many seconds are left, which is enough for a step and a save.
PEER_LEAVES_AHEAD = 4.0
_TIMEOUT = 150.0
Figures = Iterator[tuple[str, float]]  # Measure and value.
T = TypeVar("T")


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Setting:
    peers_python: str
    logs: Path
    scratch: Path


class System(ABC):
    """A job that runs from `start` to `close`. Its nodes are process trees, numbered from 0 in the order added."""

    in_place = False  # Whether survivors keep their processes and their state.
    calm = 1.5  # For how many seconds after a resize its steps may still be slow.
    sees_a_loss = 5.0  # The most seconds that it needs to see that its last node has gone.

    def __init__(self, work: Workload, setting: Setting) -> None:
        self.work, self.setting = work, setting
        self.lives: list[Life] = []
        self.cleanup = contextlib.ExitStack()
        self._subreapers: list[psutil.Process] = []
        self._notes = self.cleanup.enter_context((setting.logs / "steps.txt").open("w+"))
        self._unread = ""
        self.env = os.environ | {
            WORKLOAD: work.to_json(),
            NOTES: self._notes.name,
            CHECKPOINT: str(setting.scratch / "checkpoints" / "last.pt"),
        }

    @abstractmethod
    def start(self) -> None:
        """Starts what an on-demand head would run."""

    @abstractmethod
    def launch(self, node: int, env: Mapping[str, str]) -> int:
        """Starts a node with `env` added to its environment, and returns the pid of its subreaper."""

    def add(self) -> int:
        node = len(self.lives)
        self.lives.append(Life(started=time.time()))
        self._subreapers.append(psutil.Process(self.launch(node, {NODE: str(node)})))
        return node

    def warn(self, node: int, seconds: float) -> None:
        """Gives a node `seconds` of notice. The caller kills the node when the time is up."""

        def terminate() -> None:
            with contextlib.suppress(psutil.NoSuchProcess):
                if self._subreapers[node].is_running() and (
                    command := subreaper.command_process(self._subreapers[node].pid)
                ):
                    command.send_signal(signal.SIGTERM)

        timer = threading.Timer(seconds - PEER_LEAVES_AHEAD, terminate)
        self.cleanup.callback(timer.cancel)
        timer.start()

    def freeze(self, node: int) -> None:
        self._note_loss(node)
        for process in self._subreapers[node].children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def kill(self, node: int) -> None:
        self._note_loss(node)
        if self._subreapers[node].is_running():  # psutil checks that the id has not been reused.
            subreaper.kill_tree(self._subreapers[node].pid)

    def close(self) -> None:
        lives = [dataclasses.asdict(life) for life in self.lives]
        (self.setting.logs / "lives.json").write_text(json.dumps(lives))
        self.cleanup.close()

    @property
    def present(self) -> list[int]:
        return [node for node, life in enumerate(self.lives) if life.lost > time.time()]

    def wait_for(self, look: Callable[[], T | None], what: str) -> T:
        """Waits until `look` finds something, and keeps `lives` up to date meanwhile."""
        deadline = time.monotonic() + _TIMEOUT
        while True:
            self.read_notes()
            if found := look():
                return found
            if time.monotonic() > deadline:
                raise RunFailed(f"Gave up waiting for {what} after {_TIMEOUT:g} s.")
            time.sleep(0.25)

    def spawn(self, name: str, command: list[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Starts a command under a subreaper, which ends all of its descendants when the run or this program ends."""
        with (self.setting.logs / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                subreaper.wrapped(command),
                env={**self.env, **env},
                cwd=self.setting.scratch,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.cleanup.callback(process.wait)
        self.cleanup.callback(lambda: process.poll() is None and subreaper.kill_tree(process.pid))
        return process

    def wait_for_line(self, name: str, process: subprocess.Popen[bytes], line: str) -> None:
        log = self.setting.logs / f"{name}.log"
        self.wait_for(lambda: line in log.read_text(errors="replace") or process.poll() is not None, f"the {name}")
        if line not in (text := log.read_text(errors="replace")):
            raise RunFailed(f"The {name} did not start: {text.strip()[-500:]}")

    def read_notes(self) -> None:
        *lines, self._unread = (self._unread + self._notes.read()).split("\n")
        for node, at, kind, *numbers in map(str.split, lines):
            life = self.lives[int(node)]
            if kind == "step":
                life.steps.append(Step(float(at), *map(int, numbers)))
            elif kind == "ready":
                life.ready = min(life.ready, float(at))
            else:
                life.passing_memory = int(numbers[0])

    def _note_loss(self, node: int) -> None:
        self.lives[node].lost = min(self.lives[node].lost, time.time())


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
