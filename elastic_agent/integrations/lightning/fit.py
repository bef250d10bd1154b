"""Checkpoints and resumes one call of `Trainer.fit`.

Lightning's own restart logic repeats or drops work, depending on the hook that saved. So the job's checkpoints are made
only after all of a step's or an epoch's work, and the loops are started afresh from that place.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import torch

from elastic_agent import waits
from elastic_agent.checkpoint.fingerprint import fingerprint
from elastic_agent.data import generators, seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.lightning import data, exact, folders, losses, metric_states, saves, topology
from elastic_agent.integrations.lightning.dealing import BatchPart, Terms
from elastic_agent.integrations.lightning.extras import Attributes, Extras
from elastic_agent.integrations.lightning.settings import FitSettings
from elastic_agent.integrations.patching import Call, Framework, changed
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import metrics, restart_client

_numbers = itertools.count()
# The number of steps that all of the script's fits have taken so far.
_step = 0


def stream_metrics(log: Call, connector: Any, values: dict[str, Any], step: int | None = None) -> None:
    # Lightning gives a step only with the values of single evaluation batches.
    if values and step is None and restart_client.current() and connector.trainer.is_global_zero:
        fit = connector.trainer.strategy.fitting
        numbers = metrics.as_numbers({name: values[name] for name in values if name != "step"}, "self.log()")
        metrics.add(fit.step if fit else _step, numbers, fit.total if fit else None)
    log(connector, values, step)


class Fit:
    def __init__(self, package: Framework, trainer: Any, model: Any) -> None:
        topology.refuse_what_cannot_resume(package, trainer, model)
        if batches.wanted:
            exact.check_strategy(package, trainer.strategy)
        job, number = restart_client.current(), next(_numbers)
        self._package, self.trainer, self.job = package, trainer, job
        self._name, self._offset = f"fit-{number}", _step - trainer.global_step
        folder = self.job.newest(self._name) if self.job else None
        self.file = str(folder) if folder else None
        self.state = saves.as_checkpoint(self.job.load(self._name)) if self.job else {}
        self.ours: dict[str, Any] = self.state.pop(saves.OURS, {})
        # The saved place inside an epoch. It is cleared once training has gone on from there.
        self._position: dict[str, Any] | None = self.ours.get("position")
        # With no checkpoint, an earlier generation may have noted its terms. Older releases saved no terms.
        workers = self._position["world_size"] if self._position else trainer.world_size
        noted = json.loads((self.job and self.job.noted(self._name)) or "{}")
        own = {"workers": workers, "accumulation": trainer.accumulate_grad_batches}
        self._known_terms = self.ours.get("terms", noted)
        self.terms = Terms(**self._known_terms or own)
        self._asked_accumulation = trainer.accumulate_grad_batches
        if job:
            self._followed = bool(job.newest(f"fit-{number + 1}"))  # Whether a later fit has a save.
            self._settings = FitSettings(job, trainer, model, self.ours, past=self._followed)
        self.losses: list[torch.Tensor] = []
        self.total: int | None = None
        self._attributes: Attributes | None = None
        self._stepped = False
        self._limited = False  # Whether this epoch's first step has been checked for limits on the world size.

    @property
    def step(self) -> int:
        return int(self._offset + self.trainer.global_step)

    @contextlib.contextmanager
    def running(self) -> Iterator[Fit]:
        trainer = self.trainer
        sanity_steps = 0 if self.file else trainer.num_sanity_val_steps
        accumulation = 1 if batches.wanted else self.terms.accumulation
        with (
            changed(trainer, num_sanity_val_steps=sanity_steps, accumulate_grad_batches=accumulation),
            changed(trainer.strategy, fitting=self),
        ):
            yield self

    def set_up(self) -> None:
        """Runs when the optimizers have been made, and have loaded nothing yet."""
        trainer, self.extras = self.trainer, Extras(self.trainer)
        optimizers = {f"optimizer {at}".removesuffix(" 0"): each for at, each in enumerate(trainer.optimizers)}
        if self.job:
            self.job.watch({"model": trainer.lightning_module} | optimizers)
            self._settings.set_up(optimizers)

    def set_up_fetcher(self, set_up: Call, fetcher: Any, loaders: Any) -> None:
        if fetcher is self.trainer.fit_loop._data_fetcher:
            asked = self._asked_accumulation if self.job and self._settings.resubmitted else None
            loaders = self._rounds = data.rounds(self.trainer, loaders, self.terms, asked)
        set_up(fetcher, loaders)

    def run(self, run: Call, loop: Any) -> None:
        global _step
        trainer, job, seed = self.trainer, self.job, torch.initial_seed()
        if batches.wanted:
            exact.check(self._package, trainer)
        loop.setup_data()
        if self.ours:
            self._resume()
        elif batches.wanted and trainer.ckpt_path:
            self._resume_the_scripts_checkpoint()
        if job and loop._combined_loader is not None:
            first = _step = self.step
            steps = trainer.estimated_stepping_batches if trainer.lightning_module.automatic_optimization else 0
            self.total = self._offset + steps if 0 < steps < math.inf else None
            job.attach(self._name)
            if not self._followed:
                job.migrate(self._name, first, saves.from_checkpoint)
            if (self._known_terms or self._position) and not _is_over(trainer):
                self._limit_world_size()
            if _is_over(trainer):
                job.last_checks.append(self._check_at_the_end)
                with contextlib.suppress(UsageError):  # What on_train_start makes does not exist in a finished fit.
                    self._restore_attributes()
            run(loop)
            if not self.ours or self.step > first:
                self._save(inside_epoch=False, finished=True)
            job.detach()
            folders.share_checkpoints(trainer)
        else:
            run(loop)
        # What the script draws next must not depend on the rank, or on how much of the fit this process ran.
        seeds.seed_all(seeds.derive(seed, self._name), trainer.strategy.root_device)

    def start_training(self) -> None:
        if self.job:
            self._restore_attributes()
        if self._position:
            self.extras.drop_the_epochs_groups(self.ours)
        elif self.ours:
            generators.set_state(self._own("random"))
        self.extras.begin_epoch()

    def start_epoch(self, start: Call, loop: Any, fetcher: Any) -> None:
        trainer, position, self._position = self.trainer, self._position, None
        state, self.state = self.state, {}
        if position is None:
            start(loop, fetcher)
            return
        if state:
            # The script's hooks for the epoch's start have run a second time, and what they changed is put back.
            state = saves.completed(state, trainer.lightning_module)
            with changed(connector := trainer._checkpoint_connector, _loaded_checkpoint=state):
                connector.restore_model()
                connector.restore_callbacks()
                connector.restore_optimizers_and_schedulers()
            self._restore_the_rest()
            self._restore_attributes()
        batch, ranks = position["steps" if batches.wanted else "batches"], self.ours.get("ranks", [{}])
        if batch >= trainer.num_training_batches:
            raise UsageError(
                f"The checkpoint is {batch} batches into an epoch, which now has {trainer.num_training_batches}. "
                "Restore its length, or resume from a checkpoint at an epoch's end."
            )
        like = ranks[trainer.global_rank % len(ranks)]
        now = self._own("random") or generators.get_state()
        states = self._own("loader_states") or position.get("loader_states", [])
        self._rounds.seek(batch, states, like.get("random_at_start"), now)
        if trainer.current_epoch == 0:  # Lightning does it for later epochs.
            iter(fetcher)
        start(loop, fetcher)
        fetcher.fetched = batch + len(fetcher.batches)
        loop.batch_progress.current.increment_by(batch)
        _steps_of_the_epoch(trainer).increment_by(position["steps"])
        mine = ranks[trainer.global_rank :: trainer.world_size]
        self.extras.add_sums([each for rank in mine for each in rank.get("sums", ())])

    def pieces(self) -> list[BatchPart]:
        return self._rounds.read[self.trainer.fit_loop.batch_idx][0]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds a call of `training_step`, and notes whether that changes a frozen parameter."""
        module = self.trainer.lightning_module
        looks = self.job and not self._limited and module.automatic_optimization
        frozen = [each for each in module.parameters() if not each.requires_grad] if looks else []
        before = frozen and fingerprint(frozen, ())
        yield
        self.terms.updates |= bool(frozen) and fingerprint(frozen, ()) != before

    def add_loss(self, loss: torch.Tensor) -> None:
        """Notes a piece's loss. Call it before the backward pass, which frees the graph."""
        self.losses.append(loss.detach().sum())
        if self.job and not (self._limited or batches.wanted):
            self.terms.mean = self.terms.mean and losses.is_a_mean_of_samples(loss)

    def note_gathering(self, gather: Call, *args: Any, **options: Any) -> Any:
        self.terms.gathers |= self.trainer.lightning_module._current_fx_name == "training_step"
        return gather(*args, **options)

    def check_output(self, output: Any) -> None:
        if batches.wanted and output is None:
            exact.refuse("a training_step that returns None", "Return the loss times zero")
        if output is None and self.job and self.trainer.lightning_module.automatic_optimization and self.terms.mean:
            self.terms.mean = False  # Lightning lets only a lone worker skip a batch.
            self._limit_world_size()
        if batches.wanted and not self._stepped:
            exact.check_monitors(self._package, self.trainer)

    def end_batch(self, end: Call, loop: Any, fetcher: Any) -> None:
        global _step
        self.extras.add_sums([])
        end(loop, fetcher)
        if loop._should_accumulate():
            return
        first, self._stepped, loss, self.losses = not self._stepped, True, sum(self.losses), []
        if not self.job:
            return
        _step = self.step
        if self.trainer.is_global_zero:
            metrics.add(self.step, {}, self.total)
        if first and not self._known_terms:
            self._settle_terms()
        if not self._limited:
            self._limited = True
            self._limit_world_size()
        if first:
            self._collect(inside_epoch=True)  # This finds now what would fail at the first checkpoint.
        # After an epoch's last step, a checkpoint waits for the epoch's end, so no epoch resumes with no batch.
        if self.job.due(self.step, loss) and not (loop._is_training_done or loop.done):
            self._save(inside_epoch=True)

    def end_epoch(self, end: Call, loop: Any) -> None:
        end(loop)
        self.extras.end_epoch()
        self._limited = False
        # The last epoch's checkpoint comes after on_train_end.
        if self.job and not _is_over(self.trainer) and self.job.due():
            self._save(inside_epoch=False)

    def _collect(self, inside_epoch: bool, finished: bool = False) -> dict[str, Any]:
        assert self.job
        trainer, rounds, position = self.trainer, self._rounds, None
        own: dict[str, Any] = {
            "random": generators.get_state(),
            "metrics": metric_states.read(trainer.lightning_module),
        }
        if inside_epoch:
            states, batch = rounds.read[trainer.fit_loop.batch_idx][1], trainer.fit_loop.batch_idx + 1
            own |= {"random_at_start": rounds.random_at_start, "sums": self.extras.sums(), "loader_states": states}
            position = {"steps": _steps_of_the_epoch(trainer).completed, "batches": batch, "loader_states": states}
            position |= {"world_size": trainer.world_size, "plan": (plan := self._plan()) and plan.model_dump()}
        ours = {
            "position": position,
            "ranks": self.job.gather(own),
            "attributes": self._attributes.collect() if self._attributes else {},
            "terms": dataclasses.asdict(self.terms),
            "should_stop": trainer.should_stop,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "logs": folders.log_places(trainer),
        }
        return saves.collect(trainer, ours | self.extras.collect() | self._settings.collect(finished))

    @waits.declared("waiting")  # Collecting a large state is slow, and is no hang.
    def _save(self, inside_epoch: bool, finished: bool = False) -> None:
        assert self.job
        state = self._collect(inside_epoch, finished)
        for logger in self.trainer.loggers if self.trainer.is_global_zero else ():
            logger.save()
        self.job.save(self._name, self.step, state, {folders.VERSIONS: json.dumps(folders.versions)}, finished)

    def _resume(self) -> None:
        trainer, ours, plan = self.trainer, self.ours, self._plan()
        if self._position and bool(self._position["plan"]) != bool(plan):
            raise UsageError(
                "The job cannot go on with its epoch, because elastic_agent.exact() was added or removed. "
                "Undo that, or use a new --name."
            )
        # Scripts divide their batch size by the world size, and a step's samples stay the same.
        saved = plan and self._position and BatchPlan(**self._position["plan"] | {"micro_batch": plan.micro_batch})
        if plan and saved and (difference := plan.difference(saved)):
            raise UsageError(f"The job cannot go on with its epoch: {difference}. Restore it, or use a new --name.")
        trainer.should_stop, device = ours["should_stop"], trainer.strategy.root_device
        trainer._logger_connector._callback_metrics = {name: at.to(device) for name, at in ours["metrics"].items()}
        # A new world size would otherwise draw the first generation's numbers again. Ranks that drew alike still do.
        seeds.seed_all(seeds.derive(torch.initial_seed(), self.step), device)
        self._start_afresh()
        self._restore_the_rest()
        self._settings.announce(self.step, _is_over(trainer))

    def _check_at_the_end(self) -> None:
        if _step == self.step:
            self._settings.refuse_other_arguments(_step)

    def _restore_the_rest(self) -> None:
        self.extras.restore_flags(self.ours)
        self._settings.resume()

    def _restore_attributes(self) -> None:
        assert self.job
        self._attributes = self._attributes or Attributes(
            self.job, self.trainer, self._package.get(":LightningModule")()
        )
        self._attributes.restore(self.ours.get("attributes", {}))
        metric_states.restore(self.trainer, [rank.get("metrics", {}) for rank in self.ours.get("ranks", ())])

    def _resume_the_scripts_checkpoint(self) -> None:
        """Goes by the steps in the script's own checkpoint, since its batch numbers may be another world size's."""
        loop = self.trainer.fit_loop
        epochs = loop.epoch_progress
        if epochs.current.started > epochs.current.processed and not loop.epoch_loop.batch_progress.is_last_batch:
            self._position = {"steps": _steps_of_the_epoch(self.trainer).completed}
        else:
            for progress in (epochs.current, epochs.total):
                progress.completed = progress.started
        loop.epoch_loop._batches_that_stepped = self.trainer.global_step
        self._start_afresh()

    def _start_afresh(self) -> None:
        loop = self.trainer.fit_loop
        for progress in (loop.epoch_progress.current, loop.epoch_progress.total):
            progress.reset_on_restart()
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()
        if batches.wanted:  # Validation that spans epochs goes by this count.
            loop.epoch_loop.batch_progress.total.reset()
            loop.epoch_loop.batch_progress.total.increment_by(self.trainer.global_step)

    def _own(self, name: str) -> Any:
        """Returns a value that this rank saved for itself, or None if the world size has changed."""
        ranks = self.ours.get("ranks", [])
        return ranks[self.trainer.global_rank].get(name) if len(ranks) == self.trainer.world_size else None

    def _plan(self) -> BatchPlan | None:
        return self.trainer.train_dataloader.batch_sampler.plan if batches.wanted else None

    def _settle_terms(self) -> None:
        assert self.job
        marks = self.job.gather(self._rounds.mark)
        self.terms.shared = not self._rounds.dealers and len(set(marks)) == 1 < len(marks)
        self._settings.suited_size(self.terms.schedules)
        self.job.note(self._name, json.dumps(dataclasses.asdict(self.terms)))
        if self.terms.shared:
            self.job.warn(
                "Lightning does not split this training loader, and every worker trains on the same samples. "
                "Pick them by rank, or use one worker."
            )

    def _limit_world_size(self) -> None:
        """This is not collective. If one rank finds a limit, the driver restarts all of them before they can save."""
        assert self.job
        if size := self._settings.suited_size(self.terms.schedules):
            self.job.only_at([size], "it works out its learning rate schedule from the world size")
        if limit := data.world_sizes(self.trainer, self._rounds, self.terms):
            self.job.only_at(*limit)


def _steps_of_the_epoch(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.current


def _is_over(trainer: Any) -> bool:
    """Does what the fit loop's `done` does, without printing."""
    stopped = trainer.should_stop and trainer.fit_loop._can_stop_early
    return bool(
        stopped or 0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= trainer.current_epoch
    )
