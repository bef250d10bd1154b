"""Two trainings on a stream, into a folder outside the job's. Usage: trainer_stream.py FOLDER"""

import os
import sys

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from tests.jobs import points
from tests.jobs.frameworks import accelerate_recipe as recipe

out, last = sys.argv[1], None
if os.path.isdir(out) and (last := get_last_checkpoint(out)) is None and os.listdir(out):
    raise ValueError("The output directory is not empty.")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(recipe.regression(96))


class Story(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        recipe.visit("forward", state.global_step)

    def on_optimizer_step(self, args, state, control, optimizer, **kwargs):
        recipe.trace_step(state.global_step, model, optimizer.param_groups[0]["lr"])


def train(steps, *callbacks):
    # As in scripts that aim at a global batch themselves.
    batch_size = recipe.GLOBAL_BATCH // int(os.environ["WORLD_SIZE"])
    schedule = {"learning_rate": recipe.LR, "warmup_steps": recipe.WARMUP, "max_steps": steps}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    args = TrainingArguments(out, per_device_train_batch_size=batch_size, **schedule, **quiet)
    trainer = Trainer(model, args, train_dataset=Stream(), callbacks=list(callbacks))
    trainer.save_model()
    return trainer.train(last).global_step


model = recipe.Regressor()
model.accepts_loss_kwargs = False
train(recipe.STEPS, Story())
points.where["step"] = None
points.point("between")
points.trace(second=train(2))
