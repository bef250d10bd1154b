"""Shortens a framework's epochs and periods, so that a few steps pass an epoch's end, an evaluation and a save."""

from __future__ import annotations

import copy
import itertools
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset

from elastic_agent.integrations.patching import Call, Framework
from elastic_agent.verify import records
from elastic_agent.verify.records import Orders
from elastic_agent.verify.watched_framework import WatchedFramework

_EVALUATED_BATCHES = 2


class Shortening:
    def __init__(self, orders: Orders, watcher: WatchedFramework) -> None:
        self._orders, self._watcher = orders, watcher
        self._trainers, self._loaders = itertools.count(), 0
        self._has_trainer = False

    def adapt(self, module: str) -> None:
        """Patches a module that has just been imported and adapted, so these patches wrap the adapter's."""
        patches: dict[str, dict[str, Call]] = {
            "lightning.pytorch": {":Trainer.fit": self._fit},
            "pytorch_lightning": {":Trainer.fit": self._fit},
            "transformers.trainer": {":Trainer.train": self._train},
            "accelerate": {":Accelerator.prepare": self._prepare},
        }
        Framework(module, "").install(patches.get(module, {}))

    def _fit(self, fit: Call, trainer: Any, *args: Any, **options: Any) -> Any:
        from elastic_agent.integrations import batches

        def stop() -> None:
            trainer.should_stop, trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = True, 0, None

        per_step, period = 1 if batches.wanted else trainer.accumulate_grad_batches, self._orders.period
        limit = self._orders.epoch_steps(trainer.max_epochs) * per_step
        trainer.limit_train_batches = _at_most(trainer.limit_train_batches, limit)
        for name in ("limit_val_batches", "limit_test_batches", "limit_predict_batches"):
            setattr(trainer, name, _at_most(getattr(trainer, name), _EVALUATED_BATCHES))
        if isinstance(trainer.val_check_interval, int):
            trainer.val_check_interval = min(trainer.val_check_interval, period * per_step)
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
        for callback in trainer.checkpoint_callbacks:
            for name, most in (("_every_n_train_steps", period), ("_every_n_epochs", 1)):
                setattr(callback, name, min(getattr(callback, name, 0), most))
        self._watcher.begin("Lightning", stop)
        return fit(trainer, *args, **options)

    def _train(self, train: Call, trainer: Any, *args: Any, **options: Any) -> Any:
        settings, self._has_trainer = trainer.args, True
        settings.push_to_hub = False
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if getattr(settings, name):
                setattr(settings, name, _at_most(getattr(settings, name), self._orders.period))
        steps = self._orders.epoch_steps(None if settings.max_steps > 0 else settings.num_train_epochs)
        batch = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
        trainer.train_dataset = self._first(trainer.train_dataset, steps, batch, f"train-{next(self._trainers)}")
        self._watcher.begin("the Trainer", lambda: setattr(trainer.control, "should_training_stop", True))
        return train(trainer, *args, **options)

    def _prepare(self, prepare: Call, accelerator: Any, *objects: Any, **options: Any) -> Any:
        """The first loader that a script prepares is taken for its training loader."""
        if self._has_trainer:
            return prepare(accelerator, *objects, **options)
        self._watcher.begin("Accelerate", None)
        return prepare(accelerator, *(self._shortened(each, accelerator) for each in objects), **options)

    def _shortened(self, loader: Any, accelerator: Any) -> Any:
        self._loaders += isinstance(loader, DataLoader)
        if not (isinstance(loader, DataLoader) and self._loaders == 1 and loader.batch_size):
            return loader
        if type(loader.sampler) not in (RandomSampler, SequentialSampler):
            return loader
        # The script's number of epochs is not known, so each has the fewest steps that can be compared.
        steps, batch = max(self._orders.period, 3), loader.batch_size * accelerator.gradient_accumulation_steps
        dataset = self._first(loader.dataset, steps, batch, "prepare")
        short, sampler, batcher = map(copy.copy, (loader, loader.sampler, loader.batch_sampler))
        vars(sampler).update(data_source=dataset, _num_samples=None)
        vars(batcher).update(sampler=sampler)
        vars(short).update(dataset=dataset, sampler=sampler, batch_sampler=batcher)
        return short

    def _first(self, dataset: Any, steps: int, batch: int, name: str) -> Any:
        """Cuts the dataset to `steps` steps. The calm run counts the samples, as a batch may follow the world size."""
        from elastic_agent.integrations import batches

        if not (note := Path(self._orders.sums, name)).exists():
            records.write_atomically(
                note, str(steps * (batches.wanted.global_batch if batches.wanted else batch)).encode()
            )
        samples = int(note.read_text())
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or len(dataset) <= samples:
            return dataset
        return dataset.select(range(samples)) if hasattr(dataset, "select") else Subset(dataset, range(samples))


def _at_most(limit: float, most: int) -> int:
    """Caps a limit. A float up to 1 stands for a fraction of the whole."""
    return most if isinstance(limit, float) and 0 < limit <= 1 else min(int(limit), most)
