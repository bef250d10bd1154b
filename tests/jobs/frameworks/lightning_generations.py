"""Generations of small scripts in one process, with a stand-in for the driver. It traces what each case saw.

There is one worker. A batch size that changes stands for one that the script derives from the world size.
"""

import copy
import itertools
import os
import pickle
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler

import elastic_agent
from elastic_agent import waits
from elastic_agent.checkpoint import catalog
from elastic_agent.integrations import import_hook
from elastic_agent.integrations.lightning import fit, folders
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.manifest import Manifest
from elastic_agent.protocol.spec import JobSpec, Run
from elastic_agent.recovery import restart_client
from elastic_agent.storage import run_storage
from tests.jobs import points
from tests.jobs.frameworks.lightning_habits import averaged
from tests.jobs.frameworks.lightning_model import QUIET, model_class
from tests.jobs.frameworks.lightning_recipe import dataset

ROOT, data, held_out = Path.cwd(), dataset(48), DataLoader(dataset(2))


class Restart(BaseException):
    pass


class Job(restart_client.RestartClient):
    """Each generation is on a new node, with the last one's files. It restarts at the `stop`th chance to save."""

    def __init__(self, case, generation, stop, revision=""):
        folder, last = ROOT / f"{case}-{generation}", ROOT / f"{case}-{generation - 1}"
        shutil.copytree(last, folder) if last.exists() else folder.mkdir()
        os.chdir(folder)
        args = (f"--width={generation}",) if "argument" in case else ()
        spec = JobSpec(name="job", script="job.py", revision=revision, args=args, max_workers=1)
        run = Run(spec=spec, storage=str(ROOT / f"{case}-storage"), number=1, id=case)
        setup = SimpleNamespace(gpu=False, run=run, saves_dir=ROOT / case, working_dir=folder)
        super().__init__(setup, SimpleNamespace(send=self.hear, changed=threading.Condition()))
        Path(run.storage, "job").mkdir(parents=True, exist_ok=True)
        self.storage = run_storage(run)
        newest = "".join(each.folder for each in catalog.committed(self.storage)[:1])
        os.environ.update({m.GENERATION_VARIABLE: str(generation), m.CHECKPOINT_VARIABLE: newest})
        for fetched in ROOT.glob("fetched-*"):
            fetched.unlink()
        self.case, self.stop, self.chances = case, stop, itertools.count(1)

    def due(self, *step_and_loss):
        super().due(*step_and_loss)
        return next(self.chances) == self.stop

    def only_at(self, sizes, reason):
        points.trace(case=self.case, sizes=sizes)

    def warn(self, text):
        points.trace(case=self.case, said=text)

    def hear(self, message):
        if isinstance(message, m.ShardSaved):
            manifest = Manifest(checkpoint=message.checkpoint, layout=message.layout, shards=(message.shard,))
            catalog.commit(self.storage, manifest)
            self.obey(m.CheckpointStored(checkpoint=message.checkpoint))

    def save(self, *args):
        super().save(*args)
        if self.stop:
            raise Restart

    def _ask(self, question):
        pass

    def gather(self, value):
        self.checkpointer.wait_for_upload()  # So the checkpoint is committed by the time that `save` returns.
        return [value]


def generations(case, script, *stops, resubmitted=False):
    for generation, stop in enumerate([*stops, None]):
        restart_client.make_current(Job(case, generation, stop, str(generation) if resubmitted else ""))
        fit.fits = fit.Fits()
        folders.versions.clear()
        torch.manual_seed(0)
        Model.case = case
        try:
            script(generation)
            for check in restart_client.current().last_checks:
                check()
        except elastic_agent.ElasticError as error:
            points.trace(case=case, refusal=str(error))
        except Restart:
            pass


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


class Cosine(Model):
    def __init__(self, lr=0.1, decay=0.0):
        super().__init__()
        self.lr, self.decay = lr, decay

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr, weight_decay=self.decay)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


