"""A job that keeps its state as people do, in objects, containers and closures, and tracks only its model."""

import argparse
import collections
import sys
import time

import numpy
import torch
from points import point, trace, where
from torch import nn

import elastic_agent

parser = argparse.ArgumentParser()
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--total", type=int, default=12)
parser.add_argument("--relabel", type=int)
parser.add_argument("--jitter", action="store_true")
args = parser.parse_args(sys.argv[1:])
CLIP = 0.5


class Rows:
    def __init__(self):
        self.x = torch.randn(96, 3, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
        self.noise = numpy.random.default_rng(3)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return self.x[index] + (self.noise.normal() if args.jitter else 0), float(index == args.relabel)


class Net(nn.Module):
    """Its forward pass fills a cache that grows, and trains a buffer from some step on."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 100), nn.Dropout(args.dropout), nn.Tanh(), nn.Linear(100, 1))
        self.register_buffer("centre", torch.zeros(3), persistent=False)
        self.register_buffer("table", torch.zeros(0), persistent=False)
        self.cached, self.temperature = 0, 1.0

    def forward(self, x, centring):
        if len(x) > self.cached:
            self.cached, self.table = len(x), torch.arange(len(x)).to(x)
        if centring:
            self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
        return self.layers(x - self.centre)[:, 0] * self.temperature + self.table[: len(x)]


class Average:
    def __init__(self, model):
        self.shadow = {name: value.clone() for name, value in model.state_dict().items()}
        self.updates = 0

    def update(self, model):
        self.updates += 1
        decay = self.updates / (3 + self.updates)
        for name, value in model.state_dict().items():
            self.shadow[name] = decay * self.shadow[name] + (1 - decay) * value


def ramp():
    calls = 0

    def weight():
        nonlocal calls
        calls += 1
        return min(1, calls / 20)

    return weight


class Trainer:
    def __init__(self):
        self.job = elastic_agent.init()
        self.model = self.job.replicate(Net().double())
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, "max", 0.5, patience=0)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        self.average, self.best, self.began = Average(self.model), None, time.time()
        self.history = collections.defaultdict(list)
        self.job.track(model=self.model)
        self.job.every(3, self.evaluate)

    @torch.no_grad()
    def evaluate(self):
        score = self.model.eval()(torch.ones(2, 3).double(), False).sum().item()
        self.plateau.step(score)
        self.best = score if self.best is None else max(self.best, score)
        self.history["score"].append(score)

    def fit(self):
        weight_of, generator = ramp(), torch.Generator().manual_seed(2)
        slow, losses, counts = [each.detach().clone() for each in self.model.parameters()], [], {"steps": 0}
        running, seen, lowest = 0.0, 0, float("inf")
        for step in self.job.steps(Rows(), global_batch=12, micro_batch=4, total=args.total):
            where.update(step=step.index, rank=self.job.rank, world_size=self.job.world_size)
            point("before")
            weight, shift = weight_of(), torch.rand((), generator=generator)
            for x, y in step:
                point("forward")
                loss = (self.model(x, step.index >= 3) - y - shift).square().mean()
                step.backward(weight * loss, scaler=self.scaler)
                running, seen = running + loss.detach(), seen + 1
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.average.update(self.model)
            self.model.temperature *= 0.99
            counts["steps"] += 1
            slow = [
                old.lerp(new.detach(), 1 / counts["steps"])
                for old, new in zip(slow, self.model.parameters(), strict=True)
            ]
            losses.append(torch.tensor(step.loss, dtype=torch.float64))
            lowest = min(lowest, step.loss)
            if seen % 2 == 0:
                loss = running / max(seen, 1)
                self.job.log(loss=loss, lowest=lowest, seconds=time.time() - self.began)
                running, self.began = 0.0, time.time()
            trace(step=step.index, loss=step.loss, world_size=self.job.world_size)
            point("after")
        tensors = [*self.model.parameters(), *slow, *self.average.shadow.values(), self.model.centre, *losses]
        trace(
            final=[*(each.sum().item() for each in tensors), self.best, self.scaler.get_scale(), *self.history["score"]]
        )


Trainer().fit()
