"""The rules for when a checkpoint that a script writes for itself is whole."""

import pytest

from elastic_agent.control.restart.save_pattern import SavePattern
from elastic_agent.filesync import catalog
from elastic_agent.filesync.settling import SettleDetector
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.file_kinds import kind_of, named_like_a_save
from elastic_agent.protocol.versions import Tree, Version, VersionInfo
from elastic_agent.storage import job_storage


@pytest.fixture
def storage(tmp_path):
    return job_storage(str(tmp_path / "storage"), "job")


class Folder:
    def __init__(self):
        self.settling, self._listing, self.open = SettleDetector(named_like_a_save, {}), {}, {}

    def write(self, *names):
        self._listing = self._listing | {name: (self._listing.get(name, (0,))[0] + 1, 0, 0) for name in names}

    def settled(self, now):
        self.settling.note(now, self._listing, self.open)
        return self.settling.quiet and not self.settling.unfinished


def test_an_open_file_holds_a_save_up_and_a_log_does_not():
    folder = Folder()
    folder.open = {"events": True, "train.log": False, "model": False}
    folder.write(*folder.open)
    assert [folder.settled(now) for now in (0, 9)] == [False, False]
    del folder.open["model"]
    folder.write("model")
    assert [folder.settled(now) for now in (10, 10.9)] == [False, False]
    folder.write("events", "train.log")
    assert folder.settled(11.1)


@pytest.mark.parametrize(("name", "settled"), [("step-{}.pt", True), ("model-0000{}-of-00009.bin", False)])
def test_frequent_saves_are_taken_in_their_gaps_but_the_parts_of_one_are_not(name, settled):
    folder, seen = Folder(), []
    for tick in range(40):
        if tick % 5 == 0:
            folder.write(name.format(tick // 5))
        seen.append(folder.settled(tick / 10))
    assert any(seen) == settled


def test_a_file_that_never_stops_changing_holds_nothing_up():
    folder = Folder()
    for tick in range(70):
        folder.write("progress.json")
        settled = folder.settled(tick / 10)
    assert settled and folder.settling.is_log("progress.json")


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
    catalog.Catalog(storage).commit(VersionInfo(run=1, number=1), Tree())
    storage.put("synced/versions/000001-000000002.json", b'{"format": 1')
    versions, damage = catalog.read(storage)
    assert ([version.number for version in versions], len(damage)) == ([1], 1)
    storage.put("synced/versions/000002-000000001.json", Version(run=2, number=1, format=3).seal())
    with pytest.raises(ElasticError, match="Upgrade elastic-train"):
        catalog.read(storage)


def test_a_worker_groups_first_save_goes_by_file_names_and_by_the_group_before():
    named, plain = SavePattern(nodes=2), SavePattern(nodes=2)
    named.add([(0, "rank0.pt")], 0, 0)
    assert not named.complete
    plain.add([(0, "model"), (0, "optimizer"), (1, "rng_#")], 0, 0)
    following, complete = plain.for_next_group(1).for_next_group(3), []
    for part in [(0, "model"), (1, "rng_#"), (2, "rng_#"), (0, "optimizer")]:
        following.add([part], 1, 1)
        complete.append(following.complete)
    assert complete == [False, False, False, True]


def test_a_node_that_was_late_once_is_still_waited_for():
    pattern, both = SavePattern(nodes=2), [(0, "a"), (1, "b")]
    for now, parts in enumerate([both, both[:1], both, both[:1]]):
        pattern.add(parts, 20 * now, 20 * now)
    assert not pattern.complete


def test_a_file_that_stays_open_through_saves_is_a_log():
    folder, seen = Folder(), []
    folder.open = {"state.db": False}
    for save in range(4):
        folder.write(f"step-{save}")
        seen.append([folder.settled(10 * save + moment) for moment in range(3)][-1])
    assert seen == [False, False, False, True]
    folder.open = {}
    folder.settled(50)
    assert not folder.settling.is_log("state.db")


def test_logs_push_no_save_out(storage):
    for number, has_save in enumerate([False, True, True, True, False, True, False, False]):
        catalog.Catalog(storage).commit(VersionInfo(run=1, number=number, has_save=has_save), Tree())
        catalog.Catalog(storage, 1).prune()
    assert [version.number for version in catalog.read(storage)[0]] == [7, 5, 3, 2]
    assert len(storage.keys("synced/versions")) == 4
