"""Nodes with a broken GPU or NCCL, with the stand-in for NCCL. tests/gpu tells the first story on a real card."""

from elastic_agent.control import hangs
from tests.rig.transports import train_past_bad_nodes


def test_bad_nodes_and_a_wedged_gpu_never_disturb_the_healthy_worker(stage, monkeypatch):
    monkeypatch.setattr(hangs, "timeout", lambda state: 2.0 if state.step == 6 and not state.recent_hangs else 600)
    train_past_bad_nodes("cpu", stage)


def test_if_no_node_can_use_its_gpu_the_job_fails_with_the_cause(stage, tmp_path):
    # An index that no machine has, and a torch that claims to be built for CUDA.
    stage.gpu = "99"
    script = tmp_path / "wrong_driver.py"
    script.write_text("import torch, elastic_agent\ntorch.version.cuda = '12.8'\nelastic_agent.init()\nprint('ran')")
    result = stage.run(script, nodes="ab")
    assert (result.state, result.failures, stage.said("output")) == ("failed", 0, "")
    assert all(words in result.reason for words in ("CUDA does not work with torch", "--gpus-per-worker 0"))
