"""Several fits in one script, each with something awkward. The nth counts its steps from 100 n."""

import os
import sys

import lightning.pytorch as pl
import numpy as np
import torch
from lightning_fabric import Fabric
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler
from torchmetrics import CatMetric, MaxMetric, SumMetric

import elastic_agent
from tests.jobs import points
from tests.jobs.frameworks.lightning_model import QUIET, digest, model_class
from tests.jobs.frameworks.lightning_recipe import GLOBAL_BATCH, dataset, network

Model = model_class(pl)
data, held_out = dataset(48), DataLoader(dataset(7, seed=1), batch_size=2)


class Stream(IterableDataset):
    """Each rank reads a shard of its own."""

    def __iter__(self):
        shard = torch.arange(48).chunk(int(os.environ["WORLD_SIZE"]))[int(os.environ["RANK"])]
        return (data[index] for index in shard.tolist())


class Plateau(Model):
    """Neither its hyperparameter nor its learning rate is plain data, and its ranks disagree about progress."""

    def __init__(self, activation):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=np.float64(0.01))
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "own"}}

    def validation_step(self, batch):
        self.log("own", 10.0 + self.current_epoch * (3 if self.global_rank else -1))


def fabric_loop():
    """For one device, and it never calls launch()."""
    fabric, net = Fabric(devices=1), network()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    seen = []
    for ids, x, y in fabric.setup_dataloaders(DataLoader(dataset(24), batch_size=4)):
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
        seen += ids.tolist()
    points.trace(fabric=seen, digest=digest(net))


def unchanged():
    if os.environ["WORLD_SIZE"] == "3":
        fabric_loop()
    strategy = pl.strategies.DDPStrategy(start_method="spawn", bucket_cap_mb=7)
    trainer = pl.Trainer(strategy=strategy, devices=1, max_epochs=3, limit_val_batches=1, **QUIET)
    model = Plateau(torch.nn.Tanh)
    model.on_train_start = lambda: points.trace(bucket=trainer.model.bucket_bytes_cap >> 20)
    sampler = SubsetRandomSampler(range(48))
    trainer.fit(model, DataLoader(data, batch_size=4, sampler=sampler, drop_last=True, num_workers=1), held_out)
    points.trace(drawn=torch.rand(()).item())

    trainer = pl.Trainer(strategy="ddp_spawn", max_steps=6, **QUIET)
    trainer.fit(model := Model(first=100), DataLoader(Stream(), batch_size=4))
    if trainer.is_global_zero:
        [result] = pl.Trainer(devices=1, **QUIET).test(model, held_out, verbose=False)
        _, x, y = held_out.dataset.tensors
        points.trace(whole=abs(result["tested"] - model.loss(model.net(x), y).item()))


