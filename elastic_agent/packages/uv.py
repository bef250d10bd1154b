"""Runs uv on a node, for the agent."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import re
import shutil
import signal
import sys
import sysconfig
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from autoscaler import subreaper
from elastic_agent import retries
from elastic_agent.protocol.packages import LOGIN_PREFIX

_ATTEMPTS, _LAST_LINES = 3, 25
# A build from source may be slow, but a node must not be billed for ever for one that hangs.
MOST_SECONDS = 3600.0
_QUIET = {"NO_COLOR": "1", "UV_NO_PROGRESS": "1", "UV_NO_WRAP": "1", "GIT_TERMINAL_PROMPT": "0", "PIP_NO_INPUT": "1"}
_FROM_PIP = {"PIP_INDEX_URL": "UV_INDEX_URL", "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL", "PIP_CERT": "SSL_CERT_FILE"}


class InstallError(Exception):
    """Its text is the tool's last lines."""


class NoSolution(InstallError):
    pass


class _MayPass(InstallError):
    pass


class Uv:
    def __init__(self, folder: Path, cwd: Path, env: Mapping[str, str], lock: int, say: Callable[[str], None]) -> None:
        """Each process inherits the descriptor `lock`, so that none begins while that of a dead agent still writes."""
        self._folder, self.cwd, self._lock, self._say = folder, cwd, lock, say
        self.env = {ours: env[pips] for pips, ours in _FROM_PIP.items() if pips in env} | dict(env) | _QUIET
        # uv expands a line only once, and a login may have a variable of its own, as in ${TOKEN}:x-oauth-basic.
        self.env |= {name: self.expanded(value) for name, value in env.items() if name.startswith(LOGIN_PREFIX)}
        self._deadline = time.monotonic() + MOST_SECONDS
        if not os.access(os.path.expanduser("~"), os.W_OK):
            self.env.setdefault("UV_CACHE_DIR", str(folder / "cache"))

    def expanded(self, text: str) -> str:
        return re.sub(r"\$\{(\w+)\}", lambda variable: self.env.get(variable[1], variable[0]), text)

    async def run(self, *arguments: str | Path) -> None:
        command = [await self._find(), *map(str, arguments)]
        await retries.retry_async(lambda: self._run(command), _MayPass, attempts=_ATTEMPTS)

    async def _find(self) -> str:
        """A node with no uv gets one for this job, outside its own Python."""
        own = self._folder / "uv"
        places = os.pathsep.join([sysconfig.get_path("scripts"), self.env.get("PATH", ""), str(own / "bin")])
        if found := shutil.which("uv", path=places):
            return found
        try:
            await self._run([sys.executable, "-P", "-m", "pip", "install", "--upgrade", "--target", str(own), "uv"])
        except InstallError as error:
            raise InstallError(f"It has no uv, and pip could not fetch it. Install uv there.\n{error}") from None
        return str(own / "bin/uv")

    async def _run(self, command: Sequence[str]) -> None:
        python, *wrapped = subreaper.wrapped(list(command))
        process = await asyncio.create_subprocess_exec(
            *(python, "-P", *wrapped),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
            cwd=self.cwd,
            env=self.env,
            pass_fds=[self._lock],
            start_new_session=True,
            limit=2**24,
        )
        assert process.stderr
        last = collections.deque[str](maxlen=_LAST_LINES)
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                async for data in process.stderr:
                    if line := re.sub(r"(?<=://)[^/\s]+@", "", data.decode(errors="replace").rstrip())[:2000]:
                        last.append(line)
                        if re.match(r"\s*(Downloading|Building|Updating) ", line):
                            self._say(line.strip())
                code = await process.wait()
        except TimeoutError:
            raise InstallError("\n".join([*last, f"It had not finished after {MOST_SECONDS:g} s."])) from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(signal.SIGHUP)  # The subreaper then ends all that the command has started.
        if code:
            text = "\n".join(last) or f"It ended with code {code}."
            raise NoSolution(text) if "No solution found" in text else _MayPass(text)
