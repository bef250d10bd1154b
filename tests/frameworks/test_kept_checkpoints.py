"""--keep-every, --step and --from for the scripts that do not use `job.steps`, and the LoRA example's best adapter."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from elastic_agent.checkpoint import catalog, extract, keeping
from elastic_agent.cli.commands.export import export
from elastic_agent.jobstore import deletion, listing
from elastic_agent.protocol.spec import Start
from tests.frameworks import test_huggingface, test_lightning
from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS, kill

SCRIPTS = JOBS / "frameworks"
KINDS = {
    "lightning": (SCRIPTS / "lightning_fit.py", ("lightning.pytorch", "unchanged"), test_lightning.PRELOAD, 48),
    "trainer": (SCRIPTS / "trainer_job.py", ("unchanged",), test_huggingface.PRELOAD, 48),
    "horovod": (JOBS / "horovod_elastic.py", ("4", "commit"), (), 16),
}


def weights(stage, step):
    chosen = keeping.choose(stage.storage, stage.name, step)
    return extract.read(stage.storage, catalog.read_manifest(stage.storage, chosen), ["model"])


@pytest.mark.parametrize("kind", KINDS)
def test_each_multiple_is_kept_and_a_new_job_trains_on_from_one(stage, kind):
    """Step 16 is the end of an epoch. Horovod loses a worker between its eighth commit and that checkpoint."""
    script, args, stage.preload, total = KINDS[kind]
    stage.name, options = "old", {"args": args, "nodes": "a", "keep": 1, "checkpoint_every": 3600}
    cues, nodes = ([kill(at="committed", step=7, rank=0)], "az") if kind == "horovod" else ([], "a")
    assert stage.run(script, *cues, keep_every=8, **options | {"nodes": nodes}).state == "succeeded"
    assert [each.step for each in listing.summaries(stage.storage, pytest.fail)] == list(range(8, total + 1, 8))
    old, expected = stage.storage, weights(stage, 16)

    stage.name = "new"
    start = Start(job="old", step=8)
    refused = stage.run(script, start_from=start, skip_data=((13, 14),), **options | {"nodes": "b"})
    assert refused.reason.startswith("--skip-data works only with job.steps()")
    deletion.delete_job(old, "old")
    assert stage.run(script, start_from=start, keep_every=8, **options | {"nodes": "c"}).state == "succeeded"
    assert min(row["step"] for row in stage.trace.rows()) == 8
    torch.testing.assert_close(weights(stage, 16), expected, rtol=0, atol=1e-9)


def test_a_script_that_saves_for_itself_is_refused_keep_every(stage):
    reason = stage.run(JOBS / "horovod_plain.py", nodes="a", keep_every=2).reason
    assert reason.startswith("--keep-every is for the checkpoints that the job saves, and this script saves for itself")


def test_a_script_that_cannot_load_the_checkpoint_of_from_does_not_train_from_random_weights(stage):
    fixtures, start = JOBS.parent / "fixtures", Start(job="old")
    shutil.copytree(fixtures / "format3/elastic", Path(stage.location, "old"))
    reason = stage.run(fixtures / "lightning_regression.py", nodes="a", start_from=start).reason
    assert "--from old@5 does not fit this script: it was saved by another kind of training loop" in reason
    assert not stage.trace.rows()
    reason = stage.run(JOBS / "torchrun.py", nodes="b", start_from=start).reason
    assert reason.startswith("--from is for the checkpoints that the job saves, and this script saves for itself")


def test_the_lora_examples_best_adapter_loads_in_peft_and_has_the_best_loss(stage, tmp_path):
    example, stage.preload = Path(__file__).parents[2] / "examples/lora.py", (*test_huggingface.PRELOAD[:2], "peft")
    result = stage.run(example, nodes="ab", args=("--steps=8", "--validate-every=2", "--lr=0.1"))
    assert (result.state, stage.said("warning")) == ("succeeded", "")
    best = min(row["val_loss"] for row in stage.rows() if "val_loss" in row)
    shared = [key for key in stage.storage.keys("checkpoints") if catalog.is_shared(key)]
    assert 700_000 < sum(len(stage.storage.get(key)) for key in shared) < 900_000  # The base has 730 kB.

    export("job", stage.location, folder := tmp_path / "adapter", "best", [], False, adapter=True)
    (script := tmp_path / "score.py").write_text(
        f"{example.read_text().partition('lora = ')[0]}\nimport peft\n"
        f"model = peft.PeftModel.from_pretrained(base, {str(folder)!r}).eval()\n"
        "print('loss', model(held_out, labels=held_out).loss.item())"
    )
    code, output = ForkedScript([str(script)], {}, tmp_path, stage.preload).wait()
    assert code == 0, output
    assert float(re.search(r"^loss (.*)", output, re.MULTILINE)[1]) == pytest.approx(best, rel=1e-5)
