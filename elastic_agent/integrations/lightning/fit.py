"""Takes one call of `Trainer.fit` through its set-up, its steps and its end, as a part of the job."""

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
from elastic_agent.data import seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.in_place import obstacles
from elastic_agent.integrations.lightning import (
    counters,
    data,
    exact,
    folders,
    joining,
    live,
    reporting,
    saves,
    sharded,
    topology,
)
from elastic_agent.integrations.lightning.dealing import Terms
from elastic_agent.integrations.lightning.extras import Extras
from elastic_agent.integrations.lightning.settings import FitSettings
from elastic_agent.integrations.lightning.state import FitState
from elastic_agent.integrations.lightning.steps import Steps
from elastic_agent.integrations.patching import Call, Framework, changed
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import metrics, restart_client

T = TypeVar("T")


@dataclasses.dataclass
class Fits:
    """What the script's fits hand on to the next one."""

    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    step: int = 0  # The number of steps that they have all taken so far.
    terms: Terms | None = None


fits = Fits()


def stream_metrics(log: Call, connector: Any, values: dict[str, Any], step: int | None = None) -> None:
    job, fit = restart_client.current(), connector.trainer.strategy.fitting
    # Lightning gives a step only with the values of single evaluation batches.
    if job and not job.joining and values and step is None:
        row = fit.step if fit else fits.step, values, fit.total if fit else None
        if connector.trainer.is_global_zero:
            reporting.report(*row)
        elif fit and fit.live:
            fit.live.reporting.unreported.append(row)
    log(connector, values, step)
    if values and fit and fit.live and connector.trainer.is_global_zero:
        fit.live.reporting.flush()


