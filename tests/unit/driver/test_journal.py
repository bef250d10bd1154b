import time

import pytest

from elastic_agent.driver.journal import Journal, JournalRecord
from elastic_agent.protocol.spec import JobSpec, Run
from elastic_agent.protocol.status import JobStatus
from elastic_agent.telemetry import job_log, status

RUN = Run(spec=JobSpec(name="job", script="job.py"), storage="nowhere", number=2, id="id")


def test_readers_see_what_the_journal_holds_and_numbers_go_on_after_a_restart(tmp_path, monkeypatch):
    for module in ("driver.journal", "telemetry.job_log"):
        monkeypatch.setattr(f"elastic_agent.{module}.MOST_ENTRIES", 3)
    record, journal = JournalRecord.first(RUN, "127.0.0.1"), Journal(tmp_path / "journal")
    log = job_log.JobLog(None, RUN, record.telemetry, {})
    for text in "abcde":
        journal.write(record, log)
        log.add("info", text)
    assert [entry.text for entry in log.after(2)] == ["c", "d"]

    record, earlier = Journal(tmp_path / "journal").read()
    log = job_log.JobLog(None, RUN, record.telemetry, earlier)
    log.add("info", "f")
    log.publish()
    assert [(entry.number, entry.text) for entry in log.after(0)] == [(3, "c"), (4, "d"), (5, "f")]


def test_a_missing_or_damaged_journal_is_none(tmp_path):
    assert Journal(tmp_path / "missing").read() is None
    (tmp_path / "db").write_bytes(b"junk" * 1000)
    assert Journal(tmp_path).read() is None


def test_a_resumed_run_knows_the_age_of_the_checkpoint_that_it_goes_on_from():
    before = JobStatus(name="job", state="cancelled", checkpoint_step=7, checkpoint_age=5, updated=time.time() - 3600)
    state = JournalRecord.first(RUN, "127.0.0.1", before).driver_state.state
    state.checkpoints.resume_from(7)
    assert status.status(state, time.monotonic()).checkpoint_age == pytest.approx(3605, abs=100)
    state.checkpoints.resume_from(4)
    assert status.status(state, time.monotonic()).checkpoint_age is None
