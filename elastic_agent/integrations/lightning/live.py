"""Keeps one `Trainer.fit` going in place while workers come and go.

A collective that a loss interrupts is repeated by itself among the survivors, so the hook around it runs once.
`steps.py` redoes an interrupted step, and `validation.py` makes up for a lost worker's part of a validation.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from elastic_agent.comm.process_group import Group
from elastic_agent.data import generators
from elastic_agent.integrations.in_place import kept_ranks
from elastic_agent.integrations.in_place.live import InPlace
from elastic_agent.integrations.in_place.rollback import Rollback, Weights
from elastic_agent.integrations.lightning import data, dealing, folders, joining, monitors, saves, validation
from elastic_agent.integrations.lightning.dealing import Place
from elastic_agent.integrations.lightning.reporting import Reporting
from elastic_agent.integrations.patching import Call, Framework, Patches
from elastic_agent.recovery.restart_client import RestartClient

if TYPE_CHECKING:
    from elastic_agent.integrations.lightning.fit import Fit

T = TypeVar("T")


def obstacle(fit: Fit) -> str | None:
    """Says why this fit cannot recover in place, if it cannot."""
    trainer = fit.trainer
    if not fit.rounds.dealers:
        return "its training loader splits the data itself"
    if None in validation.splits(trainer):
        return "its validation loader may split the data itself"
    if trainer.strategy._ddp_comm_state is not None:
        return "its DDP communication hook has a state"
    if any(type(each).__module__.startswith("torch.distributed") for each in trainer.optimizers):
        return "its optimizer is a distributed one"
    return None


class LiveFit:
    """Is the `Training` that `InPlace` asks for."""

    session: InPlace

    def __init__(self, package: Framework, fit: Fit, job: RestartClient) -> None:
        self._package, self._fit, self._job, self._trainer = package, fit, job, fit.trainer
        self.validation, self.reporting = validation.Validation(self), Reporting(fit.trainer)
        self.regrouped = False  # Whether the ranks have changed since they last met.
        self._retries = 0
        self._gathers: dict[Call, bool] = {}  # Whether a hook has used a collective that is not retried by itself.
        self._was_rank_0 = fit.trainer.is_global_zero and not job.joining
        self._began_as_rank_0 = _began_as_rank_0(job)
        self._world_size = fit.trainer.world_size
        self._handed: list[dict[str, Any]] = []  # What each rank had of its own before a planned change.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Collective. Enter it once the fit is set up. In a newcomer, the block begins once the state has come."""
        dealing.places.add(Place(dist.get_rank(), dist.get_world_size()))
        if self._job.joining and (bar := self._trainer.progress_bar_callback):
            bar.disable()
        self.session = InPlace.begin(self._job, self, self._trainer.strategy.root_device)
        patches, objects = self._patches()
        try:
            with self._package.patched(patches, **objects):
                yield
        except (AttributeError, LookupError, NameError, TypeError, FileNotFoundError) as error:
            # If it is a bug of the script's, it comes again after the restart, and fails the job then.
            if self._was_rank_0 and not self._began_as_rank_0:
                self.restart(f"the new rank 0 may lack something that the script sets up only on rank 0 ({error!r})")
            raise

    def _patches(self) -> tuple[Patches, dict[str, object]]:
        """Returns the patches that put each collective of the fit inside a piece of work, and the objects they name."""
        results = ".trainer.connectors.logger_connector.result"
        patches: dict[str, Call | None] = {
            ".loops:_TrainingEpochLoop.advance": self._advance,
            ".loops:_EvaluationLoop.run": self.validation.run,
            ".loops:_EvaluationLoop._store_dataloader_outputs": self.validation.complete,
            ".loops:_EvaluationLoop._on_evaluation_end": self.validation.end,
            ".callbacks:ModelCheckpoint._get_metric_interpolated_filepath_name": folders.rank_0s_name,
            ".loggers:CSVLogger.log_metrics": self.reporting.note_row,
            f"{results}:_ResultCollection._get_cache": self._reduce_logged,
            "torchmetrics:Metric._sync_dist": self._reduce_states,
            "torch.distributed:all_reduce": self._all_reduce,
            "torch.distributed:barrier": self._barrier,
        }
        owners, objects = [self._trainer.lightning_module, *self._trainer.callbacks], dict[str, object]()
        names = [name for name in dir(self._package.get(":Callback")) if name.startswith("on_")]
        for number, kind in enumerate(dict.fromkeys(map(type, owners))):
            objects[f"owner{number}"] = kind
            changes = [each for each in owners if type(each) is kind or each is owners[0]]
            for name in (name for name in names if hasattr(kind, name) and not is_lightnings(getattr(kind, name))):
                patches[f"owner{number}:{name}"] = functools.partial(self._hook, changes)
        return patches, objects

    # Pieces of work.

    def retried(self, work: Callable[[], T], undo: Callable[[], object] | None = None, files: bool = False) -> T:
        """Runs `work`, and after a loss in one of its collectives, `undo` and then `work` again."""
        self._retries += 1
        world_size = dist.get_world_size()
        result = self.session.run(work, undo, whole=True, files=files, long=files)
        if dist.get_world_size() != world_size and (name := kept_ranks.has_read_world_size(below="_run_stage")):
            self.restart(f"{name} had read the world size, which then changed during its collective")
        return result

    def once(self, name: str, work: Callable[[], T]) -> T:
        """Runs code of the script's that cannot be repeated, should a collective that is not `retried` fail in it."""
        return self.session.run(work, lambda: self._give_up(name), long=name != "training_step")

    def meet(self, *values: float) -> tuple[Place, list[float]]:
        """Collective. Returns the place that this rank had when all ranks met, and the sums of their values.

        If `regrouped` is set afterwards, every other rank finds it set too by its next collective.
        """
        places = []

        def note() -> torch.Tensor:
            self.regrouped = False
            places.append(Place(dist.get_rank(), dist.get_world_size()))
            return torch.tensor(values or [0], dtype=torch.float64, device="cpu")

        sums = self.session.summed(note).tolist()
        return places[-1], sums

    def deal(self, place: Place, number: int) -> None:
        """Deals the epoch's batches for this place, from the one of this number on."""
        rounds = self._fit.rounds
        if (limit := data.world_sizes(self._trainer, rounds, self._fit.terms)) and place.world_size not in limit[0]:
            self.restart(limit[1])
        rounds.move(place)
        rounds.seek(number, [], None, generators.get_state())
        iter(rounds)

    def boundary(self, loss: Any, can_save: bool) -> None:
        self.session.boundary(loss, can_save, admits=can_save and not self._fit.steps.accumulates_by_hand)
        if ranks := self._handed:  # A worker that leaves hands over its part of the epoch's metrics.
            self._handed = []
            self._fit.state.share_out(ranks)

    def restart(self, reason: str) -> NoReturn:
        self._job.restart(reason)

    def _give_up(self, name: str) -> NoReturn:
        self.restart(f"a collective of the script's own was interrupted in {name}")

    # What `InPlace` calls.

    @property
    def step(self) -> int:
        return self._fit.step

    def moved(self) -> None:
        strategy = self._trainer.strategy
        self.regrouped = True
        self.validation.check_whole()
        if dist.get_world_size() < self._world_size and not self._handed:
            self._check_monitors()
        self._world_size = dist.get_world_size()
        dealing.places.add(Place(dist.get_rank(), dist.get_world_size()))
        strategy.unwrap()
        strategy.set_world_ranks()
        if strategy.is_global_zero != self._was_rank_0:
            self._was_rank_0 = strategy.is_global_zero
            self.reporting.change_hands(self._was_rank_0)

    def share(self) -> dict[str, Any]:
        if self._handed:  # A loss has interrupted the last call.
            self._check_monitors()
        state = self._fit.state.collect()
        ours = state["lightning"][saves.OURS]
        ours["peers"], self._handed = joining.describe(self._fit), ours["ranks"]
        return state

    def take(self, state: Any) -> None:
        self._fit.state.take(dict(state))

    def save(self) -> None:
        self._fit.save()

    def _check_monitors(self) -> None:
        if name := monitors.summed_over_the_epoch(self._trainer):
            self.restart(f"a callback or a scheduler follows {name!r}, and the lost worker had a part of that value")

    # Patches.

    def _advance(self, advance: Call, loop: Any, fetcher: Any) -> None:
        trainer, number = loop.trainer, loop.batch_idx + 1
        if trainer is self._trainer and number % trainer.accumulate_grad_batches == 0:
            self._fit.steps.begin(number)
            self.reporting.show_progress()
        advance(loop, fetcher)

    def _hook(self, owners: list[object], hook: Call, *args: Any, **options: Any) -> Any:
        """Runs a hook of the script's again if it was in a collective that depends on the ranks, such as a gather."""
        # A copy before every batch's hooks would slow down the many scripts that have no such collective.
        careful = self._gathers.get(hook, True) or "epoch" in hook.__name__ or "validation_end" in hook.__name__
        before, retries, position = Rollback(owners, random=False) if careful else None, self._retries, Group.position
        module = self._trainer.lightning_module
        weights = Weights(None if owners[-1] is module else owners[-1], module, self._trainer, watched=careful)

        def undo() -> None:
            # After a commit point inside the hook, another rank may be going on from there.
            if before is None or self._retries != retries or weights.changed():
                self._give_up(hook.__name__)
            before.restore()

        result = self.session.run(lambda: hook(*args, **options), undo)
        self._gathers[hook] = self._gathers.get(hook, False) or (
            position != Group.position and retries == self._retries
        )
        return result

    def _reduce_logged(self, get: Call, result: Any, on_step: bool) -> Any:
        if on_step or not (result.is_tensor and result.meta.sync.should) or result._computed is not None:
            return get(result, on_step)

        def compute(result: Any) -> Any:
            result._computed = None
            # Lightning rounds the mean of the ranks' counts down, and after a resize they differ.
            if result.meta.is_mean_reduction:
                result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)
            return get(result, on_step)

        return self._reduce_states(compute, result)

    def _reduce_states(self, reduce: Call, metric: Any, /, *args: Any, **options: Any) -> Any:
        """A metric's states must all come from the same ranks. Lightning also reduces one of them in place."""
        states = {name: at.clone() if torch.is_tensor(at) else at for name, at in metric.metric_state.items()}

        def undo() -> None:
            vars(metric).update({name: at.clone() if torch.is_tensor(at) else at for name, at in states.items()})

        return self.retried(lambda: reduce(metric, *args, **options), undo)

    def _all_reduce(
        self, reduce: Call, tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        if not _is_plain_call(group, async_op):
            return reduce(tensor, op, group, async_op)

        def work() -> Any:
            reduce(result := tensor.detach().clone(), op)  # An aborted collective may go on writing to its tensor.
            return result, dist.get_world_size()

        result, summed = self.retried(work)
        if summed != dist.get_world_size():  # The loss came just after the sum, which the script may go on to divide.
            self._give_up("all_reduce")
        tensor.data.copy_(result)
        return None

    def _barrier(self, barrier: Call, group: Any = None, async_op: bool = False, *args: Any, **options: Any) -> Any:
        if not _is_plain_call(group, async_op):
            return barrier(group, async_op, *args, **options)
        return self.retried(barrier)


@functools.cache
def _began_as_rank_0(job: RestartClient) -> bool:
    """The answer of the process's first fit stands for its later ones."""
    return dist.get_rank() == 0 and not job.joining


def is_lightnings(code: object) -> bool:
    return str(getattr(code, "__module__", code)).startswith(("lightning.", "pytorch_lightning."))


def _is_plain_call(group: Any, async_op: bool) -> bool:
    return not async_op and group in (None, dist.group.WORLD) and threading.current_thread() is threading.main_thread()
