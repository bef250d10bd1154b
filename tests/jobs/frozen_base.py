"""Trains a small model that carries a large frozen base. Usage: frozen_base.py KIND STEPS

Each worker traces the frozen bytes that it reads, writes and receives. Nodes from "x" on build another base.
"""

import os
import sys

import torch
from torch import nn

import elastic_agent
from elastic_agent.checkpoint import frozen
from elastic_agent.comm import relay
from elastic_agent.storage.folder import FolderStorage
from tests.jobs import points, torchrun

BYTES = 4 * 1500 * 1500


def base(other=False):
    return torch.rand(1500, 1500, generator=torch.Generator().manual_seed(int(other)))


class Net(nn.Module):
    def __init__(self, head, other=False):
        super().__init__()
        self.head, self.base = head, nn.Parameter(base(other), requires_grad=False)

    def forward(self, rows):
        return {"loss": nn.functional.mse_loss(self.head(rows[:, :4]), rows[:, 4:])}


def trace_frozen_bytes():
    get_range, put_chunks = FolderStorage.get_range, FolderStorage.put_chunks

    def reading(storage, key, offset, length):
        points.trace(**{"fetched": length} if "/frozen-" in key else {})
        return get_range(storage, key, offset, length)

    def writing(storage, key, chunks, most):
        if "/frozen-" in key:
            points.point("writing the base")
            points.trace(written=most)
        put_chunks(storage, key, chunks, most)

    def exchange(method, data, *rest, original=relay.exchange_chunk):
        original(method, data, *rest)
        points.trace(**{"received": data.nbytes} if method == "recv" else {})

    FolderStorage.get_range, FolderStorage.put_chunks, relay.exchange_chunk = reading, writing, exchange


def with_steps(net, optimizer, rows, steps, shard=None):
    job = elastic_agent.init()
    job.replicate(net) if shard is None else job.shard(net, **shard)
    job.track(model=net, optimizer=optimizer)
    for step in job.steps(rows, global_batch=12, micro_batch=2, total=steps, shuffle=False):
        points.where.update(step=step.index, rank=job.rank, world_size=job.world_size)
        points.point("before")
        for batch in step:
            points.point("forward")
            step.backward(net(batch)["loss"])
        optimizer.step()
        points.trace(step=step.index, world_size=job.world_size)
        points.point("after")


def with_horovod(net, optimizer, rows, steps):
    import elastic_agent.horovod as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(optimizer, net.named_parameters())

    @hvd.elastic.run
    def train(state):
        while state.done < steps:
            points.where.update(step=state.done, rank=hvd.rank())
            points.point("forward")
            optimizer.zero_grad()
            net(rows[:12])["loss"].backward()
            optimizer.step()
            state.done += 1
            state.commit()

    train(hvd.elastic.TorchState(net, optimizer, done=0))


def with_lightning(net, optimizer, rows, steps):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            points.where.update(step=self.global_step, rank=self.global_rank)
            points.point("forward")
            return Net.forward(self, batch)

        def configure_optimizers(self):
            return optimizer

    (module := Module()).head, module.base = net.head, net.base
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_steps=steps, enable_checkpointing=False, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(rows, 12))


def with_accelerate(net, optimizer, rows, steps):
    from accelerate import Accelerator

    accelerator, data = (
        Accelerator(cpu=True),
        torch.utils.data.DataLoader(rows[: 12 * steps], 12 // int(os.environ["WORLD_SIZE"])),
    )
    net, optimizer, data = accelerator.prepare(net, optimizer, data)
    state = elastic_agent.state(done=0)
    for _ in elastic_agent.epochs(1):
        for batch in data:
            points.where.update(step=state.done, rank=accelerator.process_index)
            points.point("forward")
            accelerator.backward(net(batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            state.done += 1


def with_average(net, optimizer, rows, steps):
    """The base changes in each step, as an average does, and host memory has no room for a copy of it."""
    frozen.room = lambda: 0
    net.base.data.zero_()
    optimizer.register_step_post_hook(lambda *_: net.base.data.add_(1))
    with_accelerate(net, optimizer, rows, steps)


def with_peft(net):
    import peft

    net.head = nn.Sequential(net.head, nn.Linear(1, 1).double())
    return peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["head.0"], modules_to_save=["head.1"]))


def with_trainer(net, optimizer, rows, steps):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Points(TrainerCallback):
        def on_step_begin(self, settings, state, *_, **__):
            points.where.update(step=state.global_step, rank=settings.process_index)
            points.point("forward")

    quiet = {"save_strategy": "no", "dataloader_pin_memory": False, "disable_tqdm": True}
    settings = TrainingArguments("out", max_steps=steps, learning_rate=0.1, remove_unused_columns=False, **quiet)
    trainer = Trainer(with_peft(net), settings, train_dataset=[{"rows": row} for row in rows], callbacks=[Points])
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    trace_frozen_bytes()
    head, optimizer, batches = torchrun.build()
    net = Net(head, other=points.NODE >= "x")
    kinds = {"sharded": lambda *args: with_steps(*args, shard={}), "replicated": with_steps}
    kinds |= {"groups": lambda *args: with_steps(*args, shard={"group_size": 2}), "accelerate": with_accelerate}
    kinds |= {"horovod": with_horovod, "lightning": with_lightning, "trainer": with_trainer, "average": with_average}
    kinds[sys.argv[1]](net, optimizer, batches.flatten(0, 1), int(sys.argv[2]))
