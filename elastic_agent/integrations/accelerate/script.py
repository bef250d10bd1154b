"""Wrappers of Accelerate's methods, which tell each Accelerator's loop what the script is doing."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elastic_agent.integrations.accelerate import feed, topology
from elastic_agent.integrations.accelerate.epochs import Epochs
from elastic_agent.integrations.accelerate.loop import AccelerateLoop
from elastic_agent.integrations.patching import Call, changed
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import metrics, restart_client

# An Accelerator keeps its loop alive through its hooks. A Trainer's Accelerator has no loop.
_loops: weakref.WeakValueDictionary[int, AccelerateLoop] = weakref.WeakValueDictionary()
# Maps each prepared loader to the loader that it was made from.
sources: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_schedulers: list[weakref.ref[Any]] = []


def adopt(accelerator: Any) -> None:
    loop = _loops[id(accelerator)] = AccelerateLoop(accelerator, sources, _schedulers)
    accelerator.register_save_state_pre_hook(loop.restarts.before_save_state)
    accelerator.register_load_state_pre_hook(loop.restarts.before_load_state)
    folders = {accelerator.project_dir, accelerator.logging_dir} - {None}
    if folders and (job := restart_client.current()):
        job.keep(*sorted(map(os.fspath, folders)))


def leave_alone(accelerator: Any) -> None:
    """Stops following an Accelerator that belongs to a Trainer."""
    if loop := _loops.pop(id(accelerator), None):
        loop.restarts.job = None


def run_epochs(count: int) -> Iterator[int]:
    """Implements `elastic_agent.epochs` for the newest Accelerator that has an optimizer."""
    if not (job := restart_client.current()):
        yield from range(count)
        return
    loop = next((loop for loop in reversed(list(_loops.values())) if loop.accelerator._optimizers), None)
    if not loop or loop.epochs or (loader := loop.likely_loader()) is None:
        raise UsageError(
            "elastic_agent.epochs() is for the outermost loop of an Accelerate script. "
            "Give the model, the optimizer and the training loader to accelerator.prepare() before it."
        )
    if not loop.begun and not loop.trains_on(loader):
        raise UsageError(str(feed.obstacle(sources[loader])))
    loop.begin()
    yield from Epochs(job, loop, count).run()


def report(step: int, values: Mapping[str, Any], total: int | None = None) -> None:
    """Sends logged numbers to the job. Trackers also take text and images, which are left out."""
    numbers: dict[str, float | None] = {}
    for name, value in values.items():
        if not isinstance(value, str):
            with contextlib.suppress(UsageError):
                numbers |= metrics.as_numbers({str(name): value}, "log()")
    metrics.add(step, numbers, total)


def note_scheduler(original: Call, kind: type, *args: Any, **kwargs: Any) -> Any:
    """Remembers every scheduler that is made, since many scripts do not prepare theirs."""
    scheduler = original(kind)
    _schedulers.append(weakref.ref(scheduler))
    return scheduler


def prepare_loader(original: Call, accelerator: Any, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(accelerator, data_loader, *args, **kwargs)
    if prepared is not data_loader:
        sources[prepared] = data_loader
        if loop := _loops.get(id(accelerator)):
            loop.add_loader(prepared)
    return prepared


def prepare_model(original: Call, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = topology.wrap_after_evaluation(original, accelerator, model, *args, **kwargs)
    if loop := _loops.get(id(accelerator)):
        loop.wrappers[model] = weakref.ref(prepared)
    return prepared


def _feeding(loader: Any) -> tuple[AccelerateLoop, int] | None:
    """Returns the loop that trains on this loader, and how many batches `skip_first_batches` has it skip."""
    for loop in list(_loops.values()):
        if loader in sources:
            if loop.trains_on(loader):
                return loop, 0
        elif any(loader.dataset is each.dataset and loop.trains_on(each) for each in loop.loaders()):
            return loop, getattr(loader.batch_sampler, "skip_batches", None) or loader.skip_batches
    return None


def length(original: Call, loader: Any) -> int:
    """Gives a training loader the same length in every generation, since scripts plan their schedules from it."""
    if found := _feeding(loader):
        return max(0, found[0].feed.rounds() - found[1])
    return int(original(loader))


def iterate(original: Call, loader: Any) -> Iterator[Any]:
    if torch.is_grad_enabled() and (found := _feeding(loader)) and found[0].accelerator._optimizers:
        yield from found[0].batches(skip=found[1])
        return
    loops = [loop for loop in _loops.values() if any(loader is each for each in loop.loaders())]
    with contextlib.ExitStack() as stack:
        for loop in loops:
            stack.enter_context(loop.other_pass())
        yield from original(loader)


def step_optimizer(original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    loop = next((loop for loop in _loops.values() if optimizer in loop.accelerator._optimizers), None)
    with loop.stepping(optimizer) if loop else contextlib.nullcontext():
        original(optimizer, *args, **kwargs)


def step_scheduler(original: Call, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Accelerate steps a scheduler once for each process. This keeps the pace of the first generation."""
    loop = next((loop for loop in _loops.values() if scheduler in loop.accelerator._schedulers), None)
    if not (loop and loop.begun and scheduler.step_with_optimizer):
        original(scheduler, *args, **kwargs)
        return
    with changed(scheduler, split_batches=True):
        for _ in range(loop.feed.terms.workers):
            if getattr(scheduler.scheduler, "_step_count", 0) <= getattr(scheduler.scheduler, "total_steps", torch.inf):
                original(scheduler, *args, **kwargs)


def _in_batch(accelerator: Any) -> AccelerateLoop | None:
    loop = _loops.get(id(accelerator))
    return loop if loop and loop.begun and loop.accumulation.part else None


def backward(original: Call, accelerator: Any, loss: torch.Tensor, **kwargs: Any) -> None:
    if loop := _in_batch(accelerator):
        loop.accumulation.backward(lambda scaled: original(accelerator, scaled, **kwargs), loss)
    else:
        original(accelerator, loss, **kwargs)


def accumulate(original: Call, accelerator: Any) -> None:
    if not (loop := _in_batch(accelerator)) or loop.accumulation.left_to_script():
        original(accelerator)


def unscale(original: Call, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    """Waits for a step's last micro-batch, since a GradScaler may unscale only once a step."""
    if not (loop := _in_batch(accelerator)) or not loop.accumulation.mid_step:
        original(accelerator, *args, **kwargs)


def log(original: Call, accelerator: Any, values: Any, step: int | None = None, *args: Any, **kwargs: Any) -> None:
    if accelerator.is_main_process:
        loop = _loops.get(id(accelerator))
        report(loop.step if loop and loop.step else int(step or 0), values)
    original(accelerator, values, step, *args, **kwargs)