class Restless(Model):
    """Its hooks change what is saved: it thaws a layer, lowers a rate, and keeps an average of its weights."""

    def __init__(self):
        super().__init__(dropout=0.5)
        self.net[0].requires_grad_(False)
        self.divisor = 1
        self.register_buffer("average", torch.zeros(8, dtype=torch.float64))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[3].parameters(), lr=0.1)

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        [optimizer] = self.trainer.optimizers
        self.divisor += 1
        optimizer.param_groups[0]["lr"] /= self.divisor
        if self.current_epoch == 1:
            optimizer.add_param_group({"params": list(self.net[0].requires_grad_().parameters())})

    def on_train_batch_end(self, outputs, *_):
        self.average.lerp_(self.net[0].bias.detach(), 0.1)
        self.log("mean", outputs["loss"], on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        self.trace(state=[*self.average.tolist(), self.trainer.callback_metrics["mean"].item()])


class Teacher(pl.Callback):
    """It has no state_dict."""

    def on_train_start(self, trainer, module):
        self.net, self.updates, self.seen = copy.deepcopy(module.net), 0, np.zeros(48)

    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        self.updates += 1
        self.seen[batch[0].numpy()] += 1
        self.net[3].weight.data.lerp_(module.net[3].weight.data, 1 / self.updates)

    def on_train_epoch_end(self, trainer, module):
        module.trace(state=[*self.net[3].weight.flatten().tolist(), self.updates, self.seen.sum()])


class Shuffled(IterableDataset):
    def __iter__(self):
        return (data[index] for index in torch.randperm(48).tolist())


class Augmented(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        number, x, y = data[index]
        return number, x + torch.rand(4), y


class Resampling(Model):
    """It draws each epoch's samples, and changes the Trainer after its first step."""

    def train_dataloader(self):
        self.subset = Subset(data, list(range(24)))
        return DataLoader(self.subset, 12)

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.subset.indices = torch.randperm(48)[:24].tolist()

    def on_train_batch_end(self, *_):
        if self.global_step == 1:
            self.trainer.fit_loop.max_epochs += 1
            self.trainer.gradient_clip_val = 0.01


class Normalised(Model):
    def __init__(self):
        super().__init__()
        self.net.insert(1, torch.nn.BatchNorm1d(8).double())


class Momentum(Model):
    def __init__(self):
        super().__init__()
        self.slow = copy.deepcopy(self.net[0]).requires_grad_(False)

    def training_step(self, batch):
        self.slow.weight.data.lerp_(self.net[0].weight.data, 0.1)
        return super().training_step(batch)


class Skipping(Model):
    def training_step(self, batch, number):
        return None if number else super().training_step(batch)


class Pickling(pl.LightningModule):
    """A loader's processes get a copy of the Trainer, if they are spawned and their dataset refers to it."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        points.trace(case="pickling", copied=type(pickle.loads(pickle.dumps(self.trainer.strategy))).__module__)
        pickle.dumps(self.trainer)
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Diverging(Model):
    def on_train_batch_end(self, *_):
        if self.global_step == 5:
            self.net[0].bias.data[0] = torch.nan


class Collecting(Model):
    def on_save_checkpoint(self, checkpoint):
        self.trace(excuse=waits.reason_of(threading.get_ident()))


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


def dated(generation):
    """As under Hydra."""
    os.makedirs(folder := f"outputs/day-{generation}")
    os.chdir(folder)
    best = pl.callbacks.ModelCheckpoint(monitor="error")
    trainer = pl.Trainer(max_epochs=3, callbacks=[best], logger=pl.loggers.CSVLogger("logs"), enable_progress_bar=False)
    trainer.fit(Worsening(), DataLoader(data, 24), held_out)
    trainer.test(dataloaders=held_out, ckpt_path="best")
    points.trace(case="dated", found=best.best_model_path)


sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"], "1")
os.environ.update(sizes, RANK="0", LOCAL_RANK="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="generations")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
restart_client.make_current(Job("imports", 0, None))
import_hook.install()

generations("accumulating", lambda n: train(Model(), DataLoader(data, [4, 2][n]), accumulate_grad_batches=2), 2)
generations("limited", lambda n: train(Model(), DataLoader(data, [2, 4][n]), limit_train_batches=6), 2)
generations("stateful", lambda _: train(Model(), Counting()), 3)
generations("manual", lambda _: train(Manual(), [DataLoader(data, 8), DataLoader(data, 16)]), 3)
generations("subset", lambda _: subset(None), 8)
generations("own generator", lambda _: subset(torch.Generator().manual_seed(1)), 8)
generations("stream", lambda _: train(Model(), DataLoader(Shuffled(), 8)), 2)
generations("derived", lambda n: train(Cosine(), DataLoader(data, [8, 3, 16][n]), -1, max_steps=12 // (n + 1)), 3, 5)
for case, stops in {"calm": (), "restless": (5, 2, 3)}.items():
    generations(case, lambda _: train(Restless(), DataLoader(data, 12), 3, callbacks=[Teacher(), Teacher()]), *stops)
generations("averaged calm", lambda _: points.trace(case=Model.case, final=averaged()))
# It restarts inside an epoch, once it has begun to average, inside an epoch, before the added epoch, and at its end.
generations("averaged", lambda _: points.trace(case=Model.case, final=averaged()), 2, 24, 2, 24, 99)
generations("resampled calm", lambda _: train(Resampling(), None, 2))
generations("resampled", lambda _: train(Resampling(), None, 2), 1, 3)
generations("augmented calm", lambda _: train(Model(), DataLoader(Augmented(), 12, num_workers=1)))
generations("augmented", lambda _: train(Model(), DataLoader(Augmented(), 12, num_workers=1)), 2)
generations("normalised", lambda _: train(Normalised(), DataLoader(data, 24)))
for case, loss in {
    "two means": lambda out, y: 0.5 * functional.mse_loss(out, y) + (out - y).abs().sum(1).mean() / 2,
    "classes": lambda out, y: functional.cross_entropy(out * torch.arange(2), (y[:, 0] > 0).long()),
    "sum": lambda out, y: functional.mse_loss(out, y) + functional.l1_loss(out, y, reduction="sum"),
    "root": lambda out, y: functional.mse_loss(out, y).sqrt(),
    "masked": lambda out, y: functional.cross_entropy(out * torch.arange(2), (y[:, 0] > 0).long(), ignore_index=0),
    "pairs": lambda out, y: functional.cross_entropy(out @ out.T, torch.arange(len(y))),
}.items():
    generations(case, lambda _, loss=loss: train(Model(loss=loss), DataLoader(data, 24)))
generations("skips", lambda _: train(Skipping(), DataLoader(data, 24)))
generations("momentum", lambda _: train(Momentum(), DataLoader(data, 24), 2))
generations("pickling", lambda _: train(Pickling(), DataLoader(data, 48)))
generations("diverging", lambda _: train(Diverging(), DataLoader(data, 6)), 2)
generations("collecting", lambda _: train(Collecting(), DataLoader(data, 48)))
generations("stamped", stamped, 3)
generations("dated", dated, 3)
for case, script, stop in [
    ("rate", lambda n: train(Cosine([0.1, 0.01][n], decay=n / 4), DataLoader(data, 8)), 2),
    ("longer", lambda n: train(Cosine(), DataLoader(data, 8), n + 1), None),
    ("finished", lambda n: train(Cosine([0.1, 0.01][n]), DataLoader(data, 8)), None),
    ("dropout", lambda n: train(Model(dropout=n / 2), DataLoader(data, 48)), None),
    ("argument", lambda _: train(Model(), DataLoader(data, 48)), None),
    ("argument of a new fit", lambda n: [train(Model(), DataLoader(data, 48)) for _ in range(n + 1)], None),
    ("data", lambda n: train(Cosine(), DataLoader(dataset(48, seed=n), 8, num_workers=1)), 2),
    ("batch", lambda n: train(Cosine(), DataLoader(data, [8, 16][n])), 2),
    ("stream's batch", lambda n: train(Model(), DataLoader(Shuffled(), 8 >> n), accumulate_grad_batches=n + 1), 2),
    ("memory", lambda n: train(Cosine(), DataLoader(data, [8, 4][n]), 2, accumulate_grad_batches=n + 1), 2),
]:
    generations(case, script, stop, resubmitted=True)
for level in ("unchanged", "exact"):
    if level == "exact":
        elastic_agent.exact(12)
    generations(f"{level} draw", draw_after_fit, None)
    generations(f"{level} draw after a restart", draw_after_fit, 2)
