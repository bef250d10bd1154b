"""A Ray head and its nodes, each on a host of its own."""

import os
import secrets
import sys
from pathlib import Path

from autoscaler.local import node_environment
from tests.soak.host import Host


class Cluster:
    def __init__(self, folder, s3_url, workers_a_node):
        self._cpus = workers_a_node
        self._folder, token = folder, secrets.token_hex(32)
        # The first lets Ray listen on more than loopback.
        own = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "AWS_ENDPOINT_URL": s3_url}
        self._env = node_environment(os.environ, token) | own
        self.nodes = []
        self.head = self._start("head", "--head", "--num-cpus=0", "--dashboard-host=0.0.0.0")
        self.client_env = {
            "RAY_ADDRESS": f"http://{self.head.address}:8265",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
        }

    def is_up(self):
        assert self.head.running, f"Ray did not start:\n{self.head.screen}"
        return "Ray runtime started" in self.head.screen

    def add_node(self):
        self.nodes.append(self._start("node", f"--address={self.head.address}:6379", f"--num-cpus={self._cpus}"))
        return self.nodes[-1]

    def live_nodes(self):
        """Returns the nodes that are powered on, oldest first."""
        return [node for node in self.nodes if node.on]

    def hosts(self):
        return [host for host in (self.head, *self.nodes) if host.on]

    def power_off(self):
        for host in self.hosts():
            host.power_off()

    def _start(self, kind, *options):
        host = Host(kind, self._folder)
        command = [
            *(Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *options),
            *(f"--node-ip-address={host.address}", f"--temp-dir={host.folder}/ray", "--num-gpus=0"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *("--object-store-memory=100000000", "--include-log-monitor=false"),
        ]
        host.boot(command, self._env | {"RAY_TMPDIR": str(host.folder)})
        return host
