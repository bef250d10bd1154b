"""Settles the batches and the length of one training, so that every worker plans the same steps at any world size."""

from __future__ import annotations

import contextlib
from typing import Any

from elastic_agent.integrations import batches
from elastic_agent.integrations.accelerate import feed, schedules, script, training_state
from elastic_agent.integrations.huggingface import trl
from elastic_agent.integrations.huggingface.losses import Losses
from elastic_agent.integrations.huggingface.shares import OwnShares
from elastic_agent.integrations.in_place import kept_ranks
from elastic_agent.integrations.patching import Call, Patches, changed
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import restart_client

_first_terms: feed.BatchTerms | None = None  # Those of the script's first training.


class Plan:
    """`saved` is the training's newest save or, in a newcomer, its peers' `for_newcomers`. `undo` ends with it."""

    feed: Any = None  # It is made once the Trainer has its loader.

    def __init__(self, trainer: Any, saved: dict[str, Any], undo: contextlib.ExitStack) -> None:
        self._trainer, self._saved, self._undo, self._job = trainer, saved, undo, restart_client.current()
        # A newcomer sets up at a world size of 1, from which the script may derive a batch size or an interval.
        if numbers := saved.get("arguments"):
            vars(trainer.args).update(numbers)
            trainer._train_batch_size = trainer.args.train_batch_size
        given = vars(trainer.args).items()
        self._numbers = {name: each for name, each in given if type(each) in (int, float) and _is_shared(name)}
        # Older releases always took the mean, and a job keeps the scale that it began with.
        self.losses = Losses(trainer, saved.get("always_mean", bool(saved or batches.wanted)))
        self.generations: trl.CompletionGroups | None = None
        self._global_batch: int | None = None

    def patches(self) -> Patches:
        return {
            "trainer:set_initial_training_values": self._make,
            "trainer:get_total_train_batch_size": lambda original, args: self._global_batch or original(args),
        }

    def hold_completions(self) -> None:
        """Call it before the Trainer makes its loader."""
        self.generations = trl.CompletionGroups.of(self._trainer, self._saved)
        if self.generations:
            self._undo.enter_context(self.generations.held())

    def terms(self) -> dict[str, Any]:
        """Returns what a process must know of the job before it can plan the training."""
        assert self._job
        return {
            "length": self._length,
            "length_at": self._length_at,
            "generations": self.generations and self.generations.sizes,
            "output_dir": self._job.portable(self._trainer.args.output_dir),
            "always_mean": self.losses.always_mean,
        }

    @property
    def settings(self) -> str:
        """Must be equal on all ranks."""
        return repr((sorted(self._numbers.items()), self.feed.loader.batch_size))

    def for_newcomers(self) -> dict[str, Any]:
        own = {"arguments": self._numbers, "micro_batch": self.feed.loader.batch_size}
        return self.terms() | own | {"terms": self.feed.terms.model_dump()}

    def _make(self, original: Call, args: Any, dataloader: Any) -> Any:
        source: Any = script.sources.get(dataloader)
        problem = "The training loader was not prepared, so it cannot be exact. Have get_train_dataloader() prepare it."
        problem = problem if source is None else feed.obstacle(source) or ""
        if problem and batches.wanted:
            raise UsageError(problem)
        loader, accumulation = dataloader if problem else source, args.gradient_accumulation_steps
        if problem and self._job:
            workers = self._saved.get("terms", {}).get("workers", args.world_size)
            self._job.only_at([workers], "the training loader shares out its samples by itself")
        if (theirs := self._saved.get("micro_batch", loader.batch_size)) != loader.batch_size:
            raise UsageError(f"its training loader has a batch size of {loader.batch_size}, and its peers' {theirs}")
        saved = self.generations.with_own_terms(self._saved, loader) if self.generations else self._saved
        terms = feed.settle(loader, self._trainer.accelerator, accumulation, saved)
        if not (self.generations or problem):
            terms = _with_first_workers(terms, is_new=not saved)
            batch_size = terms.batch_size or args.train_batch_size
            self._global_batch = terms.global_batch or terms.workers * terms.accumulation * batch_size
        self.feed = (OwnShares if problem else feed.BatchFeed)(loader, terms, args.process_index, args.world_size)
        self.feed.agree_on_order()
        self.losses.first_world_size = terms.workers
        self._length = self._held_length(args)
        self._undo.enter_context(changed(args, gradient_accumulation_steps=self.feed.per_step, **self._length))
        plan = original(args, self.feed)
        self.steps_in_epoch = plan[5] / self.feed.per_step  # The last step may be a part of one.
        return plan

    def _held_length(self, args: Any) -> dict[str, Any]:
        """Keeps the saved length, which a script may derive from the world size, unless a new submission changes it."""
        length = {"max_steps": args.max_steps, "num_train_epochs": args.num_train_epochs}
        typed, self._length_at = training_state.new_arguments(self._saved), args.world_size
        for name, before in self._saved.get("length", {}).items():
            then = self._saved.get("length_at", self._saved["terms"]["workers"])
            derived = typed is None or schedules.derived(before, length[name], args.world_size / then, typed)
            if derived and before != length[name]:
                length[name], self._length_at = before, then
                if self._job:
                    self._job.warn(f"The job keeps the {name}={before} that it started with.")
        return length


def _is_shared(argument: str) -> bool:
    return not (argument.startswith("_") or argument in ("local_rank", "seed", "data_seed"))


def _with_first_workers(terms: feed.BatchTerms, is_new: bool) -> feed.BatchTerms:
    """Gives a later training the global batch of the job's first workers, unless the script makes up for a resize."""
    global _first_terms
    first = _first_terms = _first_terms or terms
    if not is_new or terms.global_batch or terms.workers == first.workers:
        return terms
    as_before = (terms.batch_size, terms.accumulation) == (first.batch_size, first.accumulation)
    if as_before or not kept_ranks.asks_for_world_size():
        return terms.model_copy(update={"workers": first.workers})
    return terms
