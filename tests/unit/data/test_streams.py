"""Streams in one process. A resume is a new feed that loads the state of another."""

import itertools
import json
import os
import random
import threading

import boto3
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, default_collate

from elastic_agent import stream, waits
from elastic_agent.data.feed import check_marks
from elastic_agent.data.load_balance import Portion
from elastic_agent.data.loader import Loader
from elastic_agent.data.streams import jsonl, reader
from elastic_agent.data.streams.feed import StreamFeed
from elastic_agent.data.streams.iterable import IterableSource
from elastic_agent.data.streams.outages import OutagePolicy
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import ElasticError, StorageError, UsageError
from elastic_agent.recovery.state import Tracked
from elastic_agent.storage.files import FolderFiles

CPU = torch.device("cpu")


class Run:
    def __init__(self, data, shuffle=True, total=None, epochs=1, num_workers=0, timeout=5, collate=list):
        plan = BatchPlan(samples=0, global_batch=7, micro_batch=2, shuffle=shuffle, seed=0)
        self.warnings = []
        self.feed = StreamFeed(data, plan, total, epochs, OutagePolicy(self.warnings.append, timeout), num_workers > 0)
        self.loader = Loader(self.feed, CPU, collate, num_workers, 2)
        self.tracked = Tracked({}, self.feed, CPU)

    def step(self, portion=Portion.even(0, 1)):  # noqa: B008
        return [row for _, batch in self.loader.micro_batches(self.tracked.step, portion) for row in batch]

    def steps(self, count=None):
        taken = []
        while len(taken) != count and not self.feed.ends_before(self.tracked.step):
            taken.append(self.step())
            self.tracked.step += 1
            self.feed.mark(self.tracked.step)
        return taken

    def rows(self):
        try:
            return list(itertools.chain(*self.steps()))
        finally:
            self.loader.close()

    def after(self, other):
        self.tracked.load(other.tracked.capture())
        return self


def id_of(row):
    return row["id"]


def write_jsonl(folder, rows=60, shards=3):
    for shard in range(shards):
        ids = range(rows)[shard * rows // shards : (shard + 1) * rows // shards]
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps({"id": id, "text": "x" * 50}) + "\n" for id in ids))
    return folder


def write_parquet(folder, rows=60, shards=3):
    for shard in range(shards):
        ids = range(rows)[shard * rows // shards : (shard + 1) * rows // shards]
        table = pyarrow.table({"id": list(ids), "text": [random.Random(id).randbytes(5000) for id in ids]})
        pyarrow.parquet.write_table(table, folder / f"{shard}.parquet", row_group_size=4)
    return folder


class Plain(IterableDataset):
    """Draws random numbers as it goes, and reuses its row."""

    rows, read = 60, 0

    def __iter__(self):
        row = {}
        for id in range(self.rows):
            self.read += 1
            row.update(id=id, noise=torch.rand(()).item())
            yield row


class Stateful(Plain):
    at, epoch, outages = 0, 0, ()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]

    def __iter__(self):
        while self.at < self.rows:
            self.at, self.read = self.at + 1, self.read + 1
            if self.read in self.outages:
                raise ConnectionResetError
            yield {"id": (self.at + 7 * self.epoch) % self.rows, "noise": torch.rand(()).item()}


def hugging_face(folder):
    import datasets

    datasets.config.HF_HUB_OFFLINE = True  # Or it would report the use of its JSON reader.
    files = sorted(map(str, write_jsonl(folder).glob("*.jsonl")))
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=folder / ".cache")


