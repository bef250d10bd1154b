"""Finds the training loop among what a script does with its Accelerator. Each function wraps a method of Accelerate."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import feed, topology
from elastic_agent.integrations.accelerate.loop import Loop
from elastic_agent.integrations.accelerate.wrapping import Method, around, changed
from elastic_agent.protocol.errors import UsageError
from elastic_agent.training import metrics, resumable


@dataclass
class _Use:
    """Of one Accelerator."""

    loop: Loop | None = None
    aside: bool = False
    succeeded: bool = False  # By another Accelerator's loop.
    other_passes: int = 0
    loaders: list[weakref.ref[Any]] = field(default_factory=list)


_uses: weakref.WeakKeyDictionary[Any, _Use] = weakref.WeakKeyDictionary()
# What each prepared loader was made from, and who prepared each loader and optimizer.
sources: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_owners: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
# On the CPU, an Accelerator does not remember the DDP that it put around a model.
_wrappers: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_schedulers: list[weakref.ref[Any]] = []
_gated: set[type] = set()
_running: Loop | None = None
_begun = 0


def leave_alone(accelerator: Any) -> None:
    """For a Trainer's Accelerator."""
    _uses.setdefault(accelerator, _Use()).aside = True


def report(step: int, values: Mapping[str, Any], total: int | None = None) -> None:
    """Trackers also take text and images, which are left out."""
    numbers: dict[str, float | None] = {}
    for name, value in values.items():
        if not isinstance(value, str):
            with contextlib.suppress(UsageError):
                numbers |= metrics.as_numbers({str(name): value}, "log()")
    metrics.add(step, numbers, total)


