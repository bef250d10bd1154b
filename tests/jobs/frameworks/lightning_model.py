"""A LightningModule that tells the test what it does, for either of Lightning's names."""

import hashlib

import torch

from tests.jobs import points
from tests.jobs.frameworks.lightning_recipe import network, optimizer_and_schedules

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "enable_checkpointing": False}


def digest(module):
    return hashlib.sha1(b"".join(each.detach().numpy().tobytes() for each in module.parameters())).hexdigest()


def model_class(pl):
    class Model(pl.LightningModule):
        """Its steps count from `first`, so that cues can tell a script's fits apart."""

        def __init__(self, first=0, dropout=0.0, loss=torch.nn.functional.mse_loss):
            super().__init__()
            self.net, self.first, self.loss, self.ids = network(dropout), first, loss, []

        def trace(self, **facts):
            points.trace(rank=self.global_rank, epoch=self.current_epoch, first=self.first, **facts)

        def configure_optimizers(self):
            optimizer, warm_up, decay = optimizer_and_schedules(self.net, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": warm_up, "interval": "step"}, decay]

        def on_train_epoch_start(self):
            self.losses = []

        def training_step(self, batch):
            step, size = self.first + self.global_step, self.trainer.world_size
            points.where.update(step=step, rank=self.global_rank, world_size=size)
            points.point("forward")
            ids, x, y = batch
            self.ids += ids.tolist()
            self.log("loss", loss := self.loss(self.net(x), y))
            self.losses.append(loss.detach())
            return loss

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure=closure)
            facts = {"lr": optimizer.param_groups[0]["lr"], "weights": digest(self), "loss": None, "ids": self.ids}
            self.trace(step=self.first + self.global_step, world_size=self.trainer.world_size, **facts)
            self.ids = []
            points.point("after")

        def on_train_epoch_end(self):
            self.trace(ended=len(torch.stack(self.losses)))  # As many scripts do. It fails on an empty epoch.

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                points.point("validating")
            _, x, y = batch
            self.log("error", self.loss(self.net(x), y))

        def on_validation_end(self):
            if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
                self.trace(validated=self.global_step)

        def test_step(self, batch):
            self.log("tested", self.loss(self.net(batch[1]), batch[2]))

    return Model
