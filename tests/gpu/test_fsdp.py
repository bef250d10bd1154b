"""job.shard() on one CUDA device."""

import pytest

from tests.recovery.test_shard_groups import new_group
from tests.recovery.test_sharded import RECIPE, story
from tests.rig.story import arguments, kill
from tests.rig.transports import run_over

pytestmark = pytest.mark.gpu


def test_a_warning_a_join_a_loss_and_a_total_loss(stage, either_transport):
    stage.recipe, options = RECIPE, {"checkpoint_every": 1000, "heartbeat_timeout": 30}
    run_over(either_transport, stage, "sharded.py", *story(), args=arguments(RECIPE), **options)
    stage.assert_matches_plain_pytorch()
    assert {row["world_size"] for row in stage.trace.rows()} == {1, 2, 3}


def test_a_group_outlives_losses_in_the_other(stage, either_transport):
    cues = kill(at="in forward", step=2, rank=0), *new_group("e", step=3), kill(at="before optimizer", step=5, rank=3)
    stage.recipe, args = RECIPE, [*arguments(RECIPE), "cpu", "2"]
    run_over(either_transport, stage, "sharded.py", *cues, args=args, nodes="abcd", heartbeat_timeout=30)
    stage.assert_matches_plain_pytorch()
    assert "Resumed" not in stage.said() and "Started again" not in stage.said()
