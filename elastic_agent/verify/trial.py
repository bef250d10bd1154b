"""Runs a script's first steps once under the real driver, and injects the disturbed run's faults."""

from __future__ import annotations

import asyncio
import contextlib
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from autoscaler.notices import Notice
from elastic_agent.agent.loop import Host
from elastic_agent.agent.supervisor import Launcher, Process
from elastic_agent.driver.journal import Journal, JournalRecord
from elastic_agent.driver.loop import DriverLoop
from elastic_agent.jobstore import download, runs
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.status import DriverStatus
from elastic_agent.storage import job_storage
from elastic_agent.verify import records
from elastic_agent.verify.nodes import LOOPBACK, LocalNodes
from elastic_agent.verify.records import FIRST, NEWCOMER, REPLACEMENT, Edge, Moment, Orders

# An interval so long that no checkpoint, restart or dropped worker happens unless the trial causes it.
_NEVER = 10**6
# How many seconds to wait for a checkpoint that the script saves by itself to be stored.
_OWN_SAVE = 5
_OWN_FRAME = re.compile(r'^  File "(<frozen runpy>|.*/elastic_agent/verify/\w+\.py)".*\n(    .*\n)*', re.MULTILINE)


@dataclass(frozen=True)
class TrialScript:
    """The script to verify. `target` is a path in `folder` or a module's name, and `files` are what `submit` sends."""

    target: str
    folder: Path
    files: list[Path]
    module: bool = False
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    resume_args: tuple[str, ...] = ()


@dataclass(frozen=True)
class TrialOutcome:
    """What a run recorded. `failure` says why the script failed or did not end, and is None otherwise."""

    moments: list[Moment]
    failure: str | None = None
    node: str = FIRST  # The node that was added last.
    files: Path | None = None  # The folder of the files that the script saved, if it got to its end.


class _Over(Exception):
    """The script will take no more steps."""


class Trial(LocalNodes):
    def __init__(self, script: TrialScript, orders: Orders, launcher: Launcher, gpu: str | None) -> None:
        super().__init__(Path(orders.folder), gpu)
        self._script, self._orders, self._launcher = script, orders, launcher
        self._newest = FIRST

    def run(self, timeout: float) -> TrialOutcome:
        spec = JobSpec(
            name="verify",
            script="elastic_agent.verify.probe",
            module=True,
            args=(self._script.target, *self._script.args),
            resume_args=self._script.resume_args,
            max_workers=2,
            checkpoint_every=_NEVER,
            heartbeat_timeout=_NEVER,
            step_timeout=_NEVER,
            storage_timeout=1,
            max_failures=0,
        )
        self.folder.mkdir()
        location = str(self.folder / "storage")
        self._begin(runs.claim_run(storage := job_storage(location, spec.name), spec, location), ())
        failure = asyncio.run(self._drive(timeout))
        (files := self.folder / "files").mkdir()
        with contextlib.suppress(ElasticError):  # The script may have written no files.
            download.fetch(storage, files, checkpoint=False, warn=lambda text: None)
        return TrialOutcome(records.read_moments(self.folder), failure, self._newest, None if failure else files)

    async def _drive(self, timeout: float) -> str | None:
        journal, identity = Journal(self.folder / "journal"), DriverStatus(pid=0, node=LOOPBACK)
        self._add(FIRST)
        self._driver = DriverLoop(JournalRecord.first(self._run, LOOPBACK), journal, self, identity)
        self._driving = asyncio.create_task(self._driver.run())
        try:
            with contextlib.suppress(_Over):
                await asyncio.wait_for(self._direct(), timeout)
        except TimeoutError:
            if list(self.folder.glob(f"{self._orders.steps - 1}-end-*.json")):
                return f"It has not ended after {timeout:g} s."
            raise ElasticError(
                f"After {timeout:g} s the script has done {self._driver.status().step} of {self._orders.steps} steps. "
                "If it is only slow, give a longer --timeout."
            ) from None
        finally:
            self._driving.cancel()
            self._kill(list(self._nodes))
            await asyncio.gather(self._driving, *self._agents.values(), return_exceptions=True)
        return None if self._driving.cancelled() else self._failure()

    async def _direct(self) -> None:
        """Injects the faults. The probe pauses the script at each of these points until the fault has happened."""
        orders = self._orders
        if orders.framework:
            await self._disturb_a_framework()
        elif orders.lose_at is not None:
            await self._reach(orders.lose_at - 1, "end", FIRST)
            self.notices[FIRST] = Notice(rebalance=True)  # This notice only triggers a checkpoint.
            await self._reach(orders.lose_at, "start", FIRST)
            await self._until(lambda: self._driver.status().checkpoint_step == orders.lose_at)
            self._kill([FIRST])
            self._add(REPLACEMENT)
        if orders.grow_at is not None and not orders.framework:
            await self._reach(orders.grow_at - 1, "end", REPLACEMENT)
            self._add(NEWCOMER)
        await self._until(lambda: False)

    async def _disturb_a_framework(self) -> None:
        """Loses all nodes, runs two workers, and loses their steps too, so their rounding cannot reach the files."""
        await self._until((held := self.folder / records.HELD).exists)
        with contextlib.suppress(TimeoutError):  # A script that saves for itself may have nothing to store yet.
            stored = self._until(lambda: self._driver.status().checkpoint_step is not None)
            await asyncio.wait_for(stored, None if held.read_text() else _OWN_SAVE)
        await self._replace(records.PAIR)
        await self._until((self.folder / records.RESIZED).exists)
        await self._replace([REPLACEMENT])

    async def _replace(self, nodes: Iterable[str]) -> None:
        self._kill(list(self._nodes))
        await self._until(lambda: not self._driver.status().workers)
        for node in nodes:
            self._add(node)

    async def _reach(self, step: int, edge: Edge, node: str) -> None:
        await self._until(records.moment_file(self.folder, step, edge, node).exists)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if (refusal := self.folder / records.REFUSED).exists():
                raise ElasticError(refusal.read_text())
            if self._driving.done():
                raise _Over
            await asyncio.sleep(0.02)

    def _failure(self) -> str | None:
        result = self._driving.result()
        if result.state == "succeeded":
            return None
        # Hide the probe's frames, and the mention of --max-failures, which the user did not choose here.
        reason = _OWN_FRAME.sub("", result.reason or "").replace(", and --max-failures is 0", "")
        return reason.replace(str(self._working_dir(self._newest)), str(self._script.folder))

    def _add(self, node: str) -> None:
        """Adds a node with its own copy of the code, so that what the script writes stays out of the user's folder."""
        for file in self._script.files:
            copy = self._working_dir(node) / file.relative_to(self._script.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        self._nodes.add(node)
        self._newest = node

    def _launch(self, command: list[str], env: dict[str, str], folder: Path) -> Process:
        return self._launcher(command, env, folder)

    def _host(self, node: str, launcher: Launcher, folder: Path) -> Host:
        torch = version("torch")
        return Host(node, LOOPBACK, self.gpu, torch, launcher, None, lambda: self.notices[node], folder, lambda: True)

    def _environment(self, node: str) -> dict[str, str]:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        nccl = {"NCCL_HOSTID": node, "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"} if self.gpu else {}
        orders = {records.ORDERS_VARIABLE: self._orders.to_json().decode(), records.NODE_VARIABLE: node}
        return self._script.env | nccl | orders
