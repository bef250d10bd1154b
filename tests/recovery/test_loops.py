"""Loaders, samplers, evaluations and several loops end as under plain python, through every kind of fault."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from elastic_agent.checkpoint import keeping
from elastic_agent.protocol.spec import Start
from tests.rig.scripts import run_alone, write_script
from tests.rig.story import JOBS, Cue, answer, checkpoint, freeze, join, kill, replace_all

SCRIPT = JOBS / "loops.py"


def assert_ends_as_alone(stage, tmp_path, *args, script=SCRIPT):
    assert (stage.result.state, stage.result.failures) == ("succeeded", 0)
    code, output = run_alone(tmp_path, script, *args)
    assert code == 0, output
    torch.testing.assert_close(stage.output(), torch.load(tmp_path / "alone/outputs/result.pt"), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", ["loader", "sampler"])
def test_through_losses_in_evaluations_a_join_and_a_total_loss(stage, tmp_path, kind):
    """An evaluation in step 0 comes from the loop's body, and one after step 3 or 7 from an `every_epoch` function."""
    cues = [
        kill(at="evaluating", step=0, node="c"),
        join("d", step=1),
        answer("miss", at="closing", step=4, node="b"),
        Cue(lambda stage, visit: stage.kill("d"), at="missed"),
        (freeze if kind == "loader" else kill)(at="evaluating", step=7 if kind == "loader" else 6, node="b"),
        *checkpoint(9),
        replace_all("e", "f", step=9),
    ]
    stage.run(SCRIPT, *cues, args=[kind], checkpoint_every=0.01, heartbeat_timeout=1.5)
    assert_ends_as_alone(stage, tmp_path, kind)
    stage.trace.assert_undisturbed("a", 9)
    assert stage.trace.world_sizes() == [2, 3, 2, 1, 2]
    assert stage.said("resume") == "Resumed from the checkpoint at step 9."

    result, epochs = stage.output(), [row for row in stage.rows() if "val_loss" in row]
    assert [row["step"] for row in epochs] == ([4, 8, 12] if kind == "loader" else [4, 7, 10])
    assert result["state"]["lowest"] == min(row["val_loss"] for row in epochs)
    if kind == "loader":
        assert keeping.choose(stage.storage, "job", "best").step == min(epochs, key=lambda row: row["val_loss"])["step"]
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2)).double().eval()
        model.load_state_dict(result["model"])
        x, y = result["held_out"]
        assert epochs[-1]["val_loss"] == pytest.approx(cross_entropy(model(x), y).item(), abs=1e-12)
        assert epochs[-1]["accuracy"] == (model(x).argmax(1) == y).sum().item() / 23


def test_a_sharded_model_with_a_sampler_and_evaluations(stage, tmp_path):
    cues = [*checkpoint(5), kill(at="evaluating", step=6, node="c")]
    stage.run(SCRIPT, *cues, args=["sampler", "shard"], checkpoint_every=0.01)
    assert_ends_as_alone(stage, tmp_path, "sampler")