class Unfreeze(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Thawing(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net[3].requires_grad_().parameters(), lr=0.1, momentum=0.9)
        self.net[3].bias.requires_grad_(False)
        return optimizer

    def training_step(self, batch):
        if self.global_step == 2:
            self.net[3].bias.requires_grad_()
        return super().training_step(batch)


def thawing():
    """Under plain python too. One layer is thawed by Lightning's callback, and a bias in the middle of a step."""
    torch.manual_seed(0)
    loader = DataLoader(data, batch_size=12 // int(os.environ.get("WORLD_SIZE", "1")))
    pl.Trainer(max_epochs=4, devices=1, callbacks=[Unfreeze()], **QUIET).fit(model := Thawing(), loader)
    points.trace(final=torch.nn.utils.parameters_to_vector(model.parameters()).tolist())


class Measured(Model):
    """It has BatchNorm, a count of its steps, metrics of training, and a best score that is a metric too."""

    def __init__(self):
        super().__init__(loss=torch.nn.MSELoss(reduction="sum"))
        self.net.insert(2, torch.nn.BatchNorm1d(8).double())
        self.calls = 0
        self.seen, self.all, self.best = SumMetric(), CatMetric(), MaxMetric()

    def training_step(self, batch):
        self.seen.update(len(batch[0]))
        self.all.update(batch[0])
        self.calls += 1
        return super().training_step(batch) / self.calls

    def on_validation_epoch_end(self):
        self.best.update(-self.current_epoch)

    def on_train_epoch_end(self):
        self.trace(
            measured=[self.seen.compute().item(), sorted(self.all.compute().tolist()), self.best.compute().item()]
        )
        self.seen.reset()
        self.all.reset()


def measured():
    torch.manual_seed(0)
    pl.Trainer(max_epochs=2, **QUIET).fit(model := Measured(), DataLoader(data, batch_size=4), held_out)
    points.trace(final={name: value.tolist() for name, value in model.net.state_dict().items()})


class ByHand(Model):
    """Like a GAN, it has two optimizers that step in turn. It gathers what its validation has seen."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.seen = False, []

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[at].parameters(), lr=0.1, momentum=0.9) for at in (0, 3)]

    def training_step(self, batch):
        points.where.update(step=self.global_step // 2, rank=self.global_rank)
        _, x, y = batch
        for optimizer, name in zip(self.optimizers(), ("forward", "second half"), strict=True):
            self.toggle_optimizer(optimizer)
            points.point(name)
            optimizer.zero_grad()
            self.manual_backward(self.loss(self.net(x), y))
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.trace(step=self.global_step // 2 - 1, world_size=self.trainer.world_size)

    def on_train_epoch_end(self):
        points.point("choosing")
        assert self.trainer.strategy.broadcast("chosen" if self.trainer.is_global_zero else None) == "chosen"

    def validation_step(self, batch):
        points.point("validating")
        self.seen.append(batch[0])
        self.log("mean", batch[0].float().mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        seen, self.seen = self.all_gather(torch.cat(self.seen)), []
        self.trace(seen=sorted(seen.flatten().tolist()), mean=self.trainer.callback_metrics["mean"].item())


def by_hand():
    torch.manual_seed(0)
    strategy = "ddp_find_unused_parameters_true"
    trainer = pl.Trainer(max_epochs=2, strategy=strategy, num_sanity_val_steps=0, **QUIET)
    trainer.fit(model := ByHand(), DataLoader(data, batch_size=3), DataLoader(dataset(12), batch_size=2))
    points.trace(final={name: value.tolist() for name, value in model.net.state_dict().items()})


class Hasty(Model):
    """Its hooks do something before a collective that a loss would make wrong."""

    def __init__(self):
        super().__init__()
        self.epochs = torch.nn.Parameter(torch.zeros(()), requires_grad=False)

    def on_train_batch_end(self, *_):
        share = torch.ones(()) / self.trainer.world_size
        points.point("reducing")
        torch.distributed.all_reduce(share)
        self.trace(mean=share.item())

    def on_train_epoch_end(self):
        self.epochs.data += 1
        points.point("gathering")
        torch.distributed.all_gather_object([None] * self.trainer.world_size, 0)


def hasty():
    pl.Trainer(max_epochs=2, **QUIET).fit(model := Hasty(), DataLoader(data, batch_size=4))
    points.trace(final=model.epochs.item())


class Sharded(Model):
    def configure_model(self):
        if not isinstance(self.net, FSDPModule):
            for part in (self.net[0], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)
        self.trace(step=self.global_step, world_size=self.trainer.world_size)


def sharded():
    torch.manual_seed(0)
    elastic_agent.exact(GLOBAL_BATCH)
    options = QUIET | {"enable_checkpointing": True, "gradient_clip_val": 0.5}
    trainer = pl.Trainer(max_epochs=2, strategy=pl.strategies.ModelParallelStrategy(), **options)
    trainer.fit(Sharded(), DataLoader(data, batch_size=4), held_out)
    [result] = trainer.test(dataloaders=DataLoader(dataset(6), batch_size=3), ckpt_path="best", verbose=False)
    trainer.save_checkpoint("last.ckpt")
    weights = Model.load_from_checkpoint("last.ckpt").net.state_dict()
    points.trace(final={name: value.tolist() for name, value in weights.items()}, tested=result["tested"])


class SizedByHand(Model):
    def configure_optimizers(self):
        optimizer, total = torch.optim.SGD(self.parameters(), lr=0.1), 12 // self.trainer.world_size
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def sized_by_hand():
    pl.Trainer(max_epochs=1, **QUIET).fit(SizedByHand(), DataLoader(data, batch_size=4))


def exact():
    """No seed, shuffling, dropout, loader processes and limits. The test runs it under plain python too."""
    elastic_agent.exact(10, seed=3)
    loader = DataLoader(data, batch_size=3, shuffle=True, drop_last=True, num_workers=1, persistent_workers=True)
    limits = {"max_steps": 11, "val_check_interval": 3, "check_val_every_n_epoch": None, "accumulate_grad_batches": 7}
    trainer = pl.Trainer(**limits, **QUIET)
    trainer.fit(model := Model(dropout=0.5), loader, held_out)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    points.trace(final=weights, digest=digest(model), error=trainer.callback_metrics["error"].item())


def own_checkpoints():
    """Under plain python. Each run but the first goes on from a checkpoint of the first, with other micro-batches."""
    elastic_agent.exact(GLOBAL_BATCH)
    saving = [
        pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1),
        pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1),
    ]
    for micro_batch, path in [(5, None), (12, "step=2.ckpt"), (2, "step=3.ckpt"), (4, "epoch=0.ckpt")]:
        torch.manual_seed(0)
        options = QUIET | ({} if path else {"callbacks": saving, "enable_checkpointing": True})
        trainer = pl.Trainer(max_epochs=2, limit_train_batches=3, gradient_clip_val=0.5, **options)
        trainer.fit(model := Model(), DataLoader(data, batch_size=micro_batch), ckpt_path=path)
        points.trace(final={name: value.tolist() for name, value in model.net.state_dict().items()})


globals()[sys.argv[1]]()
