"""What a worker's watchdog reports, on a made-up clock."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from elastic_agent import waits
from elastic_agent.checkpoint import tree
from elastic_agent.checkpoint.lending import Lender
from elastic_agent.checkpoint.staging import Staging
from elastic_agent.comm.process_group import Group
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.watchdog import RestartWatchdog, Watchdog


def look_after(watchdog, *pauses):
    now = time.monotonic()
    with ThreadPoolExecutor(1) as watcher:
        for pause in pauses:
            watcher.submit(watchdog.look, now := now + pause).result()


@pytest.mark.parametrize("kind", [Watchdog, RestartWatchdog])
def test_a_stall_of_the_whole_machine_is_not_reported_as_the_ranks(monkeypatch, kind):
    monkeypatch.setattr(Group, "position", (1, 1))
    look_after(kind((reports := []).append), 0.5, 0.5, 600, 0.5)
    assert [report.seconds for report in reports] == pytest.approx([0, 0.5, 2.5, 3])


@pytest.mark.parametrize("kind", [Watchdog, RestartWatchdog])
def test_a_declared_wait_is_excused(monkeypatch, kind):
    monkeypatch.setattr(Group, "position", (1, 1))
    with waits.declared("waiting"):
        look_after(kind((reports := []).append), 0.5, 0.5)
    assert [(report.seconds, report.excused) for report in reports] == [(0, True)] * 2


def test_waiting_for_an_upload_to_free_the_staging_memory_is_no_hang():
    @contextlib.contextmanager
    def upload_under_way():
        seen.append(waits.reason_of(threading.get_ident()))
        yield

    seen = []
    checkpointer = SimpleNamespace(_saving_aside=upload_under_way(), _staging=Staging(), lender=Lender())
    checkpointer._frozen = SimpleNamespace(leave_out=lambda *_: {})
    Checkpointer.snapshot(checkpointer, tree.split({}), 0, 1)
    assert seen == ["waiting"]
