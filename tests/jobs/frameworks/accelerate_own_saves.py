"""An Accelerate loop that resumes from its own save_state. Usage: accelerate_own_saves.py [--resume FOLDER]"""

import functools
import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests.jobs import points
from tests.jobs.frameworks import accelerate_recipe as recipe

accelerator, model = Accelerator(), recipe.Regressor()
optimizer = torch.optim.AdamW(model.parameters(), lr=recipe.LR, weight_decay=0)
size = accelerator.num_processes
ramp = functools.partial(recipe.ramp, warmup=recipe.WARMUP * size, total=recipe.STEPS * size)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, ramp)
loader = DataLoader(recipe.regression(96), 6, shuffle=True, generator=torch.Generator().manual_seed(recipe.SEED))
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

length, step = len(loader), 0
if "--resume" in sys.argv:
    accelerator.load_state(sys.argv[-1])
    step = int(sys.argv[-1].rstrip("/").rpartition("_")[2])
for _ in range(step // length, recipe.EPOCHS):
    for batch in accelerator.skip_first_batches(loader, step % length):
        recipe.visit("forward", step)
        accelerator.backward(model(**batch)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        lr = optimizer.param_groups[0]["lr"]
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        recipe.trace_step(step, model, lr)
        step += 1
        if step in (11, 16):
            accelerator.save_state(f"out/step_{step}")
points.point("end")
