"""An ordinary torchrun script that saves for itself, and imports nothing of elastic-train.

elastic-train submit examples/torchrun_digits.py --chaos 20s -- --pause 0.1
torchrun --standalone --nproc-per-node 2 examples/torchrun_digits.py
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--pause", type=float, default=0, help="seconds added to each step, to leave time for faults")
args = parser.parse_args()

signals: list[int] = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()

digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32).to(device) / 16, torch.tensor(digits.target).to(device)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

checkpoint, done = Path("checkpoints/last.pt"), 0
if checkpoint.exists():
    done, weights, moments = torch.load(checkpoint, map_location=device)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    if rank == 0:
        print(f"Resuming after step {done}")
ddp = nn.parallel.DistributedDataParallel(model)

for step in range(done + 1, args.steps + 1):
    batch = torch.randint(360, len(images), (64,), generator=torch.Generator().manual_seed(step))[rank::world_size]
    optimizer.zero_grad()
    nn.functional.cross_entropy(ddp(images[batch]), labels[batch]).backward()
    optimizer.step()
    time.sleep(args.pause)
    dist.all_reduce(stopping := torch.tensor(len(signals), device=device))  # So that all ranks stop at one step.
    if rank == 0 and (stopping or step % 50 == 0 or step == args.steps):
        checkpoint.parent.mkdir(exist_ok=True)
        torch.save((step, model.state_dict(), optimizer.state_dict()), checkpoint)
    if stopping:
        sys.exit()

if rank == 0:
    print(f"Accuracy on 360 held-out digits: {(model(images[:360]).argmax(1) == labels[:360]).float().mean():.1%}")
dist.destroy_process_group()
