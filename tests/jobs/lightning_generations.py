"""Generations of small scripts in one process, with a stand-in for the driver. It traces what each case saw.

There is one worker, so half the batch size stands for half the workers.
"""

import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, SubsetRandomSampler

import elastic_agent
from elastic_agent.integrations import hooks
from elastic_agent.integrations.lightning import fit, folders
from elastic_agent.protocol import messages as m
from elastic_agent.training import resumable
from tests.jobs import points
from tests.jobs.lightning_model import QUIET, model_class
from tests.jobs.lightning_recipe import dataset

ROOT, data, held_out = Path.cwd(), dataset(48), DataLoader(dataset(2))


class Restart(BaseException):
    pass


class Job(resumable.Resumable):
    """Each generation is on a new node. It restarts at the `stop`th chance to save."""

    def __init__(self, case, generation, stop):
        run = SimpleNamespace(spec=SimpleNamespace(name=case))
        super().__init__(SimpleNamespace(gpu=False, run=run, saves_dir=ROOT / case), SimpleNamespace(send=id))
        self.last_node, self.stop, self.chances = ROOT / f"{case}-{generation - 1}", stop, itertools.count(1)
        (ROOT / f"{case}-{generation}").mkdir()
        os.chdir(ROOT / f"{case}-{generation}")

    def due(self):
        return next(self.chances) == self.stop

    def _ask(self, question):
        if isinstance(question, m.Keep):
            for name in question.folders:
                if (self.last_node / name).exists():
                    shutil.copytree(self.last_node / name, name, dirs_exist_ok=True)
        elif self.stop:
            raise Restart


def generations(case, script, *stops):
    for generation, stop in enumerate([*stops, None]):
        resumable.make_current(Job(case, generation, stop))
        fit._numbers, fit._step = itertools.count(), 0
        folders._kept.clear()
        folders._loggers_made.clear()
        torch.manual_seed(0)
        Model.case = case
        with suppress(Restart):
            script(generation)


class Model(model_class(pl)):
    def trace(self, **facts):
        super().trace(case=self.case, **facts)


class Counting:
    """A loader that keeps its own place."""

    done = 0

    def __len__(self):
        return 6

    def __iter__(self):
        while self.done < 6:
            self.done += 1
            yield data[self.done - 1 : self.done]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Manual(Model):
    """Takes a pair of batches, and makes its own steps."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch[0]))
        self.optimizer_step(None, None, optimizer, None)


class Cycle(Model):
    def __init__(self, steps=None):
        super().__init__()
        self.steps = steps

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters())
        steps = self.steps or self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps, anneal_strategy="linear")
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Worsening(Model):
    def validation_step(self, batch):
        self.log("error", float(self.current_epoch))


def train(model, loader, epochs=1, validation=None, **options):
    pl.Trainer(max_epochs=epochs, **QUIET | options).fit(model, loader, validation)


def subset(generator):
    train(Model(), DataLoader(data, 8, sampler=SubsetRandomSampler(range(48), generator)), epochs=2)


def draw_after_fit(_):
    train(Model(), DataLoader(data, 12))
    points.trace(case=Model.case, drawn=torch.rand(()).item())


def stamped(generation):
    best = pl.callbacks.ModelCheckpoint(f"best-{generation}", monitor="error")
    logger = pl.loggers.CSVLogger(os.path.abspath(f"logs-{generation}"), f"name-{generation}", f"v{generation}")
    train(Worsening(), DataLoader(data, 24), 3, held_out, callbacks=[best], logger=logger, enable_checkpointing=True)
    points.trace(best=best.best_model_path, logs=logger.log_dir)


sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"], "1")
os.environ.update(sizes, RANK="0", LOCAL_RANK="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="generations")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
resumable.make_current(Job("imports", 0, None))
hooks.install()

generations("accumulating", lambda n: train(Model(), DataLoader(data, [4, 2][n]), accumulate_grad_batches=2), 2)
generations("limited", lambda n: train(Model(), DataLoader(data, [2, 4][n]), limit_train_batches=6), 2)
generations("stateful", lambda _: train(Model(), Counting()), 3)
generations("manual", lambda _: train(Manual(), [DataLoader(data, 8), DataLoader(data, 16)]), 3)
generations("subset", lambda _: subset(None), 8)
generations("own generator", lambda _: subset(torch.Generator().manual_seed(1)), 8)
generations("shrink", lambda n: train(Cycle(), DataLoader(data, [8, 4][n]), 2), 3)
generations("join", lambda n: train(Cycle(), DataLoader(data, [4, 8][n]), 2), 6)
generations("fixed cycle", lambda n: train(Cycle(6), DataLoader(data, [8, 4][n])), 3)
generations("interval", lambda n: train(Model(), DataLoader(data, [4, 8][n]), 2, held_out, val_check_interval=10), 2)
generations("stamped", stamped, 3)
for level in ("unchanged", "exact"):
    if level == "exact":
        elastic_agent.exact(12)
    generations(f"{level} draw", draw_after_fit, None)
    generations(f"{level} draw after a restart", draw_after_fit, 2)
