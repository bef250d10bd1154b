"""Classifies scikit-learn's handwritten digits with PyTorch Lightning.

elastic-train submit examples/lightning_digits.py --chaos 30s -- --pause 0.1
python examples/lightning_digits.py
"""

import argparse
import time

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elastic_agent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=25)
parser.add_argument("--pause", type=float, default=0, help="seconds added to each step, to leave time for faults")
args = parser.parse_args()

# The one added line. Without it the job recovers just as well, and keeps the global batch of its first workers.
elastic_agent.exact(global_batch=64)


class Classifier(L.LightningModule):
    def __init__(self, lr: float = 1e-2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10))

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        time.sleep(args.pause)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
held_out = torch.arange(len(images)) % 5 == 0
train = DataLoader(TensorDataset(images[~held_out], labels[~held_out]), batch_size=16, shuffle=True)
validation = DataLoader(TensorDataset(images[held_out], labels[held_out]), batch_size=120)

trainer = L.Trainer(
    max_epochs=args.epochs,
    logger=CSVLogger("logs"),
    callbacks=[ModelCheckpoint(monitor="accuracy", mode="max")],
    log_every_n_steps=10,
    enable_progress_bar=False,
)
trainer.fit(Classifier(), train, validation)
[best] = trainer.validate(dataloaders=validation, ckpt_path="best", verbose=False)
if trainer.is_global_zero:
    print(f"Accuracy on {int(held_out.sum())} held-out digits: {best['accuracy']:.1%}")
