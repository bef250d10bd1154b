"""A script with no functions: a loop that stops early, and then a second one. It writes results.json."""

import json
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from tqdm import tqdm

import elastic_agent
from tests.jobs.frameworks import accelerate_recipe as recipe

accelerator, net = Accelerator(gradient_accumulation_steps=2), recipe.Regressor()
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
loaders = DataLoader(recipe.regression(32), 2, shuffle=True), DataLoader(recipe.regression(7), 2)
model, optimizer, loader, held_out = accelerator.prepare(net, optimizer, *loaders)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
state = elastic_agent.state(done=0, total=0.0, means=[])

for epoch in elastic_agent.epochs(10):
    model.train()
    state.total = 0.0
    bar = tqdm(enumerate(loader), total=len(loader), disable=not accelerator.is_main_process)
    for step, batch in bar:
        recipe.visit("forward", state.done)
        with accelerator.accumulate(model):
            outputs = model(**batch)
            accelerator.backward(outputs["loss"])
            optimizer.step()
            optimizer.zero_grad()
        state.total += outputs["loss"].item()
        state.done += accelerator.sync_gradients
        bar.set_postfix(step=step)
    mean = accelerator.reduce(torch.tensor(state.total), "mean").item()
    state.means.append(mean)
    model.eval()
    losses = []
    for batch in held_out:
        with torch.no_grad():
            losses.append(accelerator.gather(model(**batch)["loss"]))
    plateau.step(torch.cat(losses).mean())
    if epoch == 2:
        break

for epoch in elastic_agent.epochs(1):
    accelerator.print(f"Fine-tuning, epoch {epoch}")
    for batch in loader:
        recipe.visit("forward", state.done)
        with accelerator.accumulate(model):
            outputs = model(**batch)
            accelerator.backward(outputs["loss"])
            optimizer.step()
            optimizer.zero_grad()
        state.done += accelerator.sync_gradients

if accelerator.is_main_process:
    Path("results.json").write_text(json.dumps([recipe.weights(net), state.means, state.done]))
