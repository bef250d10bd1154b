"""elastic-train: real Ray nodes, and a job that is submitted from the command line."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from autoscaler.local import LocalCluster, node_environment
from benchmarks import jobs
from benchmarks.jobs.workload import CHECKPOINT
from benchmarks.systems.base import System

_COMMAND = str(Path(sys.executable).with_name("elastic-train"))
_JOBS = Path(jobs.__file__).parent
# A script that may have to restart has a spare process, which imports torch within so many seconds of its start.
_SPARES_START = 15.0


class Ours(System):
    in_place = True
    script = "elastic.py"
    options: tuple[str, ...] = ()

    def start(self) -> None:
        if self.work.group_size:
            self.calm = _SPARES_START
        # The path is relative, so that a script which saves for itself does so in its own node's folder.
        self._cluster = LocalCluster(self.env | {CHECKPOINT: "checkpoints/last.pt"})
        self.cleanup.callback(self._cluster.close)
        self._cluster.head.wait_until_up()
        client = node_environment({}, self._cluster.token) | {"RAY_ADDRESS": self._cluster.url}
        submit = [
            *(_COMMAND, "submit", str(_JOBS / self.script), "--name=bench", "--detach", *self.options),
            *(f"--storage={self.setting.scratch / 'storage'}", f"--checkpoint-every={self.work.checkpoint_every:f}s"),
            *(f"--workers=1:{self.work.micro_batches}", "--gpus-per-worker=0"),
        ]
        self.wait_for_line("submission", self.spawn("submission", submit, client), "Follow it with")
        self.cleanup.callback(self._keep_log, client)

    def launch(self, node: int, env: Mapping[str, str]) -> int:
        env = {**env, "ELASTIC_TRAIN_NOTICE_FILE": str(self._notice(node))}
        return self._cluster.add_node(cpus=self.work.workers_a_node, env=env).pid

    def warn(self, node: int, seconds: float) -> None:
        (partial := self._notice(node).with_suffix(".partial")).write_text(
            json.dumps({"deadline": time.time() + seconds})
        )
        partial.replace(self._notice(node))

    def _notice(self, node: int) -> Path:
        return self.setting.scratch / f"notice-{node}.json"

    def _keep_log(self, client: Mapping[str, str]) -> None:
        with (self.setting.logs / "job.log").open("wb") as log:
            subprocess.run([_COMMAND, "logs", "bench"], env={**self.env, **client}, stdout=log, stderr=log, timeout=60)


class OursWithShortTimeout(Ours):
    options = ("--heartbeat-timeout=1s",)


class OursUnchanged(Ours):
    in_place = False
    calm = _SPARES_START
    script = "ddp.py"


class OursWithTrainer(Ours):
    calm = _SPARES_START
    script = "with_trainer.py"


class OursWithLightning(Ours):
    calm = _SPARES_START
    script = "with_lightning.py"
