"""Collects all that a fit goes on from, and puts it back in a process that has restarted or joined.

The script's hooks for the start of training and of the epoch run again in that process, so the state is loaded before
them, for their sake, and again after them.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from elastic_agent import waits
from elastic_agent.data import generators, seeds
from elastic_agent.integrations import batches
from elastic_agent.integrations.lightning import counters, folders, joining, metric_states, saves, sharded
from elastic_agent.integrations.lightning.dealing import Place, Terms
from elastic_agent.integrations.lightning.extras import Attributes, Extras
from elastic_agent.integrations.lightning.loading import Loading
from elastic_agent.integrations.patching import Call, changed
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import UsageError

if TYPE_CHECKING:
    from elastic_agent.integrations.lightning.fit import Fit


class FitState:
    extras: Extras  # The fit sets it once the optimizers exist.

    def __init__(self, fit: Fit, saved: dict[str, Any]) -> None:
        self._fit, self._trainer = fit, fit.trainer
        self._attributes: Attributes | None = None
        self._loading = Loading(fit.trainer)
        self.inside_epoch = False
        self._open(saved)

    def _open(self, saved: dict[str, Any]) -> None:
        self.checkpoint = saves.as_checkpoint(saved)
        self.ours: dict[str, Any] = self.checkpoint.pop(saves.OURS, {})
        # The saved place inside an epoch. It is cleared once training has gone on from there.
        self.position: dict[str, Any] | None = self.ours.get("position")

    @waits.declared("waiting")  # Collecting a large state is slow, and is no hang.
    def collect(self, finished: bool = False) -> dict[str, Any]:
        """Collective."""
        fit, trainer, rounds, position = self._fit, self._trainer, self._fit.rounds, None
        assert fit.job
        own: dict[str, Any] = {
            "random": generators.get_state(),
            "metrics": metric_states.read(trainer.lightning_module),
        }
        if self.inside_epoch and not finished:
            states, batch = rounds.read[trainer.fit_loop.batch_idx][1], trainer.fit_loop.batch_idx + 1
            own |= {"random_at_start": rounds.random_at_start, "sums": self.extras.sums(), "loader_states": states}
            position = {"steps": counters.steps_of_the_epoch(trainer).completed, "batches": batch}
            position |= {"loader_states": states, "world_size": trainer.world_size}
            position["plan"] = (plan := self._plan()) and plan.model_dump()
        # A loader that is not dealt may keep its place in the datamodule's state, which must then be loaded only once.
        replays = rounds.dealers and trainer.reload_dataloaders_every_n_epochs < 2
        ours = {
            "position": position,
            "ranks": fit.job.gather(own),
            "attributes": self._attributes.collect() if self._attributes else {},
            "terms": dataclasses.asdict(fit.terms),
            "should_stop": trainer.should_stop,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "logs": folders.log_places(trainer),
            "loading": self._loading.collect() if replays else {},
        }
        with sharded.own_rows(trainer.strategy):
            return saves.collect(trainer, ours | self.extras.collect() | fit.settings.collect(finished))

    def take(self, shared: dict[str, Any]) -> None:
        """Loads a newcomer's state, as Lightning loads a checkpoint during a fit's set-up."""
        fit, trainer = self._fit, self._trainer
        self._open(shared)
        fit.terms, fit.rounds.least = Terms(**self.ours["terms"]), self.ours["peers"]["least"]
        folders.follow(trainer, self.checkpoint, reuse=True)
        with changed(connector := trainer._checkpoint_connector, _loaded_checkpoint=self.checkpoint):
            connector.restore_model()
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_training_state()
        joining.resume(fit, self.ours["peers"])
        self.resume()

    def resume(self) -> None:
        """Call it once Lightning has loaded its part."""
        trainer, ours, plan = self._trainer, self.ours, self._plan()
        if self.position and bool(self.position["plan"]) != bool(plan):
            raise UsageError(
                "The job cannot go on with its epoch, because elastic_agent.exact() was added or removed. "
                "Undo that, or use a new --name."
            )
        # Scripts divide their batch size by the world size, and a step's samples stay the same.
        saved = plan and self.position and BatchPlan(**self.position["plan"] | {"micro_batch": plan.micro_batch})
        if plan and saved and (difference := plan.difference(saved)):
            raise UsageError(f"The job cannot go on with its epoch: {difference}. Restore it, or use a new --name.")
        trainer.should_stop, device = ours["should_stop"], trainer.strategy.root_device
        trainer._logger_connector._callback_metrics = {name: at.to(device) for name, at in ours["metrics"].items()}
        # A new world size would otherwise draw the first generation's numbers again. All newcomers set up as rank 0.
        rank = [trainer.global_rank] if self._fit.joins else []
        seeds.seed_all(seeds.derive(torch.initial_seed(), self._fit.step, *rank), device)
        self._random = self._own("random") or generators.get_state() | _alike(ours.get("ranks", []))
        counters.start_afresh(trainer)
        self._restore_the_rest()

    def restore_training_state(self, restore: Call, connector: Any) -> None:
        """Runs after `on_fit_start`, and again when a newcomer has its state."""
        if self._fit.job and connector.trainer.state.fn == "fit":
            self._fit.settings.resume_lengths(self.ours)
        restore(connector)

    def set_up_data(self, set_up: Call, loop: Any) -> None:
        self._loading.set_up_data(set_up, loop, self.ours.get("loading", {}) if self.position else {})

    def start_training(self) -> None:
        """Runs after the script's hooks for the start of training."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        if self.ours and not self.position:
            self._put_back()
        elif self._fit.job:
            self.restore_attributes()
        if self.ours:
            if self.ours.get("loading"):
                self._loading.load_again()
            # A newcomer's loader may depend on the datamodule's state. Its peers make none now, so it must be alone.
            stateful = type(trainer.datamodule).__qualname__ in self.checkpoint
            if self._fit.joins and stateful and not trainer.reload_dataloaders_every_n_epochs:
                loop._combined_loader = None
                with changed(self._fit, terms=dataclasses.replace(self._fit.terms)):
                    loop.setup_data()
            generators.set_state(self._random)
        if self.position:
            self.extras.drop_the_epochs_groups(self.ours)
        self.extras.begin_epoch()

    def start_epoch(self, start: Call, loop: Any, fetcher: Any) -> None:
        """Runs after the script's hooks for the start of an epoch, and goes to the saved place inside it."""
        trainer, rounds, position, self.position = self._trainer, self._fit.rounds, self.position, None
        if position and self.ours:
            self._put_back()
        self.checkpoint = {}
        if position is None:
            start(loop, fetcher)
            return
        batch, ranks = position["steps" if batches.wanted else "batches"], self.ours.get("ranks", [{}])
        if batch >= trainer.num_training_batches:
            raise UsageError(
                f"The checkpoint is {batch} batches into an epoch, which now has {trainer.num_training_batches}. "
                "Restore its length, or resume from a checkpoint at an epoch's end."
            )
        like = ranks[trainer.global_rank % len(ranks)]
        states = self._own("loader_states") or position.get("loader_states", [])
        rounds.move(Place(trainer.global_rank, trainer.world_size))
        rounds.seek(batch, states, like.get("random_at_start"), self._random if self.ours else generators.get_state())
        if trainer.current_epoch == 0:  # Lightning does it for later epochs.
            iter(fetcher)
        start(loop, fetcher)
        fetcher.fetched = batch + len(fetcher.batches)
        loop.batch_progress.current.increment_by(batch)
        counters.steps_of_the_epoch(trainer).increment_by(position["steps"])
        trainer._logger_connector._first_loop_iter = False  # In an epoch's first batch, Lightning resets the sums.
        self.extras.take_sums(ranks)

    def end_epoch(self) -> None:
        self.extras.end_epoch()
        self.inside_epoch = False
        self.ours.pop("peers", None)

    def share_out(self, ranks: list[dict[str, Any]]) -> None:
        """Deals the earlier ranks' parts of the epoch's metrics among the present ones."""
        metric_states.restore(self._trainer, [rank["metrics"] for rank in ranks])
        self.extras.take_sums(ranks)

    def restore_attributes(self) -> None:
        fit = self._fit
        assert fit.job
        self._attributes = self._attributes or Attributes(fit.job, fit.trainer, fit.package.get(":LightningModule")())
        self._attributes.restore(self.ours.get("attributes", {}))
        metric_states.restore(fit.trainer, [rank.get("metrics", {}) for rank in self.ours.get("ranks", ())])

    def _put_back(self) -> None:
        """Undoes what the script's hooks have changed by running a second time."""
        checkpoint = saves.completed(self.checkpoint, self._trainer.lightning_module)
        with changed(connector := self._trainer._checkpoint_connector, _loaded_checkpoint=checkpoint):
            connector.restore_model()
            connector.restore_callbacks()
            connector.restore_optimizers_and_schedulers()
        self._loading.put_back(self.ours.get("loading", {}))
        self.extras.restore_options(self.ours)
        self._restore_the_rest()
        self.restore_attributes()

    def _restore_the_rest(self) -> None:
        self.extras.restore_flags(self.ours)
        self._fit.settings.resume(self.ours)

    def _own(self, name: str) -> Any:
        """Returns a value that this rank saved for itself, or None if it is new or the world size has changed."""
        ranks, trainer = self.ours.get("ranks", []), self._trainer
        same = len(ranks) == trainer.world_size and not self._fit.joins
        return ranks[trainer.global_rank].get(name) if same else None

    def _plan(self) -> BatchPlan | None:
        return self._trainer.train_dataloader.batch_sampler.plan if batches.wanted else None


def _alike(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the random generators that all ranks had in one state. A script may count on them to decide alike."""
    first, *others = [rank.get("random", {}) for rank in ranks] or [{}]

    def equal(one: Any, other: Any) -> bool:
        return torch.equal(one, other) if torch.is_tensor(one) else bool(one == other)

    return {name: at for name, at in first.items() if all(name in each and equal(at, each[name]) for each in others)}
