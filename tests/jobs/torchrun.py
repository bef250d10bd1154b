"""An ordinary torchrun script that saves for itself, in `ckpt`, every few steps and on SIGTERM.

Rank 0 overwrites `model.pt` in place. Every rank writes a file in a folder for the step, and the folder before goes.
"""

import os
import shutil
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.jobs import points

STEPS, EVERY, FOLDER = 12, 3, Path("ckpt")


def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).double()
    return model, torch.optim.AdamW(model.parameters(), lr=0.1), torch.randn(STEPS, 12, 5, dtype=torch.float64)


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:]).backward()
    optimizer.step()


def plain_pytorch():
    model, optimizer, data = build()
    for batch in data:
        train_step(model, optimizer, batch)
    return model.state_dict()


def main():
    signal.signal(signal.SIGTERM, lambda *_: points.terminated.append(True))
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    (model, optimizer, data), first = build(), 0
    if (FOLDER / "model.pt").exists():
        saved = torch.load(FOLDER / "model.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
        found = sorted(str(path.relative_to(FOLDER)) for path in FOLDER.glob("step-*/*"))
        assert found == [f"step-{first}/rank{each}.txt" for each in range(saved["world_size"])], found
    points.trace(resumed=first, rank=rank)
    ddp = torch.nn.parallel.DistributedDataParallel(model)

    def save(step):
        (FOLDER / f"step-{step}").mkdir(parents=True, exist_ok=True)
        if rank == 0:
            with (FOLDER / "model.pt").open("wb") as file:
                points.point("writing")
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"step": step, "world_size": world_size}, file)
        points.point("between files")
        for old in set(FOLDER.glob("step-*")) - {FOLDER / f"step-{step}"}:
            shutil.rmtree(old)
        (FOLDER / f"step-{step}/rank{rank}.txt").write_text(str(step))

    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / "train.log").open("w") as log:
        for step in range(first, STEPS):
            points.where.update(step=step, rank=rank, world_size=world_size)
            points.point("forward")
            train_step(ddp, optimizer, data[step].chunk(world_size)[rank])
            points.trace(step=step, world_size=world_size)
            print(step, file=log, flush=True)
            dist.all_reduce(stop := torch.tensor(len(points.terminated)))
            if stop or (step + 1) % EVERY == 0:
                save(step + 1)
            if stop:
                sys.exit(0)
    points.trace(finished=os.getpid())


if __name__ == "__main__":
    main()
