"""Small cases in one process, at the exact level. Prints each one's result or refusal as JSON."""

import json
import os

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler
from transformers import Trainer, TrainingArguments

import elastic_agent
from tests.jobs.frameworks import accelerate_recipe as recipe

elastic_agent.exact(global_batch=recipe.GLOBAL_BATCH)
data = recipe.regression(91)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(data)


def trainer(model=None, dataset=data, kind=Trainer, **options):
    usual = {"learning_rate": recipe.LR, "warmup_steps": recipe.WARMUP, "train_sampling_strategy": "sequential"}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    args = TrainingArguments("out", per_device_train_batch_size=5, **usual | quiet | options)
    return kind(model or recipe.Regressor(), args, train_dataset=dataset)


def trained(trainer, **options):
    trainer.train(**options)
    return recipe.weights(trainer.model)


def torn_checkpoint(asked):
    """Two checkpoints, of which the later was cut short. Gives the weights, and the step resumed from."""
    trained(trainer(max_steps=6, save_strategy="steps", save_steps=3))
    os.truncate("out/checkpoint-6/trainer_state.json", 10)
    os.truncate("out/checkpoint-6/model.safetensors", 10)
    again = trainer()
    weights = trained(again, resume_from_checkpoint=asked)
    return {"weights": weights, "from": again._initial_global_step}


def loop(every=1, backward=None, before=lambda accelerator: None, **options):
    accelerator, model = Accelerator(), recipe.Regressor()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 5, **options))
    before(accelerator)
    for index, batch in enumerate(loader):
        (backward or accelerator.backward)(model(**batch)["loss"])
        if index % every == every - 1:
            optimizer.step()


def with_batch_norm():
    model = recipe.Regressor()
    model.layers.insert(1, nn.BatchNorm1d(8).double())
    return model


def with_variable(name):
    os.environ[name] = "true"
    try:
        Accelerator()
    finally:
        del os.environ[name]


def without_hook(name):
    method = getattr(Trainer, name)
    delattr(Trainer, name)
    try:
        trained(trainer())
    finally:
        setattr(Trainer, name, method)


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return DataLoader(data, 5)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs)["loss"] * len(inputs["x"]) / num_items_in_batch.item()


CASES = {
    "mean": lambda: trained(trainer(gradient_accumulation_steps=4)),
    "own count": lambda: trained(trainer(kind=OwnLoss)),
    "torn": lambda: torn_checkpoint(True),
    "torn by name": lambda: torn_checkpoint("out/checkpoint-6"),
    "has no _run_epoch": lambda: without_hook("_run_epoch"),
    "DeepSpeed": lambda: with_variable("ACCELERATE_USE_DEEPSPEED"),
    "Megatron": lambda: with_variable("ACCELERATE_USE_MEGATRON_LM"),
    "FSDP": lambda: Accelerator(fsdp_plugin=object()),
    "fsdp": lambda: trainer(fsdp=True),
    "split_batches": lambda: Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True)),
    "auto_find_batch_size": lambda: trainer(auto_find_batch_size=True),
    "hyperparameter_search": lambda: trained(trainer(), trial={}),
    "IterableDataset": lambda: trained(trainer(dataset=Stream(), max_steps=2)),
    "BatchNorm1d": lambda: trained(trainer(with_batch_norm())),
    "get_train_dataloader": lambda: trained(trainer(kind=OwnLoader)),
    "WeightedRandomSampler": lambda: loop(sampler=WeightedRandomSampler([1] * 91, 91)),
    "DistributedSampler": lambda: loop(sampler=DistributedSampler(data, 1, 0)),
    "its own gradient accumulation": lambda: loop(every=2),
    "accelerator.backward": lambda: loop(backward=torch.Tensor.backward),
    "load_state": lambda: loop(before=lambda accelerator: accelerator.load_state("out")),
}

results = {}
for name, case in CASES.items():
    try:
        results[name] = case()
    except elastic_agent.ElasticError as error:
        results[name] = str(error)
with open("results.json", "w") as file:
    json.dump(results, file)
