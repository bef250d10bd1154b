"""A Trainer with dropout, AdaLoRA, and models that its callbacks change. It writes results.json."""

import argparse
import copy
import json
import os
import time
from pathlib import Path

import peft
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.jobs import points
from tests.jobs.frameworks import accelerate_recipe as recipe

parser = argparse.ArgumentParser()
parser.add_argument("form", choices=["plain", "adalora", "masked", "own loader", "own loss", "rebound", "counted"])
parser.add_argument("--steps", type=int, default=14)
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--shift", type=float, default=0.0, help="makes other data")
parser.add_argument("--nan-at", type=int)
args = parser.parse_args()
points.add_point_before_uploads()

net = recipe.Regressor()
net.layers.insert(2, torch.nn.Dropout(0.3))
if args.form == "adalora":
    budget = {"init_r": 4, "target_r": 1, "tinit": 1, "tfinal": 2, "deltaT": 2, "total_step": args.steps}
    net = peft.get_peft_model(net, peft.AdaLoraConfig(target_modules=["layers.0", "layers.3"], **budget))
teacher, last, ended = copy.deepcopy(net).requires_grad_(False), None, 0
data = [row | {"x": row["x"] + args.shift} for row in recipe.regression(10)]


def follow(mean, model):
    for kept, now in zip(mean.parameters(), model.parameters(), strict=True):
        kept.data.lerp_(now.data, 0.2)


class Habits(TrainerCallback):
    late = None

    def on_train_begin(self, *_, model, **__):
        self.first, self.epochs, self.ends = copy.deepcopy(model), 0, []

    def on_epoch_begin(self, *_, **__):
        self.epochs += 1
        if os.environ.get("RANK", "0") == "0":
            with open("epochs.csv", "a") as file:
                print(self.epochs, file=file)

    def on_step_begin(self, settings, state, *_, **__):
        recipe.visit("forward", state.global_step)

    def on_pre_optimizer_step(self, settings, state, *_, **__):
        if state.global_step == args.nan_at:
            next(net.parameters()).grad.fill_(float("nan"))

    def on_optimizer_step(self, settings, state, *_, optimizer, **__):
        if args.form == "adalora":
            net.base_model.update_and_allocate(state.global_step)
        recipe.trace_step(state.global_step, net, optimizer.param_groups[0]["lr"])

    def on_step_end(self, *_, model, **__):
        global last
        follow(teacher, model)
        self.late = self.late or copy.deepcopy(model)
        follow(self.late, model)
        last = copy.deepcopy(model) if args.form == "rebound" else None

    def on_epoch_end(self, settings, state, *_, **__):
        global ended
        ended += args.form == "counted"
        self.ends.append(state.global_step)

    def on_prediction_step(self, settings, state, *_, **__):
        recipe.visit("evaluate", state.global_step)


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        sampler = torch.utils.data.DistributedSampler(data, self.args.world_size, self.args.process_index)
        return torch.utils.data.DataLoader(data, args.batch, sampler=sampler)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        return (output["loss"], output) if return_outputs else output["loss"]


def masked(rows):
    batch = torch.utils.data.default_collate(rows)
    return batch | {"x": batch["x"] * torch.rand(batch["x"].shape).round()}


best = {"load_best_model_at_end": args.form == "plain", "metric_for_best_model": "loss"}
settings = TrainingArguments(
    f"runs/{time.time_ns()}",
    max_steps=args.steps,
    learning_rate=args.lr,
    per_device_train_batch_size=args.batch,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2 if args.form == "own loss" else 1,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=2,
    label_names=["labels"],
    remove_unused_columns=False,
    dataloader_pin_memory=False,
    dataloader_num_workers=int(args.form == "masked"),
    disable_tqdm=True,
    **best,
)
habits, kind = Habits(), {"own loader": OwnLoader, "own loss": OwnLoss}.get(args.form, Trainer)
collator = masked if args.form == "masked" else None
trainer = kind(net, settings, collator, train_dataset=data, eval_dataset=data[:6], callbacks=[habits])
trainer.train()
if trainer.is_world_process_zero():
    models = [recipe.weights(each) for each in (net, teacher, habits.first, habits.late)]
    pattern = net.peft_config["default"].rank_pattern if args.form == "adalora" else None
    counts = [habits.epochs, habits.ends, ended, Path("epochs.csv").read_text()]
    Path("results.json").write_text(json.dumps([*models, *counts, pattern]))