class Fit:
    def __init__(self, package: Framework, trainer: Any, model: Any) -> None:
        topology.refuse_what_cannot_resume(package, trainer, model)
        if batches.wanted:
            exact.check_strategy(package, trainer.strategy)
        job, number = restart_client.current(), next(fits.numbers)
        self.package, self.trainer, self.job = package, trainer, job
        self.name, self._offset = f"fit-{number}", fits.step - trainer.global_step
        self.joins = bool(job and job.joining)  # Whether this process gets its state from peers that train already.
        self._note = joining.read_note(job, self.name) if job and self.joins else {}
        folder = job.newest(self.name) if job and not self.joins else None
        self.file = str(folder) if folder else None
        self.state = FitState(self, job.load(self.name) if job and folder else {})
        earlier = self.state.ours or self._note
        self.first_logs = earlier.get("logs")
        # With no checkpoint, an earlier generation may have noted its terms. Older releases saved no terms.
        workers = self.state.position["world_size"] if self.state.position else trainer.world_size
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
        self.total: int | None = None
        self._stepped = self.joins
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
        trainer, self.state.extras, self.steps = self.trainer, Extras(self.trainer), Steps(self, forward, backward)
        optimizers = {f"optimizer {at}".removesuffix(" 0"): each for at, each in enumerate(trainer.optimizers)}
        if self.job:
            self.job.watch(
                {"model": trainer.lightning_module} | optimizers, replicated=not sharded.shards(trainer.strategy)
            )
            self.settings.set_up(optimizers)

    def set_up_fetcher(self, set_up: Call, fetcher: Any, loaders: Any) -> None:
        if fetcher is self.trainer.fit_loop._data_fetcher:
            if self.job and fits.terms and not (self.terms.batch_sizes or self.state.ours):
                data.go_on_from(fits.terms, self.trainer, loaders, self.terms, self.job)
            asked = self._asked_accumulation if self.job and self.settings.resubmitted else None
            loaders = self.rounds = data.rounds(self.trainer, loaders, self.terms, asked)
            if self.live and not self.rounds.dealers:
                self.live.restart("its new training loader splits the data itself")
            # A newcomer's batch size may be that for a world of one, and it must cut the batches as its peers do.
            self.rounds.least = self.state.ours.get("peers", {}).get("least", self.rounds.least)
        set_up(fetcher, loaders)

    def run(self, run: Call, loop: Any) -> None:
        trainer, job, seed = self.trainer, self.job, torch.initial_seed()
        if batches.wanted:
            exact.check(self.package, trainer)
        loop.setup_data()
        if self.state.ours:
            self.state.resume()
            self.settings.announce(self.step, counters.is_over(trainer))
        elif batches.wanted and trainer.ckpt_path:
            self.state.position = counters.resume_the_scripts_checkpoint(trainer)
        if job and loop._combined_loader is not None:
            first = fits.step = self.step
            steps = trainer.estimated_stepping_batches if trainer.lightning_module.automatic_optimization else 0
            self.total = self._offset + steps if 0 < steps < math.inf else None
            if not self.joins:
                self._attach(job, first)
            with self._in_place(job):
                run(loop)
                if self.live:
                    self.live.session.end(lambda: self.save(finished=True))
                elif not self.state.ours or self.step > first:
                    self.save(finished=True)
            job.detach()
            fits.terms = self.terms
            folders.share_checkpoints(trainer)
        else:
            run(loop)
        # What the script draws next must not depend on the rank, or on how much of the fit this process ran.
        seeds.seed_all(seeds.derive(seed, self.name), trainer.strategy.root_device)

    def _attach(self, job: restart_client.RestartClient, first: int) -> None:
        job.attach(self.name)
        if not self._followed:
            job.migrate(self.name, first, saves.from_checkpoint)
        if counters.is_over(self.trainer):
            job.last_checks.append(self._check_at_the_end)
            with contextlib.suppress(UsageError):  # What on_train_start makes does not exist in a finished fit.
                self.state.restore_attributes()
        elif self._known_terms or self.state.position:
            self._limit_world_size()

    @contextlib.contextmanager
    def _in_place(self, job: restart_client.RestartClient) -> Iterator[None]:
        """Collective. Recovers in place until the block ends, unless the fit has to recover by restarts."""
        if self.joins:
            joining.check_set_up(self, self._note)
        else:
            over = counters.is_over(self.trainer)
            obstacle = "" if over or sharded.shards(self.trainer.strategy) else obstacles.obstacle(job)
            if obstacle is None and (obstacle := live.obstacle(self)) is None:
                joining.leave_note(job, self)
            else:
                if job.in_place and not over:
                    job.restart("a fit() that cannot recover in place follows one that did", for_good=True)
                obstacles.decline(job, obstacle)
                yield
                return
        with (fit := live.LiveFit(self.package, self, job)).running(), changed(self, live=fit), self._alone:
            if self.joins:  # The hooks for the start of training and of the epoch run now, and its peers are past them.
                self._alone.enter_context(fit.session.alone())
            else:
                self.trainer.strategy.wrap()
            yield

    def once(self, name: str, work: Callable[[], T]) -> T:
        return self.live.once(name, work) if self.live else work()

    def start_training(self) -> None:
        self.state.start_training()
        if not self.state.position:
            self._alone.close()

    def start_epoch(self, start: Call, loop: Any, fetcher: Any) -> None:
        self.state.start_epoch(start, loop, fetcher)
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
        self.state.extras.add_sums([])
        end(loop, fetcher)
        if loop._should_accumulate():
            return
        first, self._stepped, loss, self.steps.losses = not self._stepped, True, sum(self.steps.losses), []
        if not self.job:
            return
        fits.step = self.step
        if self.trainer.is_global_zero:
            metrics.add(self.step, {}, self.total)
        retried, self.state.inside_epoch = self.live.retried if self.live else lambda work: work(), True
        if first and not self._known_terms:
            retried(self._settle_terms)
        if not self.limited:
            self.limited = True
            self._limit_world_size()
        if first:
            retried(self.state.collect)  # This finds now what would fail at the first checkpoint.
        # After an epoch's last step, a checkpoint waits for the epoch's end, so no epoch resumes with no batch.
        self._boundary(loss, can_save=not (loop._is_training_done or loop.done))

    def end_epoch(self, end: Call, loop: Any) -> None:
        end(loop)
        self.state.end_epoch()
        self.limited = False
        # The last epoch's checkpoint comes after on_train_end.
        if self.job and not counters.is_over(self.trainer):
            self._boundary(None, can_save=True)

    def _boundary(self, loss: Any, can_save: bool) -> None:
        """Collective. Saves if a checkpoint is due, and in place, lets workers join and leave."""
        assert self.job
        if self.live:
            self.live.boundary(loss, can_save)
        elif self.job.due(None if loss is None else self.step, loss) and can_save:
            self.save()

    @waits.declared("waiting")  # A logger may be slow to save, which is no hang.
    def save(self, finished: bool = False) -> None:
        assert self.job
        state = self.state.collect(finished)
        for logger in self.trainer.loggers if self.trainer.is_global_zero else ():
            logger.save()
        self.job.save(self.name, self.step, state, {folders.VERSIONS: json.dumps(folders.versions)}, finished)

    def _check_at_the_end(self) -> None:
        if fits.step == self.step:
            self.settings.refuse_other_arguments(fits.step)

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
