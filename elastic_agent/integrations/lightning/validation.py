"""Keeps a fit's validation whole when it is split among workers that come and go."""

from __future__ import annotations

import copy
import itertools
import math
from typing import TYPE_CHECKING, Any

from elastic_agent import waits
from elastic_agent.integrations.lightning import dealing, evaluation
from elastic_agent.integrations.lightning.dealing import Place
from elastic_agent.integrations.patching import Call, Framework, changed

if TYPE_CHECKING:
    from elastic_agent.integrations.lightning.live import LiveFit


def loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def splits(trainer: Any) -> list[bool | None]:
    """Collective. Says for each validation loader whether its sampler splits it, or None if something else may."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if trainer.enable_validation and loop._combined_loader is None:
        with changed(trainer.state, stage=loop._stage):
            loop.setup_data()
    return [
        dealing.can_deal(each, trainer.world_size) or (False if evaluation.is_whole(trainer, each, True) else None)
        for each in loaders(trainer)
    ]


def count_batches(package: Framework, reset: Call, loop: Any) -> None:
    """A limit on each worker's batches stands for the samples that it gave at the first world size."""
    trainer, count = loop.trainer, package.get(".trainer.connectors.data_connector:_parse_num_batches")
    for number, loader in enumerate(loaders(trainer) if loop is trainer.fit_loop.epoch_loop.val_loop else ()):
        if dealing.can_deal(loader, trainer.world_size):
            if isinstance(limit := trainer.limit_val_batches, int):
                first, now = trainer.strategy.fitting.terms.workers, loader.batch_sampler.sampler.num_replicas
                limit = math.ceil(limit * first / now)
            loop._max_batches[number] = count(loop._stage, len(loader), limit)
    reset(loop)


class Validation:
    def __init__(self, live: LiveFit) -> None:
        self._live = live
        self._place: Place | None = None  # Is set while a split validation is in progress.
        self._closed = False  # Whether it is too late to evaluate a lost worker's samples.

    def run(self, run: Call, loop: Any) -> Any:
        """Deals the samples among the present ranks."""
        trainer = loop.trainer
        if loop is not trainer.fit_loop.epoch_loop.val_loop:
            return run(loop)
        # A newcomer has loaded its data in another epoch, and all ranks must load it together.
        place, [reloads] = self._live.meet(loop._should_reload_val_dl)
        if reloads:
            loop._combined_loader = None
            loop.setup_data()
            place, _ = self._live.meet()
        for loader in loaders(trainer):
            if dealing.can_deal(loader, trainer.world_size):
                dealing.move_sampler(loader.batch_sampler.sampler, place)
                self._place, self._closed = place, loop.num_dataloaders > 1
        self.check_whole()
        try:
            with waits.declared("long work"):
                return run(loop)
        finally:
            self._place, self._closed = None, False

    def complete(self, store: Call, loop: Any) -> None:
        """Runs after a loader's last batch. The survivors evaluate the samples of the workers that were lost."""
        if self._place and not self._closed:
            self._take_over(loop, self._place)
            self._closed = True
            self.check_whole()
        store(loop)

    def end(self, end: Call, loop: Any, *args: Any, **options: Any) -> None:
        """Runs once the validation's results are known."""
        self._closed = False
        end(loop, *args, **options)

    def check_whole(self) -> None:
        if self._closed and self._live.regrouped:
            self._live.restart("the lost worker's part of a validation could not be made up for")

    def _take_over(self, loop: Any, place: Place) -> None:
        [loader], [count] = loop._combined_loader.flattened, loop.max_batches
        batcher, numbers = loader.batch_sampler, itertools.count(count)
        taken: dict[int, list[int]] = {rank: [] for rank in range(place.world_size)}

        def share_of(rank: int) -> list[int]:
            dealing.move_sampler(sampler := copy.copy(batcher.sampler), Place(rank, place.world_size))
            return list(sampler)[: count * batcher.batch_size]

        while True:
            _, present = self._live.meet(*(rank == place.rank for rank in range(place.world_size)))
            lost = [index for rank in list(taken) if not present[rank] for index in share_of(rank) + taken.pop(rank)]
            if not lost:
                return
            # All ranks get as many samples, as from a DistributedSampler, since they may gather them.
            padded = list(itertools.islice(itertools.cycle(lost), math.ceil(len(lost) / len(taken)) * len(taken)))
            parts = {rank: padded[at :: len(taken)] for at, rank in enumerate(taken)}
            taken = {rank: taken[rank] + part for rank, part in parts.items()}
            own = type(batcher)(parts[place.rank], batcher.batch_size, drop_last=False)
            for batch in dealing.with_batches(loader, own):
                loop._evaluation_step(batch, next(numbers), 0, None)
