"""The workload with plain DDP. As a script, it is what torchrun runs, and what elastic-train runs unchanged."""

import contextlib
import itertools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks.jobs.saving import Saves
from benchmarks.jobs.workload import Workload, note_ready, note_step

# Ranks start seconds apart, so the short timeout that finds a silent peer applies only once they have made a step.
START_TIMEOUT, STEP_TIMEOUT = timedelta(seconds=30), timedelta(seconds=3)


def steps(
    work: Workload, model: torch.nn.Module, optimizer: torch.optim.Optimizer, data: torch.Tensor, first: int = 0
) -> Iterator[int]:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
    for index in itertools.count(first):
        optimizer.zero_grad()
        share = work.share(data, index, rank, world_size)
        for number, batch in enumerate(share, 1):
            with ddp.no_sync() if number < len(share) else contextlib.nullcontext():
                (work.loss(ddp, batch) * world_size / work.micro_batches).backward()
        optimizer.step()
        yield index


def train_until(agreed_to_stop: Callable[[], bool]) -> None:
    """Trains from the last checkpoint until the ranks agree to stop, and then saves one."""
    work = Workload.of_this_node()
    model, optimizer, data = work.build()
    note_ready(model)
    saves = Saves(model, optimizer, work.checkpoint_every)
    for index in steps(work, model, optimizer, data, first := saves.restore()):
        note_step(index, dist.get_world_size(), work.global_batch)
        if agreed_to_stop():
            break
        if index == first:
            dist.group.WORLD.set_timeout(STEP_TIMEOUT)
        saves.save_if_due(index + 1, dist.get_rank())
    if dist.get_rank() == 0:
        saves.save_now(index + 1)


def main() -> None:
    terminated = threading.Event()

    def any_terminated() -> bool:
        dist.all_reduce(count := torch.tensor(int(terminated.is_set())))
        return bool(count)

    dist.init_process_group("gloo", timeout=START_TIMEOUT)
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    train_until(any_terminated)
    sys.exit("Saved after SIGTERM.")  # torchrun would take exit code 0 for the end of the job.


if __name__ == "__main__":
    main()
