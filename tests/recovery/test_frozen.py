"""A frozen base is stored once, whatever happens to the workers and the driver."""

import pytest
import torch

from elastic_agent.checkpoint import catalog
from elastic_agent.cli.commands.export import export
from elastic_agent.protocol.errors import ElasticError
from tests.jobs import frozen_base, torchrun
from tests.rig.frozen import SCRIPT, bases, final_model, stored_bases
from tests.rig.story import Cue, checkpoint, freeze, join, kill, replace_all, wait_for

OFTEN = {"checkpoint_every": 0.01, "keep": 1}


def assert_matches_plain_pytorch(stage):
    expected = {f"head.{name}": each for name, each in torchrun.plain_pytorch().items()} | {"base": frozen_base.base()}
    torch.testing.assert_close(dict(final_model(stage)), expected, rtol=0, atol=1e-9)
    assert stored_bases(stage) == 1


def test_a_replicated_base_outlives_its_writers_the_driver_and_the_run(stage):
    lost = Cue(lambda stage, _: wait_for(lambda: "Lost worker" in stage.said(), "the loss"), "before", step=1, rank=0)
    cues = *checkpoint(1, committed=False), kill(at="writing the base", node="c"), lost
    cues += *checkpoint(3), freeze(step=4, node="b"), *checkpoint(5)
    stage.run(SCRIPT, *cues, args=("replicated", "6"), **OFTEN)
    assert bases(stage, "written") <= 2 and stored_bases(stage) == 1

    cues = (
        *checkpoint(7),
        Cue(lambda stage, _: (stage.kill_driver(), stage.restart_driver()), step=7, rank=0),
        *checkpoint(8),
    )
    cues += replace_all("x", step=8), join("y", step=9, node="x"), *checkpoint(11)
    stage.run(SCRIPT, *cues, nodes="de", args=("replicated", "12"), **OFTEN)
    assert (bases(stage, "written"), bases(stage, "fetched", "de"), bases(stage, "fetched", "xy")) == (0, 0, 1)
    assert_matches_plain_pytorch(stage)


def test_a_sharded_base_is_not_written_again_at_another_world_size(stage):
    stage.run(SCRIPT, nodes="ab", args=("sharded", "3"), **OFTEN)
    assert bases(stage, "written") == 1
    cues = *checkpoint(5), replace_all("x", "y", "z", step=5), *checkpoint(8)
    stage.run(SCRIPT, *cues, nodes="cd", args=("sharded", "12"), **OFTEN)
    assert (bases(stage, "written"), bases(stage, "fetched", "cd")) == (0, 0)
    assert_matches_plain_pytorch(stage)


def test_a_job_that_builds_its_base_survives_the_damage_that_export_has_found(stage, tmp_path):
    stage.run(SCRIPT, nodes="a", args=("replicated", "3"), **OFTEN)
    for key in filter(catalog.is_shared, stage.storage.keys("checkpoints")):
        stage.storage.put(key, b"")
    with pytest.raises(ElasticError, match="damaged"):
        export("job", stage.location, tmp_path / "model.pt", None, [], False)
    stage.run(SCRIPT, nodes="bc", args=("replicated", "12"), **OFTEN)
    assert stage.trace.rows()[0]["step"] == 3
    assert_matches_plain_pytorch(stage)
