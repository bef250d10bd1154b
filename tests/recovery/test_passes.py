"""Several passes over a step, and losses over its whole batch, end with plain PyTorch's model through every fault."""

import threading
import time

import pytest
import torch

from tests.jobs.passes_recipe import STEPS, plain_pytorch
from tests.rig.scripts import run_alone, write_script
from tests.rig.story import JOBS, Cue, answer, checkpoint, freeze, join, kill, replace_all, wait_for


def train(stage, kind, *cues, steps=STEPS, more=(), **options):
    result = stage.run(JOBS / "passes.py", *cues, args=[kind, str(steps), *more], **options)
    assert (result.state, result.failures) == ("succeeded", 0)
    weights, losses = plain_pytorch(kind, result.step)
    torch.testing.assert_close(stage.output(), weights, rtol=0, atol=1e-9)
    assert {row["step"] for row in stage.trace.rows()} == set(range(result.step))
    for row in stage.trace.rows():
        assert row["losses"] == pytest.approx(losses[row["step"]], abs=1e-9)


@pytest.mark.parametrize("kind", ["gan", "sam", "ppo", "contrastive"])
def test_through_kills_a_join_and_a_total_loss(stage, kind):
    """In step 5, one survivor gets past the first pass's commit point and another does not."""
    lose_d = Cue(lambda stage, visit: (time.sleep(0.2), stage.kill("d")), at="missed")
    cues = [
        kill(at="gathering" if kind == "ppo" else "between", step=1, node="c"),
        join("d", step=2),
        answer("miss", at="closing", step=5, node="b"),
        lose_d,
        (freeze if kind == "contrastive" else kill)(at="later", step=6, node="b"),
        *checkpoint(8),
        replace_all("e", "f", at="later", step=8),
    ]
    train(stage, kind, *cues, checkpoint_every=0.01, heartbeat_timeout=1.5)
    stage.trace.assert_undisturbed("a", 8)
    assert stage.trace.world_sizes() == [3, 2, 3, 2, 1, 2]
    assert stage.said("resume") == "Resumed from the checkpoint at step 8."


def test_the_number_of_passes_varies():
    assert {len(losses) for losses in plain_pytorch("ppo")[1]} == {2, 3, 4}


def test_a_newcomer_is_needed_between_passes_and_then_all_are_warned_there(stage):
    def replace(stage, visit):
        stage.kill("b")
        stage.add("c")

    def come_back():
        wait_for(lambda: stage.status().state == "waiting", "the job to wait")
        stage.add("d", "e")

    def warn(stage, visit):
        stage.warn("a", "c", seconds=20)
        threading.Thread(target=come_back, daemon=True).start()
        return "await an order to save"

    def pace(stage, visit):
        time.sleep(0.1)
        return "stop" if stage.trace.of("d") else None

    cues = Cue(replace, at="between", step=1, node="b"), Cue(warn, at="between", step=3, node="a")
    pacing = Cue(pace, at="after", rank=0, times=float("inf"))
    train(stage, "sam", *cues, pacing, steps=1000, nodes="ab", min_workers=2)
    rows = stage.trace.rows()
    assert stage.trace.of("c")[0]["step"] == 2
    assert len({(row["step"], row["rank"]) for row in rows}) == len(rows)
    assert stage.said("resume") == f"Resumed from the checkpoint at step {stage.trace.of('d')[0]['step']}."


def test_a_sharded_gan(stage):
    cues = *checkpoint(2), kill(at="between", step=2, node="c")
    train(stage, "gan", *cues, steps=4, more=["shard"], checkpoint_every=0.01)
    assert stage.said("resume") == "Resumed from the checkpoint at step 2."


