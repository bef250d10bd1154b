"""Tuned Ray Train, on the same kind of Ray nodes as elastic-train.

Ray Train sees nodes come and go only every 20 s, which no setting changes.
"""

import shlex
import shutil
from collections.abc import Mapping

from autoscaler.local import LocalCluster, node_environment
from benchmarks.systems.base import PEER_LEAVES_AHEAD, System

_TUNING = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "2",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.5",
    "TORCH_PROCESS_GROUP_SHUTDOWN_TIMEOUT_S": "1",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
    # SIGTERM makes a node drain, which is Ray Train's notice.
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(PEER_LEAVES_AHEAD),
}


class RayTrain(System):
    sees_a_loss = 30.0
    mode = "elastic"
    settings = _TUNING

    def start(self) -> None:
        # A local cluster drops Ray's variables from its environment, so a wrapper around Python sets them.
        python = self.setting.scratch / "python"
        tuned = ["env", *map("=".join, self.settings.items()), self.setting.peers_python]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(tuned)} "$@"\n')
        python.chmod(0o700)
        self._cluster = LocalCluster(self.env | {"TORCHFT_USE_OTEL": "false"}, str(python))
        self.cleanup.callback(self._cluster.close)
        self.cleanup.callback(self._keep_logs)
        self._cluster.head.wait_until_up()
        storage = str(self.setting.scratch / "storage")
        command = [str(python), "-m", "benchmarks.jobs.ray_train_driver", str(self._cluster.port), storage, self.mode]
        env = node_environment({}, self._cluster.token) | {"RAY_TMPDIR": str(self._cluster.folder / "head")}
        # The controller runs on the driver's node, so connect the driver while the head is the only node.
        self.wait_for_line("driver", self.spawn("driver", command, env), "Connected.")

    def launch(self, node: int, env: Mapping[str, str]) -> int:
        return self._cluster.add_node(env=env).pid

    def _keep_logs(self) -> None:
        for log in self._cluster.folder.glob("*/session_2*/logs/train/*.log"):
            shutil.copy(log, self.setting.logs)


class RayTrainWithTorchft(RayTrain):
    """Survivors go on in place only while the number of workers is fixed, and notices are ignored in this mode."""

    in_place = True
    mode = "torchft"
    # The lighthouse is an actor that must run on the head, and cannot be scheduled on a head with no CPU.
    settings = _TUNING | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
