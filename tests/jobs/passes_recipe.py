"""The models and losses of tests/jobs/passes.py, and the same training in plain PyTorch."""

import functools
import hashlib

import torch
import torch.nn.functional as F
from torch import nn

# An epoch's last step has a single micro-batch, so most workers get none.
SAMPLES, GLOBAL_BATCH, MICRO_BATCH, STEPS = 39, 12, 4, 10


def build():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(SAMPLES, 4, generator=generator, dtype=torch.float64)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 4))
    critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    head = nn.ParameterDict({"log_scale": torch.ones(1)})
    modules = nn.ModuleDict({"model": model, "critic": critic, "head": head}).double()
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.01)
    return (x, (x.norm(dim=1) > 2).long()), modules, optimizer, torch.optim.Adam(critic.parameters(), 0.01)


def critic_loss(modules, x, y):
    fake = modules.model(torch.randn_like(x)).detach()
    return F.softplus(-modules.critic(x)).mean() + F.softplus(modules.critic(fake)).mean()


def generator_loss(modules, x, y):
    return F.softplus(-modules.critic(modules.model(torch.randn_like(x)))).mean()


def log_likelihood(modules, x, y):
    return -F.cross_entropy(modules.model(x), y, reduction="none")


def policy_loss(modules, x, y, old, advantage):
    ratio = (log_likelihood(modules, x, y) - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def embed(modules, x, y):
    return modules.model(x), modules.model(x + 0.1 * torch.randn_like(x)), y


def contrastive_loss(modules, one, other, labels):
    scores = F.normalize(one) @ F.normalize(other).T * modules.head.log_scale.exp()
    return F.cross_entropy(scores, F.normalize((labels[:, None] == labels).double(), p=1)) + torch.rand(()) * one.mean()


@torch.no_grad()
def move(parameters, directions, distance):
    for parameter, direction in zip(parameters, directions, strict=True):
        parameter += distance * direction


class PlainStep:
    """One process, and nothing of elastic_agent. It spells out the seeds, since stored jobs depend on them."""

    def __init__(self, index, batch, modules):
        self.index, self.batch, self.modules, self.passes = index, batch, modules, 0

    def each(self, function, *more):
        later, results = (self.passes,) if self.passes else (), []
        for number, part in enumerate(zip(*(each.split(MICRO_BATCH) for each in (*self.batch, *more)), strict=True)):
            self._seed("micro-batch", number, *later)
            results.append(function(self.modules, *part))
        self._seed("after", *later)
        self.passes += 1
        return results

    def mean(self, function, *more):
        parts = self.batch[0].split(MICRO_BATCH)
        total = sum(loss * len(part) for loss, part in zip(self.each(function, *more), parts, strict=True))
        return self.backward(total / len(self.batch[0]))

    def backward(self, loss):
        self.modules.zero_grad()
        loss.backward()
        return loss.item()

    def _seed(self, *position):
        digest = hashlib.blake2b(repr((0, self.index, *position)).encode(), digest_size=8).digest()
        torch.manual_seed(int.from_bytes(digest) >> 1)


@functools.cache
def plain_pytorch(kind, steps=STEPS):
    data, modules, optimizer, critic_optimizer = build()
    batches, losses = list(zip(*(each.split(GLOBAL_BATCH) for each in data), strict=True)), []
    parameters = list(modules.model.parameters())
    for index in range(steps):
        step, seen = PlainStep(index, batches[index % len(batches)], modules), []
        if kind == "gan":
            seen.append(step.mean(critic_loss))
            critic_optimizer.step()
            seen.append(step.mean(generator_loss))
            optimizer.step()
        elif kind == "sam":
            seen.append(step.mean(lambda *given: -log_likelihood(*given).mean()))
            move(parameters, ascent := [each.grad.clone() for each in parameters], 0.05)
            seen.append(step.mean(lambda *given: -log_likelihood(*given).mean()))
            move(parameters, ascent, -0.05)
            optimizer.step()
        elif kind == "ppo":
            buffers = {name: each.clone() for name, each in modules.named_buffers()}
            old = torch.cat(step.each(log_likelihood)).detach()
            modules.load_state_dict(buffers, strict=False)
            while len(seen) < 2 or (len(seen) < 4 and seen[-1] < seen[-2]):
                seen.append(step.mean(policy_loss, old, old.mean() - old))
                optimizer.step()
        elif kind == "contrastive":
            wholes = map(torch.cat, zip(*step.each(embed), strict=True))
            seen.append(step.backward(contrastive_loss(modules, *wholes)))
            optimizer.step()
        losses.append(seen)
    return modules.state_dict(), losses
