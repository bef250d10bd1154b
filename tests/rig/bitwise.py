"""Compares a job of tests/jobs/transformer.py with the same script under plain `python`, to the bit."""

import torch

from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS, Trace


def assert_equal_to_plain_python(stage, folder, steps):
    assert stage.result.state == "succeeded"
    (folder / "alone").mkdir()
    trace = Trace(folder / "alone/trace.jsonl")
    env = {"STORY_TRACE": str(trace.path), "CUDA_VISIBLE_DEVICES": stage.gpu or ""}
    code, output = ForkedScript([str(JOBS / "transformer.py"), steps], env, folder / "alone").wait()
    assert code == 0, output
    losses = {row["step"]: row["loss"] for row in trace.rows()}
    assert not (odd := [row for row in stage.trace.rows() if row["loss"] != losses[row["step"]]]), odd[0]
    result, alone = stage.output(), torch.load(folder / "alone/outputs/result.pt")
    assert result.keys() == alone.keys()
    assert [name for name, tensor in alone.items() if not torch.equal(result[name], tensor)] == []