SOURCES = {
    "JSON Lines": lambda folder: stream(write_jsonl(folder), buffer_bytes=700),
    "Parquet": lambda folder: stream(write_parquet(folder), buffer_bytes=50_000, columns=["id"]),
    "Hugging Face": lambda folder: stream(hugging_face(folder), buffer_rows=10),
    "state_dict": lambda folder: stream(Stateful(), buffer_rows=10),
    "replay": lambda folder: stream(Plain(), buffer_rows=10),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_row_is_used_once_an_epoch_however_the_job_is_resumed_and_divided(tmp_path, kind):
    def run(**options):
        return Run(SOURCES[kind](tmp_path), **{"epochs": 2} | options)

    expected = run().steps()
    assert [len(batch) for batch in expected] == ([7] * 8 + [4]) * 2
    first, second = ([row["id"] for batch in epoch for row in batch] for epoch in (expected[:9], expected[9:]))
    assert sorted(first) == sorted(second) == list(range(60)) != first != second
    assert run(total=11, num_workers=1).rows() == list(itertools.chain(*expected[:11]))
    current = run()
    for steps in (3, 6, 1, 7):  # The second ends an epoch.
        index = current.tracked.step
        shares = [current.step(Portion.even(rank, 5)) for rank in range(5)]  # Attempts that are given up.
        assert list(itertools.chain(*shares)) == expected[index]
        assert current.steps(steps) == expected[index : index + steps]
        current = run().after(current)
    assert current.steps() == expected[17:]
    assert run(epochs=3).after(current).steps(1)[0] == run(epochs=3).steps(19)[18]
    assert bool(current.warnings) == (kind == "replay")


@pytest.mark.parametrize("kind", ["JSON Lines", "Parquet", "Hugging Face"])
def test_without_shuffling_every_epoch_is_in_file_order(tmp_path, kind):
    assert [row["id"] for row in Run(SOURCES[kind](tmp_path), shuffle=False, epochs=2).rows()] == [*range(60)] * 2


def test_the_scripts_own_reading_of_a_hugging_face_dataset_moves_no_position(tmp_path):
    next(iter(rows := hugging_face(tmp_path)))
    run, used = Run(stream(rows, id_of, buffer_rows=10), shuffle=False), []
    for _ in range(6):
        used += run.steps(1)[0]
        next(iter(rows))
    resumed = Run(stream(hugging_face(tmp_path), id_of, buffer_rows=10), shuffle=False).after(run)
    assert used + resumed.rows() == list(range(60))


def test_a_package_named_datasets_need_not_be_hugging_faces():
    own = type("Own", (Plain,), {"__module__": "datasets.own"})
    assert sorted(Run(stream(own(), id_of)).rows()) == list(range(60))


def test_waiting_for_a_replay_in_the_reading_process_is_no_hang(monkeypatch):
    def receive(ahead, receive=reader._Prefetcher._receive):
        doing.append(waits.reason_of(threading.get_ident()))
        return receive(ahead)

    doing = []
    monkeypatch.setattr(reader._Prefetcher, "_receive", receive)
    Run(stream(Plain(), buffer_rows=40), num_workers=1).rows()
    assert doing == ["long work", None]

    def fail_once_in_the_reading_process(source, cursor, read=IterableSource.read):
        if os.getpid() != parent and cursor.number == 1:
            raise StorageError
        return read(source, cursor)

    doing, parent = [], os.getpid()
    monkeypatch.setattr(IterableSource, "read", fail_once_in_the_reading_process)
    assert len(Run(stream(Plain(), buffer_rows=16), num_workers=1).rows()) == 60
    assert doing == ["long work", None, "long work", None]


def test_a_resume_reads_one_window_and_not_what_came_before(tmp_path, monkeypatch):
    (before := Run(stream(Stateful(), buffer_rows=10))).steps(6)
    resumed = Run(stream(dataset := Stateful(), buffer_rows=10)).after(before)
    dataset.read = 0
    resumed.step()
    assert dataset.read == 10

    data, sizes, read = stream(write_parquet(tmp_path, rows=480, shards=1), buffer_bytes=50_000), [], FolderFiles.read
    (before := Run(data)).steps(60)
    resumed = Run(data).after(before)
    monkeypatch.setattr(FolderFiles, "read", lambda *args: sizes.append(len(got := read(*args))) or got)
    resumed.step()
    assert 0 < sum(sizes) < (tmp_path / "0.parquet").stat().st_size / 4  # Mostly its footer.


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 700), st.sampled_from(["\n", "\r\n", "\n\n", "\r\n \t\r\n"])), min_size=1),
    st.sampled_from(["", "\ufeff", "\ufeff\r\n"]),
    st.booleans(),
)
def test_line_ends_a_bom_and_blank_lines_change_nothing(tmp_path_factory, lines, start, final_newline):
    rows = [{"id": id, "text": "é\u2028" * (length // 5) + "x" * (length % 5)} for id, (length, _) in enumerate(lines)]
    text = start + "".join(json.dumps(row, ensure_ascii=False) + end for row, (_, end) in zip(rows, lines, strict=True))
    (path := tmp_path_factory.mktemp("lines") / "A.JSONL").write_bytes(
        (text if final_newline else text.rstrip()).encode()
    )
    assert Run(stream(path.parent, buffer_bytes=1000), shuffle=False).rows() == rows
    (clean := path.with_name("clean.json")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert Run(stream(path)).rows() == Run(stream(clean)).rows()


@pytest.mark.parametrize(
    ("line", "cause", "num_workers"),
    [
        (b'{"id": 1,', "it is not one JSON value", 1),
        (b'{"id": "\xe9"}', "it is not UTF-8", 0),
        ('{"id": 1}'.encode("utf-16-be"), "it is not UTF-8", 0),
        (b'{"name": 1}', "the sample function raised KeyError: 'id' (at test_streams.py:", 0),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line, cause, num_workers):
    path = write_jsonl(tmp_path) / "1.jsonl"
    path.write_bytes(b"\r\n" + path.read_bytes() + line + b'\n{"id": 60}\n')
    with pytest.raises(UsageError) as refusal:
        Run(stream(tmp_path, id_of, buffer_bytes=700), num_workers=num_workers).rows()
    assert str(refusal.value).startswith(f"{path}, line 22: {cause}")
    if "sample" not in cause:
        assert sorted(Run(stream(tmp_path, id_of, substitute={"id": -1})).rows()) == list(range(-1, 61))


def test_counting_the_lines_before_a_bad_row_is_no_hang(tmp_path, monkeypatch):
    def locate(source, row):
        return waits.reason_of(threading.get_ident())

    monkeypatch.setattr(jsonl.JsonLines, "locate", locate)
    with pytest.raises(UsageError, match=r"^waiting: the sample function"):
        Run(stream(write_jsonl(tmp_path), int)).rows()


def take_ids(rows):
    return [row.pop("id") for row in rows]


@pytest.mark.parametrize(
    ("line", "collate", "message", "num_workers"),
    [
        ('{"name": 1}', take_ids, "{0}, line 4: collating it raised KeyError: 'id'", 1),
        ('{"id": null}', default_collate, "{0}, line 4: collating it raised TypeError", 0),
        ('{"id": [1, 2]}', default_collate, "{0}, line 3 and {0}, line 4: collating them raised RuntimeError", 0),
    ],
)
def test_a_row_that_cannot_be_collated_is_named(tmp_path, line, collate, message, num_workers):
    (path := tmp_path / "a.jsonl").write_text('{"id": [1]}\n' * 3 + line)
    with pytest.raises(UsageError) as refusal:
        Run(stream(path), shuffle=False, collate=collate, num_workers=num_workers).rows()
    assert str(refusal.value).startswith(message.format(path))


def test_no_row_is_blamed_for_a_lack_of_memory_or_a_collate_fn_that_fails_on_all(tmp_path):
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        Run(stream(write_jsonl(tmp_path), lambda row: torch.empty(2**60, dtype=torch.uint8))).rows()
    with pytest.raises(ZeroDivisionError):
        Run(stream(tmp_path), collate=lambda rows: 1 / 0).rows()


def test_a_bad_parquet_row_or_file_is_named(tmp_path):
    write_parquet(tmp_path)
    with pytest.raises(UsageError, match=r"1\.parquet, row 11: the sample function raised ZeroDivisionError"):
        Run(stream(tmp_path, lambda row: 1 / (row["id"] - 30)), num_workers=1).rows()
    with pytest.raises(UsageError, match=r"0\.parquet has no column 'label'"):
        Run(stream(tmp_path, columns=["label"]))
    data = (path := tmp_path / "2.parquet").read_bytes()
    path.write_bytes(data[:4] + bytes(40) + data[44:])
    with pytest.raises(UsageError, match=r"2\.parquet, row 1, is not valid Parquet"):
        Run(stream(tmp_path)).rows()
    path.write_bytes(data[:-10])
    with pytest.raises(UsageError, match=r"2\.parquet is not valid Parquet"):
        Run(stream(tmp_path))


@pytest.mark.parametrize(("shuffle", "place"), [(False, "line 2"), (True, r"at byte \d+")])
def test_an_overlong_line_is_refused_without_being_read(tmp_path, monkeypatch, shuffle, place):
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.write(b"1\n")
        file.truncate(2**36)  # Sparse.
    monkeypatch.setattr(jsonl, "LONGEST_LINE", 2 * 2**20)
    sizes, read = [], FolderFiles.read
    monkeypatch.setattr(FolderFiles, "read", lambda *args: sizes.append(len(got := read(*args))) or got)
    with pytest.raises(UsageError, match=rf"a\.jsonl, {place}: the line is longer than the limit of 2 MiB"):
        Run(stream(tmp_path), shuffle=shuffle).rows()
    assert sum(sizes) <= 65 * (jsonl.LONGEST_LINE + 1)  # At most one window's blocks.


def test_changed_shards_and_options_are_refused_by_name(tmp_path):
    (before := Run(stream(write_jsonl(tmp_path), buffer_bytes=700))).steps(1)
    with pytest.raises(ElasticError, match="JSON Lines with buffer_bytes=800, not JSON Lines with buffer_bytes=700"):
        Run(stream(tmp_path, buffer_bytes=800)).after(before)
    (tmp_path / "0.jsonl").rename(tmp_path / "3.jsonl")
    (tmp_path / "1.jsonl").write_text((tmp_path / "1.jsonl").read_text().replace("x", "y"))
    with pytest.raises(UsageError, match=r"0\.jsonl is missing; 1\.jsonl has other contents; 3\.jsonl is new"):
        Run(stream(tmp_path, buffer_bytes=700)).after(before)
    running = Run(stream(tmp_path))
    (tmp_path / "2.jsonl").write_text("1\n")
    with pytest.raises(UsageError, match=r"2\.jsonl was changed or removed while the job was reading it"):
        running.rows()


def test_ranks_with_other_shards_are_found_though_they_exchange_no_state(tmp_path):
    """As under job.shard()."""
    for name, rows in [("a", 60), ("same", 60), ("other", 63)]:
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name, rows)
    with pytest.raises(UsageError, match="Ranks 0 and 2 read different rows"):
        check_marks([Run(stream(tmp_path / name)).feed.mark(1) for name in ("a", "same", "other")], 1)


def test_an_option_that_would_do_nothing_is_refused():
    with pytest.raises(UsageError, match="takes substitute= only for shards"):
        Run(stream(Plain(), substitute={}))


def test_which_files_are_shards(tmp_path):
    for name in ["a.jsonl", "sub/b.NDJSON", "info.json", "_temporary/c.jsonl", "._a.jsonl", "README.md"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(name))
    (tmp_path / "empty.jsonl").touch()
    assert Run(stream(tmp_path), shuffle=False).rows() == ["a.jsonl", "sub/b.NDJSON"]
    assert Run(stream(f"{tmp_path}/*.json")).rows() == ["info.json"]
    for source, cause in [("empty.jsonl", "has no rows"), ("nowhere", "There are no shards at")]:
        with pytest.raises(UsageError, match=cause):
            Run(stream(tmp_path / source)).rows()
    for name, cause in [("d.parquet", "holds both d.parquet and"), ("e.json.gz", "e.json.gz is compressed")]:
        (tmp_path / name).touch()
        with pytest.raises(UsageError, match=cause):
            Run(stream(tmp_path))


def test_shards_in_s3(tmp_path, proxy, bucket):
    name, client = bucket.split("/")[2], boto3.Session().client("s3")
    for path in write_parquet(tmp_path, rows=12).iterdir():
        client.put_object(Bucket=name, Key=f"data/{path.name}", Body=path.read_bytes())
    expected = Run(stream(tmp_path, id_of)).rows()
    for place in ("data/", "*.parquet", ""):
        assert Run(stream(f"s3://{name}/{place}", id_of)).rows() == expected
    assert sorted(Run(stream(f"s3://{name}/data/0.parquet", id_of)).rows()) == list(range(4))
    with pytest.raises(UsageError, match="NoSuchBucket"):
        Run(stream(f"s3://{name}-not/data"))
    run = Run(stream(f"s3://{name}/data/0.parquet"), timeout=0)
    proxy.rule = lambda method, path: 403
    with pytest.raises(StorageError, match=r"has been failing for 0 s: cannot read from .* \(AccessDenied\)"):
        run.rows()
    proxy.rule = lambda method, path: None
    run = Run(stream(f"s3://{name}/data"))
    client.put_object(Bucket=name, Key="data/1.parquet", Body=(tmp_path / "2.parquet").read_bytes())
    with pytest.raises(UsageError, match=r"data/1\.parquet was changed or removed"):
        run.rows()


def test_an_iterable_that_fails_is_opened_again_where_it_was():
    (flaky := Stateful()).outages = (45,)
    run = Run(stream(flaky, buffer_rows=10))
    assert run.rows() == Run(stream(Stateful(), buffer_rows=10)).rows()
    assert "Stateful raised ConnectionResetError()" in run.warnings[0]


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(10**6), 60))


class Late(Stateful):
    def __iter__(self):
        while self.at < self.rows:
            yield self.at
            self.at += 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda folder: Unseeded(), "Unseeded gives other rows each time"),
        (lambda folder: Late(), "Late does not go on with the row that was next"),
        (
            lambda folder: hugging_face(folder).shuffle(seed=0, buffer_size=20).map(dict),
            r"Hugging Face's \.shuffle\(\)",
        ),
        (lambda folder: iter(range(9)), "not a range_iterator"),
    ],
)
def test_an_iterable_that_cannot_be_resumed_is_refused_at_the_start(tmp_path, source, cause):
    with pytest.raises(UsageError, match=cause):
        Run(stream(source(tmp_path)))


def test_an_iterable_that_has_changed_is_refused_on_a_resume():
    (before := Run(stream(Stateful(), buffer_rows=10))).steps(6)
    (shorter := Stateful()).rows = 45
    with pytest.raises(UsageError, match="other rows for step 6 than it gave the job before"):
        Run(stream(shorter, buffer_rows=10)).after(before).step()
    shorter.rows = 6
    with pytest.raises(UsageError, match="Stateful begins with other rows"):
        Run(stream(shorter, buffer_rows=10)).after(before)
