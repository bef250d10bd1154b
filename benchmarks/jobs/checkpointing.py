"""The workload with a few checkpoints, by elastic-train or by `dcp.async_save`. As a script, it is elastic-train's."""

import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

import elastic_agent
from benchmarks.jobs import ddp
from benchmarks.jobs.workload import NOTES, Workload
from elastic_agent.checkpoint.lending import Lender
from elastic_agent.recovery.checkpointer import Checkpointer

SAVES = 3
# A save begins at each multiple of this many steps, and has this long to end.
PERIOD = 10


class Timed(NamedTuple):
    """One step of one rank, from a barrier after the step before to the end of the optimizer's step."""

    seconds: float
    paused: float  # What the training thread spent before the step's passes, and waiting for a copy after them.
    saving: bool  # Whether a save was under way at any time in it.


def with_async_save(work: Workload, folder: Path) -> Iterator[Timed]:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    model, optimizer, data = work.build()
    # The stager is kept between saves, so that it can reuse its buffers as ours does.
    stager, group = DefaultStager(StagingOptions(False, False, False, False)), dist.new_group(backend="gloo")
    saved, paused, saving, began = None, 0.0, False, time.perf_counter()
    for index in ddp.steps(work, model, optimizer, data):
        yield Timed(time.perf_counter() - began, paused, saving)
        if index + 1 == (SAVES + 1) * PERIOD:
            break
        dist.barrier()  # The wait for the slowest rank's optimizer is no part of a pause.
        began, paused = time.perf_counter(), 0.0
        if (index + 1) % PERIOD == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            saved = dcp.async_save(state, checkpoint_id=folder / str(index), async_stager=stager, process_group=group)
            paused = time.perf_counter() - began
        saving = bool(saved and not saved.done())
    saved.result()


def with_elastic_train(work: Workload) -> Iterator[Timed]:
    """The driver's request is always open. It is hidden from the ranks but at the steps that are to be saved."""
    job = elastic_agent.init()
    model, optimizer, data = work.build()
    job.track(model=job.replicate(model), optimizer=optimizer)
    open_order, recall, done, waits, uploads = Checkpointer.open_order, Lender.recall, 0, [], []

    def order_when_due(checkpointer: Checkpointer) -> object:
        uploads[:] = [checkpointer]
        return open_order(checkpointer) if done and done % PERIOD == 0 else None

    def timed_recall(lender: Lender) -> None:
        began = time.perf_counter()
        recall(lender)
        waits.append(time.perf_counter() - began)

    Checkpointer.open_order, Lender.recall = order_when_due, timed_recall
    total, began = (SAVES + 1) * PERIOD, time.perf_counter()
    for step in job.steps(data, global_batch=work.global_batch, micro_batch=work.micro_batch, total=total):
        paused, waits[:] = time.perf_counter() - began, []
        upload: threading.Thread | None = uploads[0]._upload if uploads else None
        saving = bool(upload and upload.is_alive())
        for batch in step:
            step.backward(work.loss(model, batch))
        optimizer.step()
        yield Timed(time.perf_counter() - began, paused + sum(waits), saving)
        dist.barrier()
        began = time.perf_counter()
        done += 1


if __name__ == "__main__":
    steps = list(with_elastic_train(Workload.of_this_node()))
    Path(os.environ[NOTES], f"{os.environ['RANK']}.json").write_text(json.dumps(steps))
