"""Needs one CUDA device, and no Ray: `make test-gpu`."""

import pytest

from tests.jobs.recipe import Recipe
from tests.rig.story import checkpoint, freeze, join, kill, replace_all

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("fault", [kill, freeze])
def test_nccl_through_a_loss_a_join_and_a_total_loss(stage, fault):
    stage.gpu = "0"
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    stage.node_env = {node: {"NCCL_HOSTID": node, "NCCL_SOCKET_IFNAME": "lo"} for node in "abcde"}
    cues = fault(step=4, node="b"), join("d", step=9), *checkpoint(15), replace_all("e", step=15)
    stage.train(Recipe(evaluate_every=5), *cues, checkpoint_every=0.01)
    stage.assert_matches_plain_pytorch()
    assert "trains on the CPU" not in stage.said()
