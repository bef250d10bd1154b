"""Tuned torchrun: a rendezvous store that outlives the nodes, and an agent on each."""

import sys
from collections.abc import Mapping

import torch.distributed as dist

from benchmarks.systems.base import System

_RENDEZVOUS = "is_host=0,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"


class Torchrun(System):
    module = "ddp"

    def start(self) -> None:
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def launch(self, node: int, env: Mapping[str, str]) -> int:
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"),
            *(f"--nnodes=1:{self.work.micro_batches}", "--nproc-per-node=1", "--max-restarts=1000000"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self._store.port}", f"--rdzv-conf={_RENDEZVOUS}"),
            *("--rdzv-id=bench", f"--log-dir={self.setting.scratch}", "-m", f"benchmarks.jobs.{self.module}"),
        ]
        # Without this, a join ends the job.
        return self.spawn(f"node-{node}", command, {**env, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}).pid


class TorchrunWithTrainer(Torchrun):
    module = "with_trainer"


class TorchrunWithLightning(Torchrun):
    module = "with_lightning"
