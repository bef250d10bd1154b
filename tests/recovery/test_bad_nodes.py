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


UNCHANGED = """
import os, pathlib, torch, torch.distributed as dist

dist.init_process_group("gloo")
optimizer = torch.optim.SGD([weight := torch.zeros(1)])
starts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for step in range(4):
    if step == 3 and not starts and os.environ["STORY_NODE"] == "b":
        pathlib.Path(os.environ["BROKEN_GPU"]).touch()
        while True:  # It spins, as it would in .item().
            pass
    dist.all_reduce(weight)
    optimizer.step()
if not (once := pathlib.Path(os.environ["BROKEN_GPU"] + ".ecc")).exists():
    once.touch()
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
print("finished with", dist.get_world_size(), os.environ["NCCL_SOCKET_IFNAME"])
"""


def test_an_unchanged_script_outlives_a_gpu_that_wedges_for_good_and_a_memory_fault(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(hangs, "timeout", lambda state: 600 if state.recent_hangs else 3.0)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    stage.gpu, stage.preload = "0", ("tests.rig.pretend_gpu",)
    stage.node_env = {node: {"BROKEN_GPU": str(tmp_path / f"broken-{node}")} for node in "ab"}
    (script := tmp_path / "unchanged.py").write_text(UNCHANGED)
    assert stage.run(script, nodes="ab", max_failures=0).state == "succeeded"
    assert "its GPU made no progress for 3 s" in stage.said("loss")
    assert "is avoided for 30 minutes: CUDA does not work" in stage.said("warning")
    assert "Its GPU is faulty: CUDA error: uncorrectable ECC" in stage.said("warning")
    assert stage.said("output").endswith("finished with 1 =lo")
