"""Puts a job's --data on the node. The first agent to take a folder's lock copies it, and the others find it there."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO

from elastic_agent import retries
from elastic_agent.agent import data_copier
from elastic_agent.agent.node_folder import exclusively
from elastic_agent.filesync.scope import PARTIAL
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import DataSource, Run
from elastic_agent.storage.mirror import READERS_LOCK

_ATTEMPTS = 3


class _CopierDied(Exception):
    pass


class NodeData:
    def __init__(self, run: Run, working_dir: Path, send: Callable[[m.Message], None]) -> None:
        self._run, self._working_dir, self._send = run, working_dir, send

    async def provide(self) -> None:
        """Copies each source in turn. It then keeps other jobs from replacing them, until it is cancelled."""
        with contextlib.ExitStack() as reading:
            for number, source in enumerate(self._run.spec.data):
                try:
                    result = await self._provide(number, source, reading)
                except OSError as error:
                    result = data_copier.unusable_disk(source.url, error)
                except _CopierDied as error:
                    result = m.DataFailed(url=source.url, reason=str(error))
                self._send(result)
                if isinstance(result, m.DataFailed):
                    return
            self._send(m.DataReady())
            await asyncio.Event().wait()

    async def _provide(self, number: int, source: DataSource, reading: contextlib.ExitStack) -> m.Message:
        if source.is_in_working_dir:  # The script must not see the lock and the partial copy among its own files.
            folder, aside = self._working_dir / source.folder, self._working_dir.with_name(f"data-{number}")
        else:
            folder = Path(os.path.realpath(os.path.expanduser(source.folder)))
            aside = folder.with_name(f"{PARTIAL}data-{folder.name}")
        aside.mkdir(parents=True, exist_ok=True)
        order = data_copier.CopyOrder(
            url=source.url, folder=str(folder), aside=str(aside), timeout=self._run.spec.storage_timeout
        )
        async with exclusively(aside / "copy.lock") as lock:
            # The last copy's result serves the same run's other agents, so that they need not list the source.
            noted, this_run = aside / "result", f"{self._run.id} ".encode()
            if folder.is_dir() and noted.exists() and (note := noted.read_bytes()).startswith(this_run):
                result = m.decode(note.removeprefix(this_run))
            else:
                noted.unlink(missing_ok=True)
                result = await retries.retry_async(lambda: self._copy(order, lock), _CopierDied, attempts=_ATTEMPTS)
                if isinstance(result, m.DataFailed):
                    return result
                (draft := aside / "result.new").write_bytes(this_run + result.encode())
                draft.replace(noted)
            fcntl.flock(reading.enter_context((aside / READERS_LOCK).open("a")), fcntl.LOCK_SH)
            return result

    async def _copy(self, order: data_copier.CopyOrder, lock: IO[str]) -> m.Message:
        """The copier inherits the lock, so no second copy begins while that of a dead agent is still writing."""
        command = sys.executable, "-P", "-m", data_copier.__name__, order.to_json()
        pipe = asyncio.subprocess.PIPE
        copier = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, pass_fds=[lock.fileno()])
        assert copier.stdout
        try:
            while (line := await copier.stdout.readline()).endswith(b"\n"):
                if not isinstance(message := m.decode(line), m.DataProgress) or message.whole:
                    return message
                self._send(message)
            code = await copier.wait()
            raise _CopierDied(f"The copying process keeps ending with code {code}. See Ray's log on that node.")
        finally:
            with contextlib.suppress(ProcessLookupError):
                copier.kill()
            await copier.wait()
