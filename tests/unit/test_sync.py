"""Synced folders on one node, and the rules for when a save is whole."""

import os
import random

import pytest

from elastic_agent.control.save_pattern import SavePattern
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError
from elastic_agent.protocol.versions import SAVES, SyncedFile, Version, applied, kind_of
from elastic_agent.storage import job_storage
from elastic_agent.sync import catalog, transfer
from elastic_agent.sync.folder import SyncedFolder
from elastic_agent.sync.node import NodeFolders


@pytest.fixture
def storage(tmp_path):
    return job_storage(str(tmp_path / "storage"), "job")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def contents(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def node(tmp_path, storage, name, sync="ckpt"):
    (tmp_path / name).mkdir()
    return NodeFolders(storage, tmp_path / name, tmp_path / f"{name}-saves", sync)


def store(tmp_path, storage, folders, name):
    copy = folders.copy([name], tmp_path, at_rest=False)[name]
    folders.folders[name].baseline = copy.baseline
    return transfer.upload(storage, copy, 1, 1)


def test_any_series_of_writes_and_removals_reaches_the_other_node(tmp_path, storage):
    chance, files = random.Random(0), {}
    nodes = {name: node(tmp_path, storage, name) for name in "ab"}
    for folders in nodes.values():
        folders.restore({"ckpt": {}})
    for number in range(30):
        writer, reader = chance.sample("ab", 2)
        for _ in range(3):
            path = (
                tmp_path / writer / "ckpt" / chance.choice(["x", "step 1/é", "step 1/deep/y", "two/z", "two/run.log"])
            )
            if chance.random() < 0.4:
                path.unlink(missing_ok=True)
            else:
                write(path.parent, {path.name: "x" * number})
        write(tmp_path / reader / "ckpt", {"torn/part": "half", "x": "other"})
        files = applied(files, [store(tmp_path, storage, nodes[writer], "ckpt")])
        nodes[reader].restore({"ckpt": files})
        assert contents(tmp_path / reader) == contents(tmp_path / writer)
        assert not (tmp_path / reader / "ckpt/torn").exists()


def test_one_file_a_link_and_a_subfolder_that_two_nodes_wrote_in(tmp_path, storage):
    first, second = (node(tmp_path, storage, name, "model.pt") for name in "ab")
    first.restore({"model.pt": {}, "out": {}})
    write(tmp_path / "a", {"model.pt": "weights", "out/step-1/rank0": "0", "out/step-2/rank0": "2"})
    (tmp_path / "a/out/last").symlink_to(tmp_path / "a/out/step-2")
    files = {name: applied({}, [store(tmp_path, storage, first, name)]) for name in ("model.pt", "out")}
    files["out"]["step-1/rank1"] = files["out"]["step-1/rank0"]
    (tmp_path / "a/out/step-1/rank0").unlink()
    (tmp_path / "a/out/step-1").rmdir()
    files["out"] = applied(files["out"], [store(tmp_path, storage, first, "out")])
    write(tmp_path / "b", {"out/the user's own": "stays"})
    second.restore(files)
    assert contents(tmp_path / "b") == {"model.pt": "weights", "out/step-2/rank0": "2", "out/the user's own": "stays"}
    assert os.readlink(tmp_path / "b/out/last") == "step-2"
    assert (tmp_path / "b/model.pt").stat().st_mtime_ns == (tmp_path / "a/model.pt").stat().st_mtime_ns
    write(tmp_path / "b", {"out/step-3/rank0": "never saved"})
    second.restore({SAVES: {}})
    assert not (tmp_path / "b/out/step-3").exists()


def test_files_that_the_job_does_not_know_are_moved_aside_and_not_lost(tmp_path, storage):
    write(tmp_path / "shared", {"notes": "mine"})
    (aside,) = node(tmp_path, storage, "a", str(tmp_path / "shared")).restore({str(tmp_path / "shared"): {}})
    assert (contents(aside), contents(tmp_path / "shared")) == ({"notes": "mine"}, {})


@pytest.mark.parametrize("path", ["../escape", "/tmp/escape", "link/escape", "a/../../escape"])
def test_a_stored_path_cannot_leave_its_folder(tmp_path, storage, path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/link").symlink_to(tmp_path)
    with pytest.raises(DamagedCheckpoint, match="outside its folder"):
        transfer.download(storage, {path: SyncedFile(key=catalog.new_key(1, 1))}, tmp_path / "root")


def test_an_open_file_holds_a_save_up_and_a_log_does_not(tmp_path):
    folder = SyncedFolder(tmp_path)
    with (tmp_path / "events").open("a") as events, (tmp_path / "train.log").open("w"):
        with (tmp_path / "model").open("w"):
            assert [folder.poll(now) for now in (0, 5)] == [False, False]
        write(tmp_path, {"model": "whole"})
        assert [folder.poll(now) for now in (6, 6.9)] == [False, False]
        print("more", file=events, flush=True)
        assert folder.poll(7.1)


@pytest.mark.parametrize(("name", "at_rest"), [("step-{}.pt", True), ("model-0000{}-of-00009.bin", False)])
def test_frequent_saves_are_taken_in_their_gaps_but_the_parts_of_one_are_not(tmp_path, name, at_rest):
    folder, seen = SyncedFolder(tmp_path), []
    for tick in range(40):
        if tick % 5 == 0:
            write(tmp_path, {name.format(tick // 5): ""})
        seen.append(folder.poll(tick / 10))
    assert any(seen) == at_rest


def test_a_save_is_expected_to_have_the_parts_of_the_one_before():
    pattern, complete = SavePattern(), []
    writes = ["config", "step-1/model", "step-1/optimizer", "best", "step-2/model", "step-2/optimizer"]
    for now, path in enumerate(
        [*writes, "step-3/model", "step-3/optimizer", "best", "step-4/model", "step-4/optimizer"]
    ):
        pattern.add([(0, kind_of(path))], now, now)
        complete.append(pattern.complete)
    assert complete == [True, True, True, True, False, False, False, True, True, False, True]


def test_a_newer_format_is_refused_and_a_torn_one_is_skipped(storage):
    catalog.commit(storage, Version(run=1, number=1))
    storage.put("synced/versions/000001-000000002.json", b'{"format": 1')
    versions, damage = catalog.read(storage)
    assert ([version.number for version in versions], len(damage)) == ([1], 1)
    catalog.commit(storage, Version(run=2, number=1, format=2))
    with pytest.raises(ElasticError, match="Upgrade elastic-train"):
        catalog.read(storage)


def test_a_gangs_first_save_goes_by_file_names_and_by_the_gang_before():
    named, plain = SavePattern(nodes=2), SavePattern(nodes=2)
    named.add([(0, "rank0.pt")], 0, 0)
    assert not named.complete
    plain.add([(0, "model"), (0, "optimizer"), (1, "rng_#")], 0, 0)
    following, complete = plain.for_next_gang(1).for_next_gang(3), []
    for part in [(0, "model"), (1, "rng_#"), (2, "rng_#"), (0, "optimizer")]:
        following.add([part], 1, 1)
        complete.append(following.complete)
    assert complete == [False, False, False, True]


def test_a_node_that_was_late_once_is_still_waited_for():
    pattern, both = SavePattern(nodes=2), [(0, "a"), (1, "b")]
    for now, parts in enumerate([both, both[:1], both, both[:1]]):
        pattern.add(parts, 20 * now, 20 * now)
    assert not pattern.complete


def test_a_file_that_stays_open_through_saves_is_a_log(tmp_path):
    folder, seen = SyncedFolder(tmp_path), []
    with (tmp_path / "metrics.db").open("w"):
        for save in range(4):
            write(tmp_path, {f"step-{save}": ""})
            seen.append([folder.poll(10 * save + moment) for moment in range(3)][-1])
    assert seen == [False, False, False, True]
    folder.poll(50)
    assert not folder.is_log("metrics.db")


def test_logs_push_no_save_out(storage):
    for number, has_save in enumerate([False, True, True, True, False, True, False, False]):
        catalog.commit(storage, Version(run=1, number=number, has_save=has_save))
        catalog.prune(storage, 1, 0)
    assert [version.number for version in catalog.read(storage)[0]] == [7, 5, 3, 2]
    assert len(storage.keys("synced/versions")) == 4
