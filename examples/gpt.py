"""A small character-level GPT, trained on the language reference that ships with Python.

elastic-train submit examples/gpt.py -- --steps 2000
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import elastic_agent

CONTEXT, WIDTH, HEADS, LAYERS, VOCABULARY = 64, 128, 4, 3, 128


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.characters.weight
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        length = text.shape[1]
        hidden = self.characters(text) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, text.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

job = elastic_agent.init()

text = torch.tensor(list("\n".join(dict.fromkeys(topics.values())).encode("ascii", "ignore")))
windows = text.unfold(0, CONTEXT + 1, CONTEXT)
train, held_out = windows[:-200], windows[-200:].to(job.device)

model = job.replicate(GPT().to(job.device))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min((step + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * step / args.steps))
)
job.track(model=model, optimizer=optimizer, schedule=schedule)


def mean_loss(batch: torch.Tensor) -> torch.Tensor:
    with torch.autocast(job.device.type, torch.bfloat16, enabled=job.device.type == "cuda"):
        return nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])


@torch.no_grad()
def evaluate() -> None:
    model.eval()
    mine = held_out[job.rank :: job.world_size]
    total = mean_loss(mine) * len(mine)
    dist.all_reduce(total)
    job.log(held_out_loss=total / len(held_out))


job.every(100, evaluate)
job.at_end(evaluate)

for step in job.steps(TensorDataset(train), global_batch=32, micro_batch=8, total=args.steps):
    for (batch,) in step:
        step.backward(mean_loss(batch))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    job.log(loss=step.loss)

if job.rank == 0:
    torch.save(model.state_dict(), job.output_dir / "gpt.pt")
    model.eval()
    sample = torch.tensor([list(b"The ")], device=job.device)
    with torch.no_grad():
        for _ in range(200):
            odds = (model(sample[:, -CONTEXT:])[:, -1] / 0.7).softmax(-1)
            sample = torch.cat([sample, torch.multinomial(odds, 1)], dim=1)
    print(bytes(sample[0].tolist()).decode())