def test_two_loops_through_a_loss_between_them_joins_and_total_losses(stage, tmp_path):
    """The first total loss comes before the second loop has a checkpoint, so the job goes back to the first's end."""
    cues = [
        kill(step=1, node="c"),
        kill(at="between", node="b"),
        join("d", step=6),
        replace_all("e", step=8),
        join("f", step=9),
        kill(step=12, node="e"),
    ]
    stage.run(SCRIPT, *cues, args=["stages"])
    assert_ends_as_alone(stage, tmp_path, "stages")
    assert (stage.result.step, stage.result.total_steps) == (15, 15)
    assert [row["step"] for row in stage.trace.of("a")] == list(range(8))
    assert [(row["step"], row["epoch"]) for row in stage.trace.of("e")] == [(6 + n, n // 3) for n in range(6)]
    assert stage.trace.of("d") and stage.trace.of("f")[-1]["step"] == 14
    assert (stage.download(tmp_path / "files") / "stages.txt").read_text() == "pretrained\n"
    torch.testing.assert_close(stage.output("pretrained.pt"), torch.load(tmp_path / "alone/outputs/pretrained.pt"))


def test_a_new_run_goes_on_in_the_second_loop_although_only_one_checkpoint_is_kept(stage, tmp_path):
    cancel = Cue(lambda stage, visit: stage.cancel(), at="before", step=11, rank=0)
    saving = answer("await an order to save", at="after", step=11, times=9)
    options = {"args": ["stages"], "keep": 1, "checkpoint_every": 0.01}
    assert stage.run(SCRIPT, *checkpoint(8), *checkpoint(10), cancel, saving, nodes="a", **options).state == "cancelled"
    assert ["a later loop begins here"] in keeping.reasons(stage.storage, 1).values()
    stage.run(SCRIPT, nodes="bc", **options)
    assert_ends_as_alone(stage, tmp_path, "stages")
    assert min(row["step"] for row in stage.trace.rows()) > 10


def test_loops_that_end_early_and_a_script_that_loses_its_last_loop(stage, tmp_path):
    body = """
        from tests.jobs.points import point, where

        prepare()
        ends = job.state(steps=[])
        for ending in ("stop", "break", None)[: int(sys.argv[1])]:
            job.every(2, lambda: ends.steps.append(0))
            for step in steps(total=4):
                where.update(step=step.index, rank=job.rank, world_size=job.world_size)
                point("forward")
                train(step)
                point("after")
                if step.index % 2 and ending == "stop":
                    job.stop()
                elif step.index % 2 and ending == "break":
                    break
            nn.init.normal_(model.bias)
        save(calls=len(ends.steps))
    """
    script = write_script(tmp_path, body)
    stage.run(script, join("c", step=4), kill(step=7, node="a"), nodes="ab", args=["3"])
    assert_ends_as_alone(stage, tmp_path, "3", script=script)
    assert (stage.result.step, stage.output()["calls"]) == (8, 3)
    result = stage.run(script, nodes="d", args=["2"])
    assert result.state == "failed" and "this script has no later job.steps() loop" in result.reason


TWO_LOOPS = """
    from tests.jobs.points import point, where

    prepare()
    rate, last, shifts = float(sys.argv[1]), 1.0, ()
    optimizer.param_groups[0]["lr"] = rate
    for step in steps(total=2):
        train(step)
        last = step.loss
        if "leftover" in sys.argv:
            shifts = (last,)
    scale = 1 / last if "number" in sys.argv else 1.0
    weights = torch.tensor([1.0, 2.0]).roll(int("tensor" in sys.argv and last != 1))
    teacher = nn.Linear(4, 1).double().requires_grad_(False)
    teacher.bias += last * ("model" in sys.argv)
    if "dataset" in sys.argv:
        data = torch.utils.data.Subset(list(data), [0, *([1, 2] if last == 1 else [2, 1]), *range(3, 12)])
    for step in steps(total=4):
        where.update(step=step.index, rank=job.rank, world_size=job.world_size)
        point("before")
        for x, y in step:
            step.backward(scale * weights[0] * loss_of(x, y + teacher(x) + sum(shifts)))
        optimizer.step()
        point("after")
    save(rate=optimizer.param_groups[0]["lr"])
"""


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("number", "scale"),
        ("tensor", "weights"),
        ("model", "teacher.bias"),
        ("leftover", "shifts"),
    ],
)
def test_a_value_that_a_newcomer_cannot_have_from_the_first_loop_is_named(stage, tmp_path, kind, name):
    result = stage.run(write_script(tmp_path, TWO_LOOPS), join("b", step=2), nodes="a", args=["0.1", kind])
    assert result.state == "failed" and f"`{name}` has another value as this loop begins" in result.reason


def test_data_that_no_newcomer_can_have_from_the_first_loop_ends_the_job(stage, tmp_path):
    loss = replace_all("b", at="before", step=3)
    result = stage.run(write_script(tmp_path, TWO_LOOPS), loss, nodes="a", args=["0.1", "dataset"])
    assert result.state == "failed" and "A new worker never ran the earlier loops" in result.reason


def test_a_second_loop_takes_new_settings_with_or_without_a_checkpoint_and_in_a_new_job(stage, tmp_path):
    script, options = write_script(tmp_path, TWO_LOOPS), {"nodes": "a", "max_failures": 0, "keep_every": 4}
    assert stage.run(script, answer("raise", at="before", step=3), args=["0.1"], **options).state == "failed"
    assert stage.run(script, answer("raise", at="before", step=5), args=["0.2"], **options).state == "failed"
    assert stage.run(script, args=["0.3"], **options).state == "succeeded"
    expected = stage.output()
    assert expected["rate"] == pytest.approx(0.3)

    (folder := tmp_path / "storage").joinpath("job").rename(folder / "old")
    stage.run(script, args=["0.3"], start_from=Start(job="old", step=4), **options)
    assert stage.said("resume").endswith("Resumed from the checkpoint at step 4.")
    torch.testing.assert_close(stage.output(), expected, rtol=0, atol=1e-12)


