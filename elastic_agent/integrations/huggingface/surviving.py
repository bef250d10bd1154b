"""Carries a running Trainer through a change of workers. `redo.py` has the work that a loss cuts short."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.nn.parallel import DistributedDataParallel

from elastic_agent.integrations.accelerate import script
from elastic_agent.integrations.accelerate.feed import Part
from elastic_agent.integrations.huggingface import callbacks, checkpoints, promotion
from elastic_agent.integrations.huggingface.plan import Plan
from elastic_agent.integrations.huggingface.redo import Redo
from elastic_agent.integrations.huggingface.run_state import RunState
from elastic_agent.integrations.huggingface.shares import OwnShares
from elastic_agent.integrations.huggingface.steps import WholeSteps
from elastic_agent.integrations.in_place import obstacles
from elastic_agent.integrations.in_place.live import InPlace
from elastic_agent.integrations.in_place.wrapper import rewrap
from elastic_agent.recovery import files, metrics
from elastic_agent.recovery.restart_client import RestartClient

# The new rank 0 reports this many of the last rows again, since the lost one may not have sent them.
_ROWS_IN_DOUBT = 100


def obstacle(job: RestartClient, trainer: Any, plan: Plan) -> str | None:
    """Collective. Adds the Trainer's own reasons to `obstacles.obstacle`."""
    if (reason := obstacles.obstacle(job)) is not None:
        return reason
    if isinstance(plan.feed, OwnShares):
        return "the training loader shares out its samples by itself"
    if plan.generations:
        return "each worker holds a part of the completions that later steps train on"
    if len(set(job.gather(hasattr(plan.feed.dataset, "__len__") and len(plan.feed.dataset)))) > 1:
        return "the workers have different training data"
    if len(set(job.gather(plan.settings))) > 1:
        if job.in_place:  # Some have set up alone, and derived this training's from a world size of 1.
            job.restart("the workers have set up this training with different arguments")
        return "the workers have different training arguments"
    if len(set(job.gather(callbacks.kinds(trainer)))) > 1:
        return "the workers have different callbacks. Add each on every rank, and ask for the rank inside it"
    return None


class Survivor:
    """Is the `Training` that `InPlace` asks for. Making it is collective, but in a newcomer."""

    def __init__(self, trainer: Any, job: RestartClient, state: RunState, steps: WholeSteps) -> None:
        self._trainer, self._job, self._state, self._steps = trainer, job, state, steps
        self._local_index = trainer.accelerator.local_process_index
        self._place = trainer.args.process_index, trainer.args.world_size
        if not job.joining:  # From now on every rank has the sums of all.
            trainer.store_flos()
            trainer._tr_loss.copy_(trainer.accelerator.reduce(trainer._tr_loss.clone(), "mean"))
        files.begin_training()
        self.live = InPlace.create(job, self, trainer.args.device)
        self.callbacks = callbacks.Callbacks(trainer, job, self.live)
        self.redo = Redo(trainer, self.live, self.callbacks, self._random_now)
        steps.run = self.redo.step

    @property
    def step(self) -> int:
        return self._state.position.step

    def moved(self) -> None:
        args = self._trainer.args
        self._take_rank()
        if (place := (args.process_index, args.world_size)) != self._place or self._steps.is_in_step:
            self._steps.plan.feed.move(*place)
            self._steps.read_from(self._rest_of_epoch())
        self._place = place
        if self.live.promoted and not self._job.joining:
            self._become_rank_0()

    def share(self) -> dict[str, Any]:
        return self._state.share()

    def take(self, state: dict[str, Any]) -> None:
        self._state.take(state)
        self.callbacks.rank_0_copy.begin()
        if self.live.promoted:
            self._become_rank_0()

    def save(self) -> None:
        self._state.checkpoint()

    def end(self, save: Callable[[], None]) -> None:
        """Collective. `save` makes the final checkpoint."""
        self.live.end(save)
        if self._trainer.accelerator.device.type == "cuda":  # A later Trainer takes its GPU from the local rank.
            for shared in (PartialState._shared_state, AcceleratorState._shared_state):
                shared["local_process_index"] = self._local_index

    def _take_rank(self) -> None:
        trainer, accelerator, size = self._trainer, self._trainer.accelerator, dist.get_world_size()
        kind = DistributedType.MULTI_GPU if accelerator.device.type == "cuda" else DistributedType.MULTI_CPU
        place = {"process_index": dist.get_rank(), "num_processes": size, "local_process_index": self._job.local_rank}
        for shared in (PartialState._shared_state, AcceleratorState._shared_state):
            shared.update(place, distributed_type=kind, backend=shared.get("backend") or "gloo")
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        vars(trainer).pop("_eval_dataloaders", None)
        wrappers = (each for each in trainer.model_wrapped.modules() if isinstance(each, DistributedDataParallel))
        options = accelerator.ddp_handler.to_kwargs() if accelerator.ddp_handler else {}
        options |= {"device_ids": [accelerator.device]} if kind == DistributedType.MULTI_GPU else {}
        if wrapper := next(wrappers, None):
            rewrap(wrapper, **options)
        elif size > 1:
            trainer.model_wrapped = rewrap(trainer.model_wrapped, **options)

    def _become_rank_0(self) -> None:
        trainer, state, random = self._trainer, self._trainer.state, self._random_now()
        checkpoints.find_best(trainer)
        for row in state.log_history[-_ROWS_IN_DOUBT:]:
            script.report(row["step"], {name: row[name] for name in row if name != "step"}, state.max_steps)
        metrics.add(state.global_step, {}, state.max_steps)
        if missing := self.callbacks.rank_0_copy.inherit():
            self._job.restart(f"only the last rank 0 had {missing}")
        promotion.begin_again(trainer, self._job, self.live)
        random()

    def _rest_of_epoch(self) -> Iterator[tuple[Any, Part]]:
        # The place is read once the next step asks for its batches. By then the present step may have been counted.
        feed, at = self._steps.plan.feed, self._state.position
        yield from feed.epoch(at.epoch, at.done * feed.stride)

    def _random_now(self) -> Callable[[], None]:
        state = self._state.random_state()
        return lambda: self._state.set_random_state(state)
