"""What a rank reports of its own standstill, on a made-up clock."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from elastic_agent.comm.process_group import Group
from elastic_agent.recovery import watchdog
from elastic_agent.recovery.checkpointer import Checkpointer


def test_a_stall_of_the_whole_machine_is_not_reported_as_the_ranks(monkeypatch):
    pauses, reports = [0.5, 0.5, 600, 0.5], []
    clock = SimpleNamespace(now=100.0, pthread_getcpuclockid=lambda thread: 0, clock_gettime=lambda clock: 0.0)

    def sleep(seconds):
        clock.now += pauses.pop(0)
        Group.position = 1, 1

    clock.sleep, clock.monotonic = sleep, lambda: clock.now
    monkeypatch.setattr(watchdog, "time", clock)
    monkeypatch.setattr(Group, "position", None)
    with pytest.raises(IndexError, match="empty list"):
        watchdog._watch(threading.get_ident(), reports.append)
    assert [report.seconds for report in reports] == [0, 0.5, 2.5, 3]


def test_waiting_for_an_upload_to_free_the_staging_memory_is_no_hang():
    @contextlib.contextmanager
    def upload_under_way():
        with ThreadPoolExecutor(1) as watcher:
            seen.append(watcher.submit(watchdog._look, training).result()[1])
        yield

    training, seen = threading.get_ident(), []
    Checkpointer.staging(SimpleNamespace(_saving_aside=upload_under_way(), _staging=None))
    assert seen == ["waiting"]
