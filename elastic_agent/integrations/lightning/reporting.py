"""Hands Lightning's loggers and progress bar to a new rank 0, and tells a newcomer what is logged."""

from __future__ import annotations

import csv
import time
from collections import deque
from pathlib import Path
from typing import Any

from elastic_agent.integrations.lightning import folders
from elastic_agent.integrations.patching import Call, Framework
from elastic_agent.recovery import metrics

# Rank 0's files are stored every few seconds, so its successor needs only the last rows.
_MOST_ROWS = 5000


def report(step: int, values: dict[str, Any], total: int | None) -> None:
    """Adds what Lightning's loggers are given to the job's metrics."""
    numbers = metrics.as_numbers({name: values[name] for name in values if name != "step"}, "self.log()")
    metrics.add(step, numbers, total)


class Reporting:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._rows: deque[tuple[Any, dict[str, Any], int | None]] = deque(maxlen=_MOST_ROWS)
        # Rank 0 sends each row at once, so it can be lost with no more than those of one step.
        self.unreported: deque[tuple[int, dict[str, Any], int | None]] = deque(maxlen=8)
        self.removed: set[str] = set()  # The checkpoints that rank 0 has been told to remove.
        self._owes_bar, self._flushed = False, 0.0

    def note_row(self, log: Call, logger: Any, metrics: dict[str, Any], step: int | None = None) -> None:
        self._rows.append((logger, metrics, step))
        log(logger, metrics, step)

    def flush(self) -> None:
        """Gets what rank 0 has just logged out of its process, which no checkpoint will have run again."""
        metrics.flush()
        if time.monotonic() > self._flushed + 1:
            self._flushed = time.monotonic()
            for logger in self._trainer.loggers:
                if folders.is_a(logger, "TensorBoardLogger"):
                    logger.experiment.flush()

    def change_hands(self, promoted: bool) -> None:
        self._owes_bar = promoted
        while promoted and self.unreported:  # The driver drops those that it has.
            report(*self.unreported.popleft())
        for path in filter(folders.is_local, self.removed if promoted else ()):
            self._trainer.strategy.checkpoint_io.remove_checkpoint(path)
        for logger in self._trainer.loggers:
            if folders.is_a(logger, "CSVLogger"):
                logger._experiment = None
                if promoted:
                    folders.continued.add(logger.log_dir)
                    self._log_missing_rows(logger)

    def show_progress(self) -> None:
        """Starts a new rank 0's progress bar. Call it between steps."""
        trainer, owed, self._owes_bar = self._trainer, self._owes_bar, False
        if owed and (bar := trainer.progress_bar_callback):
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
            bar.on_train_epoch_start(trainer, trainer.lightning_module)

    def _log_missing_rows(self, logger: Any) -> None:
        """Logs this rank's version of the rows that were lost with the last rank 0."""
        if not folders.is_local(logger.log_dir):
            return
        file, prefix = Path(logger.experiment.metrics_file_path), logger._prefix and f"{logger._prefix}-"
        stored = {
            (row["step"], frozenset(name.removeprefix(prefix) for name in row if row[name] and name != "step"))
            for row in csv.DictReader(file.read_text().splitlines() if file.exists() else ())
        }
        missing: list[tuple[dict[str, Any], int | None]] = []
        for owner, values, step in reversed(self._rows):
            if owner is logger and (str(step), frozenset(values)) in stored:
                break
            missing += [(values, step)] if owner is logger else []
        for values, step in reversed(missing):
            logger.experiment.log_metrics({prefix + name: value for name, value in values.items()}, step)
        logger.save()


def describe_results(trainer: Any) -> list[list[dict[str, Any]]]:
    """Describes what `self.log` has been given. Ranks reduce these in the order in which they first logged them."""
    return [
        [
            {
                "key": key,
                "meta": vars(each.meta) | {"reduce_fx": each.meta.reduce_fx.__name__, "_sync": None},
                "sync": {"_should": each.meta.sync.should, "rank_zero_only": each.meta.sync.rank_zero_only},
                "reduces": each.meta.sync.fn is not each.meta.sync.no_op,
                "is_tensor": each.is_tensor,
                "has_reset": each.has_reset or (each.is_tensor and not each.meta.sync.should),
            }
            for key, each in results.items()
        ]
        for results in _results(trainer)
    ]


def make_results(package: Framework, trainer: Any, described: list[list[dict[str, Any]]]) -> None:
    """Gives a newcomer the entries that its peers have, with nothing logged in them yet."""
    metadata, sync, result = (
        package.get(f".trainer.connectors.logger_connector.result:{name}")
        for name in ("_Metadata", "_Sync", "_ResultMetric")
    )
    for results, entries in zip(_results(trainer), described, strict=True):
        results.clear()
        for entry in entries:
            meta = metadata(**entry["meta"])
            meta.sync = sync(trainer.strategy.reduce if entry["reduces"] else sync.no_op, **entry["sync"])
            made = results[entry["key"]] = result(meta, entry["is_tensor"]).to(trainer.strategy.root_device)
            made.has_reset = entry["has_reset"]
            if not made.is_tensor:
                made.value = trainer.lightning_module.get_submodule(meta.metric_attribute)


def _results(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop._results, trainer.fit_loop.epoch_loop.val_loop._results]
