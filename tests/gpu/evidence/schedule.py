"""Divides the time among the stages, and runs each part in a process tree that ends at its deadline."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import psutil

from autoscaler import subreaper
from elastic_agent.processes import descendants
from tests.gpu import wheels
from tests.gpu.evidence.report import NOT_RUN, OUT_OF_TIME, PASSED
from tests.gpu.evidence.stages import PLANNED_SECONDS

_STACK_SIGNAL = 44  # A real-time signal, beside the one that agents use.
# Ending a part takes these times: for its stacks, for its job's log after an interrupt, and for the kill.
_STACKS, _INTERRUPT, _KILL = 1.0, 2.0, 1.0


class Schedule:
    def __init__(self, report, scratch, site, began, seconds):
        self.stopped = threading.Event()
        self._report, self._scratch, self._site, self._numbers = report, scratch, site, itertools.count()
        # The margin is for Python's start, the summary, and removing large checkpoints.
        self._end = began + seconds - min(10, 1 + seconds / 50)
        self._stretch = max(1, seconds / PLANNED_SECONDS)

    def run(self, texts):
        """`texts` has, for each stage, the texts of which a part's name must hold one."""
        for stage in texts:
            self._report.plan(stage.name, _chosen(stage.parts, texts[stage]) if stage.parts else ["list"])
        # Time that a stage leaves goes to the later ones, and in the end to the parts that found none.
        for last_round in (False, True):
            waiting = [stage for stage in texts if self._report.parts(stage.name, NOT_RUN)]
            for index, stage in enumerate(waiting):
                share = 1 if last_round else stage.share / sum(each.share for each in waiting[index:])
                end = time.monotonic() + share * (self._end - time.monotonic())
                self._run_stage(stage, texts[stage], end)

    def _run_stage(self, stage, texts, end):
        def run_if_there_is_time(index, part):
            left = end - _STACKS - _INTERRUPT - _KILL - time.monotonic()
            # A part that is cut short wastes its time, but every stage gets a try.
            if left > (stage.part_seconds / 4 if index else 1) and not self.stopped.is_set():
                self._run_part(stage, part, left)

        if not stage.parts and "list" in self._report.parts(stage.name, NOT_RUN):
            run_if_there_is_time(0, "list")
            listed = [part for each in self._report.records(stage.name, "list") for part in each.get("parts", ())]
            if not self._report.parts(stage.name, PASSED):
                return
            if not (chosen := _chosen(listed, texts)):
                self._report.end(stage.name, "list", "failed", 0, f"No part has {' or '.join(texts)} in its name.")
            self._report.plan(stage.name, chosen)
        with ThreadPoolExecutor(min(stage.at_once, max(1, len(os.sched_getaffinity(0)) // 4))) as pool:
            list(pool.map(run_if_there_is_time, itertools.count(), self._report.parts(stage.name, NOT_RUN)))

    def _run_part(self, stage, part, left):
        # The name is short, since the paths of Unix sockets begin with it.
        folder = self._scratch / str(next(self._numbers))
        for name in ("logs", "work"):
            (folder / name).mkdir(parents=True)
        began, limit, logs = time.monotonic(), stage.part_seconds * self._stretch, folder / "logs"
        deadline = began + min(limit, left)
        command = [sys.executable, "-m", "tests.gpu.evidence.part", f"{stage.package}.{stage.name}", part]
        with open(logs / "output", "ab") as output:
            tree = subprocess.Popen(
                subreaper.wrapped(command),
                cwd=wheels.ROOT,
                env=self._environment(folder, deadline),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        collect = self._report.begin(stage.name, part, logs)
        while not _ends_within(tree, min(0.5, deadline - time.monotonic())):
            collect()
            if time.monotonic() >= deadline or self.stopped.is_set():
                outcome = "stopped" if self.stopped.is_set() else "hung" if limit <= left else OUT_OF_TIME
                _end_with_stacks(tree, logs, collect)
                break
        else:
            outcome = "failed" if tree.returncode else PASSED
        collect(everything=True)
        reason = (logs / "reason").read_text() if (logs / "reason").exists() else f"Exit code {tree.returncode}."
        self._report.end(stage.name, part, outcome, time.monotonic() - began, reason if outcome == "failed" else None)
        shutil.rmtree(folder, ignore_errors=True)

    def _environment(self, folder, deadline):
        return {"NCCL_DEBUG": "INFO", **os.environ} | {
            "EVIDENCE_FOLDER": str(folder / "work"),
            "EVIDENCE_LOGS": str(folder / "logs"),
            "EVIDENCE_DEADLINE": str(deadline),
            "EVIDENCE_STACK_SIGNAL": str(_STACK_SIGNAL),
            "NCCL_DEBUG_TIMESTAMP_LEVELS": "ALL",
            "NCCL_DEBUG_FILE": str(folder / "logs/%p.nccl"),
            "PYTHONPATH": wheels.python_path(Path(__file__).with_name("startup"), self._site),
            "PYTHONUNBUFFERED": "1",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Workers are forked from a process that must not start CUDA.
            "STORY_SECONDS": "86400",  # The rig's own limit would kill the workers before their stacks are taken.
            "TEST_DEVICE": "cpu" if self._report.rehearsal else "cuda",
            "TMPDIR": str(folder),
            **({"CUDA_VISIBLE_DEVICES": ""} if self._report.rehearsal else {}),
            **_bytecode_cache(self._scratch),
        }


def _bytecode_cache(scratch):
    """uv installs no bytecode, and images often forbid writing any. Each part would then compile torch again."""
    if (torch := find_spec("torch")) and torch.cached and os.path.exists(torch.cached):
        return {}
    return {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}


def _chosen(parts, texts):
    return [part for part in parts if any(text in part.lower() for text in texts)]


def _ends_within(tree, seconds):
    with contextlib.suppress(subprocess.TimeoutExpired):
        tree.wait(max(0, seconds))
    return tree.returncode is not None


def _end_with_stacks(tree, logs, collect):
    """Never waits for long, since a process that is stuck in the GPU's driver cannot be killed."""
    for pid in descendants(tree.pid)[1:]:  # The first is the inner subreaper.
        # A process with no such file is not Python, and the signal would kill it.
        if (stacks := logs / f"{pid}.stacks").exists():
            with contextlib.suppress(psutil.Error), stacks.open("a") as file:
                process = psutil.Process(pid)
                print(f"Process {pid}, a child of {process.ppid()}, is {process.status()}.", file=file, flush=True)
                process.send_signal(_STACK_SIGNAL)
    time.sleep(_STACKS)
    collect()
    if main := subreaper.command_process(tree.pid):
        with contextlib.suppress(psutil.Error):
            main.send_signal(signal.SIGINT)
    if not _ends_within(tree, _INTERRUPT):
        tree.send_signal(signal.SIGHUP)
        _ends_within(tree, _KILL)
