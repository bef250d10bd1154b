"""Small scripts, each stopped after a save and run again, in one process with a stand-in for the driver."""

import contextlib
import gc
import itertools
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from elastic_agent.integrations import hooks
from elastic_agent.integrations.accelerate import script
from elastic_agent.integrations.huggingface import training
from elastic_agent.protocol import messages as m
from elastic_agent.training import resumable
from tests.jobs import accelerate_recipe as recipe

os.environ.update(WORLD_SIZE="1", RANK="0", LOCAL_RANK="0", GROUP_RANK="0", GLOO_SOCKET_IFNAME="lo")
data = recipe.regression(24)


class Restart(BaseException):
    pass


class Job(resumable.Resumable):
    def __init__(self):
        setup = mock.Mock(gpu=False, saves_dir=tempfile.mkdtemp(dir="."))
        setup.run.spec.name = "job"
        super().__init__(setup, mock.Mock())
        self.stop, self.steps, self.said, self.kept = None, 0, "", []

    def remark(self, text):
        self.said += text

    def due(self):
        self.stop = self.stop and self.stop - 1
        return self.stop == 0

    def _ask(self, question):
        if isinstance(question, m.Keep):
            self.kept += question.folders
        elif self.stop == 0:
            raise Restart


def run(main, *stops):
    """Each stop is a generation that ends after so many steps."""
    resumable.make_current(job := Job())
    if not dist.is_initialized():  # end_training() destroys it.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for job.stop in (*stops, None):
        script._running, script._begun, training._numbers, job.last_checks = None, 0, itertools.count(), []
        script._uses.clear()
        gc.collect()  # A new process would not have the last one's objects.
        with contextlib.suppress(Restart):
            result = main()
    for check in job.last_checks:
        check()
    return {"result": result, "steps": job.steps, "said": job.said, "kept": job.kept}


def prepared():
    accelerator, model = Accelerator(), recipe.Regressor()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return accelerator, *accelerator.prepare(model, optimizer, DataLoader(data, 2, shuffle=True))


def update(model, optimizer, batch):
    model(**batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    resumable.current().steps += not script._running.passing


def counter():
    accelerator, model, optimizer, loader = prepared()
    completed = 0
    for _ in range(2):
        for batch in loader:
            update(model, optimizer, batch)
            completed += 1
            if completed >= 15:
                break
    accelerator.end_training()
    return completed, recipe.weights(model)


AT_TOP_LEVEL = """
accelerator, model, optimizer, loader = prepared()
completed = 0
for _ in range(2):
    for batch in loader:
        if completed == 15:
            break
        update(model, optimizer, batch)
        completed += 1
"""


def global_counter():
    exec(AT_TOP_LEVEL, names := {"prepared": prepared, "update": update})
    return names["completed"], recipe.weights(names["model"])


class Attribute:
    def train(self):
        _, model, optimizer, loader = prepared()
        self.number = 1
        while self.number <= 15:
            for batch in loader:
                update(model, optimizer, batch)
                self.number += 1
                if self.number > 15:
                    break
        return recipe.weights(model)


def enumerated():
    _, model, optimizer, loader = prepared()
    for step, batch in enumerate(loader, 1):
        update(model, optimizer, batch)
        if step == 5:
            break


def epochs(peek=False, late=False, average=None, after=lambda accelerator, epoch: None):
    accelerator, model, optimizer, loader = prepared()
    if peek:
        next(iter(loader))
    schedule, step = None if late else LambdaLR(optimizer.optimizer, recipe.ramp), 0
    mean = AveragedModel(model) if average else model
    if average == "registered":
        accelerator.register_for_checkpointing(mean)
    for epoch in range(2):
        for batch in loader:
            schedule = schedule or LambdaLR(optimizer.optimizer, recipe.ramp)
            update(model, optimizer, batch)
            schedule.step()
            step += 1
            if average and step > 2:
                mean.update_parameters(model)
        after(accelerator, epoch)
    return recipe.weights(mean)


def neighbour():
    folders = [Path(tempfile.mkdtemp(dir=".")) for _ in range(2)]
    epochs(after=lambda accelerator, epoch: accelerator.save_state(folders[epoch]))
    return [(folder / "model.safetensors").exists() for folder in folders]


def dated(clock=itertools.count()):  # noqa: B008
    # The first checkpoint is the best.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 4, "learning_rate": 0.01}
    quiet = {"disable_tqdm": True, "dataloader_pin_memory": False}
    args = TrainingArguments(f"runs/{next(clock)}", per_device_train_batch_size=24, **best, **every, **quiet)
    trainer = Trainer(recipe.Regressor(), args, train_dataset=data, eval_dataset=data[:8])
    trainer.train()
    return trainer.state.best_global_step, recipe.weights(trainer.model)


def set_up(kind):
    """What a new process draws after importing a stand-in for the package, and after its first step."""
    name = {"own datasets": "datasets", "torchrun": "transformers"}.get(kind, kind)
    folder = tempfile.mkdtemp(dir=Path.cwd())
    Path(folder, f"{name}.py").write_text("" if kind == "own datasets" else "DatasetDict = dict")
    random.seed(), numpy.random.seed(), torch.manual_seed(random.getrandbits(62) + 2**32)
    with (
        mock.patch.dict(sys.modules),
        mock.patch.object(sys, "path", [folder]),
        mock.patch.object(dist, "init_process_group"),
        mock.patch.multiple(hooks, adapted={"accelerate"}, _seeded=False),
    ):
        sys.modules.pop(name, None)
        __import__(name)
        if kind == "torchrun":
            dist.init_process_group("gloo")
        draws = [(torch.rand(()).item(), numpy.random.rand(), random.random())]
        torch.optim.SGD([torch.zeros(1)]).step()
        return [*draws, (torch.rand(()).item(), numpy.random.rand(), random.random())]


resumable.make_current(Job())
hooks.install()
CASES = {
    "counter": (counter, [10], [12], [3, 10]),
    "global counter": (global_counter, [10], [15]),
    "attribute": (lambda: Attribute().train(), [13]),
    "enumerate": (enumerated, [3]),
    "peek": (lambda: epochs(peek=True), [5], [17]),
    "late scheduler": (lambda: epochs(late=True), [5], [17]),
    "average": (lambda: epochs(average="registered"), [17]),
    "lost average": (lambda: epochs(average="lost"), [1]),
    "neighbour": (neighbour, [17]),
    "dated": (dated, [3]),
}
kinds = ("datasets", "transformers", "accelerate", "own datasets", "torchrun")
results = {"set-up": {kind: [set_up(kind), set_up(kind)] for kind in kinds}}
results |= {name: [run(main, *stops) for stops in ([], *stories)] for name, (main, *stories) in CASES.items()}
Path("results.json").write_text(json.dumps(results))
