"""The checks of a node and the events that follow its GPU, on a real card."""

import textwrap

import pytest

from elastic_agent.control import hangs
from tests.rig.scripts import write_script
from tests.rig.transports import run_over, train_past_bad_nodes

pytestmark = pytest.mark.gpu


def test_bad_nodes_and_a_wedged_gpu_never_disturb_the_healthy_worker(stage, transport, monkeypatch):
    monkeypatch.setattr(hangs, "timeout", lambda state: 5.0 if state.step == 6 and not state.recent_hangs else 600)
    train_past_bad_nodes(transport, stage)


def test_a_graph_is_captured_while_the_gpu_is_followed_and_batch_norms_add_no_waits(stage, transport, tmp_path):
    script = """
        import warnings
        from points import trace
        from elastic_agent.comm import gpu_progress

        layers = (nn.BatchNorm1d(4) for _ in range(50))
        prepare(nn.Sequential(*layers, nn.Linear(4, 1)).to(job.device))
        for step in steps(total=3):
            with warnings.catch_warnings(record=True) as waits:
                warnings.simplefilter("always")
                if job.device.type == "cuda":
                    torch.cuda.set_sync_debug_mode("warn")
                train(step)
            if step.index == 2:
                trace(waits=len(waits))
            if step.index == 1 and job.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")
                count, graph = torch.zeros((), device=job.device), torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    count += 1
                    time.sleep(2)  # The thread waits for several events meanwhile.
                graph.replay()
                assert count.item() == 1
            assert gpu_progress.current._thread.is_alive()
    """
    run_over(transport, stage, str(write_script(tmp_path, script)), nodes="ab", min_workers=2, heartbeat_timeout=30)
    assert max(row["waits"] for row in stage.trace.rows("waits")) < 50


def test_an_unchanged_script_is_restarted_when_its_gpu_wedges_and_the_sound_node_stays(stage, tmp_path, monkeypatch):
    text = """
        import os, torch

        optimizer = torch.optim.SGD([weight := torch.zeros(1, device="cuda")])
        optimizer.step()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            torch.cuda._sleep(2**50)
        print("finished with", weight.item())
    """
    monkeypatch.setattr(hangs, "timeout", lambda state: 600 if state.recent_hangs else 4.0)
    (script := tmp_path / "unchanged.py").write_text(textwrap.dedent(text))
    stage.gpu = "0"
    assert stage.run(script, nodes="a", max_failures=0, heartbeat_timeout=30).state == "succeeded"
    assert "its GPU made no progress for 4 s" in stage.said("loss")
    assert "is avoided" not in stage.said()
