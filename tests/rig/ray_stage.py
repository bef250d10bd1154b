"""Runs jobs on a real Ray cluster, through the real command line."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import torch

from elastic_agent.client.jobs_api import Client
from tests.rig.story import JOBS, Director, arguments

COMMAND = [str(Path(sys.executable).with_name("elastic-train"))]


def cli(*args, env=None, cwd=None, command=COMMAND):
    """Runs `elastic-train`, and returns its exit code and its output: both streams, in the order written."""
    done = subprocess.run(
        [*command, *map(str, args)],
        env=os.environ | (env or {}),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout)
    return done.returncode, done.stdout


class Background:
    """An `elastic-train` command in the background, whose output can be read from `screen` while it runs."""

    def __init__(self, folder, *args, env=None):
        self._screen = folder / f"screen-{uuid.uuid4().hex[:6]}"
        with self._screen.open("w") as screen:
            self.process = subprocess.Popen(
                [*COMMAND, *map(str, args)],
                env=os.environ | (env or {}),
                stdout=screen,
                stderr=screen,
                start_new_session=True,
                # This test run may be a shell's background job, which inherits Ctrl-C as ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def screen(self):
        return self._screen.read_text()

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def close(self):
        self.process.kill()
        self.process.wait()
        print(self.screen)


class RayStage:
    """Offers Stage's methods on real Ray. The head is shared between tests, and the nodes are this test's own."""

    def __init__(self, cluster, folder, storage):
        self.cluster, self.folder, self.location = cluster, folder, storage
        self.name = f"job-{uuid.uuid4().hex[:6]}"
        self.env = {"RAY_ADDRESS": cluster.url, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": cluster.token}
        self.nodes, self._frozen = {}, {}
        self._client = Client(cluster.url, cluster.token)

    def cli(self, *args):
        return cli(*args, env=self.env)

    def submit_args(self, script, *options):
        return "submit", script, "--name", self.name, "--storage", self.location, *options

    def train(self, recipe, *cues, options=()):
        director = Director(self, cues, self.folder)
        self.trace = director.trace
        env = [part for setting in director.env.items() for part in ("--env", "=".join(setting))]
        with contextlib.closing(director):
            ending = self.cli(*self.submit_args(JOBS / "train.py", *options, *env, "--", *arguments(recipe)))
        director.check()
        return ending

    def output(self, name="result.pt"):
        assert self.cli("download", self.name, "--output", self.folder / "download")[0] == 0
        return torch.load(self.folder / "download" / name)

    def status(self):
        return self._client.status(self._client.find(self.name))

    def status_json(self):
        code, screen = self.cli("status", self.name, "--json")
        assert code == 0
        return json.loads(screen)

    def add(self, *nodes, **options):
        for node in nodes:
            self.nodes[node] = self.cluster.add_node(**options | {"env": {"STORY_NODE": node} | options.get("env", {})})

    def kill(self, node):
        self.cluster.kill_node(self.nodes.pop(node))

    def kill_all(self):
        for node in self.nodes:  # Freeze all first, or the last to die could regroup and go on.
            self.freeze(node)
        for node in list(self.nodes):
            self.kill(node)

    def kill_fleet(self):
        processes = psutil.Process(self.cluster.head.pid).children(recursive=True)
        (fleet,) = [each for each in processes if "ray::Fleet" in each.name()]
        fleet.kill()

    def freeze(self, node):
        self._frozen[node] = psutil.Process(self.nodes[node].pid).children(recursive=True)
        self._signal(node, signal.SIGSTOP)

    def wake(self, node):
        self._signal(node, signal.SIGCONT)

    def _signal(self, node, number):
        for process in self._frozen[node]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
