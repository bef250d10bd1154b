"""Gives the node a Python with the job's packages. The first agent to take the lock makes it for all."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from elastic_agent.agent.node_folder import exclusively
from elastic_agent.agent.worker_process import PYTHON_VARIABLE
from elastic_agent.filesync.node import NodeFiles
from elastic_agent.packages.installer import Installer
from elastic_agent.packages.node_packages import NodePackages
from elastic_agent.packages.uv import MOST_SECONDS, InstallError, Uv
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.packages import PackageLock


async def provide(
    order: m.Install, node: NodeFiles, env: Mapping[str, str], send: Callable[[m.Message], None]
) -> tuple[m.Installed | m.InstallFailed, dict[str, str]]:
    """Returns the report for the driver, and the variables with which workers are to start."""
    folder, env = node.folder / "packages", {**os.environ, **env}
    try:
        folder.mkdir(exist_ok=True)
        async with asyncio.timeout(MOST_SECONDS) as waiting, exclusively(folder / "lock") as held:
            waiting.reschedule(None)  # From here on, `Uv` keeps the time, and can say what it was doing.
            if order.settled and order.lock and (noted := _place(folder, order.lock).with_suffix(".json")).exists():
                report = m.Installed.from_json(noted.read_bytes())
            else:
                uv = Uv(folder, node.submitted, env, held.fileno(), lambda line: send(m.Installing(doing=line)))
                report = await _install(order, uv, folder, node.root)
    except TimeoutError:
        return m.InstallFailed(reason=f"Another worker there had not finished after {MOST_SECONDS:g} s."), {}
    except Exception as error:  # An agent that died of it would be replaced for ever.
        return m.InstallFailed(reason=str(error) if isinstance(error, InstallError | OSError) else repr(error)), {}
    if report.count is None:
        return report, {}
    scripts = _place(folder, report.lock) / "bin"
    return report, {PYTHON_VARIABLE: str(scripts / "python"), "PATH": f"{scripts}{os.pathsep}{env.get('PATH', '')}"}


async def _install(order: m.Install, uv: Uv, folder: Path, working_dir: Path) -> m.Installed:
    installer = Installer(order.lines, await asyncio.to_thread(NodePackages), uv, folder)
    if not (lock := order.lock) or not (order.settled or lock.request == installer.request):
        lock = await installer.resolve(lock)
    (place := _place(folder, lock)).with_suffix(".json").unlink(missing_ok=True)
    count = await installer.install(lock, place, working_dir)
    report = m.Installed(lock=lock, count=count, unmet=tuple(installer.unmet(lock)))
    (draft := place.with_suffix(".new")).write_bytes(report.to_json())
    draft.replace(place.with_suffix(".json"))
    return report


def _place(folder: Path, lock: PackageLock) -> Path:
    """An agent that was dropped while it resolved may have installed another lock than the job's."""
    return folder / hashlib.sha256(lock.to_json()).hexdigest()[:12]
