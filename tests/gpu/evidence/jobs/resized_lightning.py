"""The benchmarks' workload as an unchanged Lightning script, until the test says "stop". It takes a width."""

import sys

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from benchmarks.jobs.workload import Workload
from tests.gpu.evidence.jobs.finished_steps import report_in_framework

work = Workload(width=int(sys.argv[1]), sleep=0.01)
layers, optimizer, data = work.build()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = layers

    def training_step(self, batch):
        return work.loss(self.layers, batch)

    def on_train_batch_start(self, *_):
        self.steps_before = self.global_step

    def on_train_batch_end(self, *_):
        if self.global_step > self.steps_before:
            self.trainer.should_stop = report_in_framework(self, self.global_step - 1)

    def configure_optimizers(self):
        return optimizer


trainer = pl.Trainer(
    accumulate_grad_batches=work.micro_batches // 2,  # The job begins with two workers.
    max_epochs=10**6,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), DataLoader(data, work.micro_batch))
