"""The model and data of the Lightning tests, and the same training in plain PyTorch."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

GLOBAL_BATCH = 12


def dataset(samples, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, 4, dtype=torch.float64, generator=generator)
    return TensorDataset(torch.arange(samples), x, x.sum(1, keepdim=True).sin())


def network(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1)).double()


def optimizer_and_schedules(net, steps):
    """One schedule moves with each step, and one with each epoch."""
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.05)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=steps // 2)
    return optimizer, warm_up, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def plain_pytorch(samples, epochs, steps_per_epoch=None, shuffle=False, stop_after=None):
    """Gives the weights, and each step's learning rate. It shuffles as a DistributedSampler does."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = network()
    batches = torch.arange(samples).split(GLOBAL_BATCH)[:steps_per_epoch]
    optimizer, warm_up, decay = optimizer_and_schedules(net, epochs * len(batches))
    data, rates = dataset(samples), []
    for epoch in range(stop_after or epochs):
        order = torch.randperm(samples, generator=torch.Generator().manual_seed(epoch))
        for batch in batches:
            _, x, y = data[order[batch] if shuffle else batch]
            optimizer.zero_grad()
            nn.functional.mse_loss(net(x), y).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            warm_up.step()
        decay.step()
    return net.state_dict(), rates
