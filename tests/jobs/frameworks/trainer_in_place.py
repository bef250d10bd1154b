"""A LoRA Trainer with habits that a redone step or a new rank 0 could upset. Usage: trainer_in_place.py FORM"""

import copy
import json
import os
import sys
from pathlib import Path

import peft
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from elastic_agent.integrations.in_place.handover import SharedState
from tests.jobs import points
from tests.jobs.frameworks import accelerate_recipe as recipe

form = sys.argv[1]
points.add_points_inside_the_library()
prepare = SharedState.prepare
SharedState.prepare = lambda state: (prepare(state), points.where.update(step="admission"))


class Counting(recipe.Regressor):
    accepts_loss_kwargs = False

    def __init__(self):
        super().__init__()
        self.register_buffer("samples", torch.zeros(()))

    def forward(self, x, labels, ids, **kwargs):
        self.samples += self.training * len(x) * int(os.environ.get("WORLD_SIZE", 1))
        return super().forward(x, labels, ids)


model = peft.get_peft_model(Counting(), peft.LoraConfig(r=2, target_modules=["layers.0", "layers.2"]))
data, generator = recipe.regression(96), torch.Generator().manual_seed(0)
if form == "reference":
    Path("results.json").write_text(json.dumps([recipe.plain_pytorch(model, data, shuffle=True) for _ in range(2)]))
    sys.exit()


class Drawing(Trainer):
    def get_batch_samples(self, *args):
        drawn = [torch.rand((), generator=generator).item(), torch.rand(()).item()]
        points.trace(drawn=drawn, step=self.state.global_step)
        return super().get_batch_samples(*args)

    def evaluate(self, *args, **kwargs):
        scores = super().evaluate(*args, **kwargs)
        if form == "waits":
            recipe.visit("evaluated", self.state.global_step)
            self.accelerator.wait_for_everyone()
        return scores


class Story(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        recipe.visit("forward", state.global_step)

    def on_substep_end(self, args, state, control, **kwargs):
        points.trace(event=["substep", state.global_step])
        recipe.visit("substep", state.global_step)

    def on_optimizer_step(self, args, state, control, optimizer, **kwargs):
        recipe.trace_step(state.global_step, model, optimizer.param_groups[0]["lr"])

    def on_prediction_step(self, args, state, control, **kwargs):
        points.trace(predicted=state.global_step)
        recipe.visit("evaluate", state.global_step)

    def on_step_end(self, args, state, control, **kwargs):
        recipe.visit("after", state.global_step - 1)


class OnRankZero(TrainerCallback):
    """Logs and keeps the worst score on rank 0 only. Its copy of the first weights is made on every rank."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.first, self.worst = copy.deepcopy(model), 0.0
        self.file = open("rows.log", "w", buffering=1) if state.is_world_process_zero else None  # noqa: SIM115

    def on_log(self, args, state, control, logs, **kwargs):
        if self.file and "loss" in logs:
            recipe.visit("row", state.global_step)
            print(state.global_step, file=self.file)

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        points.trace(event=["evaluate", state.global_step])
        if state.is_world_process_zero:
            recipe.visit("score", state.global_step)
            if metrics["eval_loss"] > self.worst:
                self.worst = metrics["eval_loss"]
                Path("worst.txt").write_text(str(state.global_step))
            Path(f"score-{state.global_step}.txt").write_text(str(metrics["eval_loss"]))


class Average(TrainerCallback):
    def __init__(self):
        self.sum = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        self.sum.weight.zero_()

    def on_step_end(self, args, state, control, **kwargs):
        self.sum.weight += 1
        recipe.visit("averaged", state.global_step)
        trainer.accelerator.wait_for_everyone()


class Second(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        recipe.visit("second", state.global_step)


args = TrainingArguments(
    "out",
    num_train_epochs=recipe.EPOCHS,
    learning_rate=recipe.LR,
    warmup_steps=recipe.WARMUP,
    seed=recipe.SEED,
    per_device_train_batch_size=6 // int(os.environ["WORLD_SIZE"]),
    per_device_eval_batch_size=2 // int(os.environ["WORLD_SIZE"]) or 1,
    gradient_accumulation_steps=2,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="no",
    label_names=["labels"],
    remove_unused_columns=False,
    dataloader_pin_memory=False,
    disable_tqdm=True,
)
sets, on_rank_0, average = {"train_dataset": data, "eval_dataset": data[:12]}, OnRankZero(), Average()
trainer = Drawing(model, args, callbacks=[Story(), on_rank_0, *[average] * (form == "waits")], **sets)
trainer.train()
facts = {"samples": model.samples.item(), "first": recipe.weights(on_rank_0.first)}
if form == "twice":
    Trainer(model, args, callbacks=[Second()], **sets).train()
points.trace(final=recipe.weights(model), averaged=average.sum.weight.item(), **facts)
