"""Fits with the callbacks, datamodules and hooks that real scripts have. The nth counts its steps from 100 n."""

import sys
from datetime import timedelta

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

import elastic_agent
from tests.jobs import points
from tests.jobs.frameworks.lightning_model import QUIET, model_class
from tests.jobs.frameworks.lightning_recipe import GLOBAL_BATCH, dataset

Model, data = model_class(pl), dataset(48)


def weights(module):
    return {name: value.tolist() for name, value in module.state_dict().items()}


class Curriculum(pl.LightningDataModule):
    """It has no state_dict. Its loader and a hook of the module both move it on."""

    def __init__(self):
        super().__init__()
        self.level = 0

    def train_dataloader(self):
        self.level += 1
        ids, x, y = data.tensors
        return DataLoader(TensorDataset(ids, x * self.level / 4, y), batch_size=4)

    def val_dataloader(self):
        return DataLoader(dataset(2), batch_size=2)


class Anchored(Model):
    """It has BatchNorm, and stays near the weights that it copies when training starts."""

    def __init__(self):
        super().__init__()
        self.net.insert(2, torch.nn.BatchNorm1d(8).double())
        self.anchor = torch.nn.Parameter(torch.zeros(8, dtype=torch.float64), requires_grad=False)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def on_train_start(self):
        self.anchor.copy_(self.net[0].bias.detach())

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.trainer.datamodule.level += 1

    def training_step(self, batch):
        return super().training_step(batch) + (self.net[0].bias - self.anchor).square().mean()


def averaged():
    """StochasticWeightAveraging adds a fifth epoch, for BatchNorm. The moving average gives the final weights."""
    torch.manual_seed(0)
    swa = pl.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=0.5, annealing_epochs=2)
    callbacks = [swa, pl.callbacks.EMAWeightAveraging(decay=0.9)]
    options = {"reload_dataloaders_every_n_epochs": 1, "log_every_n_steps": 1}
    trainer = pl.Trainer(max_epochs=4, callbacks=callbacks, **options, **QUIET)
    trainer.fit(model := Anchored(), Curriculum())
    return weights(model.net)


def averaged_exactly():
    elastic_agent.exact(GLOBAL_BATCH)
    points.trace(final=averaged())


class Stateful(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(data, batch_size=4)

    def val_dataloader(self):
        return DataLoader(data, batch_size=1)

    def state_dict(self):
        return {"fold": 1}


class Watched(Model):
    """Its ranks draw alike, and it logs its validation with no sync. Only rank 0's clock asks for a validation."""

    def on_train_batch_start(self, batch, number):
        self.trace(drawn=torch.rand(()).item(), at=self.global_step)
        if self.trainer.is_global_zero and number == 3:
            self.trainer._last_val_time -= 3600

    def training_step(self, batch):
        self.log("count", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("held", batch[0].float().mean())

    def on_train_epoch_end(self):
        self.trace(watched=[self.trainer.callback_metrics[name].item() for name in ("count", "held")])


class OnRank0(pl.Callback):
    def on_train_start(self, trainer, module):
        if trainer.is_global_zero:
            self.write = len

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            self.write("row")


class Summing(Model):
    def training_step(self, batch):
        self.log("total", loss := super().training_step(batch), on_epoch=True)
        return loss


def fit(kind=Model, first=0, callback=None, **options):
    torch.manual_seed(0)
    options |= {"strategy": "ddp", "gradient_clip_val": 0.5, "limit_val_batches": 4, "callbacks": callback}
    pl.Trainer(max_epochs=2, **options, **QUIET).fit(model := kind(first), Stateful())
    points.trace(final=weights(model.net), first=first)


def several():
    patience = pl.callbacks.EarlyStopping("held", check_on_train_epoch_end=True)
    fit(Watched, 0, patience, val_check_interval=timedelta(hours=1))
    fit(Model, 100, OnRank0())
    fit(Summing, 200, pl.callbacks.EarlyStopping("total_epoch"))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
