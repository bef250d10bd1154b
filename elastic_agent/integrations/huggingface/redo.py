"""Divides the Trainer's loop into pieces of work, and undoes one that a loss interrupts so that it can run again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from elastic_agent.integrations.accelerate import script
from elastic_agent.integrations.huggingface.callbacks import Callbacks
from elastic_agent.integrations.huggingface.steps import Passes
from elastic_agent.integrations.in_place.live import InPlace
from elastic_agent.integrations.in_place.rollback import Rollback
from elastic_agent.integrations.patching import Call, Patches, changed

# A regroup sets these fields of the Trainer's state, and a callback that is not called again those of its control.
_OF_THE_RANK = dict.fromkeys(("is_world_process_zero", "is_local_process_zero", "best_model_checkpoint"))
_STOPS = dict.fromkeys(("should_training_stop", "should_epoch_stop"))


class Redo:
    """`random` gives a function that puts the script's random generators back as they are now."""

    def __init__(self, trainer: Any, live: InPlace, callbacks: Callbacks, random: Callable[[], Call]) -> None:
        self._trainer, self._live, self._callbacks, self._random = trainer, live, callbacks, random
        # A subclass may keep a teacher or a loss with running statistics.
        models = [each for each in vars(trainer).values() if isinstance(each, torch.nn.Module)]
        parts = list(dict.fromkeys(part for model in models for part in model.modules()))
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

    def step(self, passes: Passes, _: object) -> torch.Tensor:
        trainer, state = self._trainer, self._trainer.state
        before = Rollback([trainer, *self._own_modules], self._with_buffers, random=False)
        random, tokens = self._random(), state.num_input_tokens_seen

        def work() -> torch.Tensor:
            loss, operations = passes(trainer.model_wrapped)
            self._live.group.confirm()  # Reading the loss waits for the GPU, and no abort could end that.
            return torch.tensor([loss.item(), operations, 1], dtype=torch.float64, device="cpu")

        def undo() -> None:
            for group in trainer.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
            trainer.model.zero_grad()
            before.restore()
            random()
            state.num_input_tokens_seen = tokens

        with self._callbacks.piece("a step", undo) as again:
            loss, operations, ranks = self._live.summed(work, again).tolist()
        state.total_flos += operations
        return torch.tensor(loss / ranks, dtype=torch.float64, device="cpu").to(trainer._tr_loss)

    def between_steps(self, work: Callable[[], None]) -> None:
        """The Trainer's collectives have narrower commit points, so only those of a subclass make this run again."""
        control = self._trainer.control
        if not (control.should_log or control.should_evaluate or control.should_save):
            return self._live.run(work)
        with self._callbacks.rank_0_first(*["on_log"] * control.should_log):
            self._redone(work)

    def _redone(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        before = Rollback([trainer, trainer.state, trainer.control], random=False)

        def undo() -> None:
            with changed(trainer.state, **_OF_THE_RANK), changed(trainer.control, **_STOPS):
                before.restore()
            vars(trainer).pop("_eval_dataloaders", None)

        with self._callbacks.piece("a subclass of the Trainer", undo) as again:
            return self._live.run(lambda: original(*args, **kwargs), again)

    def _evaluation_loop(self, original: Call, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Only the pass over the data runs again. Its log row and its callbacks come after it."""
        trainer, loaders = self._trainer, [dataloader]
        self._callbacks.lead.end()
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

        with self._callbacks.piece("an evaluation", undo) as again:
            output = self._live.run(lambda: original(loaders[-1], *args, **kwargs), again, whole=True)
        self._callbacks.let_rank_0_lead("on_log", "on_evaluate")
        return output

    def _save_checkpoint(self, original: Call, *args: Any, **kwargs: Any) -> None:
        self._callbacks.lead.end()
        self._live.run(lambda: original(*args, **kwargs), files=True)
        self._callbacks.let_rank_0_lead("on_save")


def _is_from_a_library(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("torch", "transformers", "peft", "bitsandbytes")
