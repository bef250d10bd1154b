"""Classifies scikit-learn's handwritten digits with a plain Accelerate loop.

elastic-train submit examples/accelerate_digits.py --chaos 20s
python examples/accelerate_digits.py
"""

import argparse
import time

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elastic_agent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--pause", type=float, default=0, help="seconds added to each batch, to leave time for faults")
args = parser.parse_args()

elastic_agent.exact(global_batch=64)  # Optional: the script survives preemptions without it.
accelerator = Accelerator(project_dir="outputs")

digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
held_out = torch.arange(len(images)) % 5 == 0
train = DataLoader(TensorDataset(images[~held_out], labels[~held_out]), batch_size=16, shuffle=True)
test = DataLoader(TensorDataset(images[held_out], labels[held_out]), batch_size=64)

model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer, train, test = accelerator.prepare(model, optimizer, train, test)
schedule = accelerator.prepare(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(train)))

# After a restart, these two lines bring back the script's own numbers and its place in the loop.
state = elastic_agent.state(accuracy=0.0)
for _ in elastic_agent.epochs(args.epochs):
    model.train()
    for x, y in train:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        time.sleep(args.pause)

    model.eval()
    with torch.no_grad():
        correct = torch.cat([accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in test])
    state.accuracy = correct.float().mean().item()
    accelerator.log({"accuracy": state.accuracy})

accelerator.save_model(model, accelerator.project_dir)
accelerator.print(f"Accuracy on {int(held_out.sum())} held-out digits: {state.accuracy:.1%}")
accelerator.end_training()
