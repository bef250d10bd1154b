"""The check in a child process, and what the watchdog makes of a GPU that stands still."""

import os
import signal
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from elastic_agent.comm import gpu_progress
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.recovery import gpu_check
from elastic_agent.recovery.watchdog import RestartWatchdog, Watchdog
from tests.rig.story import wait_for
from tests.unit.recovery.test_watchdog import look_after


def refuse(_):
    raise RuntimeError("no interface")


@pytest.mark.parametrize(
    ("stage", "fault", "problem", "certain"),
    [
        ("_multiply", refuse, "CUDA does not work", True),
        ("_multiply", lambda _: time.sleep(600), "it crashed or hung", True),
        ("_reduce_alone", refuse, ": no interface", False),
        ("_reduce_alone", lambda _: os.kill(os.getpid(), signal.SIGKILL), "NCCL does not work", False),
        ("_reduce_alone", lambda _: None, "None", True),
    ],
)
def test_the_child_gives_a_verdict_however_it_ends(monkeypatch, stage, fault, problem, certain):
    environment = dict(os.environ)
    monkeypatch.setattr(gpu_check, "_is_only_declared", lambda: False)
    for name in ("_select", "_multiply", "_reduce_alone"):
        monkeypatch.setattr(gpu_check, name, fault if name == stage else lambda _: None)
    if "hung" in problem:
        monkeypatch.setattr(gpu_check, "DEADLINE", 0.5)
    verdict = gpu_check.check_in_child("3")()
    assert (problem in str(verdict.problem), verdict.certain) == (True, certain)
    assert os.environ == environment


@pytest.mark.parametrize(("patience", "problem"), [(60, "None"), (-1, "busy or unavailable")])
def test_a_busy_card_is_bad_only_if_it_stays_busy(monkeypatch, patience, problem):
    errors = [RuntimeError("CUDA-capable device(s) is/are busy or unavailable"), torch.OutOfMemoryError(), None]
    replaced = {"_is_only_declared": bool, "_select": str, "_reduce_alone": str, "_BUSY_FOR": patience, "_BUSY_POLL": 0}
    for name, value in (replaced | {"_multiply": mock.Mock(side_effect=errors)}).items():
        monkeypatch.setattr(gpu_check, name, value)
    assert problem in str(gpu_check.check_in_child("0")().problem)


def test_a_set_up_that_leaves_nccl_no_memory_is_not_the_nodes_fault():
    send = mock.Mock(side_effect=AssertionError)
    with pytest.raises(torch.OutOfMemoryError), gpu_check._proving("NCCL", send):
        raise PeerLost("ncclUnhandledCudaError: Call to CUDA function failed. Cuda failure 2 'out of memory'")


def test_an_unchanged_scripts_gpu_is_followed_from_its_first_step(monkeypatch):
    freed, cuda = threading.Event(), mock.Mock()
    cuda.Event.return_value = mock.Mock(cuda_event=0, synchronize=freed.wait)
    for name, value in {"_driver": mock.Mock, "_STUCK_AFTER": 0.05, "torch": SimpleNamespace(cuda=cuda)}.items():
        monkeypatch.setattr(gpu_progress, name, value)
    watchdog = RestartWatchdog((reports := []).append)
    monkeypatch.setattr("elastic_agent.recovery.watchdog._current", watchdog)
    for parameter in (torch.zeros(1), *[SimpleNamespace(is_cuda=True, device="cuda:3")] * 2):
        watchdog._note_step(SimpleNamespace(param_groups=[{"params": []}, {"params": [parameter]}]))
    try:
        wait_for(watchdog._gpu.stuck_for, "the GPU to stand still")
        look_after(watchdog, 0.5)
    finally:
        freed.set()
        watchdog._gpu.end()
    assert reports[0].gpu_stuck_for >= 0.05
    assert (cuda.set_device.call_args_list, gpu_progress.current) == ([mock.call("cuda:3")], None)


def test_a_thread_that_spins_on_a_wedged_gpu_is_idle(monkeypatch):
    freed, reached = threading.Event(), [True, False, False, True]
    events = [mock.Mock(cuda_event=0, synchronize=(lambda: None) if each else freed.wait) for each in reached]
    monkeypatch.setattr(gpu_progress, "torch", SimpleNamespace(cuda=mock.Mock(Event=lambda blocking: events.pop(0))))
    for name, value in {"_driver": mock.Mock, "_PERIOD": 0.01, "_STUCK_AFTER": 0.05, "current": None}.items():
        monkeypatch.setattr(gpu_progress, name, value)
    monkeypatch.setattr(Group, "position", (1, 9))
    monkeypatch.setattr(Watchdog, "_cpu_seconds", lambda self: self._cpu_used + 0.5)
    monkeypatch.setattr("elastic_agent.recovery.watchdog._stacks", lambda: {0: []})
    look_after(watchdog := Watchdog((reports := []).append), 0.5, 0.5)
    progress = gpu_progress.GpuProgress(torch.device("cpu"))
    for collective in (6, 7, 8):
        progress.mark(collective)
    progress.start()
    try:
        wait_for(lambda: progress.stuck_after(9) == 6, "the GPU to stand still")
        watchdog.look(watchdog._looked_at + 0.5)
    finally:
        freed.set()
        progress.end()
    assert [(report.idle, report.gpu_stuck_after) for report in reports[1:]] == [(0, None), (pytest.approx(0.5), 6)]
    assert progress.stuck_after(9) is None
