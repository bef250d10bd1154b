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
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from elastic_agent import waits
from elastic_agent.data import generators, seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.in_place import obstacles
from elastic_agent.integrations.lightning import (
    data,
    exact,
    folders,
    joining,
    live,
    metric_states,
    saves,
    sharded,
    topology,
)
from elastic_agent.integrations.lightning.dealing import Place, Terms
from elastic_agent.integrations.lightning.extras import Attributes, Extras
from elastic_agent.integrations.lightning.settings import FitSettings
from elastic_agent.integrations.lightning.steps import Steps
from elastic_agent.integrations.patching import Call, Framework, changed
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import metrics, restart_client

T = TypeVar("T")

_numbers = itertools.count()
# The number of steps that all of the script's fits have taken so far.
_step = 0


def stream_metrics(log: Call, connector: Any, values: dict[str, Any], step: int | None = None) -> None:
    # Lightning gives a step only with the values of single evaluation batches.
    job, fit = restart_client.current(), connector.trainer.strategy.fitting
    reports = job and not job.joining and connector.trainer.is_global_zero
    if reports and values and step is None:
        numbers = metrics.as_numbers({name: values[name] for name in values if name != "step"}, "self.log()")
        metrics.add(fit.step if fit else _step, numbers, fit.total if fit else None)
    log(connector, values, step)
    if reports and values and fit and fit.live:
        fit.live.reporting.flush()


