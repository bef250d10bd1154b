"""Runs Ray Train: `python -m benchmarks.jobs.ray_train_driver HEAD_PORT STORAGE elastic|torchft`."""

import itertools
import os
import sys
import threading
import traceback

import ray.train
from ray.train.collective import barrier
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2.torch.torchft_config import TorchftConfig

from autoscaler import ray_private
from benchmarks.jobs import ddp
from benchmarks.jobs.workload import LIGHTHOUSE_TUNING, NODES, Workload


def train() -> None:
    """Saves as the other peers do, which spares Ray Train the barrier and the copy in `ray.train.report`."""
    ddp.train_until(lambda: ray.train.get_preemption_info() is not None)
    barrier()  # Otherwise the first rank to raise would end rank 0 while it saves.
    raise RuntimeError("Saved after a notice.")  # A return would end the job.


def train_with_torchft() -> None:
    from benchmarks.jobs import torchft_replica  # A worker of the other mode does not pay for importing torchft.

    torchft_replica.train(os.environ["TORCHFT_LIGHTHOUSE"], tuned=True, terminated=threading.Event())


def trainer(name: str, storage: str, mode: str) -> TorchTrainer:
    if mode == "torchft":
        function = train_with_torchft
        config = TorchftConfig({"min_replicas": 1, **LIGHTHOUSE_TUNING}, backend="gloo")
        # With a range of workers, Ray Train would restart all of them at every resize.
        off_the_head = {"ray.io/node-id": f"!{ray.get_runtime_context().get_node_id()}"}
        scaling = ray.train.ScalingConfig(num_workers=NODES, label_selector=off_the_head)
    else:
        function, config = train, TorchConfig("gloo", timeout_s=ddp.START_TIMEOUT.seconds)
        workers = 1, Workload.of_this_node().micro_batches
        scaling = ray.train.ScalingConfig(num_workers=workers, elastic_resize_monitor_interval_s=1)
    return TorchTrainer(
        function,
        torch_config=config,
        scaling_config=scaling,
        run_config=ray.train.RunConfig(name, storage, failure_config=ray.train.FailureConfig(max_failures=-1)),
    )


def main(port: int, storage: str, mode: str) -> None:
    ray_private.connect_on_loopback(port)
    print("Connected.", flush=True)
    for attempt in itertools.count():
        try:
            trainer(f"bench-{attempt}", storage, mode).fit()
        except ray.train.ControllerError:  # Ray Train does not retry every error that a loss during a restart causes.
            traceback.print_exc()


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
