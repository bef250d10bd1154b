"""Follows a hand-written Accelerate loop: its training loader, its position in the data, and its steps."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import feed, seeding, topology
from elastic_agent.integrations.accelerate.accumulation import Accumulation
from elastic_agent.integrations.accelerate.epochs import Epochs, next_save
from elastic_agent.integrations.accelerate.restarts import Restarts
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import metrics


class AccelerateLoop:
    """The loop of one Accelerator. `Epochs` saves it, and `Restarts` serves a script that does not call `epochs`."""

    feed: feed.BatchFeed  # Set once the training loader is known.
    accumulation: Accumulation  # Set by `begin`.

    def __init__(self, accelerator: Any, sources: Mapping[Any, Any], schedulers: list[weakref.ref[Any]]) -> None:
        self.accelerator, self._sources, self._all_schedulers = accelerator, sources, schedulers
        # On the CPU, an Accelerator does not remember the DDP that it put around a model.
        self.wrappers: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
        self._loaders: list[weakref.ref[Any]] = []
        self.prepared: Any = None
        self.restarts = Restarts(self)
        self.epochs: Epochs | None = None
        self.begun = self.driven = False  # In a driven loop we decide how many micro-batches make a step.
        # A pass over the training loader counts if the script trains in it. `done` counts the rounds of this one.
        self.step = self.passes = self.done = 0
        self.trained = self.open = False  # Whether this pass has taken a step, and whether it has batches left.
        self.stepped: list[Any] = []  # The optimizers that have taken a step on the last batch.
        self._other_passes = self._next_done = 0

    def add_loader(self, prepared: Any) -> None:
        self._loaders = [*(each for each in self._loaders if each() is not None), weakref.ref(prepared)]
        if not self.begun:
            self.prepared = None  # The new loader may be the training loader.

    def loaders(self) -> list[Any]:
        return [each for reference in self._loaders if (each := reference()) is not None]

    def trains_on(self, loader: Any) -> bool:
        """The training loader is the first prepared one that shuffles, else the first."""
        if self.prepared is None and loader is self.likely_loader():
            source = self._sources[loader]
            if not (problem := feed.obstacle(source)):
                self._choose(loader, source)
            elif batches.wanted and self.accelerator._optimizers:
                raise UsageError(problem)
        return loader is self.prepared

    def likely_loader(self) -> Any:
        return min(self.loaders(), key=lambda each: feed.in_order(self._sources[each]), default=None)

    def _choose(self, prepared: Any, source: Any) -> None:
        accelerator, saved = self.accelerator, next_save()
        if batches.wanted:
            accelerator.gradient_accumulation_steps = 1
        terms = feed.settle(source, accelerator, accelerator.gradient_accumulation_steps, saved)
        terms = terms if saved else self.restarts.held_terms(terms)
        self.driven = bool(batches.wanted or (saved.get("regular") and terms.accumulation > 1))
        rank, world_size = accelerator.process_index, accelerator.num_processes
        self.prepared, self.feed = prepared, feed.BatchFeed(source, terms, rank, world_size, whole=not self.driven)

    def models(self) -> list[Any]:
        """Returns the models as the script calls them, which may be in a DDP wrapper."""
        pairs = [(model, self.wrappers.get(model, lambda: None)()) for model in self.accelerator._models]
        return [model if wrapper is None else wrapper for model, wrapper in pairs]

    def schedulers(self) -> list[Any]:
        optimizers = [each for prepared in self.accelerator._optimizers for each in (prepared, prepared.optimizer)]
        self._all_schedulers[:] = [each for each in self._all_schedulers if each() is not None]
        return [each() for each in self._all_schedulers if getattr(each(), "optimizer", None) in optimizers]

    def parameters(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self.accelerator._optimizers for group in optimizer.param_groups)
        return [each for group in groups for each in group["params"]]

    def begin(self) -> None:
        """Collective, if the loader shuffles. Checks the set-up before the first batch."""
        if not self.begun:
            topology.check_replicas(self.accelerator, self.models(), self.accelerator._optimizers)
            self.feed.agree_on_order()
            self.accumulation, self.begun = Accumulation(self), True

    def batches(self, skip: int) -> Iterator[Any]:
        """Yields the batches of one of the script's passes over its training loader."""
        self.begin()
        start = self.epochs.begin_pass() if self.epochs else None
        if skip:
            self.leave_unsaved("skips batches of its training loader")
        if self.trained and not (skip and self.restarts.goes_on_in_pass(skip)):
            self.passes, self.done, self.trained = self.passes + 1, 0, False
            self.restarts.begin_pass()
        if not self.done:
            seeding.draw_as_a_loader_does()
        done = skip if start is None else start
        parts = itertools.chain(self.feed.epoch(self.passes, done), [None])
        self.prepared.begin()
        try:
            for current, following in itertools.pairwise(parts):
                assert current
                batch, part = current
                self.prepared.end_of_dataloader, self.open = following is None, following is not None
                done += part.rounds if part.last else 0
                # A script may only be peeking at its loader, so the position moves once it trains.
                self.done, self._next_done, self.stepped = done if self.trained else self.done, done, []
                if self.epochs:
                    self.epochs.before_batch()
                with self.accumulation.micro_batch(part):
                    yield topology.placed(batch, self.accelerator)
                if self.epochs:
                    self.epochs.after_batch(part.last and self.accelerator.sync_gradients, last=following is None)
        finally:
            self.open = False
            self.prepared.end()
            self.accumulation.forget()

    @contextlib.contextmanager
    def other_pass(self) -> Iterator[None]:
        self._other_passes += 1
        try:
            yield
        finally:
            self._other_passes -= 1

    @contextlib.contextmanager
    def stepping(self, optimizer: Any) -> Iterator[None]:
        """Surrounds each call of a prepared optimizer's `step`."""
        inside = bool(self.begun and self.accumulation.part)
        if inside:
            self.trained, self.done = True, self._next_done
            self.accumulation.note_step()
        if not inside or self._other_passes:
            self.leave_unsaved("takes optimizer steps on batches that are not from its one training loader")
        if not self.accelerator.sync_gradients:
            yield
            return
        if not self.epochs:
            self.restarts.before_step(bool(self._other_passes or (self.begun and not inside)))
        yield
        if not self.stepped if inside else optimizer is self.accelerator._optimizers[0]:
            self.step += 1
            if self.accelerator.is_main_process:
                metrics.add(self.step, {})
        self.stepped = [*self.stepped, optimizer] if inside else []
        if not self.epochs:
            self.restarts.after_step()

    def probe(self) -> torch.Tensor | float:
        """Returns a number that is not finite if the last step went wrong. That is cheaper than reading the model."""
        trained = [each for each in self.parameters() if each.requires_grad and each.numel()]
        values = [each.detach()[(0,) * each.ndim].abs() for each in (*trained[:1], *trained[-1:])]
        return sum(map(float, values), float(self.accumulation.loss) if self.begun else 0.0)

    def leave_unsaved(self, cause: str) -> None:
        if batches.wanted:
            raise UsageError(
                f"The script {cause}, so it cannot be exact. "
                "Call elastic_agent.exact() first, prepare one training loader, and leave resuming to it."
            )
        if self.epochs:
            self.epochs.state.stop_saving(f"it {cause}")
