"""`verify` with the real Lightning, Trainer and Accelerate."""

import functools
import json

import pytest

from elastic_agent.verify import files
from elastic_agent.verify.trial import TrialScript
from elastic_agent.verify.verification import Request, compare_runs
from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS

# As in the frameworks' own tests, whose fork servers are then used again.
LIGHTNING = ("lightning", "pytorch_lightning", "tensorboardX")
HUGGING_FACE = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")


def verify(folder, framework, *args):
    launch = functools.partial(ForkedScript, preload=LIGHTNING if framework == "lightning" else HUGGING_FACE)
    script = TrialScript("verified.py", JOBS, [JOBS / "verified.py"], args=(framework, *args))
    report = compare_runs(Request(script, 8, 200), folder, launch, launch, None, print)
    print(report.text())
    return report


@pytest.mark.parametrize(
    ("framework", "resumed_at", "file"),
    [("lightning", 4, "final.ckpt"), ("trainer", 4, "out/checkpoint-6/optimizer.pt"), ("accelerate", 0, "epoch-1.pt")],
)
def test_a_right_script_matches_with_its_files(tmp_path, framework, resumed_at, file):
    report = verify(tmp_path, framework)
    assert report.text().startswith("Match: 8 steps are the same through a total loss and a resize.")
    assert (report.files, report.resumed_at) == ([], resumed_at)
    assert (tmp_path / "disturbed/files" / file).exists()


@pytest.mark.parametrize(("framework", "name"), [("lightning", "  scale ("), ("trainer", "  best (")])
def test_state_that_the_framework_does_not_save_is_named(tmp_path, framework, name):
    report = verify(tmp_path, framework, "forgetful")
    assert not report.matches
    assert name in report.text()


@pytest.mark.parametrize(
    ("file", "modules", "differs"),
    [("adapter_config.json", "vq", False), ("adapter_config.json", "vk", True), ("labels.json", "vq", True)],
)
def test_only_the_order_of_pefts_sets_of_modules_is_ignored(tmp_path, file, modules, differs):
    for run, names in (("calm", "qv"), ("disturbed", modules)):
        (tmp_path / run).mkdir()
        (tmp_path / run / file).write_text(json.dumps({"target_modules": list(names)}))
    assert bool(files.differences(tmp_path / "calm", tmp_path / "disturbed", lambda name: False)) == differs
