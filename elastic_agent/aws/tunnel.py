"""An SSH tunnel to the dashboard of a `ray up` cluster, which listens only on the head's loopback."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from autoscaler.local import free_ports
from elastic_agent.aws import cluster_file, head
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.storage.environment import home

_TIMEOUT = 20.0
_RETRY_AFTER = 1.0
# The shell becomes ssh, and leaves a child that kills their process group once this process's end of a pipe closes.
# So ssh and its proxy command end even if this process is killed, with no call that only Linux has.
_ENDS_WITH_ITS_INPUT = 'exec 3<&0; { read _ <&3; kill -s KILL 0; } & exec "$@" </dev/null 3<&-'


@contextlib.contextmanager
def connect(file: Path) -> Iterator[tuple[str, str | None]]:
    """Gives the dashboard's URL and its token. The URL stays the same when ssh has to reconnect."""
    config = cluster_file.load(file)
    target, token = head.find(file, config), head.token(config)
    if not shutil.which("ssh"):
        raise ElasticError("There is no `ssh` on the PATH to reach the cluster with. Install OpenSSH's client.")
    (port,) = free_ports(1)
    with tempfile.TemporaryFile() as log, contextlib.closing(_Ssh(_command(target, port), log)) as ssh:
        if not ssh.wait_for(port):
            log.seek(0)
            cause = (log.read().decode(errors="replace").strip().splitlines() or ["no answer"])[-1].rstrip(".")
            raise ElasticError(
                f"Cannot reach the cluster's head at {target.ip}: {cause}. Check that its security group lets this "
                f"machine in on port 22, and that `ray attach {shlex.quote(str(file))}` works."
            )
        ssh.keep_up()
        yield f"http://127.0.0.1:{port}", token


class _Ssh:
    def __init__(self, command: list[str], log: IO[bytes]) -> None:
        self._command, self._log = command, log
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._reconnect, daemon=True)
        self._process = self._start()

    def wait_for(self, port: int) -> bool:
        """ssh listens only once it has logged in."""
        deadline = time.monotonic() + _TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
                return True
            time.sleep(0.05)
        return False

    def keep_up(self) -> None:
        self._watcher.start()

    def close(self) -> None:
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join()
        self._end()

    def _end(self) -> None:
        if self._process.poll() is None:  # Closing the pipe is not enough if the program has forked.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _start(self) -> subprocess.Popen[bytes]:
        # ssh gets its own session, since after Ctrl-C the tunnel is still needed to cancel the job.
        return subprocess.Popen(
            ["/bin/sh", "-c", _ENDS_WITH_ITS_INPUT, "sh", *self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            start_new_session=True,
        )

    def _reconnect(self) -> None:
        while not self._closing.wait(_RETRY_AFTER):
            if self._process.poll() is not None:
                self._end()
                self._process = self._start()


def _command(target: head.Head, port: int) -> list[str]:
    known_hosts = home() / "known_hosts"
    known_hosts.parent.mkdir(parents=True, exist_ok=True)
    options = {
        "BatchMode": "yes",
        "IdentitiesOnly": "yes",
        "ConnectTimeout": "8",
        "ExitOnForwardFailure": "yes",
        "ServerAliveInterval": "5",
        "ServerAliveCountMax": "3",
        "ControlPath": "none",  # A shared connection would keep the port after this process ends.
        # Addresses pass from one instance to the next, so the host's key is remembered by instance.
        "HostKeyAlias": target.instance,
        "CheckHostIP": "no",
        "StrictHostKeyChecking": "accept-new",
        "UserKnownHostsFile": f'"{known_hosts}"',
        "LogLevel": "ERROR",
    }
    if target.proxy_command:
        options["ProxyCommand"] = target.proxy_command
    forward = f"127.0.0.1:{port}:127.0.0.1:8265"
    settings = [f"-o{name}={value}" for name, value in options.items()]
    return ["ssh", "-N", "-L", forward, "-i", str(target.key), "-l", target.user, *settings, target.ip]
