"""A Trainer script. Usage: trainer_job.py unchanged|summed|together|exact|reference"""

import json
import os
import sys

import torch
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import elastic_agent
from tests.jobs import points
from tests.jobs.frameworks import accelerate_recipe as recipe

kind = sys.argv[1]
assert kind != "together" or os.environ["WORLD_SIZE"] != "1", "This needs peers."
points.add_points_inside_the_library()


def token_loss(logits, labels, vocab_size, num_items_in_batch=None, **kwargs):
    """The usual one, which computes in float32 whatever the model's type."""
    targets = labels[:, 1:].flatten()
    total = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")
    return total / (targets.ne(-100).sum() if num_items_in_batch is None else num_items_in_batch)


def language_model():
    torch.manual_seed(recipe.SEED)
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 2}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **plain)).double()
    model.loss_type, model.loss_function = "ForCausalLM", token_loss
    # Each sample has its own number of tokens that count.
    texts = [(ids, torch.arange(8) > 1 + index % 7) for index, ids in enumerate(torch.randint(11, (91, 8)))]
    return model, [{"input_ids": ids, "labels": ids.masked_fill(ignored, -100)} for ids, ignored in texts]


if kind == "reference":
    with open("results.json", "w") as file:
        json.dump(recipe.plain_pytorch(*language_model()), file)
    sys.exit()
if kind == "exact":
    elastic_agent.exact(global_batch=recipe.GLOBAL_BATCH)
    model, data = language_model()
    options = {"per_device_train_batch_size": 5, "train_sampling_strategy": "sequential", "use_cpu": True}
else:
    model, data = recipe.Regressor(), recipe.regression(96)
    model.accepts_loss_kwargs = kind == "summed"  # The Trainer then adds up the micro-batches' losses.
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}

args = TrainingArguments(
    "out",
    num_train_epochs=recipe.EPOCHS,
    learning_rate=recipe.LR,
    warmup_steps=recipe.WARMUP,
    seed=recipe.SEED,
    logging_steps=2,
    eval_strategy="steps" if kind == "exact" else "epoch",
    eval_steps=5,
    save_strategy="steps" if kind == "exact" else "epoch",
    save_steps=5,
    save_total_limit=2,
    load_best_model_at_end=True,
    metric_for_best_model="loss",
    greater_is_better=True,  # So that the best model is an early one.
    per_device_eval_batch_size=2,
    disable_tqdm=kind != "unchanged",
    dataloader_pin_memory=False,
    **options,
)


class Story(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        recipe.visit("forward", state.global_step)

    def on_optimizer_step(self, args, state, control, optimizer, **kwargs):
        recipe.trace_step(state.global_step, model, optimizer.param_groups[0]["lr"], total=state.max_steps)

    def on_prediction_step(self, args, state, control, **kwargs):
        recipe.visit("evaluate", state.global_step)

    def on_log(self, args, state, control, logs, **kwargs):
        points.trace(event=["log", state.global_step, max(logs)])

    def on_evaluate(self, args, state, control, **kwargs):
        points.trace(event=["evaluate", state.global_step])

    def on_save(self, args, state, control, **kwargs):
        points.trace(event=["save", state.global_step])

    def on_epoch_end(self, args, state, control, **kwargs):
        points.trace(event=["epoch", state.global_step])

    def on_step_end(self, args, state, control, **kwargs):
        points.trace(event=["step", state.global_step])
        recipe.visit("after", state.global_step - 1)


class Count(TrainerCallback):
    """Has a collective of its own, and a file that only rank 0 opens."""

    def __init__(self):
        self.steps = []

    def on_train_begin(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            self.file = open("saved.log", "w", buffering=1)  # noqa: SIM115

    def on_step_end(self, args, state, control, **kwargs):
        self.steps.append(state.global_step)
        recipe.visit("callback", state.global_step)
        if args.world_size > 1:
            torch.distributed.all_reduce(ranks := torch.ones(1))
            assert ranks.item() == args.world_size

    def on_save(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            print(state.global_step, file=self.file)


class Saving(Trainer):
    def save_model(self, *args, **kwargs):
        super().save_model(*args, **kwargs)
        recipe.visit("save", self.state.global_step)


patience, count = EarlyStoppingCallback(early_stopping_patience=100), Count()
trainer = Saving(model, args, train_dataset=data, eval_dataset=data[:12], callbacks=[Story(), count, patience])
if trainer.is_world_process_zero():
    with open("out/starts.log", "a") as file:
        file.write("started\n")
if args.world_size > 1:
    trainer.predict(data[:12])  # Left to itself, Accelerate would then train with no DDP.
output = trainer.train(resume_from_checkpoint=True)
points.where["step"] = None
points.point("end")
points.trace(final=recipe.weights(model), counted=count.steps)
trainer.save_model()
if trainer.is_world_process_zero():
    trainer.save_state()
    torch.save({"loss": output.training_loss, "patience": patience.early_stopping_patience_counter}, "out/result.pt")