def test_a_stream_and_then_another_model_are_equal_to_the_bit(stage, tmp_path):
    body = """
        import json
        from tests.jobs.points import point, trace, where

        def fit(source, **options):
            optimizer = torch.optim.AdamW(model.parameters(), 0.05)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
            job.track(model=job.replicate(model))
            for step in job.steps(source, **options):
                where.update(step=step.index, rank=job.rank, world_size=job.world_size)
                point("before")
                for x in step:
                    step.backward((model(x) - (teacher(x).detach() if teacher else 1)).square().mean())
                optimizer.step()
                schedule.step()
                trace(step=step.index, world_size=job.world_size)
                point("after")

        open("rows.jsonl", "w").write("".join(json.dumps(row) + "\\n" for row in torch.randn(26, 4).tolist()))
        model, teacher, state = nn.Linear(4, 1), None, job.state(epochs=0)
        job.every_epoch(lambda: setattr(state, "epochs", state.epochs + 1))
        fit(elastic_agent.stream("rows.jsonl", torch.tensor), global_batch=12, micro_batch=4, epochs=2, drop_last=True)
        where.update(step=None)
        point("between")
        teacher, model = model, nn.Sequential(nn.Linear(4, 3), nn.Dropout(), nn.Linear(3, 1))
        fit(rows := torch.randn(16, 4), global_batch=8, micro_batch=4, total=8)
        scores = job.evaluate(rows, lambda x: {"mean": model(x)}, micro_batch=3, num_workers=1)
        save(epochs=state.epochs, **scores)
    """
    script = write_script(tmp_path, body)
    script.write_text(script.read_text().replace("init()", "init(bitwise=True)"))
    cues = [freeze(at="between", node="d"), *checkpoint(9), replace_all("e", at="after", step=9)]
    stage.run(script, *cues, nodes="abd", checkpoint_every=0.01, heartbeat_timeout=1.5)
    assert (stage.result.state, stage.result.failures, stage.output()["epochs"]) == ("succeeded", 0, 6)
    assert run_alone(tmp_path, script)[0] == 0
    torch.testing.assert_close(stage.output(), torch.load(tmp_path / "alone/outputs/result.pt"), rtol=0, atol=0)


def test_a_notice_a_cancel_and_a_new_driver_between_loops_and_a_newcomer_two_loops_behind(stage, tmp_path):
    body = """
        from tests.jobs.points import point, where

        prepare()
        for _ in range(3):
            for step in steps(total=3):
                where.update(step=step.index, rank=job.rank, world_size=job.world_size)
                train(step)
                point("after")
            point("between")
            nn.init.normal_(model.bias)
            where.update(step=None)
        save()
    """
    script = write_script(tmp_path, body)
    warn = Cue(lambda stage, visit: (stage.add("c"), stage.warn("b", seconds=60)), at="between", step=2, node="b")
    cancel = Cue(lambda stage, visit: stage.cancel(), at="between", step=5, rank=0)
    assert stage.run(script, warn, cancel, nodes="ab").state == "cancelled"
    stage.run(script, join("e", step=6), nodes="d")
    assert_ends_as_alone(stage, tmp_path, script=script)


def test_a_loop_for_each_epoch_goes_on_with_the_samplers_next_epoch(stage, tmp_path):
    body = """
        from tests.jobs.points import point, where

        prepare()
        sampler, seen = torch.utils.data.DistributedSampler(data, 1, 0), job.state(first=[], wanted=[])
        for epoch in range(3):
            sampler.set_epoch(epoch)
            seen.wanted.append(data[next(iter(sampler))][1].item())
            for step in steps(sampler=sampler, total=None, epochs=1):
                where.update(step=step.index, rank=job.rank, world_size=job.world_size)
                point("forward")
                with torch.no_grad():
                    seen.first.append(step.gather(lambda batch: batch[1])[0].item())
                train(step)
                point("after")
        save(first=seen.first[::3], wanted=seen.wanted)
    """
    script = write_script(tmp_path, body)
    stage.run(script, join("b", step=6), kill(step=8, node="a"), nodes="a")
    assert_ends_as_alone(stage, tmp_path, script=script)
    assert stage.output()["first"] == stage.output()["wanted"]


def test_more_steps_for_a_job_that_stopped_early_are_refused_with_that_cause(stage, tmp_path):
    body = """
        prepare()
        for step in steps(total=int(sys.argv[1])):
            train(step)
            job.stop()
    """
    script = write_script(tmp_path, body)
    assert stage.run(script, nodes="a", args=["4"]).step == 1
    reason = stage.run(script, nodes="a", args=["8"]).reason
    assert "was ended by job.stop() or break at step 1" in reason and "give the job more steps" not in reason
