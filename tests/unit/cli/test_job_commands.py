"""The commands that read and remove stored jobs, and what a flood or a chorus of ranks looks like in them."""

import asyncio
import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from elastic_agent.agent import log_tail
from elastic_agent.cli import lookup
from elastic_agent.cli.app import app
from elastic_agent.cli.parameters import Where
from elastic_agent.cli.render import listings
from elastic_agent.cli.render.display import LogPrinter
from elastic_agent.cli.render.merging import merged
from elastic_agent.client.jobs_api import Client
from elastic_agent.jobstore import deletion, lease, runs
from elastic_agent.jobstore.history import series
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.history import Point
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.status import JobStatus, LogEntry
from elastic_agent.storage import job_storage
from elastic_agent.storage.locations import folder_names

FIXTURES = Path(__file__).parents[2] / "fixtures/format1"


def said(*lines):
    return [
        LogEntry(run=1, number=number, time=number / 10, topic="output", text=text, worker=rank + 1, rank=rank)
        for number, (rank, text) in enumerate(lines, 1)
    ]


def store(location, name, state, age=0):
    storage = job_storage(str(location), name)
    run = runs.claim_run(storage, JobSpec(name=name, script="job.py"), str(location))
    runs.write_status(storage, run, JobStatus(name=name, state=state, step=3, updated=time.time() - age))
    return storage


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.01)

    def run(text, answer=None):
        args = [*text.split(), "--local", "--storage", str(tmp_path)]
        return CliRunner().invoke(app, args, answer, catch_exceptions=False).stdout

    return run


def test_stored_jobs_are_read_with_no_cluster(command, tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "not a job").mkdir()
    storage = store(tmp_path, "new", "succeeded")
    runs.write_log(storage, said((0, "hello"), (1, "hello"), (1, "\x1b[2J\x9b")))
    storage.put("metrics/000001-1.bin", series.encode([Point(0, 1, {"a\nb": 2}), Point(0, 2, {"a\nb": None, "c": 1})]))

    assert len(json.loads(command("list --json"))) == 3
    assert command("list").splitlines()[1].split()[:3] == ["new", "succeeded", "3"]
    assert "resize      World size 2 at step 0." in command("events elastic")
    topics = {json.loads(line)["topic"] for line in command("events elastic --json").splitlines()}
    assert topics == {"checkpoint", "info", "resize"}
    assert [line.partition("] ")[2] for line in command("logs new -f").splitlines()[:2]] == [
        "hello  [also rank 1]",
        "\ufffd[2J\ufffd",
    ]
    lines = command("logs new -f --rank 1 --json").splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["hello", "\x1b[2J\x9b"]
    assert command("metrics new").splitlines()[1].split() == ["a", "b", "2", "2", "nan", "2", "2"]
    assert json.loads(command("metrics new --json").splitlines()[1]) == {"step": 2, "values": {"a\nb": None, "c": 1}}


