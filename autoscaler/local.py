"""A Ray head and nodes on this machine that contact nothing outside it and touch no other cluster."""

from __future__ import annotations

import itertools
import json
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
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from autoscaler import node_types, subreaper

_START_DEADLINE = 120.0
_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback anywhere.
    "RAY_USAGE_STATS_ENABLED": "0",
    # The head reports once that statistics are off. This is no URL, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "ELASTIC_TRAIN_DETECT_CLOUD": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


HEAD_TYPE, _NODE_TYPE = "head", "local"
_AUTOSCALER_SETTINGS = {
    "RAY_enable_autoscaler_v2": "1",
    # Ray's monitor is a script beside an autoscaler.py, which would hide this package.
    "PYTHONSAFEPATH": "1",
    "RAY_CLOUD_INSTANCE_ID": "head",
    "RAY_NODE_TYPE_NAME": HEAD_TYPE,
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    # A silent node is replaced after about 10 s, and not a minute.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
}


@dataclass(frozen=True)
class Autoscaling:
    """Nodes of one kind, launched by Ray's autoscaler. With `gpus`, each node takes one of them."""

    cpus: int
    gpus: list[str]
    max_nodes: int


class RayStartFailed(Exception):
    pass


class LocalNode:
    """One `ray start` and the processes that it spawns. The file `hold` stays open until they have all ended."""

    def __init__(
        self, folder: Path, options: list[str], env: Mapping[str, str], python: str, hold: IO[bytes] | None = None
    ) -> None:
        folder.mkdir()
        self._log = folder / "start.log"
        command = [
            *(python, "-u", "-P", str(Path(__file__).with_name("ray_private.py"))),
            *("start", "--block", "--disable-usage-stats"),
            *("--node-ip-address=127.0.0.1", f"--temp-dir={folder}", "--object-store-memory=100000000"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *("--include-log-monitor=false", *options),
        ]
        with self._log.open("wb") as log:
            # The node gets its own session, so that Ctrl-C reaches only the program that owns the cluster.
            self._subreaper = subprocess.Popen(
                subreaper.wrapped(command),
                env={**env, "RAY_TMPDIR": str(folder)},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=[hold.fileno()] if hold else [],
            )
        self.pid = self._subreaper.pid

    @property
    def alive(self) -> bool:
        return self._subreaper.poll() is None

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + _START_DEADLINE
        while "Ray runtime started" not in (log := self._log.read_text(errors="replace")):
            if self._subreaper.poll() is not None or time.monotonic() > deadline:
                raise RayStartFailed(f"Ray did not start:\n{log[-2000:]}")
            time.sleep(0.1)

    def kill(self) -> None:
        if self._subreaper.poll() is None:
            subreaper.kill_tree(self.pid)
            self._subreaper.wait()


class LocalCluster:
    def __init__(
        self, env: Mapping[str, str] | None = None, python: str = sys.executable, autoscaling: Autoscaling | None = None
    ) -> None:
        self._python = python
        self.token = secrets.token_hex(32)
        self.nodes: list[LocalNode] = []
        # $TMPDIR is not used, since Ray's socket paths must stay under 108 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="et-", dir="/tmp"))
        # If this process is killed, the pipe closes with the last node, and the folder goes.
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", 'read _; rm -rf -- "$0"', self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._names = itertools.count(1)
        self._env = node_environment(os.environ if env is None else env, self.token)
        self.port, dashboard, client = free_ports(3)
        self.url = f"http://127.0.0.1:{dashboard}"
        # The head asks the clouds' metadata services where it is, unless its home holds this file.
        config = self.folder / "ray_bootstrap_config.yaml"
        config.write_text(json.dumps(self._autoscaler_config(autoscaling) if autoscaling else {}))
        options = [
            f"--port={self.port}",
            f"--dashboard-port={dashboard}",
            f"--ray-client-server-port={client}",
        ]
        head_env = {
            "HOME": str(self.folder),
            "PYTHONUSERBASE": site.getuserbase(),
            node_types.CONFIG_VARIABLE: str(config),
        }
        if autoscaling:
            options.append(f"--autoscaling-config={config}")
            head_env |= _AUTOSCALER_SETTINGS | {node_types.MAX_NODES_VARIABLE: str(autoscaling.max_nodes)}
        self.head = LocalNode(
            self.folder / "head",
            ["--head", "--num-cpus=0", "--num-gpus=0", *options],
            self._env | head_env,
            python,
            self._sweeper.stdin,
        )

    def add_node(self, cpus: int = 1, gpu: str | None = None, env: Mapping[str, str] | None = None) -> LocalNode:
        """`gpu` is an entry of CUDA_VISIBLE_DEVICES. The head must be up."""
        node = LocalNode(
            self.folder / f"n{next(self._names)}",
            node_options(self.port, cpus, gpu),
            self._env | {"CUDA_VISIBLE_DEVICES": gpu or "", **(env or {})},
            self._python,
            self._sweeper.stdin,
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
        shutil.rmtree(self.folder, ignore_errors=True)
        with self._sweeper:
            self._sweeper.kill()

    def _autoscaler_config(self, nodes: Autoscaling) -> dict[str, object]:
        with_replacements = 2 * nodes.max_nodes
        provider = {
            "type": "external",
            "module": "autoscaler.local_provider.LocalProvider",
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "folder": str(self.folder),
            "port": self.port,
            "python": self._python,
            "home": os.path.expanduser("~"),
            "gpus": nodes.gpus,
        }
        node = {
            "resources": {"CPU": nodes.cpus} | ({"GPU": 1} if nodes.gpus else {}),
            "labels": {node_types.TYPE_LABEL: _NODE_TYPE},
            "max_workers": with_replacements,
            "node_config": {},
        }
        head = {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}}
        # Ray fills in no defaults for a provider of one's own.
        commands = ("setup", "head_setup", "worker_setup", "initialization", "head_start_ray", "worker_start_ray")
        return {
            **{f"{name}_commands": [] for name in commands},
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            "cluster_name": self.folder.name.replace("_", "-"),
            "provider": provider,
            "max_workers": with_replacements,
            "idle_timeout_minutes": 0.5,
            "upscaling_speed": 100,
            "head_node_type": HEAD_TYPE,
            "available_node_types": {HEAD_TYPE: head, _NODE_TYPE: node},
        }


def node_options(head_port: int, cpus: int, gpu: str | None) -> list[str]:
    return [f"--address=127.0.0.1:{head_port}", f"--num-cpus={cpus}", f"--num-gpus={int(gpu is not None)}"]


def node_environment(env: Mapping[str, str], token: str) -> dict[str, str]:
    isolated = {name: value for name, value in env.items() if not name.startswith("RAY_")} | _SETTINGS
    if "AWS_EC2_METADATA_SERVICE_ENDPOINT" not in isolated:
        isolated.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return isolated | loopback_bypasses_proxy(env) | {"RAY_AUTH_TOKEN": token}


def loopback_bypasses_proxy(env: Mapping[str, str]) -> dict[str, str]:
    hosts = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1,localhost"]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def free_ports(count: int) -> list[int]:
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports
