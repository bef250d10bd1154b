"""The data and schedule of the Accelerate and Trainer jobs, and the plain PyTorch run that they must match."""

import os

import torch
from torch import nn

from tests.jobs import points

GLOBAL_BATCH, EPOCHS, STEPS, WARMUP, LR, SEED = 12, 3, 24, 6, 0.01, 7


def regression(samples):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return [{"x": row, "labels": row.sum().sin(), "ids": index} for index, row in enumerate(x)]


class Regressor(nn.Module):
    """Like many models, it takes `num_items_in_batch` and returns a plain mean all the same."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(SEED)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()

    def forward(self, x, labels, ids, **kwargs):
        return {"loss": nn.functional.mse_loss(self.layers(x).squeeze(1), labels)}


def ramp(step, warmup=WARMUP, total=STEPS):
    return step / warmup if step < warmup else max(0.0, (total - step) / (total - warmup))


def plain_pytorch(model, data, shuffle=False, scale=1):
    """One process, and nothing of elastic_agent or Hugging Face. Gives the learning rate and loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0)
    schedule, steps = torch.optim.lr_scheduler.LambdaLR(optimizer, ramp), []
    for epoch in range(EPOCHS):
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(SEED + epoch))
        for batch in torch.utils.data.DataLoader(data, GLOBAL_BATCH, sampler=order.tolist() if shuffle else None):
            loss = scale * model(**batch)["loss"]
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            lr = optimizer.param_groups[0]["lr"]
            optimizer.step()
            schedule.step()
            steps.append({"lr": lr, "loss": loss.item(), "weights": weights(model)})
    return steps


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def place(step):
    return {"step": step, "rank": int(os.environ.get("RANK", 0)), "world_size": int(os.environ.get("WORLD_SIZE", 1))}


def visit(point, step):
    points.where.update(place(step))
    points.point(point)


def trace_step(step, model, lr, **facts):
    points.trace(**place(step), weights=weights(model), lr=lr, **facts)