def create(original: Method, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    if topology.active():
        topology.check_arguments(original, accelerator, *args, **kwargs)
    original(accelerator, *args, **kwargs)
    folders = {accelerator.project_dir, accelerator.logging_dir} - {None}
    if folders and (job := resumable.current()):
        job.keep(*sorted(map(os.fspath, folders)))


def note_scheduler(kind: type, *args: Any, **kwargs: Any) -> Any:
    """Is LRScheduler.__new__, since many scripts do not prepare their scheduler."""
    scheduler: Any = object.__new__(kind)
    _schedulers.append(weakref.ref(scheduler))
    return scheduler


def prepare_loader(original: Method, accelerator: Any, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(accelerator, data_loader, *args, **kwargs)
    if topology.active() and prepared is not data_loader:
        sources[prepared], _owners[prepared] = data_loader, weakref.ref(accelerator)
        use = _uses.setdefault(accelerator, _Use())
        use.loaders.append(weakref.ref(prepared))
        if use.loop and not use.loop.begun:
            use.loop = None  # This one may be the better guess.
    return prepared


def prepare_optimizer(original: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(accelerator, *args, **kwargs)
    _owners[prepared] = weakref.ref(accelerator)
    return prepared


def prepare_model(original: Method, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(accelerator, model, *args, **kwargs)
    _wrappers[model] = weakref.ref(prepared)
    return prepared


def _owner(prepared: Any) -> Any:
    return _owners[prepared]() if prepared in _owners and topology.active() else None


def _loop_of(loader: Any) -> Loop | None:
    """The loop, if this is its loader: the first prepared one that shuffles, else the first."""
    if not (accelerator := _owner(loader)):
        return None
    use = _uses[accelerator]
    if not use.loop and not use.aside:
        loaders = [each for reference in use.loaders if (each := reference()) is not None]
        if loader is min(loaders, key=lambda each: feed.in_order(sources[each])):
            if not (problem := feed.obstacle(sources[loader])):
                use.loop = Loop(accelerator, loader, sources[loader], _begun)
            elif accelerator._optimizers:
                raise UsageError(problem)
    return use.loop if use.loop and use.loop.prepared is loader else None


def length(original: Method, loader: Any) -> int:
    """The same in every generation, since scripts plan their steps and schedules from it."""
    loop = _loop_of(loader)
    return loop.feed.rounds() if loop else int(original(loader))


def iterate(original: Method, loader: Any) -> Iterator[Any]:
    accelerator = _owner(loader)
    if accelerator and accelerator._optimizers and torch.is_grad_enabled() and (loop := _loop_of(loader)):
        _run(loop)
        yield from loop.batches()
        return
    use = _uses[accelerator] if accelerator else _Use()
    use.other_passes += 1
    try:
        yield from original(loader)
    finally:
        use.other_passes -= 1


def _run(loop: Loop) -> None:
    global _running, _begun
    if loop is _running:
        if loop.open:
            loop.track(*_models_and_schedulers(loop))
        return
    if _running:
        _running.leave()
        _uses[_running.accelerator] = _Use(aside=True, succeeded=True)
    loop.begin(*_models_and_schedulers(loop))
    _running, _begun = loop, _begun + 1


def _models_and_schedulers(loop: Loop) -> tuple[list[Any], list[Any]]:
    optimizers = [each for prepared in loop.accelerator._optimizers for each in (prepared, prepared.optimizer)]
    alive = [each for reference in _schedulers if (each := reference())]
    schedulers = [each for each in alive if getattr(each, "optimizer", None) in optimizers]
    for kind in set(map(type, schedulers)) - _gated:
        around(kind, "step", _step_bare_scheduler)
        _gated.add(kind)
    wrappers = [(model, _wrappers[model]() if model in _wrappers else None) for model in loop.accelerator._models]
    return [model if wrapper is None else wrapper for model, wrapper in wrappers], schedulers


def step_optimizer(original: Method, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if accelerator := _owner(optimizer):
        use = _uses.setdefault(accelerator, _Use())
        if use.succeeded:
            raise topology.unresumable("A script that trains with two Accelerators in turn", "Prepare all with one.")
        if inside := bool(use.loop and use.loop.begun and use.loop.accumulation.part):
            assert use.loop
            if use.loop.open:
                use.loop.track(*_models_and_schedulers(use.loop))
                use.loop.close()
            use.loop.note_step(accelerator.sync_gradients)
        if not inside or use.other_passes:
            _step_aside(use, accelerator, "takes optimizer steps on batches that are not from its one training loader")
    original(optimizer, *args, **kwargs)


def _step_aside(use: _Use, accelerator: Any, cause: str) -> None:
    if use.aside:
        return
    if batches.wanted:
        raise UsageError(
            f"The script {cause}, so it cannot be exact. "
            "Call elastic_agent.exact() first, prepare one training loader, and leave resuming to it."
        )
    use.aside = True
    if use.loop and use.loop.begun:
        use.loop.leave()
    else:
        use.loop = None
    if accelerator.is_main_process and (job := resumable.current()):
        job.remark(f"The script {cause}, so nothing more is saved for it. Name its checkpoint folder with --sync.")


def step_scheduler(original: Method, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Accelerate steps it once for each process. It keeps the pace of the first generation."""
    if not (_running and scheduler.scheduler in _running.schedulers and scheduler.step_with_optimizer):
        original(scheduler, *args, **kwargs)
        return
    with changed(scheduler, split_batches=True):
        for _ in range(_running.feed.terms.workers):
            if getattr(scheduler.scheduler, "_step_count", 0) <= getattr(scheduler.scheduler, "total_steps", torch.inf):
                original(scheduler, *args, **kwargs)


def _step_bare_scheduler(original: Method, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    if not (_running and scheduler in _running.schedulers and (_running.passing or _running.accumulation.mid_step)):
        original(scheduler, *args, **kwargs)


def _loop(accelerator: Any) -> Loop | None:
    return _uses[accelerator].loop if accelerator in _uses else None


def load_state(original: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    loop = _loop(accelerator)
    if topology.active() and not (loop and loop.begun):
        _step_aside(_uses.setdefault(accelerator, _Use()), accelerator, "resumes for itself with load_state()")
    return original(accelerator, *args, **kwargs)


def save_state(original: Method, accelerator: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
    """A finished epoch's checkpoint is not replaced with later weights."""
    loop, automatic = _loop(accelerator), accelerator.project_configuration.automatic_checkpoint_naming
    # Any rank makes the folder. Rank 0 writes this file after the weights, which a hook may put under any name.
    if loop and loop.passing and (automatic or (output_dir and Path(output_dir, "optimizer.bin").exists())):
        return output_dir
    return original(accelerator, output_dir, *args, **kwargs)


def log(original: Method, accelerator: Any, values: Any, step: int | None = None, *args: Any, **kwargs: Any) -> None:
    loop = _loop(accelerator)
    if loop and loop.passing:
        return
    if accelerator.is_main_process:
        # The script's own count may start again at each restart.
        report(loop.current_step() if loop and not _uses[accelerator].aside else int(step or 0), values)
    original(accelerator, values, step, *args, **kwargs)


def end_training(original: Method, accelerator: Any) -> None:
    if loop := _loop(accelerator):
        loop.end()
    original(accelerator)
