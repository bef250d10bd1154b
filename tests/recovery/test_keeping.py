"""Chosen checkpoints stay, and a job goes back to one or begins from another job's."""

import functools
import re

import pytest
import torch

from elastic_agent.checkpoint import catalog, extract, keeping
from elastic_agent.cli.commands.export import export
from elastic_agent.jobstore import deletion, listing
from elastic_agent.jobstore.history import reader
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import Start
from tests.jobs.recipe import Data, Recipe, build, mean_loss, plain_pytorch
from tests.rig.story import JOBS, Cue, arguments, checkpoint, freeze, join, kill, replace_all, wait_for

RECIPE = Recipe()
close = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-9)


def run(stage, *cues, words=(), recipe=RECIPE, **options):
    stage.recipe = recipe
    return stage.run(JOBS / "scored.py", *cues, args=[*arguments(recipe), *words], **options)


def trained_on(steps):
    """Plain PyTorch's weights after these steps. Each is a recipe, which gives the data, and the step's index."""
    torch.manual_seed(0)
    model, optimizer, schedule, tally = build(RECIPE)
    for recipe, index in steps:
        batches = list(torch.utils.data.DataLoader(Data(recipe), recipe.global_batch))
        batch, weight = batches[index % len(batches)], tally.next_weight()
        optimizer.zero_grad()
        for part in zip(*(each.split(recipe.micro_batch) for each in batch), strict=True):
            (weight * mean_loss(model, *part) * len(part[0]) / len(batch[0])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model.state_dict()


def kept(storage):
    return [
        (each.step, *each.kept, *["abandoned"] * each.abandoned) for each in listing.summaries(storage, pytest.fail)
    ]


def weights(storage, step):
    return extract.read(storage, catalog.read_manifest(storage, keeping.choose(storage, "job", step)), ["model"])


def validated(stage, folder):
    return list(map(int, (stage.download(folder) / "validated.txt").read_text().split()))


def losses(storage):
    found = reader.read_metrics(storage, pytest.fail)["loss"]
    return dict(zip(found.steps, found.values, strict=True))


def test_the_best_step_and_each_multiple_are_kept_exactly_through_every_kind_of_fault(stage, tmp_path):
    """Only rank 0 logs the score. It is best at step 9, NaN at 6, equal at 15 and minus infinity at 18."""
    scored = []
    cues = [
        # The upload of step 8 is still running when step 9 turns out to be the best.
        *checkpoint(8, committed=False),
        Cue(lambda stage, visit: wait_for(lambda: scored, "step 9's score"), at="upload 8", rank=1),
        Cue(lambda stage, visit: scored.append(True), at="voting", step=8, rank=1),
        kill(at="upload 9", rank=0),
        join("d", step=9),  # The newcomer's first task is the checkpoint of step 10.
        replace_all("e", "f", step=16),
        freeze(at="upload 20", rank=1),
    ]
    run(stage, *cues, keep=1, keep_every=10, checkpoint_every=0.01, heartbeat_timeout=2)
    stage.assert_matches_plain_pytorch()
    assert kept(stage.storage) == [(9, "best val_loss"), (10, "--keep-every"), (20, "--keep-every"), (27, "newest")]
    for step in (10, 20):
        close(weights(stage.storage, step), plain_pytorch(RECIPE, step)["model"])
    said = export("job", stage.location, file := tmp_path / "best.pt", "best", [], False)
    assert said.startswith("Wrote model at step 9, where val_loss was 0.3,")
    close(torch.load(file), plain_pytorch(RECIPE, 9)["model"])
    best = listing.summaries(stage.storage, pytest.fail)[0]
    assert best.metrics == {"loss": pytest.approx(plain_pytorch(RECIPE)["losses"][8]), "val_loss": 0.3}


def test_a_job_goes_back_skips_data_and_returns_to_the_line_that_it_left(stage, tmp_path):
    run(stage, words=["late best"], nodes="ab", keep_every=10)
    first, first_losses = stage.output(), losses(stage.storage)
    close(weights(stage.storage, "best"), plain_pytorch(RECIPE, 14)["model"])

    stored = stage.storage.keys("")
    with pytest.raises(ElasticError, match=r"no checkpoint at step 11\. Give --step one of: 10, 14, 20, 27"):
        run(stage, go_back_to=11)
    assert stage.storage.keys("") == stored

    # A total loss before the new line has a checkpoint must not bring step 27 back.
    cancel = Cue(lambda stage, visit: (stage.cancel(), "await an order to save")[1], at="after", step=13, rank=0)
    run(stage, replace_all("b", step=11), cancel, nodes="a", go_back_to=10, skip_data=((10, 11), (22, 24)), keep=1)
    assert stage.said("resume").count("Resumed from the checkpoint at step 10.") == 2
    run(stage, nodes="c", keep=1, keep_every=10)
    skipped = (10, 22, 23)
    close(stage.output()["model"], trained_on([(RECIPE, step) for step in range(27) if step not in skipped]))
    assert list(losses(stage.storage)) == [step + 1 for step in range(27) if step not in skipped]
    assert len(validated(stage, tmp_path / "second")) == 9
    held = "run 2 went back to step 10"
    assert kept(stage.storage) == [
        (10, "--keep-every"),
        *[(step, held, "abandoned") for step in (14, 20, 27)],
        (15, "best val_loss"),
        (20, "--keep-every"),
        (27, "newest"),
    ]

    run(stage, nodes="d", go_back_to=14, skip_data=())
    close(stage.output()["model"], first["model"])
    assert losses(stage.storage) == pytest.approx(first_losses)
    assert keeping.choose(stage.storage, "job", "best").step == 14
    assert validated(stage, tmp_path / "third") == list(range(3, 28, 3))


def test_a_new_job_begins_from_another_with_other_data_and_outlives_it(s3_stage, tmp_path):
    stage, other = s3_stage, Recipe(samples=60, global_batch=10, micro_batch=5)
    stage.name = "old"
    run(stage, recipe=Recipe(epochs=2), nodes="a")
    old, stage.name = stage.storage, "job"
    stored = {key: old.get(key) for key in old.keys("checkpoints") + old.keys("runs")}

    with pytest.raises(ElasticError, match="no checkpoint at step 4"):
        run(stage, start_from=Start(job="old", step=4))
    assert not stage.storage.keys("runs")
    best = Start(job="old", step="best")
    reason = run(stage, recipe=Recipe(width=8), nodes="b", start_from=best).reason
    assert re.match("The checkpoint of --from old@9 does not fit this script: .*size mismatch", reason)
    assert {key: old.get(key) for key in stored} == stored

    deletion.delete_job(old, "old")
    cues = replace_all("e", "f", step=10), kill(step=13, rank=0)
    run(stage, *cues, recipe=other, nodes="cd", start_from=best, min_workers=1)
    assert "other data: the dataset's length is 60, not 97" in stage.said("warning")
    close(stage.output()["model"], trained_on([(RECIPE if step < 9 else other, step) for step in range(18)]))
    assert validated(stage, tmp_path / "files") == [3, 6, 9, 12, 15, 18]
    assert list(losses(stage.storage)) == list(range(1, 19))
    assert keeping.choose(stage.storage, "job", "best").step == 15
    with pytest.raises(ElasticError, match="began from old@9, so it cannot begin from old@3"):
        run(stage, start_from=Start(job="old", step=3))


def test_a_resume_may_change_the_micro_batch_and_add_objects_but_drops_one_only_when_told(stage):
    run(stage, recipe=Recipe(epochs=1), words=["typo"], nodes="a")
    assert stage.said("warning").count("no finite value of 'val_los'. It has logged loss, val_loss.") == 1
    with pytest.raises(ElasticError, match="has no best checkpoint"):
        keeping.choose(stage.storage, "job", "best")

    larger = Recipe(epochs=2, micro_batch=4)
    reason = run(stage, recipe=larger, words=["renamed"], nodes="b").reason
    assert re.search("holds model, which the script no longer tracks, and it lacks net.*--drop model", reason)
    run(stage, join("d", step=10), recipe=larger, words=["extra"], nodes="c")
    assert "micro_batch is 4, not 2" in stage.said("warning")
    assert "does not hold extra" in stage.said("warning")
    close(stage.output()["model"], trained_on([(RECIPE if step < 9 else larger, step) for step in range(18)]))

    longer = Recipe(epochs=3, micro_batch=4)
    assert run(stage, recipe=longer, nodes="e", drop=("extra",)).state == "succeeded"
    assert "without the checkpoint's extra" in stage.said("warning")
