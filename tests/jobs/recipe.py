"""The model, data and optimizer of the fault tests, and the plain PyTorch run that they must match."""

import functools
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Recipe:
    samples: int = 97
    global_batch: int = 12
    micro_batch: int = 2
    epochs: int = 3
    width: int = 16
    random: bool = False  # Shuffling, dropout and augmentation, which plain PyTorch would draw differently.
    num_workers: int = 0
    evaluate_every: int = 0

    @property
    def steps(self):
        return self.epochs * -(-self.samples // self.global_batch)


class Net(nn.Module):
    """Has BatchNorm and frozen, tied, never used and sometimes used parameters."""

    def __init__(self, recipe):
        super().__init__()
        self.frozen = nn.Linear(4, 8).requires_grad_(False)
        self.norm = nn.BatchNorm1d(2)
        self.cumulative_norm = nn.BatchNorm1d(2, momentum=None)
        self.first = nn.Linear(8, recipe.width)
        self.middle = nn.Linear(recipe.width, recipe.width)
        self.tied = nn.Linear(recipe.width, recipe.width)
        self.tied.weight = self.middle.weight
        self.dropout = nn.Dropout(0.3 * recipe.random)
        self.sometimes = nn.Linear(recipe.width, 1)
        self.never = nn.Linear(3, 3)
        self.last = nn.Linear(recipe.width, 1)

    def forward(self, x, ids):
        hidden = self.cumulative_norm(self.norm(self.frozen(x).view(-1, 2, 4)).tanh()).flatten(1)
        hidden = self.dropout(self.tied(self.middle(self.first(hidden).tanh()).tanh()))
        return self.last(hidden) + (self.sometimes(hidden) if ids[0] % 20 == 0 else 0)


class Data(torch.utils.data.Dataset):
    def __init__(self, recipe, on_read=lambda index: None):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(recipe.samples, 4, generator=generator, dtype=torch.float64)
        self.noise, self.on_read = 0.1 * recipe.random, on_read

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.on_read(index)
        x = self.x[index]
        return x + self.noise * torch.randn(4, dtype=torch.float64), x.sum(0, keepdim=True).sin(), index


class RunningTotals:
    """State that grows, has integer keys, and changes before the inner loop."""

    def __init__(self):
        self.started, self.scores = 0, {}

    def state_dict(self):
        return {"started": self.started, "scores": self.scores}

    def load_state_dict(self, state):
        self.started, self.scores = state["started"], state["scores"]

    def next_weight(self):
        self.started += 1
        return 1 + 1 / self.started


def build(recipe, device="cpu"):
    model = Net(recipe).double().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 10))
    return model, optimizer, schedule, RunningTotals()


def mean_loss(model, x, y, ids):
    return nn.functional.mse_loss(model(x, ids), y)


def score(model, data, rank=0, world_size=1):
    model.eval()
    with torch.no_grad():
        return model(data.x[rank::world_size].to(model.last.weight.device), [1]).sum()


@functools.cache
def plain_pytorch(recipe, steps=None):
    """One process, and nothing of elastic_agent."""
    torch.manual_seed(0)
    model, optimizer, schedule, tally = build(recipe)
    data, losses = Data(recipe), []
    batches = list(torch.utils.data.DataLoader(data, recipe.global_batch)) * recipe.epochs
    for index, (x, y, ids) in enumerate(batches[:steps]):
        weight = tally.next_weight()
        optimizer.zero_grad()
        parts = zip(*(tensor.split(recipe.micro_batch) for tensor in (x, y, ids)), strict=True)
        loss = sum(weight * mean_loss(model, *part) * len(part[0]) / len(x) for part in parts)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if recipe.evaluate_every and (index + 1) % recipe.evaluate_every == 0:
            tally.scores[len(tally.scores)] = score(model, data).item()
            model.train()
    return {"model": model.state_dict(), "tally": tally.state_dict(), "losses": losses}
