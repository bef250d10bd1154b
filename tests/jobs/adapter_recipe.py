"""An adapter on a frozen base, with a moving average, and the plain PyTorch run that the job must match."""

import copy

import torch
from torch import nn

STEPS, WIDTH = 14, 192
EARLY_WRITES = range(7, STEPS)  # These steps change the weights before their forward passes.


def build():
    model = nn.ModuleDict({"base": nn.Linear(WIDTH, WIDTH), "adapter": nn.Linear(WIDTH, WIDTH)}).double()
    model.base.requires_grad_(False)
    average = copy.deepcopy(model.adapter).requires_grad_(False)
    encoder = nn.Linear(4, WIDTH).double().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.adapter.parameters(), lr=0.01)
    return model, average, encoder, optimizer, torch.randn(STEPS * 8, 4, dtype=torch.float64)


def before(index, model):
    if index in EARLY_WRITES:
        model.adapter.weight.data.mul_(0.9)


def mean_loss(model, encoder, x):
    return (model.base(encoder(x)) + model.adapter(encoder(x))).tanh().square().mean()


def update(model, average, optimizer):
    optimizer.step()
    average.weight.lerp_(model.adapter.weight.detach(), 0.1)


def plain_pytorch():
    torch.manual_seed(0)
    model, average, encoder, optimizer, data = build()
    for index, x in enumerate(data.split(8)):
        before(index, model)
        optimizer.zero_grad()
        mean_loss(model, encoder, x).backward()
        update(model, average, optimizer)
    return [model.state_dict(), average.state_dict()]
