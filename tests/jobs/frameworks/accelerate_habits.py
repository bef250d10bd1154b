"""An Accelerate loop with the state that scripts keep in their own variables. It writes result.json and epochs.csv."""

import argparse
import copy
import json
import os
import random
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import elastic_agent
from tests.jobs.frameworks import accelerate_recipe as recipe

parser = argparse.ArgumentParser()
parser.add_argument("form", choices=["declared", "unchanged", "endless", "forgetful", "capped", "late"])
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--decay", type=float, default=0.0)
parser.add_argument("--shift", type=float, default=0.0, help="makes other data")
parser.add_argument("--nan-at", type=int)
parser.add_argument("--drift", action="store_true")
args = parser.parse_args()

accelerator, net = Accelerator(), recipe.Regressor()
net.layers.insert(2, torch.nn.Dropout(0.3))
random.seed(0)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5, weight_decay=args.decay)
data = [row | {"x": row["x"] + args.shift} for row in recipe.regression(10)]
model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(data, 2))
average, noise = copy.deepcopy(net).requires_grad_(False), torch.Generator().manual_seed(3)
next(iter(loader))

declare, epochs = elastic_agent.state, elastic_agent.epochs
if args.form == "unchanged":
    declare, epochs = SimpleNamespace, range
state, forgotten = declare(done=0, best=float("inf"), total=0.0, begun=0), 0


def train_on(batch, step):
    recipe.visit("forward", step)
    optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
    batch["x"] += torch.randn(batch["x"].shape, generator=noise) / 10
    loss = model(**batch)["loss"] * (float("nan") if step == args.nan_at else 1)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    for mean, now in zip(average.parameters(), net.parameters(), strict=True):
        mean.lerp_(now.detach(), 0.2)
    net.layers[0].bias.data += accelerator.process_index * args.drift
    recipe.trace_step(step, net, optimizer.param_groups[0]["lr"], decay=optimizer.param_groups[0]["weight_decay"])
    return loss.item()


def for_ever():
    for _ in epochs(10**6):
        yield from loader


if args.form == "endless":
    source = for_ever()
    while state.done < 17:
        train_on(next(source), state.done)
        state.done += 1
elif args.form == "forgetful":
    for _ in epochs(args.epochs):
        for batch in loader:
            train_on(batch, forgotten)
            forgotten += 1
elif args.form == "capped":
    for epoch in epochs(args.epochs):
        for index, batch in enumerate(loader):
            train_on(batch, 4 * epoch + index)
            if index == 3:
                break
elif args.form == "late":
    for epoch in epochs(args.epochs):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for index, batch in enumerate(loader):
            train_on(batch, 5 * epoch + index)
else:
    for epoch in epochs(args.epochs):
        state.total, state.begun = 0.0, state.begun + 1
        weight = state.begun + random.random()
        for batch in loader:
            state.total += weight * train_on(batch, state.done)
            state.done += 1
        if accelerator.is_main_process:
            with open("epochs.csv", "a") as file:
                print(epoch, state.total, file=file)
            if state.total < state.best:
                torch.save(recipe.weights(net), "best.pt")
        state.best = min(state.best, state.total)

if accelerator.is_main_process:
    files = [Path("epochs.csv").read_text(), torch.load("best.pt")] if os.path.exists("best.pt") else []
    Path("results.json").write_text(json.dumps([recipe.weights(net), recipe.weights(average), vars(state), *files]))