class Fit:
    def __init__(self, package: Framework, trainer: Any, model: Any) -> None:
        topology.refuse_what_cannot_resume(package, trainer, model)
        if batches.wanted:
            exact.check_strategy(package, trainer.strategy)
        job, number = restart_client.current(), next(_numbers)
        self.package, self.trainer, self.job = package, trainer, job
        self.name, self._offset = f"fit-{number}", _step - trainer.global_step
        self.joins = bool(job and job.joining)  # Whether this process gets its state from peers that train already.
        self._note = joining.read_note(job, self.name) if job and self.joins else {}
        folder = job.newest(self.name) if job and not self.joins else None
        self.file = str(folder) if folder else None
        self.state = saves.as_checkpoint(job.load(self.name)) if job and folder else {}
        self.ours: dict[str, Any] = self.state.pop(saves.OURS, {})
        earlier = self.ours or self._note
        self.first_logs = earlier.get("logs")
        # The saved place inside an epoch. It is cleared once training has gone on from there.
        self._position: dict[str, Any] | None = self.ours.get("position")
        # With no checkpoint, an earlier generation may have noted its terms. Older releases saved no terms.
        workers = self._position["world_size"] if self._position else trainer.world_size
        noted = json.loads((self.job and self.job.noted(self.name)) or "{}")
        own = {"workers": workers, "accumulation": trainer.accumulate_grad_batches}
        self._known_terms = earlier.get("terms", noted)
        self.terms = Terms(**self._known_terms or own)
        self._asked_accumulation = trainer.accumulate_grad_batches
        if job:
            # Whether a later fit has a save.
            self._followed = not self.joins and bool(job.newest(f"fit-{number + 1}"))
            self.settings = FitSettings(job, trainer, model, earlier, past=self._followed)
        self.live: live.LiveFit | None = None  # Is set while the fit recovers in place.
        self._alone = contextlib.ExitStack()
        self._inside_epoch = False
        self._handed: list[dict[str, Any]] = []  # What each rank had of its own before a planned change.
        self.total: int | None = None
        self._attributes: Attributes | None = None
        self._stepped = False
        self.limited = False  # Whether this epoch's first step has been checked for limits on the world size.

    @property
    def step(self) -> int:
        return int(self._offset + self.trainer.global_step)

    @contextlib.contextmanager
    def running(self) -> Iterator[Fit]:
        trainer = self.trainer
        sanity_steps = 0 if self.file or self.joins else trainer.num_sanity_val_steps
        accumulation = 1 if batches.wanted else self.terms.accumulation
        with (
            changed(trainer, num_sanity_val_steps=sanity_steps, accumulate_grad_batches=accumulation),
            changed(trainer.strategy, fitting=self),
        ):
            yield self

    def set_up(self, forward: Call, backward: Call) -> None:
        """Runs when the optimizers have been made, and have loaded nothing yet."""
        trainer, self.extras, self.steps = self.trainer, Extras(self.trainer), Steps(self, forward, backward)
        optimizers = {f"optimizer {at}".removesuffix(" 0"): each for at, each in enumerate(trainer.optimizers)}
        if self.job:
            self.job.watch(
                {"model": trainer.lightning_module} | optimizers, replicated=not sharded.shards(trainer.strategy)
            )
            self.settings.set_up(optimizers)

    def set_up_fetcher(self, set_up: Call, fetcher: Any, loaders: Any) -> None:
        if fetcher is self.trainer.fit_loop._data_fetcher:
            asked = self._asked_accumulation if self.job and self.settings.resubmitted else None
            loaders = self.rounds = data.rounds(self.trainer, loaders, self.terms, asked)
            if self.live and not self.rounds.dealers:
                self.live.restart("its new training loader splits the data itself")
            # A newcomer's batch size may be that for a world of one, and it must cut the batches as its peers do.
            self.rounds.least = self.ours.get("peers", {}).get("least", self.rounds.least)
        set_up(fetcher, loaders)

    def run(self, run: Call, loop: Any) -> None:
        global _step
        trainer, job, seed = self.trainer, self.job, torch.initial_seed()
        if batches.wanted:
            exact.check(self.package, trainer)
        loop.setup_data()
        if self.ours:
            self._resume()
        elif batches.wanted and trainer.ckpt_path:
            self._resume_the_scripts_checkpoint()
        if job and loop._combined_loader is not None:
            first = _step = self.step
            steps = trainer.estimated_stepping_batches if trainer.lightning_module.automatic_optimization else 0
            self.total = self._offset + steps if 0 < steps < math.inf else None
            if not self.joins:
                self._attach(job, first)
            with self._in_place(job):
                run(loop)
                if self.live:
                    self.live.session.end(lambda: self.save(finished=True))
                elif not self.ours or self.step > first:
                    self.save(finished=True)
            job.detach()
            folders.share_checkpoints(trainer)
        else:
            run(loop)
        # What the script draws next must not depend on the rank, or on how much of the fit this process ran.
        seeds.seed_all(seeds.derive(seed, self.name), trainer.strategy.root_device)

    def _attach(self, job: restart_client.RestartClient, first: int) -> None:
        job.attach(self.name)
        if not self._followed:
            job.migrate(self.name, first, saves.from_checkpoint)
        if _is_over(self.trainer):
            job.last_checks.append(self._check_at_the_end)
            with contextlib.suppress(UsageError):  # What on_train_start makes does not exist in a finished fit.
                self._restore_attributes()
        elif self._known_terms or self._position:
            self._limit_world_size()

    @contextlib.contextmanager
    def _in_place(self, job: restart_client.RestartClient) -> Iterator[None]:
        """Collective. Recovers in place until the block ends, unless the fit has to recover by restarts."""
        if self.joins:
            joining.check_set_up(self, self._note)
        else:
            restarts = _is_over(self.trainer) or sharded.shards(self.trainer.strategy)
            obstacle = "" if restarts else obstacles.obstacle(job)
            if obstacle is None and (obstacle := live.obstacle(self)) is None:
                joining.leave_note(job, self)
            else:
                if job.in_place and not _is_over(self.trainer):
                    job.restart("a fit() that cannot recover in place follows one that did", for_good=True)
                obstacles.decline(job, obstacle)
                yield
                return
        (fit := live.LiveFit(self.package, self, job)).begin()
        patches, objects = fit.patches()
        with self.package.patched(patches, **objects), changed(self, live=fit), self._alone:
            if self.joins:  # The hooks for the start of training and of the epoch run now, and its peers are past them.
                self._alone.enter_context(fit.session.alone())
            else:
                self.trainer.strategy.wrap()
            yield

    def once(self, name: str, work: Callable[[], T]) -> T:
        return self.live.once(name, work) if self.live else work()

    def deal(self, place: Place, number: int) -> None:
        """Deals the epoch's batches for this place, from the one of this number on."""
        assert self.live
        if (limit := data.world_sizes(self.trainer, self.rounds, self.terms)) and place.world_size not in limit[0]:
            self.live.restart(limit[1])
        self.rounds.move(place)
        self.rounds.seek(number, [], None, None)
        iter(self.rounds)

    def share(self) -> dict[str, Any]:
        """Collective. Returns the state for newcomers."""
        state = self._collect()
        ours = state["lightning"][saves.OURS]
        ours["peers"], self._handed = joining.describe(self), ours["ranks"]
        return state

    def take(self, shared: dict[str, Any]) -> None:
        """Loads a newcomer's state, as Lightning loads a checkpoint during a fit's set-up."""
        trainer, self.state = self.trainer, saves.as_checkpoint(shared)
        self.ours = self.state.pop(saves.OURS)
        self._position, self._stepped = self.ours["position"], True
        self.terms, self.rounds.least = Terms(**self.ours["terms"]), self.ours["peers"]["least"]
        folders.follow(trainer, self.state, reuse=True)
        with changed(connector := trainer._checkpoint_connector, _loaded_checkpoint=self.state):
            connector.restore_model()
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_training_state()
        if type(trainer.datamodule).__qualname__ in self.state:  # Its loaders may depend on that state.
            trainer.fit_loop._combined_loader = None
        joining.resume(self, self.ours["peers"])
        self._resume()

    def start_training(self) -> None:
        if self.job:
            self._restore_attributes()
        if self._position:
            self.extras.drop_the_epochs_groups(self.ours)
        elif self.ours:
            generators.set_state(self._own("random"))
            if self.joins:  # If the script reloads its loaders, its peers are about to.
                self.trainer.fit_loop._last_train_dl_reload_epoch = self.trainer.current_epoch - 1
            self._alone.close()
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
        self.rounds.move(Place(trainer.global_rank, trainer.world_size))
        self.rounds.seek(batch, states, like.get("random_at_start"), now)
        if trainer.current_epoch == 0:  # Lightning does it for later epochs.
            iter(fetcher)
        start(loop, fetcher)
        fetcher.fetched = batch + len(fetcher.batches)
        loop.batch_progress.current.increment_by(batch)
        _steps_of_the_epoch(trainer).increment_by(position["steps"])
        self.extras.take_sums(ranks)
        self._alone.close()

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
            exact.check_monitors(self.package, self.trainer)

    def end_batch(self, end: Call, loop: Any, fetcher: Any) -> None:
        global _step
        self.extras.add_sums([])
        end(loop, fetcher)
        if loop._should_accumulate():
            return
        first, self._stepped, loss, self.steps.losses = not self._stepped, True, sum(self.steps.losses), []
        if not self.job:
            return
        _step = self.step
        if self.trainer.is_global_zero:
            metrics.add(self.step, {}, self.total)
        retried, self._inside_epoch = self.live.retried if self.live else lambda work: work(), True
        if first and not self._known_terms:
            retried(self._settle_terms)
        if not self.limited:
            self.limited = True
            self._limit_world_size()
        if first:
            retried(self._collect)  # This finds now what would fail at the first checkpoint.
        # After an epoch's last step, a checkpoint waits for the epoch's end, so no epoch resumes with no batch.
        self._boundary(loss, can_save=not (loop._is_training_done or loop.done))

    def end_epoch(self, end: Call, loop: Any) -> None:
        end(loop)
        self.extras.end_epoch()
        self.limited = self._inside_epoch = False
        self.ours.pop("peers", None)
        # The last epoch's checkpoint comes after on_train_end.
        if self.job and not _is_over(self.trainer):
            self._boundary(None, can_save=True)

    def _boundary(self, loss: Any, can_save: bool) -> None:
        """Collective. Saves if a checkpoint is due, and in place, lets workers join and leave."""
        assert self.job
        if not self.live:
            if self.job.due(None if loss is None else self.step, loss) and can_save:
                self.save()
            return
        self.live.session.boundary(loss, can_save, admits=can_save and not self.steps.accumulates_by_hand)
        if ranks := self._handed:  # A worker that leaves hands over its part of the epoch's metrics.
            self._handed = []
            metric_states.restore(self.trainer, [rank["metrics"] for rank in ranks])
            self.extras.take_sums(ranks)

    def _collect(self, finished: bool = False) -> dict[str, Any]:
        assert self.job
        trainer, rounds, position = self.trainer, self.rounds, None
        own: dict[str, Any] = {
            "random": generators.get_state(),
            "metrics": metric_states.read(trainer.lightning_module),
        }
        if self._inside_epoch and not finished:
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
        with sharded.own_rows(trainer.strategy):
            return saves.collect(trainer, ours | self.extras.collect() | self.settings.collect(finished))

    @waits.declared("waiting")  # Collecting a large state is slow, and is no hang.
    def save(self, finished: bool = False) -> None:
        assert self.job
        state = self._collect(finished)
        for logger in self.trainer.loggers if self.trainer.is_global_zero else ():
            logger.save()
        self.job.save(self.name, self.step, state, {folders.VERSIONS: json.dumps(folders.versions)}, finished)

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
        if not self.joins:
            self.settings.announce(self.step, _is_over(trainer))

    def _check_at_the_end(self) -> None:
        if _step == self.step:
            self.settings.refuse_other_arguments(_step)

    def _restore_the_rest(self) -> None:
        self.extras.restore_flags(self.ours)
        self.settings.resume(self.ours)

    def _restore_attributes(self) -> None:
        assert self.job
        self._attributes = self._attributes or Attributes(
            self.job, self.trainer, self.package.get(":LightningModule")()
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
        marks = self.job.gather(self.rounds.mark)
        self.terms.shared = not self.rounds.dealers and len(set(marks)) == 1 < len(marks)
        self.settings.suited_size(self.terms.schedules)
        self.job.note(self.name, json.dumps(dataclasses.asdict(self.terms)))
        if self.terms.shared:
            self.job.warn(
                "Lightning does not split this training loader, and every worker trains on the same samples. "
                "Pick them by rank, or use one worker."
            )

    def _limit_world_size(self) -> None:
        """This is not collective. If one rank finds a limit, the driver restarts all of them before they can save."""
        assert self.job
        if self.joins:  # Its peers have told the driver, and its own set-up saw a world of one.
            return
        if size := self.settings.suited_size(self.terms.schedules):
            self.job.only_at([size], "it works out its learning rate schedule from the world size")
        if limit := data.world_sizes(self.trainer, self.rounds, self.terms):
            self.job.only_at(*limit)


def _steps_of_the_epoch(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.current


def _is_over(trainer: Any) -> bool:
    """Does what the fit loop's `done` does, without printing."""
    stopped = trainer.should_stop and trainer.fit_loop._can_stop_early
    return bool(
        stopped or 0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= trainer.current_epoch
    )
