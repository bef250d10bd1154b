"""`timed_steps.py MODEL SYSTEM RANKS RESULT` times steps, and then counts the host's waits for the GPU in a few more.

SYSTEM is "ours", or "plain" for PyTorch alone, which has DDP when there are several ranks.
"""

import contextlib
import itertools
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch import profiler
from torch.autograd import DeviceType

import elastic_agent
from tests.gpu.evidence.jobs import models
from tests.gpu.evidence.part import REHEARSAL, record

NAME, SYSTEM, RANKS, RESULT = sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4])
# Ranks that share a card sum slowly, so they take fewer steps.
WARM, TIMED, PROFILED = 6, 20 if RANKS == 1 and not REHEARSAL else 5, 2
TOTAL, MICRO_BATCHES = WARM + TIMED + PROFILED + 1, 2 * RANKS
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")
_kept = []  # Taking DDP and its group apart can hang, so plain ranks exit without that.


def our_steps():
    job = elastic_agent.init()
    assert job.device == DEVICE, f"The job trains on {job.device}."
    model, optimizer = models.build(NAME, DEVICE)
    job.track(model=job.replicate(model), optimizer=optimizer)
    sizes = {"global_batch": MICRO_BATCHES * model.micro_batch, "micro_batch": model.micro_batch}
    for step in job.steps(torch.arange(models.SAMPLES), **sizes, total=TOTAL, shuffle=False):
        for indices in step:
            loss, weight = model(indices)
            step.backward(loss, **{} if weight is None else {"weight": weight})
        optimizer.step()
        yield job.rank


def plain_steps():
    rank = int(os.environ["RANK"])
    model, optimizer = models.build(NAME, DEVICE)
    batches = torch.arange(models.SAMPLES, device=DEVICE).split(model.micro_batch)
    share = itertools.cycle(batches[rank::RANKS])
    if RANKS > 1:
        store = dist.FileStore(os.environ["STORE"], RANKS)
        dist.init_process_group("gloo" if REHEARSAL else "nccl", store=store, rank=rank, world_size=RANKS)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
    for _ in range(TOTAL):
        optimizer.zero_grad()
        for last in (False, True):
            with model.no_sync() if RANKS > 1 and not last else contextlib.nullcontext():
                (model(next(share))[0] / 2).backward()
        optimizer.step()
        yield rank
    if RANKS > 1:
        synchronize()
        store.set(f"finished {rank}", "")
        store.wait([f"finished {each}" for each in range(RANKS)])
        _kept.append(model)


def synchronize():
    if not REHEARSAL:
        torch.cuda.synchronize()


def count_waits(events):
    """The profiler's own synchronize at its end is outside the span."""
    on_host = [each for each in events if each.device_type == DeviceType.CPU]
    (span,) = (each.time_range for each in on_host if each.name == "profiled steps")
    within = [each for each in on_host if span.start <= each.time_range.start <= span.end]
    waits = [each for each in within if each.name.startswith("cu") and "Synchronize" in each.name]
    launches = Counter(each.device_resource_id for each in within if "LaunchKernel" in each.name)
    by_thread = Counter((each.name, each.device_resource_id) for each in waits)
    record(system=SYSTEM, ranks=RANKS, waits_by_thread=list(by_thread.items()), launching_threads=list(launches))
    # A thread that only watches the GPU holds up no step.
    waits = [each for each in waits if each.device_resource_id in launches]
    items = sum(each.name == "aten::_local_scalar_dense" for each in within)
    counts = {"item_calls": items / PROFILED, "launches": launches.total() / PROFILED}
    if launches:  # Otherwise the profiler saw nothing of CUDA, and a count of 0 would mislead.
        microseconds = sum(each.time_range.elapsed_us() for each in waits)
        counts |= {"host_waits": len(waits) / PROFILED, "host_wait_ms": microseconds / PROFILED / 1000}
    return counts


def main():
    steps = our_steps() if SYSTEM == "ours" else plain_steps()
    *_, rank = itertools.islice(steps, WARM)
    synchronize()
    began = time.perf_counter()
    list(itertools.islice(steps, TIMED))
    synchronize()
    milliseconds = 1000 * (time.perf_counter() - began) / TIMED
    if rank:
        return list(steps)
    peak = {} if REHEARSAL else {"peak_gpu_gb": torch.cuda.max_memory_allocated() / 1e9}
    record(system=SYSTEM, ranks=RANKS, step_ms=milliseconds, **peak)
    RESULT.write_text(json.dumps(milliseconds))
    activities = [profiler.ProfilerActivity.CPU] + [profiler.ProfilerActivity.CUDA] * (not REHEARSAL)
    with profiler.profile(activities=activities) as profile, profiler.record_function("profiled steps"):
        list(itertools.islice(steps, PROFILED))
    list(steps)
    record(system=SYSTEM, ranks=RANKS, **count_waits(profile.events()))


main()
if SYSTEM == "plain":
    os._exit(0)
