"""After a resume, the rates are those that plain PyTorch gives with the new settings."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as lrs

from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.training.settings import TrainingSettings

SCHEDULES = {
    "none": lambda o, lr, n: None,
    "cosine": lambda o, lr, n: lrs.CosineAnnealingLR(o, n, eta_min=1e-6),
    "lambda": lambda o, lr, n: lrs.LambdaLR(o, lambda step: min(step / 4, 1 - step / n)),
    "step": lambda o, lr, n: lrs.StepLR(o, n // 5, 0.5),
    "milestones": lambda o, lr, n: lrs.MultiStepLR(o, [n // 4, n // 2]),
    "linear": lambda o, lr, n: lrs.LinearLR(o, 0.1, total_iters=n),
    "polynomial": lambda o, lr, n: lrs.PolynomialLR(o, n, 2),
    "restarts": lambda o, lr, n: lrs.CosineAnnealingWarmRestarts(o, n // 5, 2),
    "one cycle": lambda o, lr, n: lrs.OneCycleLR(o, lr, n),
    "cyclic": lambda o, lr, n: lrs.CyclicLR(o, lr / 10, lr, n // 4),
    "sequential": lambda o, lr, n: lrs.SequentialLR(
        o, [lrs.LambdaLR(o, lambda step: step / (n // 5)), lrs.CosineAnnealingLR(o, n - n // 5)], [n // 5]
    ),
    "chained": lambda o, lr, n: lrs.ChainedScheduler([lrs.ConstantLR(o, 0.5, n // 2), lrs.ExponentialLR(o, 1 - 1 / n)]),
}


class Script:
    def __init__(self, kind, lr=0.1, n=20, decay=0.01, workers=1, args=(), revision=None):
        self.optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))], lr, weight_decay=decay)
        self.schedule = SCHEDULES.get(kind, kind)(self.optimizer, lr, n)
        self.objects = {"optimizer": self.optimizer} | ({"schedule": self.schedule} if self.schedule else {})
        spec = JobSpec(name="job", script="job.py", args=args, revision=revision or repr((lr, n, decay)))
        self.settings = TrainingSettings(self.objects, spec, workers)
        self.group = lambda: self.optimizer.param_groups[0]

    def train(self, steps):
        used = []
        for _ in range(steps):
            used += [float(self.group()["lr"]), self.group()["weight_decay"], *self.group()["betas"]]
            self.optimizer.step()
            if self.schedule:
                self.schedule.step()
        return used

    def resume(self, old, finished=False, recorded=True, **more):
        for name, value in self.objects.items():
            value.load_state_dict(copy.deepcopy(old.objects[name].state_dict()))
        self.settings.resume(old.settings.record(finished) if recorded else None, **more)
        return self


def after(steps, *args, **options):
    (script := Script(*args, **options)).train(steps)
    return script


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("change", [{"lr": 0.003}, {"n": 40}, {"decay": 0.2}, {"lr": 0.5, "n": 30, "decay": 0}])
@pytest.mark.parametrize("recorded", [True, False])
def test_new_settings_take_effect(kind, change, recorded):
    new = Script(kind, args=("--lr", str(change.get("lr", 0.1))), **change)
    new.resume(after(12, kind), recorded=recorded, earlier=JobSpec(name="job", script="job.py", args=("--lr=0.1",)))
    assert new.train(8) == pytest.approx(after(12, kind, **change).train(8), rel=1e-9)
    assert bool(new.settings.changes) == ((kind, change) != ("none", {"n": 40}))


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("recorded", [True, False])
def test_other_code_with_the_same_settings_changes_nothing(kind, recorded):
    old = after(12, kind)
    old.group()["lr"] *= 0.3
    new = Script(kind, revision="edited").resume(old, finished=True, recorded=recorded)
    assert new.settings.report() is None
    assert new.train(8) == old.train(8)


@pytest.mark.parametrize("kind", ["cosine", "lambda", "polynomial", "one cycle", "sequential"])
def test_a_finished_schedule_is_extended(kind):
    new = Script(kind, n=40).resume(after(20, kind), finished=True)
    assert new.train(20) == pytest.approx(after(20, kind, n=40).train(20), rel=1e-9)


def test_what_a_plateau_did_is_kept():
    def plateau(optimizer, lr, n):
        return lrs.ReduceLROnPlateau(optimizer, factor=0.5, patience=n)

    old = Script(plateau, n=0)
    for loss in (1, 2, 3):
        old.schedule.step(loss)
    new = Script(plateau, lr=0.4, n=5).resume(old)
    assert (new.group()["lr"], new.schedule.patience, new.schedule.best) == (pytest.approx(0.1), 5, 1)
    assert "schedule.patience is 5, not 0; optimizer.lr is 0.4, not 0.1" in new.settings.report()


def test_a_change_is_applied_once():
    second = Script("cosine", lr=0.01).resume(after(5, "cosine"))
    third = Script("cosine", lr=0.01).resume(second)
    assert third.settings.report() is None and third.train(5) == second.train(5)


@pytest.mark.parametrize("revision", ["same", "edited"])
def test_what_follows_the_world_size_is_no_new_setting(revision):
    old = after(7, "cosine", lr=0.4, n=25, workers=4, revision="same")
    new = Script("cosine", lr=0.3, n=34, workers=3, revision=revision).resume(old)
    assert not new.settings.changes and new.train(5) == old.train(5)


def test_a_typed_rate_counts_although_it_follows_the_world_size():
    old = after(7, "cosine", lr=0.4, workers=4, args=("--lr", "0.4"))
    new = Script("cosine", lr=0.2, workers=2, args=("--lr", "2e-1")).resume(old)
    assert new.train(5) == pytest.approx(after(7, "cosine", lr=0.2).train(5))


def test_refusals():
    with pytest.raises(ElasticError, match=r"total_steps is 10, not 20.*cannot reach its step 15"):
        Script("one cycle", n=10).resume(after(15, "one cycle"))
    with pytest.raises(ElasticError, match=r"optimizer.lr is 0.5, not 0.1.*new --name"):
        Script("cosine", lr=0.5).resume(after(20, "cosine"), finished=True).settings.refuse_if_changed(20)

    def warm_up(optimizer, lr, n):
        return lrs.LambdaLR(optimizer, lambda step: min(1, step / n))

    with pytest.raises(ElasticError, match="schedule follows another curve"):
        Script(warm_up, n=5).resume(after(20, warm_up, n=10), finished=True).settings.refuse_if_changed(20)
