"""Carries a running Trainer through a change of workers: what is redone after a loss, and what follows a new rank."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback

from elastic_agent.integrations.accelerate import script
from elastic_agent.integrations.huggingface import checkpoints
from elastic_agent.integrations.huggingface.steps import Passes
from elastic_agent.integrations.in_place.live import InPlace
from elastic_agent.integrations.in_place.rollback import Rollback
from elastic_agent.integrations.in_place.wrapper import rewrap
from elastic_agent.integrations.patching import Call, Patches, changed
from elastic_agent.recovery import metrics
from elastic_agent.recovery.restart_client import RestartClient

_ASKS_FOR_RANK = re.compile(r"process_zero|main_process|process_index|should_save|should_log|rank|RANK")
# The new rank 0 reports this many of the last rows again, since the lost one may not have sent them.
_ROWS_IN_DOUBT = 100


class Survivor:
    """`random` gives a function that puts the script's random generators back as they are now."""

    def __init__(self, trainer: Any, job: RestartClient, live: InPlace, random: Callable[[], Call]) -> None:
        self._trainer, self._job, self.live, self._random = trainer, job, live, random
        self._local_index = trainer.accelerator.local_process_index
        parts = list(trainer.model.modules())
        self._with_buffers = [part for part in parts if part._buffers]
        self._own_modules = [part for part in parts if not _is_from_a_library(part)]

    def patches(self) -> Patches:
        return {
            "trainer:evaluate": self._redone,
            "trainer:predict": self._redone,
            "trainer:log": self._redone,
            "trainer:evaluation_loop": self._evaluation_loop,
            "trainer:_save_checkpoint": self._save_checkpoint,
            # A step's commit point sums the loss and the operations, so that they outlive any rank.
            "trainer:store_flos": lambda original: None,
            ".trainer:nested_gather": lambda original, values, *args, **kwargs: (
                values if values is self._trainer._tr_loss else original(values, *args, **kwargs)
            ),
        }

    # Work that is redone.

    def step(self, passes: Passes, _: object) -> torch.Tensor:
        trainer = self._trainer
        before = Rollback([trainer, *self._own_modules], self._with_buffers, random=False)
        random, tokens = self._random(), trainer.state.num_input_tokens_seen

        def work() -> torch.Tensor:
            loss, operations = passes(trainer.model_wrapped)
            self.live.group.confirm()  # Reading the loss waits for the GPU, and no abort could end that.
            return torch.tensor([loss.item(), operations, 1], dtype=torch.float64, device="cpu")

        def undo() -> None:
            for group in trainer.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
            trainer.model.zero_grad()
            before.restore()
            random()
            trainer.state.num_input_tokens_seen = tokens

        loss, operations, ranks = self.live.summed(work, undo).tolist()
        trainer.state.total_flos += operations
        return torch.tensor(loss / ranks, dtype=torch.float64, device="cpu").to(trainer._tr_loss)

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Calls the callbacks one by one, so that only one whose own collective is interrupted runs again."""
        handler = self._trainer.callback_handler
        for callback in list(handler.callbacks):
            if getattr(getattr(callback, event), "__func__", None) is getattr(TrainerCallback, event, False):
                continue

            def call(callback: Any = callback, control: Any = control) -> Any:
                return _call_on(handler, callback, event, args, state, control, **kwargs)

            if type(callback).__module__.startswith("transformers."):
                control = self.live.run(call)
            else:
                control = self.live.run(call, Rollback([callback, control], random=False).restore)
        return control

    def between_steps(self, work: Callable[[], None]) -> None:
        """The Trainer's collectives have narrower commit points, so only those of a subclass make this run again."""
        control = self._trainer.control
        if control.should_log or control.should_evaluate or control.should_save:
            self._redone(work)
        else:
            self.live.run(work)

    def _redone(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        before = Rollback([trainer, trainer.state, trainer.control], random=False)

        def undo() -> None:
            with changed(trainer.state, is_world_process_zero=None, is_local_process_zero=None):
                before.restore()
            vars(trainer).pop("_eval_dataloaders", None)

        return self.live.run(lambda: original(*args, **kwargs), undo)

    def _evaluation_loop(self, original: Call, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Only the pass over the data runs again. Its log row and its callbacks come after it."""
        trainer, loaders = self._trainer, [dataloader]
        if (source := script.sources.get(dataloader)) is None:
            return original(dataloader, *args, **kwargs)  # Whatever made the loader must make it again.
        before, random = Rollback([trainer, trainer.compute_metrics], random=False), self._random()

        def undo() -> None:
            gradients = trainer.accelerator.gradient_state
            if gradients.active_dataloader is loaders[-1]:
                loaders[-1].end()
            before.restore()
            random()
            vars(trainer).pop("_eval_dataloaders", None)
            loaders.append(trainer.accelerator.prepare_data_loader(source))

        return self.live.run(lambda: original(loaders[-1], *args, **kwargs), undo, whole=True)

    def _save_checkpoint(self, original: Call, *args: Any, **kwargs: Any) -> None:
        self.live.run(lambda: original(*args, **kwargs), files=True)

    # A new rank.

    def moved(self) -> None:
        trainer, accelerator, size = self._trainer, self._trainer.accelerator, dist.get_world_size()
        kind = DistributedType.MULTI_GPU if accelerator.device.type == "cuda" else DistributedType.MULTI_CPU
        place = {"process_index": dist.get_rank(), "num_processes": size, "local_process_index": self._job.local_rank}
        for shared in (PartialState._shared_state, AcceleratorState._shared_state):
            shared.update(place, distributed_type=kind, backend=shared.get("backend") or "gloo")
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        vars(trainer).pop("_eval_dataloaders", None)
        wrapper = next((each for each in trainer.model_wrapped.modules() if _is_ddp(each)), None)
        options = accelerator.ddp_handler.to_kwargs() if accelerator.ddp_handler else {}
        options |= {"device_ids": [accelerator.device]} if kind == DistributedType.MULTI_GPU else {}
        if wrapper:
            rewrap(wrapper, **options)
        elif size > 1:
            trainer.model_wrapped = rewrap(trainer.model_wrapped, **options)

    def take_the_lead(self) -> None:
        """Gives a new rank 0 what callbacks make on rank 0 only, such as a progress bar or a tracker's run."""
        trainer, state = self._trainer, self._trainer.state
        checkpoints.find_best(trainer)
        for row in state.log_history[-_ROWS_IN_DOUBT:]:
            script.report(row["step"], {name: row[name] for name in row if name != "step"}, state.max_steps)
        metrics.add(state.global_step, {}, state.max_steps)
        handler, random = trainer.callback_handler, self._random()
        for callback in filter(_begins_on_rank_0, handler.callbacks):
            kept = {name: each for name, each in vars(callback).items() if isinstance(each, int | float | list | dict)}
            if hasattr(callback, "_initialized"):
                callback._initialized = False
            with self.live.alone():
                _call_on(handler, callback, "on_train_begin", trainer.args, state, trainer.control)
            if not type(callback).__module__.startswith("transformers."):
                vars(callback).update(kept)
        random()

    def leave(self) -> None:
        """A later Trainer takes its GPU from the local rank."""
        if self._trainer.accelerator.device.type == "cuda":
            for shared in (PartialState._shared_state, AcceleratorState._shared_state):
                shared["local_process_index"] = self._local_index


def _call_on(handler: Any, callback: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls only this callback. The handler keeps its list, since a callback may read it or start another event."""
    view = object.__new__(type(handler))
    vars(view).update(vars(handler), callbacks=[callback])
    return type(handler).call_event(view, *args, **kwargs)


def _is_ddp(module: object) -> bool:
    return isinstance(module, DistributedDataParallel)


def _is_from_a_library(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("torch", "transformers", "peft", "bitsandbytes")


def _begins_on_rank_0(callback: Any) -> bool:
    if type(callback).on_train_begin is TrainerCallback.on_train_begin:
        return False
    sources = []
    for method in filter(None, (getattr(callback, name, None) for name in ("on_train_begin", "setup"))):
        with contextlib.suppress(OSError, TypeError):
            sources.append(inspect.getsource(method))
    return any(map(_ASKS_FOR_RANK.search, sources))
