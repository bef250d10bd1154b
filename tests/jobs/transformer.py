"""A float32 transformer with dropout, for `init(bitwise=True)`. Its argument is the number of steps.

It has what could make a sum depend on the workers: tied and rarely used weights, token counts, buffers and overflow.
"""

import os
import sys

import torch
from points import add_points_inside_the_library, point, pretend_speed, trace, where
from torch import nn

import elastic_agent

WORDS, WIDTH, LENGTH, PADDING = 50, 16, 8, -100


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.mix = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.BatchNorm2d(2, momentum=None))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.2, batch_first=True)
        self.sometimes, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.ones(WIDTH, dtype=torch.bfloat16))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embedding.weight
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        hidden = self.layer(hidden + self.mix(hidden.view(-1, 2, LENGTH // 2, WIDTH)).reshape(hidden.shape))
        if tokens[0, 0] % 7 == 0:
            hidden = self.sometimes(hidden)
        self.average.lerp_(hidden.detach().mean((0, 1)), 0.1)
        return self.head(self.gain * hidden)


add_points_inside_the_library()
torch.set_num_threads(int(os.environ.get("THREADS", 1)))
job = elastic_agent.init(bitwise=True)
torch.backends.cudnn.benchmark = True
tokens = torch.randint(WORDS, (150, LENGTH + 1))
targets = tokens[:, 1:].masked_fill(torch.arange(LENGTH) >= torch.randint(LENGTH + 1, (150, 1)), PADDING)
targets[:2] = PADDING  # The first micro-batch has no weight.
data = torch.utils.data.TensorDataset(tokens[:, :-1], targets)
model = job.replicate(Transformer().to(job.device, memory_format=torch.channels_last))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
scaler = torch.amp.GradScaler(job.device.type, growth_interval=5)
job.track(model=model, optimizer=optimizer, scaler=scaler)
pretend_speed(model, float(os.environ.get("FORWARD_SECONDS", 1)))


def embed(batch):
    point("gathering")
    return model(batch[0]).mean(1)


def update():
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


for step in job.steps(data, global_batch=21, micro_batch=2, total=int(sys.argv[1]), shuffle=False):
    where.update(step=step.index, rank=job.rank, world_size=job.world_size)
    point("before")
    taken = 0
    for x, y in step:
        where.update(rank=job.rank, world_size=job.world_size)
        point("forward")
        taken += 1
        loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
        if x[0, 1] % 10:  # The others are left out.
            overflow = 1e35 if step.index == 2 and x[0, 0] % 2 else 1.0
            step.backward(loss * overflow, weight=(y != PADDING).sum(), scaler=scaler)
    update()
    loss = step.loss
    if step.index % 3 == 0:  # A second update, with a loss over the whole batch.
        embeddings = nn.functional.normalize(step.gather(embed))
        step.backward((embeddings @ embeddings.T).logsumexp(1).mean() * model.gain.float().mean(), scaler=scaler)
        update()
    assert not torch.backends.cudnn.benchmark
    trace(step=step.index, world_size=job.world_size, loss=loss + step.loss, scale=scaler.get_scale(), taken=taken)
    point("after")

if job.rank == 0:
    moments = {f"{key} {kind}": each[kind] for key, each in optimizer.state_dict()["state"].items() for kind in each}
    torch.save(model.state_dict() | moments, job.output_dir / "result.pt")
