"""Matches the top and bottom halves of scikit-learn's handwritten digits, as CLIP matches images and captions.

elastic-train submit examples/contrastive.py --chaos 20s
python examples/contrastive.py
"""

import argparse
import math
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import elastic_agent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--pause", type=float, default=0, help="seconds added to each step, to leave time for faults")
args = parser.parse_args()


def tower() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 32))


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.bottom = tower(), tower()
        self.log_scale = nn.Parameter(torch.tensor(math.log(10.0)))  # The temperature, which only the loss uses.

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        top, bottom = images.chunk(2, dim=1)
        return F.normalize(self.top(top)), F.normalize(self.bottom(bottom))


job = elastic_agent.init()

images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
held_out = torch.arange(len(images)) % 18 == 0
model = job.replicate(TwoTowers().to(job.device))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
job.track(model=model, optimizer=optimizer)

for step in job.steps(TensorDataset(images[~held_out]), global_batch=128, micro_batch=32, total=args.steps):
    # Every worker gets all 128 embeddings, so each sample has 127 negatives however many workers there are.
    tops, bottoms = step.gather(lambda batch: model(*batch))
    scores = tops @ bottoms.T * model.log_scale.exp()
    partners = torch.arange(len(scores), device=job.device)
    step.backward((F.cross_entropy(scores, partners) + F.cross_entropy(scores.T, partners)) / 2)
    optimizer.step()
    job.log(loss=step.loss)
    time.sleep(args.pause)

if job.rank == 0:
    torch.save(model.state_dict(), job.output_dir / "two_towers.pt")
    with torch.no_grad():
        tops, bottoms = model.eval()(images[held_out].to(job.device))
    found = (tops @ bottoms.T).argmax(1).cpu() == torch.arange(len(tops))
    print(f"{int(found.sum())} of {len(found)} held-out top halves found their own bottom half.")
