"""The workload under Ray Train: `python -m benchmarks.jobs.ray_train_driver HEAD_PORT STORAGE`."""

import itertools
import sys
import traceback

import ray.train
from ray.train.collective import barrier
from ray.train.torch import TorchConfig, TorchTrainer

from autoscaler import ray_private
from benchmarks.jobs import ddp
from benchmarks.jobs.workload import Workload


def train() -> None:
    """Saves as the other peers do, which spares Ray Train the barrier and the copy in `ray.train.report`."""
    ddp.train_until(lambda: ray.train.get_preemption_info() is not None)
    barrier()  # Otherwise the first rank to raise would end rank 0 while it saves.
    raise RuntimeError("Saved after a notice.")  # A return would end the job.


def trainer(name: str, storage: str) -> TorchTrainer:
    workers = 1, Workload.of_this_node().micro_batches
    return TorchTrainer(
        train,
        torch_config=TorchConfig("gloo", timeout_s=ddp.START_TIMEOUT.seconds),
        scaling_config=ray.train.ScalingConfig(num_workers=workers, elastic_resize_monitor_interval_s=1),
        run_config=ray.train.RunConfig(name, storage, failure_config=ray.train.FailureConfig(max_failures=-1)),
    )


def main(port: int, storage: str) -> None:
    ray_private.connect_on_loopback(port)
    print("Connected.", flush=True)
    for attempt in itertools.count():
        try:
            trainer(f"bench-{attempt}", storage).fit()
        except ray.train.ControllerError:  # Ray Train does not retry every error that a loss during a restart causes.
            traceback.print_exc()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
