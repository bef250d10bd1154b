"""Tries what must be refused, and traces each refusal."""

import lightning as L
import torch
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.tuner import Tuner
from torch.utils.data import ChainDataset, DataLoader, RandomSampler, WeightedRandomSampler

import elastic_agent
from tests.jobs import points
from tests.jobs.frameworks.lightning_model import QUIET, model_class
from tests.jobs.frameworks.lightning_recipe import dataset

Model, data = model_class(L), dataset(24)
plain = DataLoader(data, batch_size=4)


def fit(loader=plain, model=None, **options):
    L.Trainer(max_epochs=1, **QUIET | options).fit(model or Model(), loader)


def changed(**attributes):
    return type("Changed", (Model,), attributes)()


def attempt(cases):
    for words, case in cases.items():
        try:
            case()
            points.trace(words=words, refusal="")
        except elastic_agent.ElasticError as error:
            points.trace(words=words, refusal=str(error))


class Hoarder(L.Callback):
    def state_dict(self):
        return {"kept": Hoarder()}


def manual(model):
    model.automatic_optimization = False
    return model


attempt(
    {
        "DeepSpeedStrategy cannot be resumed": lambda: fit(strategy="deepspeed_stage_2"),
        "FSDPStrategy cannot be resumed": lambda: fit(strategy=strategies.FSDPStrategy()),
        "tensor parallelism": lambda: fit(strategy=strategies.ModelParallelStrategy(tensor_parallel_size=2)),
        "Lightning's FSDPStrategy": lambda: L.Fabric(strategy="fsdp"),
        "model_averaging_period": lambda: fit(strategy=strategies.DDPStrategy(model_averaging_period=4)),
        "--gpus-per-worker 1": lambda: fit(accelerator="gpu"),
        "LearningRateFinder": lambda: Tuner(L.Trainer(**QUIET)).lr_find(Model(), plain),
        "dataloader_iter": lambda: fit(model=changed(training_step=lambda self, dataloader_iter: None)),
        "the state of Hoarder holds __main__.Hoarder": lambda: fit(callbacks=[Hoarder()]),
    }
)
elastic_agent.exact(12)
attempt(
    {
        "IterableDataset": lambda: fit(DataLoader(ChainDataset([]))),
        "WeightedRandomSampler": lambda: fit(DataLoader(data, sampler=WeightedRandomSampler([1.0] * 24, 24))),
        "replacement": lambda: fit(DataLoader(data, sampler=RandomSampler(data, replacement=True))),
        "list as the batch sampler": lambda: fit(DataLoader(data, batch_sampler=[[0, 1]])),
        "collection of training loaders": lambda: fit({"a": plain, "b": plain}),
        "manual optimization": lambda: fit(model=manual(Model())),
        "LBFGS": lambda: fit(model=changed(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters()))),
        "returns None": lambda: fit(model=changed(training_step=lambda self, batch: None)),
        "GradientAccumulationScheduler": lambda: fit(callbacks=[callbacks.GradientAccumulationScheduler({0: 2})]),
        "SyncBatchNorm": lambda: fit(sync_batchnorm=True),
        "a plateau on 'loss'": lambda: fit(callbacks=[callbacks.EarlyStopping("loss")]),
        "Fabric": L.Fabric,
    }
)
