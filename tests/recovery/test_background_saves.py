"""Checkpoints that are copied while the next step runs. Whatever the script does meanwhile, none is torn."""

import torch

from elastic_agent.checkpoint import catalog, restore, tree
from tests.rig.scripts import write_script
from tests.rig.story import freeze

# The copy is held back until the script has come to `worst_moment()`, and the script then waits for the copy.
SCRIPT = """
import threading
from elastic_agent.recovery.lent_snapshot import LentSnapshot

take, loans, go = LentSnapshot.take, [], threading.Event()
create = LentSnapshot.__init__
LentSnapshot.__init__ = lambda self, *args: (go.clear(), create(self, *args), loans.append(self._loan))[1]
LentSnapshot.take = lambda *args: (go.wait(), take(*args))[1]

def worst_moment():
    go.set()
    for loan in loans:
        loan.ended.wait()

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200), nn.BatchNorm1d(200), nn.Linear(200, 1))
network.register_buffer("mask", torch.full((3,), -torch.inf))
prepare(network)
weight = model[1].weight
for step in steps(total=6):
    if job.rank == 0:
        torch.save(model.state_dict(), "{folder}/%d.pt" % step.index)
    for x, y in step:
        {inside}
        worst_moment()
        step.backward(loss_of(x, y))
        {undo}
    optimizer.step()
    {after}
    while not job._loop.session.checkpointer.open_order():
        time.sleep(0.01)
save(loans=len(loans))
"""
OPTIONS = {"nodes": "ab", "min_workers": 2, "checkpoint_every": 0.01, "keep": 100}


def run(stage, folder, *cues, inside="pass", undo="pass", after="pass", **options):
    script = write_script(folder, SCRIPT.format(folder=stage.folder, inside=inside, undo=undo, after=after))
    return stage.run(script, *cues, **OPTIONS | options)


def saved_models(stage):
    for checkpoint in catalog.committed(stage.storage):
        if not checkpoint.final:
            yield checkpoint.step, tree.join(*restore.read_state(stage.storage, checkpoint))["model"]


def assert_each_checkpoint_is_its_boundary(stage, steps):
    assert stage.result.state == "succeeded"
    saved = dict(saved_models(stage))
    assert sorted(saved) == steps
    torch.testing.assert_close(saved, {step: torch.load(stage.folder / f"{step}.pt") for step in saved}, rtol=0, atol=0)


def test_a_checkpoint_that_is_copied_in_the_next_step_holds_the_boundarys_buffers(stage, tmp_path):
    run(stage, tmp_path, inside="loss_of(x, y)")
    assert_each_checkpoint_is_its_boundary(stage, [1, 2, 3, 4, 5])
    assert stage.output()["loans"] == 5
    assert "taken again" not in stage.said()


def test_a_weight_that_is_perturbed_and_restored_in_the_inner_loop_is_never_saved_perturbed(stage, tmp_path):
    run(stage, tmp_path, inside="kept = weight.data.clone(); weight.data[-1, 7] += 1", undo="weight.data.copy_(kept)")
    assert_each_checkpoint_is_its_boundary(stage, [2, 3, 4, 5])
    assert stage.output()["loans"] == 1
    assert stage.said().count("taken again, because the script writes to model.1.weight before") == 1


def test_replicas_that_differ_are_repaired_before_a_checkpoint_is_committed(stage, tmp_path):
    run(stage, tmp_path, after="if job.rank == 1 and step.index == 1: weight.data[-1] += 1")
    assert_each_checkpoint_is_its_boundary(stage, [1, 3, 4, 5])
    assert "parameters differed while it was copied" in stage.said()
    assert "were replaced with theirs" in stage.said("warning")


def test_a_state_that_is_not_finite_is_not_committed(stage, tmp_path):
    result = run(stage, tmp_path, after="if step.index: model[2].running_mean[0] = torch.nan")
    assert result.state == "failed"
    assert "model.2.running_mean holds NaN" in result.reason
    assert "taken again, because model.2.running_mean holds NaN" in stage.said()
    assert [step for step, _ in saved_models(stage)] == [1]


def test_a_worker_that_falls_silent_before_it_has_copied_its_share_costs_only_that_checkpoint(stage, tmp_path):
    inside = "from tests.jobs import points; points.where.update(step=step.index); points.point('forward')"
    run(stage, tmp_path, freeze(node="b", step=2), inside=inside, min_workers=1, heartbeat_timeout=1.5)
    assert_each_checkpoint_is_its_boundary(stage, [1, 3, 4, 5])
