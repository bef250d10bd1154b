"""An ordinary Lightning script: 3 epochs of 8 steps at 2 workers. Its arguments are the package and the level."""

import importlib
import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection, SumMetric

import elastic_agent
from tests.jobs import points
from tests.jobs.frameworks.lightning_model import digest, model_class
from tests.jobs.frameworks.lightning_recipe import GLOBAL_BATCH, dataset

pl, exact = importlib.import_module(sys.argv[1]), sys.argv[2] == "exact"


class Model(model_class(pl)):
    def __init__(self):
        super().__init__()
        self.ranks, self.counts = SumMetric(), MetricCollection({"a": SumMetric(), "b": SumMetric()})
        self.register_buffer("batches", torch.zeros(()))

    def training_step(self, batch):
        assert self.batches == self.trainer.fit_loop.total_batch_idx
        self.batches += 1
        self.log("one", 1.0, on_step=True, on_epoch=True, sync_dist=True)
        return super().training_step(batch)

    def on_validation_start(self):
        self.counts.reset()

    def on_train_batch_end(self, *_):
        self.ranks.reset()
        self.ranks.update(1)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.trace(ranks=self.ranks.compute().item(), of=self.trainer.world_size)

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        assert abs(self.trainer.callback_metrics["one_epoch"] - 1) < 1e-6
        counts = [*self.counts.compute().values(), self.trainer.callback_metrics["count"]]
        self.trace(counted=[count.item() for count in counts])

    def validation_step(self, batch):
        super().validation_step(batch)
        self.counts.update(len(batch[0]))
        self.log("count", float(len(batch[0])), reduce_fx="sum", sync_dist=True)
        self.log("score", [1.0, 3.0, 2.0][self.current_epoch])


class Collectives(pl.Callback):
    """It has no state_dict, and counts its calls."""

    batches = epochs = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        self.batches += 1
        module.trace(hook=[trainer.current_epoch, number], calls=self.batches)
        points.point("reducing")
        dist.all_reduce(ranks := torch.ones(()))
        assert ranks == trainer.world_size

    def on_train_epoch_end(self, trainer, module):
        self.epochs += 1
        points.point("gathering")
        dist.all_gather_object(counts := [None] * trainer.world_size, self.epochs)
        assert counts == [trainer.current_epoch + 1] * trainer.world_size


class Saving(pl.plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        points.point("saving")
        super().save_checkpoint(checkpoint, path, storage_options)
        points.trace(saved=os.path.basename(path), at=checkpoint["global_step"])


points.add_points_inside_the_library()
torch.manual_seed(0)
if exact:
    elastic_agent.exact(GLOBAL_BATCH)
    topology = {"devices": 8, "num_nodes": 2, "strategy": "ddp"}
    train = DataLoader(dataset(90), batch_size=4)
else:
    topology = {"accumulate_grad_batches": 2}
    train = DataLoader(dataset(96), batch_size=3, shuffle=True)

best = pl.callbacks.ModelCheckpoint(monitor="score", mode="max", save_last=True)
patience = pl.callbacks.EarlyStopping("score", mode="max", patience=1)
trainer = pl.Trainer(
    max_epochs=3 if exact else 5,
    gradient_clip_val=0.5,
    logger=[pl.loggers.CSVLogger("logs"), pl.loggers.TensorBoardLogger("boards")],
    callbacks=[best, patience, Collectives()],
    plugins=[Saving()],
    log_every_n_steps=1,
    **topology,
)
model, held_out = Model(), DataLoader(dataset(7, seed=1), batch_size=4)
trainer.fit(model, train, held_out, ckpt_path="last")
points.where.update(step=None, rank=trainer.global_rank)
points.point("fitted")
final = {name: value.tolist() for name, value in model.net.state_dict().items()}
error = trainer.callback_metrics["error"].item()
trainer.test(dataloaders=held_out, ckpt_path="best")
trainer.save_checkpoint("tested.ckpt")
assert digest(Model.load_from_checkpoint("tested.ckpt")) == digest(model)
loaded = Model.load_from_checkpoint(best.best_model_path)
points.trace(final=final, error=error, tested=digest(model), loaded=digest(loaded))
