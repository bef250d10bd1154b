"""Running out of memory: recognising it, the advice, and a GPU that is too small for its fleet."""

import sys

import pytest
import torch

from elastic_agent import oom
from elastic_agent.control import actions
from elastic_agent.protocol import messages as m
from tests.unit.control.test_control import Driver, node

OUT_OF_MEMORY = oom.failing(torch.OutOfMemoryError("Tried to allocate 2 GiB"), None)


def test_what_counts_as_running_out_of_memory():
    with pytest.raises(RuntimeError) as allocating:
        torch.empty(2**60, dtype=torch.uint8)
    wrapped = ValueError("in the forward pass")
    wrapped.__cause__ = torch.OutOfMemoryError()
    errors = [allocating.value, MemoryError(), wrapped, RuntimeError("CUDA error: out of memory"), KeyError("memory")]
    assert [oom.exhausted(error) for error in errors] == ["host", "host", "GPU", "GPU", None]


def test_the_advice_under_plain_python(monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    oom.advise_at_exit.__wrapped__()
    sys.excepthook(MemoryError, MemoryError(), None)
    assert "ran out of host memory. Lower micro_batch" in capsys.readouterr().err


def test_the_advice_can_be_followed():
    driver = Driver(node("a"), max_failures=0).train(1)
    driver.hear(OUT_OF_MEMORY, 1)
    assert driver.status.state == "failed"
    assert all(
        words in driver.status.reason for words in ("ran out of GPU memory", "Lower micro_batch", "submit it again")
    )


@pytest.mark.parametrize(
    ("sizes", "fewest", "left_out"), [((16, 80, 80), 2, True), ((16, 80, 80), 3, False), ((79, 80, 80), 1, False)]
)
def test_a_small_gpu_is_left_out_if_larger_ones_can_go_on(sizes, fewest, left_out):
    nodes = [node(name, 1, 1) for name in "abc"]
    driver = Driver(*nodes, min_workers=fewest).train(1, 2, 3)
    for worker, size in enumerate(sizes, 1):
        driver.hear(m.HasGpu(memory=size * 2**30), worker)
    driver.hear(OUT_OF_MEMORY, 1)
    driver.see(*nodes)
    driver.wait(5)
    assert len(driver.did(actions.StartAgent)) == 3
    assert (driver.status.failures, [worker.id for worker in driver.state.mode.holders]) == (
        (0, [2, 3]) if left_out else (1, [])
    )
