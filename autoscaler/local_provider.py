"""A cloud on this machine, for Ray's own autoscaler. It refuses launches, and its nodes can be warned or lost.

The provider runs in the head's monitor process. `LocalCloud` steers it from outside, through a folder.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_NODE_STATUS, TAG_RAY_USER_NODE_TYPE

from autoscaler import subreaper
from autoscaler.local import HEAD_TYPE, LocalNode, node_environment, node_options

_CAPACITY, _NOTICE, _FROZEN, _PID = "capacity", "notice.json", "frozen", "pid"


@dataclass(frozen=True)
class CloudNode:
    folder: Path
    process: psutil.Process

    @property
    def warned(self) -> bool:
        return (self.folder / _NOTICE).exists()

    @property
    def frozen(self) -> bool:
        return (self.folder / _FROZEN).exists()

    def warn(self, seconds: float) -> None:
        _write(self.folder / _NOTICE, json.dumps({"deadline": time.time() + seconds}))

    def freeze(self) -> None:
        (self.folder / _FROZEN).touch()
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self.process.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()

    def kill(self) -> None:
        if self.process.is_running():  # psutil checks that the id has not been reused.
            subreaper.kill_tree(self.process.pid)


class LocalCloud:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def nodes(self) -> list[CloudNode]:
        found = []
        for file in sorted(self._folder.glob(f"n*/{_PID}")):
            with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
                if (process := psutil.Process(int(file.read_text()))).status() != psutil.STATUS_ZOMBIE:
                    found.append(CloudNode(file.parent, process))
        return found

    def set_capacity(self, nodes: int) -> None:
        """Launches are refused once this many unwarned nodes exist."""
        _write(self._folder / _CAPACITY, str(nodes))

    def has_capacity(self) -> bool:
        file = self._folder / _CAPACITY
        return not file.exists() or sum(not node.warned for node in self.nodes()) < int(file.read_text())


class LocalProvider(NodeProvider):
    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._folder = Path(provider_config["folder"])
        self._names = itertools.count(1)
        self._lock = threading.RLock()
        self._nodes: dict[str, tuple[LocalNode, str | None]] = {}
        self._tags = {"head": {TAG_RAY_NODE_KIND: "head", TAG_RAY_USER_NODE_TYPE: HEAD_TYPE}}

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        with self._lock:
            for name in [name for name, (node, _) in self._nodes.items() if not node.alive]:
                self.terminate_node(name)
            return [name for name in ("head", *self._nodes) if tag_filters.items() <= self._tags[name].items()]

    def create_node_with_resources_and_labels(
        self,
        node_config: dict[str, Any],
        tags: dict[str, str],
        count: int,
        resources: dict[str, float],
        labels: dict[str, str],
    ) -> None:
        with self._lock:
            for _ in range(count):
                free = [gpu for gpu in self.provider_config["gpus"] if gpu not in {g for _, g in self._nodes.values()}]
                if not LocalCloud(self._folder).has_capacity() or (resources.get("GPU") and not free):
                    raise NodeLaunchException("InsufficientCapacity", "No node is available.", None)
                self._launch(tags, int(resources["CPU"]), free[0] if resources.get("GPU") else None, labels)

    def terminate_node(self, node_id: str) -> None:
        with self._lock:
            if ended := self._nodes.pop(node_id, None):
                (self._folder / node_id / _PID).unlink()
                ended[0].kill()

    def node_tags(self, node_id: str) -> dict[str, str]:
        return self._tags[node_id]

    def set_node_tags(self, node_id: str, tags: dict[str, str]) -> None:
        self._tags[node_id].update(tags)

    def is_running(self, node_id: str) -> bool:
        return node_id == "head" or node_id in self._nodes

    def is_terminated(self, node_id: str) -> bool:
        return not self.is_running(node_id)

    def internal_ip(self, node_id: str) -> str:
        return "127.0.0.1"

    def external_ip(self, node_id: str) -> str:
        return "127.0.0.1"

    def _launch(self, tags: dict[str, str], cpus: int, gpu: str | None, labels: dict[str, str]) -> None:
        name, config = f"n{next(self._names)}", self.provider_config
        env = node_environment(os.environ, os.environ["RAY_AUTH_TOKEN"]) | {
            "HOME": config["home"],
            "PYTHONSAFEPATH": "",
            "CUDA_VISIBLE_DEVICES": gpu or "",
            "RAY_CLOUD_INSTANCE_ID": name,
            "RAY_NODE_TYPE_NAME": tags[TAG_RAY_USER_NODE_TYPE],
            "ELASTIC_TRAIN_NOTICE_FILE": str(self._folder / name / _NOTICE),
        }
        options = [*node_options(config["port"], cpus, gpu), "--labels=" + ",".join(map("=".join, labels.items()))]
        node = LocalNode(self._folder / name, options, env, config["python"])
        self._tags[name] = tags | {TAG_RAY_NODE_STATUS: "up-to-date"}
        self._nodes[name] = node, gpu
        _write(self._folder / name / _PID, str(node.pid))


def _write(file: Path, text: str) -> None:
    (partial := file.with_suffix(".partial")).write_text(text)
    partial.replace(file)
