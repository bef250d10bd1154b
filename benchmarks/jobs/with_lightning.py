"""The workload as a Lightning script, written for torchrun. elastic-train runs it unchanged."""

import os
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from benchmarks.jobs.workload import CHECKPOINT, Workload, note_ready, note_step


class Model(lightning.LightningModule):
    def __init__(self, work: Workload, layers: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.work, self.layers, self.optimizer = work, layers, optimizer

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.work.loss(self.layers, batch)

    def on_train_batch_end(self, outputs: object, batch: torch.Tensor, batch_idx: int) -> None:
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            note_step(self.global_step - 1, dist.get_world_size(), self.work.global_batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer


def main() -> None:
    work, folder = Workload.of_this_node(), Path(os.environ[CHECKPOINT]).parent
    layers, optimizer, data = work.build()
    world_size = int(os.environ["WORLD_SIZE"])
    # A short epoch ends with each save, since Lightning cannot resume within one at another world size.
    rows = data[torch.arange(min(work.steps_between_saves, 1000) * work.global_batch) % len(data)]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=world_size,
        strategy=DDPStrategy(gradient_as_bucket_view=True),
        accumulate_grad_batches=work.micro_batches // world_size,
        max_epochs=10**6,
        callbacks=[ModelCheckpoint(folder, "last", enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    note_ready(layers)
    last = folder / "last.ckpt"
    trainer.fit(
        Model(work, layers, optimizer), DataLoader(rows, work.micro_batch), ckpt_path=last if last.exists() else None
    )


if __name__ == "__main__":
    main()
