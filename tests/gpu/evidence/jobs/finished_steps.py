"""Tells the test of each step that a resized job has finished."""

import os
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from tests.gpu.evidence.part import REHEARSAL
from tests.jobs.points import point, trace, where


def report(model, step, rank, world_size, loss=None):
    """Returns whether the test has told this rank to stop."""
    sums = torch.stack([each.detach().sum() for each in model.parameters()])
    assert REHEARSAL or sums.is_cuda, f"The job trains on {sums.device}."
    # This waits for the GPU, so the time below is that of a finished step.
    weights = (sums.full_tensor() if hasattr(sums, "full_tensor") else sums).tolist()
    facts = {"step": step, "world_size": world_size, "rank": rank}
    trace(**facts, ended=time.monotonic(), weights=hash(tuple(weights)), loss=loss, lr=0, usage=_usage())
    where.update(facts)
    return point("after") == "stop"


def report_in_framework(model, step):
    """Returns whether to stop, alike on all ranks. A file tells them, since a collective would add to a step's time."""
    folder = Path(os.environ["STORY_TRACE"]).parent
    if report(model, step, dist.get_rank(), dist.get_world_size()):
        (folder / f"stop-{step + 1}").touch()
    return (folder / f"stop-{step}").exists()


def _usage():
    process = psutil.Process()
    used = {"host_mb": process.memory_info().rss / 1e6, "descriptors": process.num_fds()}
    used["threads"] = process.num_threads()
    if not REHEARSAL:
        # What NCCL holds shows only in the whole card's figure.
        free, total = torch.cuda.mem_get_info()
        used |= {"tensors_mb": torch.cuda.memory_allocated() / 1e6, "card_mb": (total - free) / 1e6}
    return used