def test_a_table_has_one_whole_plain_line_for_each_row(monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    rows = [("[red]:x:[/]", "long " * 100 + "end"), ("精度\n\x1b[2J", "")]
    assert listings.table(("A", "B"), rows).split("\n") == [
        "A            B",
        "[red]:x:[/]  " + "long " * 100 + "end",
        "精度 \ufffd[2J",
    ]


@pytest.mark.parametrize("name", ["elastic", "synced"])
def test_delete_asks_first_and_removes_only_what_the_job_stored(command, tmp_path, name):
    def files():
        return {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}

    store(tmp_path, f"{name}-2", "failed")
    store(tmp_path / name, "runs", "failed").put("notes.txt", b"")
    others = files()
    shutil.copytree(FIXTURES / name, tmp_path / name, dirs_exist_ok=True)
    everything = files()
    for answer in ("", "no\n"):
        with pytest.raises(ElasticError, match="was not deleted"):
            command(f"delete {name}", answer)
    assert files() == everything
    assert json.loads(command(f"delete {name} --json", " Y\r\n"))["deleted"] == name
    assert files() == others


def test_delete_leaves_empty_folders_of_the_user_and_stops_a_driver_that_wakes(command, tmp_path):
    storage = store(tmp_path, "job", "failed")
    (tmp_path / "job/mine").mkdir()
    command("delete job --yes")
    assert [path.name for path in (tmp_path / "job").iterdir()] == ["mine"]
    with pytest.raises(lease.LeaseLost, match="has been deleted"):
        lease.LeasedStorage(storage, 1).renew()


@pytest.mark.parametrize("reused", [False, True])
def test_a_deleted_jobs_driver_leaves_no_commit_for_the_next_job_of_its_name(command, tmp_path, reused):
    storage = store(tmp_path, "job", "failed")
    woken = lease.LeasedStorage(storage, 1, runs.read_run(storage, 1).id)
    woken.renew()
    command("delete job --yes")
    if reused:
        store(tmp_path, "job", "running")
    with pytest.raises(lease.LeaseLost, match="has been deleted"):
        woken.put("checkpoints/step-000000900-run1-gen1/manifest.json", b"", replace=False)
    woken.put("logs/000001-000000000001.jsonl", b"")
    assert storage.keys("checkpoints") == storage.keys("logs") == []


@pytest.fixture
def cluster(monkeypatch):
    """A remote cluster that has run 2 of `job`."""
    entry = LogEntry(run=2, number=1, time=9, topic="info", text="second")
    fake = SimpleNamespace(storage=None, find=lambda name: "relay", log=lambda *_: [entry])
    fake.status = lambda relay: JobStatus(name="job", state="running", storage=fake.storage)
    monkeypatch.setattr(lookup, "Client", lambda *_: fake)
    return fake


def test_storage_chooses_between_jobs_of_one_name(cluster, tmp_path):
    store(tmp_path, "job", "succeeded")
    for cluster.storage, state in (("s3://other", "succeeded"), (str(tmp_path), "running")):
        with Where("127.0.0.1:1", storage=str(tmp_path)).find("job") as job:
            assert job.status.state == state
    with pytest.raises(ElasticError, match="Give its full path"), Where("127.0.0.1:1", storage="~/x").find("job"):
        pass


def test_storage_counts_while_the_clusters_job_has_none_yet(cluster, tmp_path):
    with Where("127.0.0.1:1", storage=str(tmp_path)).find("job") as job:
        assert job.location() == str(tmp_path)


def test_a_copied_job_is_where_it_was_found(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copytree(FIXTURES / "elastic", tmp_path / "copy")
    status = lookup.find("copy", None, str(tmp_path)).status
    assert (status.name, status.storage) == ("copy", str(tmp_path))


def test_cancel_outlasts_its_relay(cluster):
    relays = iter(["first", "second"])
    cluster.find, cluster.cancel = lambda name: next(relays), lambda relay: None
    cluster.status = lambda relay: JobStatus(name="job", state="stopping" if relay == "first" else "cancelled")
    with Where("127.0.0.1:1").find("job") as job:
        assert lookup.cancel(job).state == "cancelled"


def test_storage_is_read_when_the_cluster_is_gone(tmp_path, monkeypatch, capsys):
    def gone(*_):
        raise ElasticError("No Ray dashboard answers.")

    store(tmp_path, "job", "succeeded")
    monkeypatch.setattr(lookup, "Client", gone)
    with Where("127.0.0.1:1", storage=str(tmp_path)).find("job") as job:
        assert job.status.state == "succeeded"
    assert "without the cluster. No Ray dashboard" in capsys.readouterr().err


def test_a_log_includes_the_runs_on_earlier_clusters(cluster, tmp_path, capsys):
    runs.write_log(store(tmp_path, "job", "failed"), said((0, "first")))
    cluster.storage = str(tmp_path)
    with Where("127.0.0.1:1").find("job") as job:
        job.show_log(LogPrinter())
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["first", "second"]


def test_following_reads_no_stored_part_that_it_is_past(tmp_path, monkeypatch):
    storage, entries, read = store(tmp_path, "job", "running"), said(*[(0, "x")] * 9), []
    for first in (0, 3, 6):
        runs.write_log(storage, entries[first : first + 3])
    monkeypatch.setattr(storage, "get", lambda key, get=storage.get: read.append(key) or get(key))
    for past in range(10):
        read.clear()
        assert list(runs.read_log(storage, after=(1, past))) == entries[past:]
        assert len(read) == 3 - max(0, past - 1) // 3


def test_a_log_that_falls_silent_is_connected_anew(monkeypatch):
    async def chunks(relay):
        yield "a\n"
        await asyncio.Event().wait()

    monkeypatch.setattr("elastic_agent.client.jobs_api._SILENCE", 0.01)
    client = Client.__new__(Client)
    client._jobs = SimpleNamespace(tail_job_logs=chunks)
    assert list(client._tail("relay")) == [["a"]]


def test_a_long_silence_is_told_in_hours(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    store(tmp_path, "job", "running", age=55_500)
    status = lookup.find("job", None, str(tmp_path)).status
    assert status.state == "failed" and "silent for 15 h 25 min. Submit again" in status.reason


def test_a_running_job_is_not_deleted(command, tmp_path, monkeypatch):
    storage = store(tmp_path, "job", "running")
    monkeypatch.setattr(runs, "STATUS_PERIOD", 100)
    with pytest.raises(ElasticError, match="Job job is running"):
        command("delete job --yes")
    monkeypatch.setattr(lease, "is_renewed", lambda *_: True)  # Whatever this machine's clock makes of its status.
    with pytest.raises(ElasticError, match="still running"):
        deletion.delete_job(storage, "job")
    assert lease.runs(storage) == [1]


def test_jobs_in_a_bucket_are_listed_and_deleted(bucket):
    storage, _ = (store(bucket, name, "cancelled") for name in ("job", "job2"))
    assert (folder_names(bucket), folder_names(bucket.removesuffix("/some/prefix"))) == (["job", "job2"], ["some"])
    deletion.delete_job(storage, "job")
    assert folder_names(bucket) == ["job2"]


def test_ranks_that_say_the_same_share_a_line():
    entries = said((0, "a"), (0, "a"), (1, "a"), (2, "a"), (4, "a"), (1, "a"), (2, "b"))
    for worker in (1, 2, 3):
        entries.append(LogEntry(run=1, number=9, time=1, topic="warning", text=f"Worker {worker} (node n): Slow."))
    entries.append(entries[2].model_copy(update={"time": 9, "worker": 9}))
    assert [entry.text for entry in merged(entries)] == [
        "a  [also ranks 1-2, 4]",
        "a  [also rank 1]",
        "b",
        "Worker 1 (node n): Slow.  [also 2 more workers]",
        "a",
    ]


def test_a_followed_log_comes_whole_in_batches():
    async def chunks(relay):
        for chunk in ("", "a\nb", "", "c\n", None, "d\n"):
            if chunk is None:
                await seen.wait()
            else:
                yield chunk

    client, seen, lines = Client.__new__(Client), asyncio.Event(), []
    client._jobs = SimpleNamespace(tail_job_logs=chunks)
    for batch in client._tail("relay"):
        lines += batch
        if "bc" in batch:
            seen.set()
    assert lines == ["a", "bc", "d"]


def test_a_flood_is_cut_with_a_message_and_keeps_its_last_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(log_tail, "time", SimpleNamespace(monotonic=lambda: 0))
    (log := tmp_path / "log").write_text("".join(f"{number}\n" for number in range(30_000)))
    tail = log_tail.LogTail([log])
    lines = tail.read(ended=True)
    while not tail.caught_up:
        lines += tail.read(ended=True)
    assert lines[:20_000] + lines[20_002:] == [*map(str, range(20_000)), *map(str, range(29_980, 30_000))]
    assert "1,000 lines or 200 kB a second" in lines[20_000]
    assert lines[20_001] == "[elastic-train] 9,980 lines were left out."


def test_a_long_line_is_not_cut_inside_a_letter(tmp_path):
    (log := tmp_path / "log").write_bytes((text := "x" + "\u00e9" * log_tail.LONGEST_LINE).encode())
    assert "".join(log_tail.LogTail([log]).read(ended=True)) == text
