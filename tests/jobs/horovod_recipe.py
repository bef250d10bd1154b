"""The model and data of the Horovod jobs, and the same training in plain PyTorch."""

import torch
from torch import nn

SAMPLES, GLOBAL_BATCH, STEPS_PER_EPOCH = 48, 12, 4

_generator = torch.Generator().manual_seed(0)
X, Y = (torch.randn(SAMPLES, width, generator=_generator, dtype=torch.float64) for width in (4, 1))


def build(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)


def loss_of(model, ids):
    return nn.functional.mse_loss(model(X[ids]), Y[ids])


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def plain_pytorch(batches):
    """The weights after each batch."""
    model, optimizer, schedule = build()
    for ids in batches:
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        optimizer.step()
        schedule.step()
        yield weights(model)