def test_a_whole_batch_under_autocast_and_a_scaler(tmp_path):
    body = """
        import copy
        model = job.replicate(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3)))
        optimizer, plain = torch.optim.SGD(model.parameters()), copy.deepcopy(model)
        scaler = torch.amp.GradScaler("cpu")
        job.track(model=model, optimizer=optimizer, scaler=scaler)
        x, y = data[:12]
        loss_of = lambda z: (z.float() @ z.float().T).logsumexp(1).mean()
        with torch.autocast("cpu", torch.bfloat16):
            expected = loss_of(plain(x.float()))
        expected.backward()
        for step in steps(total=1, shuffle=False):
            with torch.autocast("cpu", torch.bfloat16):
                whole = step.gather(lambda batch: {"odd": batch[1][:, 0] > 0, "z": model(batch[0].float())})
                loss = loss_of(whole["z"].mul_(1))
            step.backward(loss, scaler=scaler)
            scaler.unscale_(optimizer)
        assert whole["z"].dtype == torch.bfloat16 and whole["odd"].equal(y[:, 0] > 0)
        assert abs(step.loss - expected.item()) < 1e-6
        for own, other in zip(model.parameters(), plain.parameters()):
            torch.testing.assert_close(own.grad, other.grad, rtol=0.02, atol=0.01)
    """
    code, output = run_alone(tmp_path, write_script(tmp_path, body))
    assert code == 0, output


# Under plain python a job may follow another, so one process tries every case.
REFUSALS = """
import itertools
import torch.distributed.nn
from torch.distributed import _functional_collectives as functional
from torch.utils.data import DataLoader

def forever(loader):
    while True:
        yield from loader

def refused(message, code):
    global job, batches, cycle, generated, own
    prepare()
    batches, cycle, generated = iter(DataLoader(data)), itertools.cycle(DataLoader(data)), forever(DataLoader(data))
    own, loop = torch.Generator(), steps()
    try:
        for step in loop:
            exec(code, globals() | {"step": step, "embed": lambda batch: model(batch[0])})
    except elastic_agent.ElasticError as error:
        assert message in str(error), (code, error)
    else:
        assert not message, code
    loop.close()
    job = elastic_agent.init()

for name, call in {
    "all_gather": "dist.all_gather([x.clone()], x)",
    "all_gather_object": "dist.all_gather_object([None], 1)",
    "all_gather_into_tensor": "dist.all_gather_into_tensor(x.clone(), x)",
    "all_reduce": "dist.nn.all_reduce(x)",
    "all_gather_tensor": "functional.all_gather_tensor(x, 0, dist.group.WORLD)",
    "broadcast": "dist.broadcast(x, 0)",
    "barrier": "dist.barrier()",
    "allreduce": "dist.group.WORLD.allreduce([x])",
}.items():
    refused(f"the collective {name}(). Workers", f"for x, y in step: {call}")
refused("the collective all_reduce()", "model.bias.register_hook(dist.all_reduce); train(step)")
refused("the collective barrier()", "step.gather(lambda batch: dist.barrier())")
for source in ("batches", "cycle", "generated"):
    refused("job.steps(loader)", f"for _ in step: next({source})")
refused("job.steps(loader)", "for _ in zip(step, DataLoader(data)): pass")
refused("", "train(step); list(DataLoader(data)); dist.barrier(); train(step); next(cycle)")

refused("must run to its end", "for _ in step: train(step)")
refused("must run to its end", "train(step)\\nfor _ in step: break")
refused("must run to its end", "step.gather(embed); optimizer.step()")
refused("clears those of the pass before", "for b in step: step.backward(loss_of(*b))\\nlist(step); optimizer.step()")
PASS = "for b in step: step.backward(loss_of(*b))\\n"
refused("passes do not add up", PASS + "train(step)")
refused("passes do not add up", "train(step)\\n" + PASS + "step.backward(step.gather(embed).sum()); optimizer.step()")
for between in ("optimizer.zero_grad()", "model.zero_grad(set_to_none=False)", "model.bias.detach().add_(1)"):
    refused("", f"{PASS}{between}; train(step)")
SCALED = "s = torch.amp.GradScaler('cpu', 3e38)\\nfor b in step: step.backward(1e300 * loss_of(*b), scaler=s)\\n"
refused("", SCALED + "s.step(optimizer); train(step)")
refused("only inside the inner loop", "step.rows")
refused("takes the place of the inner loop", "for x, y in step: step.gather(model(x))")
refused("returned a scalar", "step.gather(lambda batch: embed(batch).sum())")
refused("returned a str", "step.gather(lambda batch: (embed(batch), 'text'))")
refused("cannot join", "sizes = itertools.count(1); step.gather(lambda batch: torch.ones(4, next(sizes)))")
refused("takes no weight=", "step.backward(step.gather(embed).sum(), weight=2)")
refused("once after a step.gather()", "z = step.gather(embed); step.backward(z.sum()); step.backward(z.sum())")
refused("would not reach the model", "step.gather(embed).sum().backward()")
refused("would not reach the model", "z = step.gather(embed)\\nfor _ in step: step.backward(z[step.rows].sum())")
refused("would not reach the model", "z = step.gather(embed); train(step); step.backward(z.T @ step.gather(embed))")
refused("other values", "step.backward(step.gather(lambda b: embed(b) + torch.rand(1, generator=own)).sum())")
"""


