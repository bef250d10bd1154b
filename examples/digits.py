"""Classifies scikit-learn's handwritten digits.

elastic-train submit examples/digits.py --chaos 20s
torchrun --standalone --nproc-per-node 2 examples/digits.py
python examples/digits.py
"""

import argparse
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import TensorDataset

import elastic_agent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--pause", type=float, default=0, help="seconds added to each step, to leave time for faults")
parser.add_argument("--shard", action="store_true", help="divide the model among the workers, with FSDP2")
args = parser.parse_args()

job = elastic_agent.init()

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
labels = torch.tensor(digits.target)
held_out = torch.arange(len(images)) % 5 == 0
train = TensorDataset(images[~held_out], labels[~held_out])
test = TensorDataset(images[held_out], labels[held_out])

model = (job.shard if args.shard else job.replicate)(
    nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    ).to(job.device)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
job.track(model=model, optimizer=optimizer, schedule=schedule)


def score(batch):
    x, y = batch
    return {"accuracy": model(x).argmax(1) == y}


job.every(100, lambda: job.log(**job.evaluate(test, score, micro_batch=90)))

for step in job.steps(train, global_batch=64, micro_batch=16, total=args.steps):
    for x, y in step:
        step.backward(nn.functional.cross_entropy(model(x), y))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    job.log(loss=step.loss)
    time.sleep(args.pause)

accuracy = job.evaluate(test, score, micro_batch=90)["accuracy"]
weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
if job.rank == 0:
    torch.save(weights, job.output_dir / "digits.pt")
    print(f"Accuracy on {len(test)} held-out digits: {accuracy:.1%}")
