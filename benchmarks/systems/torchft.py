"""torchft: a lighthouse, and one replica on each node. torchrun starts the workers of a sharded replica."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.jobs.workload import LIGHTHOUSE_TUNING
from benchmarks.systems.base import System, free_port


class Torchft(System):
    in_place = True
    mode = "tuned"
    options: tuple[str, ...] = tuple(f"--{name}={value}" for name, value in LIGHTHOUSE_TUNING.items())

    def start(self) -> None:
        self._address = f"127.0.0.1:{free_port()}"
        program = str(Path(self.setting.peers_python).with_name("torchft_lighthouse"))
        command = [program, f"--bind={self._address}", "--min_replicas=1", *self.options]
        self.wait_for_line("lighthouse", self.spawn("lighthouse", command, {}), "Lighthouse listening")

    def launch(self, node: int, env: Mapping[str, str]) -> int:
        command = [self.setting.peers_python]
        if size := self.work.group_size:
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={size}", f"--log-dir={self.setting.scratch}"]
            command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command += ["-m", "benchmarks.jobs.torchft_replica", f"http://{self._address}", self.mode]
        return self.spawn(f"node-{node}", command, {**env, "TORCHFT_USE_OTEL": "false"}).pid


class TorchftByDefault(Torchft):
    mode = "default"
    options = ()