def test_what_would_depend_on_the_world_size_is_refused_by_name(tmp_path):
    code, output = run_alone(tmp_path, write_script(tmp_path, REFUSALS))
    assert code == 0, output


def test_a_collective_is_refused_while_other_ranks_have_no_micro_batch(stage, tmp_path):
    body = """
        prepare()
        for step in steps(global_batch=28):
            for x, y in step:
                if step.index:
                    dist.all_gather([x.clone() for _ in range(job.world_size)], x)
                step.backward(loss_of(x, y))
    """
    result = stage.run(write_script(tmp_path, body))
    assert (result.state, result.failures) == ("failed", 0)
    assert "all_gather()" in result.reason
    assert "step.gather(fn)" in result.reason


def test_workers_that_make_different_numbers_of_passes_are_stopped(stage, tmp_path):
    body = "prepare()\nfor step in steps():\n    for _ in range(1 + job.rank): train(step)"
    result = stage.run(write_script(tmp_path, body), nodes="ab")
    assert (result.state, result.failures) == ("failed", 0)
    assert "the same number of passes" in result.reason


def test_values_that_one_pass_collects_for_the_next_are_refused(stage, tmp_path):
    body = """
        prepare()
        for step in steps():
            logged, old = [], []
            for x, y in step:
                logged.append(loss := loss_of(x, y))
                step.backward(loss)
            for x, y in step:
                old.append(model(x).detach())
            for (x, y), before in zip(step, old):
                step.backward(loss_of(x, before))
    """
    result = stage.run(write_script(tmp_path, body), nodes="a")
    assert result.state == "failed"
    assert "`old` collects values in one pass" in result.reason


def test_a_later_pass_is_compared_with_its_record_after_a_resume(stage, tmp_path):
    body = f"""
        sys.path.insert(0, {str(JOBS)!r})
        from points import point, where
        prepare()
        for step in steps():
            where.update(step=step.index, rank=0)
            point("before")
            train(step)
            for x, y in step:
                step.backward(loss_of(x, y) * (1 + (os.environ["STORY_NODE"] == "b")))
            point("after")
    """

    def recorded(stage, visit):
        wait_for(lambda: any("02" in key and "next-step" in key for key in stage.storage.keys("checkpoints")), "it")

    cues = *checkpoint(2), Cue(recorded, at="before", step=3), replace_all("b", at="before", step=3)
    result = stage.run(write_script(tmp_path, body), *cues, nodes="a", checkpoint_every=0.01)
    assert result.state == "failed"
    assert "ran again after a resume, and its loss is" in result.reason
