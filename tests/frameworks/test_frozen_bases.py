"""Under the frameworks too, a frozen base is stored once, and fetched only by a worker that has built another."""

import json

import pytest
import torch
from safetensors.torch import load_file

from elastic_agent.checkpoint import catalog, extract
from elastic_agent.cli.commands.export import export
from tests.frameworks import test_huggingface, test_lightning
from tests.jobs import frozen_base
from tests.rig.frozen import SCRIPT, bases, final_model, saved, stored_bases
from tests.rig.story import Cue, join, replace_all

PRELOAD = {"lightning": test_lightning.PRELOAD, "trainer": (*test_huggingface.PRELOAD[:2], "peft"), "horovod": ()}


@pytest.mark.parametrize("kind", PRELOAD)
def test_a_base_is_stored_once_and_replaces_another(stage, tmp_path, kind):
    stage.preload, cues = PRELOAD[kind], (saved(2), replace_all("b", step=2), saved(4), replace_all("x", step=4))
    stage.run(SCRIPT, *cues, nodes="a", args=(kind, "6"), keep_every=2)
    [base] = [each for name, each in final_model(stage).items() if name.split(".")[-1] == "base"]
    assert torch.equal(base, frozen_base.base())
    assert (bases(stage, "written"), stored_bases(stage)) == (1, 1)
    assert (bases(stage, "fetched", "b"), bases(stage, "fetched", "x")) == (0, 1)
    if kind == "trainer":
        export("job", stage.location, tmp_path / "adapter", None, [], False, adapter=True)
        folders = tmp_path / "adapter", stage.download(tmp_path / "download") / "out"
        torch.testing.assert_close(*(load_file(each / "adapter_model.safetensors") for each in folders), rtol=0, atol=0)
        ours, pefts = (json.loads((each / "adapter_config.json").read_text()) for each in folders)
        assert ours | {"auto_mapping": None} == pefts | {"auto_mapping": None}


def test_an_average_that_memory_has_no_room_for_fails_no_worker(stage):
    stage.preload = ("accelerate",)
    stage.run(SCRIPT, nodes="ab", args=("average", "6"), min_workers=2, keep_every=1)
    assert (stage.result.state, stage.result.failures) == ("succeeded", 0)
    assert bases(stage, "written", "b") > 0
    for checkpoint in catalog.committed(stage.storage):
        model = extract.read(stage.storage, catalog.read_manifest(stage.storage, checkpoint), ["model"])
        assert model["base"].unique().tolist() == [checkpoint.step]


@pytest.mark.parametrize("kind", ["lightning", "trainer"])
def test_a_base_is_sent_only_to_a_newcomer_that_has_built_another(stage, kind):
    stage.preload = PRELOAD[kind]
    joins = join("b", size=2, at="forward", step=1), join("x", size=3, at="forward", step=4)
    stage.run(SCRIPT, *joins, nodes="a", args=(kind, "7"))
    [base] = [each for name, each in final_model(stage).items() if name.split(".")[-1] == "base"]
    assert torch.equal(base, frozen_base.base())
    assert {row["node"] for row in stage.trace.rows("received")} == {"b", "x"}
    assert (bases(stage, "received", "b"), bases(stage, "received", "x")) == (0, 1)


def test_horovod_sends_a_base_only_to_a_worker_that_has_built_another(stage):
    lose = Cue(lambda stage, visit: stage.kill("b"), step=2, node="b")
    stage.run(SCRIPT, lose, nodes="abx", args=("horovod", "4"))
    [base] = [each for name, each in final_model(stage).items() if name.split(".")[-1] == "base"]
    assert torch.equal(base, frozen_base.base())
    assert bases(stage, "received") == 1
