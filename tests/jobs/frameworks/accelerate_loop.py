"""A hand-written Accelerate loop. Usage: accelerate_loop.py accumulate|plain|exact [unchanged]"""

import contextlib
import functools
import sys

import torch
from accelerate import Accelerator
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import elastic_agent
from tests.jobs import points
from tests.jobs.frameworks import accelerate_recipe as recipe

kind = sys.argv[1]
if kind == "exact":
    elastic_agent.exact(global_batch=recipe.GLOBAL_BATCH)
accumulation, batch_size, samples = {"accumulate": (2, 3, 96), "plain": (1, 6, 96), "exact": (1, 5, 91)}[kind]
accelerator = Accelerator(gradient_accumulation_steps=accumulation, project_dir="out")

model = recipe.Regressor()
optimizer = torch.optim.AdamW(model.parameters(), lr=recipe.LR, weight_decay=0)
held_out = DataLoader(recipe.regression(7), 2)
generator = torch.Generator().manual_seed(recipe.SEED + accelerator.process_index)
loader = DataLoader(recipe.regression(samples), batch_size, shuffle=kind != "exact", generator=generator)
if kind == "exact":
    model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, loader, held_out)
else:
    model, optimizer, held_out, loader = accelerator.prepare(model, optimizer, held_out, loader)

# The usual ways to write a schedule. All but the last work it out from the number of processes.
total, processes = recipe.EPOCHS * len(loader) // accumulation, accelerator.num_processes
if kind == "accumulate":
    ramp = functools.partial(recipe.ramp, warmup=recipe.WARMUP * processes, total=total * processes)
    schedule = accelerator.prepare(LambdaLR(optimizer, ramp))
elif kind == "plain":
    schedule = accelerator.prepare(LambdaLR(optimizer, lambda tick: recipe.ramp(tick / processes, total=total)))
else:
    schedule = LambdaLR(optimizer, lambda step: recipe.ramp(step, total=total))


class Counter:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


counter = Counter()
accelerator.register_for_checkpointing(counter)

epochs = range if "unchanged" in sys.argv else elastic_agent.epochs
for epoch in epochs(recipe.EPOCHS):
    model.train()
    total_loss = 0.0
    for batch in loader:
        recipe.visit("forward", counter.step)
        with accelerator.accumulate(model) if kind == "accumulate" else contextlib.nullcontext():
            if kind != "accumulate":
                optimizer.zero_grad()
            loss = model(**batch)["loss"]
            total_loss += loss
            accelerator.backward(loss)
            if kind != "accumulate" or accelerator.sync_gradients:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            lr = optimizer.param_groups[0]["lr"]
            optimizer.step()
            schedule.step()
            if kind == "accumulate":
                optimizer.zero_grad()
        if accelerator.sync_gradients:
            recipe.trace_step(counter.step, model, lr, batch=len(batch["ids"]))
            counter.step += 1
            accelerator.log({"lr": lr, "note": "not a number"})
    model.eval()
    with torch.no_grad():
        ids = torch.cat([accelerator.gather_for_metrics(batch["ids"]) for batch in held_out])
    assert ids.tolist() == list(range(7))
    accelerator.log({"epoch_loss": total_loss / len(loader)})
    accelerator.save_state(f"out/epoch-{epoch}")

accelerator.end_training()
points.where["step"] = None
points.point("end")
if accelerator.is_main_process:
    torch.save({"weights": recipe.weights(model), "step": counter.step}, "out/result.pt")
