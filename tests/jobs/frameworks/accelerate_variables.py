"""Loops with `epochs` that keep things in variables and not in `state`. It writes results.json."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import elastic_agent
from tests.jobs.frameworks import accelerate_recipe as recipe

accelerator, net, data = Accelerator(), recipe.Regressor(), recipe.regression(10)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(data, 2))
state, form = elastic_agent.state(done=0), sys.argv[1]
Path("table.csv").write_text("header\n")


def write(*row):
    with open("table.csv", "a") as file:
        print(*row, file=file)


def train_on(batch, weight=1):
    recipe.visit("forward", state.done)
    loss = model(**batch)["loss"] * weight
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    recipe.trace_step(state.done, net, 0.1)
    state.done += 1
    return loss


def best():
    lowest = float("inf")
    for epoch in elastic_agent.epochs(3):
        for batch in loader:
            train_on(batch)
        if abs(state.done - 5) < lowest:
            lowest = abs(state.done - 5)
            write("best", epoch)


def logs():
    for epoch in elastic_agent.epochs(3):
        write("begins", epoch)
        shown = 0.0
        for number, batch in enumerate(loader):
            loss = train_on(batch).item()
            write(loss)
            shown += loss
            if number % 2:
                print(number, shown)


def generator():
    def batches():
        for epoch in elastic_agent.epochs(100):
            write("begins", epoch)
            yield from loader

    source = batches()
    for step in range(state.done, 15):
        batch = next(source)
        write(step, train_on(batch).item())


def two_loops():
    for epoch in elastic_agent.epochs(2):
        for batch in loader:
            loss = train_on(batch).item()
        write(epoch, state.done)
    write("between")
    for epoch in elastic_agent.epochs(1):
        write("begins", epoch)
        for batch in loader:
            loss = train_on(batch).item()
            write(loss)


def index():
    for _ in elastic_agent.epochs(3):
        for at, batch in enumerate(loader):
            train_on(batch, 1 / (1 + at))


def add_up():
    for _ in elastic_agent.epochs(3):
        total = 0
        for batch in loader:
            total += train_on(batch)
        write(total.item())


def evaluates():
    for _ in elastic_agent.epochs(3):
        score = net(**torch.utils.data.default_collate(data))["loss"].item()
        for batch in loader:
            train_on(batch)
        write(score)


def after():
    for _ in elastic_agent.epochs(3):
        for batch in loader:
            last = train_on(batch).item()
    recipe.visit("end", None)
    write(last)


globals()[{"sum": "add_up", "two loops": "two_loops"}.get(form, form)]()
Path("results.json").write_text(json.dumps([recipe.weights(net), Path("table.csv").read_text()]))
