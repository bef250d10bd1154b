"""A Ray head and nodes on this machine that contact nothing outside it and touch no other cluster."""

from __future__ import annotations

import itertools
import os
import secrets
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from autoscaler import keeper

_START_DEADLINE = 120.0
_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback anywhere.
    "RAY_USAGE_STATS_ENABLED": "0",
    # The head reports once that statistics are off. This is no URL, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class RayStartFailed(Exception):
    pass


class LocalNode:
    """One `ray start`, with all that it spawns."""

    def __init__(self, folder: Path, options: list[str], env: Mapping[str, str], python: str) -> None:
        folder.mkdir()
        self._log = folder / "start.log"
        command = [
            *(
                python,
                "-u",
                "-P",
                str(Path(__file__).with_name("ray_private.py")),
                "start",
                "--block",
                "--disable-usage-stats",
            ),
            *("--node-ip-address=127.0.0.1", f"--temp-dir={folder}", "--object-store-memory=100000000"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *("--include-log-monitor=false", *options),
        ]
        with self._log.open("wb") as log:
            # A session of its own, so that Ctrl-C reaches only the program that owns the cluster.
            self._keeper = subprocess.Popen(
                keeper.kept(command),
                env={**env, "RAY_TMPDIR": str(folder)},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._keeper.pid

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + _START_DEADLINE
        while "Ray runtime started" not in (log := self._log.read_text(errors="replace")):
            if self._keeper.poll() is not None or time.monotonic() > deadline:
                raise RayStartFailed(f"Ray did not start:\n{log[-2000:]}")
            time.sleep(0.1)

    def kill(self) -> None:
        if self._keeper.poll() is None:
            keeper.kill_tree(self.pid)
            self._keeper.wait()


class LocalCluster:
    def __init__(self, env: Mapping[str, str] | None = None, python: str = sys.executable) -> None:
        self._python = python
        self.token = secrets.token_hex(32)
        self.nodes: list[LocalNode] = []
        # Not $TMPDIR: Ray's socket paths must stay under 108 bytes.
        self._folder = Path(tempfile.mkdtemp(prefix="et-", dir="/tmp"))
        self._names = itertools.count(1)
        self._env = _isolated(os.environ if env is None else env) | {"RAY_AUTH_TOKEN": self.token}
        self._port, dashboard, client = _free_ports(3)
        self.url = f"http://127.0.0.1:{dashboard}"
        # The head asks the clouds' metadata services where it is, unless its home holds this file.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        options = [
            f"--port={self._port}",
            f"--dashboard-port={dashboard}",
            f"--ray-client-server-port={client}",
        ]
        self.head = LocalNode(
            self._folder / "head",
            ["--head", "--num-cpus=0", "--num-gpus=0", *options],
            self._env | {"HOME": str(self._folder), "PYTHONUSERBASE": site.getuserbase()},
            python,
        )

    def add_node(self, cpus: int = 1, gpu: str | None = None, env: Mapping[str, str] | None = None) -> LocalNode:
        """`gpu` is an entry of CUDA_VISIBLE_DEVICES. The head must be up."""
        node = LocalNode(
            self._folder / f"n{next(self._names)}",
            [f"--address=127.0.0.1:{self._port}", f"--num-cpus={cpus}", f"--num-gpus={int(gpu is not None)}"],
            self._env | {"CUDA_VISIBLE_DEVICES": gpu or "", **(env or {})},
            self._python,
        )
        self.nodes.append(node)
        return node

    def kill_node(self, node: LocalNode) -> None:
        node.kill()
        self.nodes.remove(node)

    def close(self) -> None:
        for node in [*self.nodes, self.head]:
            node.kill()
        self.nodes.clear()
        shutil.rmtree(self._folder, ignore_errors=True)


def _isolated(env: Mapping[str, str]) -> dict[str, str]:
    isolated = {name: value for name, value in env.items() if not name.startswith("RAY_")} | _SETTINGS
    if "AWS_EC2_METADATA_SERVICE_ENDPOINT" not in isolated:
        isolated.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return isolated | loopback_bypasses_proxy(env)


def loopback_bypasses_proxy(env: Mapping[str, str]) -> dict[str, str]:
    hosts = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1,localhost"]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _free_ports(count: int) -> list[int]:
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports
