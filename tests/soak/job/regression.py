"""The soak job's model: ridge regression, where rounding errors die out, with totals that keep any wrong step."""

import math

import torch
from torch import nn

SAMPLES, GLOBAL_BATCH, MICRO_BATCH = 211, 12, 2
# These are for the Trainer. It evaluates on the first batch after whole epochs, so the result is the next step's loss.
LOGGED_EVERY, EVALUATED_EVERY = 10, 3 * math.ceil(SAMPLES / GLOBAL_BATCH)
loss = nn.functional.mse_loss


def data(samples):
    generator = torch.Generator().manual_seed(1)
    x, noise = torch.randn(2, samples, 8, generator=generator, dtype=torch.float64)
    return torch.utils.data.TensorDataset(x, (x.cumsum(1).sin() + noise)[:, :4], torch.arange(samples))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class RunningTotals:
    def __init__(self):
        self.steps, self.weights = 0, 0.0

    def add(self, model):
        self.steps += 1
        self.weights += sum(whole(parameter).sum().item() for parameter in model.parameters()) / 100

    def state_dict(self):
        return {"steps": self.steps, "weights": self.weights}

    def load_state_dict(self, state):
        self.steps, self.weights = state["steps"], state["weights"]


def build():
    model = nn.Linear(8, 4).double()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8, weight_decay=0.01)


def plain_pytorch(steps):
    """Trains the reference result in one process, without elastic_agent."""
    (model, optimizer), totals = build(), RunningTotals()
    batches, losses, samples = list(torch.utils.data.DataLoader(data(SAMPLES), GLOBAL_BATCH)), [], []
    for index in range(steps):
        x, y, ids = batches[index % len(batches)]
        optimizer.zero_grad()
        (mean := loss(model(x), y)).backward()
        optimizer.step()
        totals.add(model)
        losses.append(mean.item())
        samples.append(set(ids.tolist()))
    return {"model": model.state_dict(), "totals": totals.state_dict(), "losses": losses, "samples": samples}
