"""A folder that mirrors a listing of objects."""

import fcntl
import shutil
import threading
from types import SimpleNamespace

import pytest

from elastic_agent.protocol.errors import StorageError, UsageError
from elastic_agent.storage import mirror
from elastic_agent.storage.files import File


class Source:
    def __init__(self, parent):
        self.folder, self.aside, self.before_read = parent / "node/data", parent / "aside", lambda name, start: None
        self.aside.mkdir()

    def copy(self, objects):
        """Returns the names that were read."""

        def read(file, start, stop):
            assert not self.folder.exists() or not any(self.folder.iterdir())
            self.before_read(file.name, start)
            names.add(file.name)
            return objects[file.name][start:stop]

        names = set()
        listed = [File(name, f"s3://b/{name}", len(data), data.hex(), 10**18) for name, data in objects.items()]
        mirror.Mirror(listed, self.folder, self.aside).fill(read)
        return names

    def contents(self):
        found = {str(path.relative_to(self.folder)): path for path in self.folder.rglob("*")}
        return {name: path.read_bytes() if path.is_file() else None for name, path in found.items()}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "PART_BYTES", 4)
    return Source(tmp_path)


def test_the_parts_of_a_file_are_read_at_the_same_time(source):
    together = threading.Barrier(3, timeout=30)
    source.before_read = lambda name, start: together.wait()
    source.copy({"a": b"0123456789"})
    assert source.contents() == {"a": b"0123456789"}


def test_odd_keys_stay_inside_the_folder(source):
    source.copy({"/etc/x": b"1", "a//./b c": b"2", "a": b"", "empty": b"", "..é": b"3"})
    assert source.contents() == {"etc": None, "etc/x": b"1", "a": None, "a/b c": b"2", "empty": b"", "..é": b"3"}


@pytest.mark.parametrize(
    ("names", "error"),
    [
        (["../x"], "no file inside"),
        (["a/../../x"], "no file inside"),
        (["."], "no file inside"),
        (["a/b", "a//b"], "the same file"),
        (["a", "a/b/c"], "both a file and a folder"),
    ],
)
def test_keys_with_no_place_in_the_folder_are_refused_before_anything_is_written(source, tmp_path, names, error):
    with pytest.raises(UsageError, match=error):
        source.copy(dict.fromkeys(names, b"1"))
    assert list(tmp_path.rglob("*")) == [source.aside]


def test_an_interrupted_copy_is_not_in_place_and_goes_on_without_trusting_a_file_with_a_hole(source):
    def fail_the_first_part(name, start):
        together.wait()
        if (name, start) == ("large", 0):
            raise StorageError("cut off")

    objects, together = {"small": b"1", "large": b"01234567"}, threading.Barrier(3, timeout=30)
    source.before_read = fail_the_first_part
    with pytest.raises(StorageError):
        source.copy(objects)
    assert not source.folder.exists() and (source.aside / "partial/large").stat().st_size == 8
    source.before_read = lambda name, start: None
    assert source.copy(objects) == {"large"}
    assert source.contents() == objects


def test_room_is_checked_before_the_first_read(source, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=mirror.SPARE_BYTES))
    source.before_read = lambda name, start: pytest.fail("It read.")
    with pytest.raises(UsageError, match=r"the disk has 1\.0 GB free\. Give the nodes larger disks"):
        source.copy({"a": b"1"})


def test_a_later_copy_reads_only_what_differs_and_removes_only_its_own_files(source):
    source.copy(objects := {"same": b"1", "changed": b"2", "lost": b"3", "class/gone": b"4"})
    assert source.copy(objects) == set()
    (source.folder / "lost").unlink()
    assert source.copy(objects := {"same": b"1", "changed": b"5", "lost": b"3"}) == {"changed", "lost"}
    assert source.contents() == objects


@pytest.mark.parametrize("later", [{"d/a": b"1"}, {"d/a": b"2"}, {"b": b"2"}])
@pytest.mark.parametrize("mine", ["d/a", "d/other", "other"])
def test_the_users_files_in_the_folder_of_an_earlier_copy_are_neither_touched_nor_taken_for_data(source, mine, later):
    source.copy({"d/a": b"1"})
    (source.folder / "d/a").unlink()  # The folder keeps its inode number, as one that is made anew may.
    (source.folder / mine).write_bytes(b"x")
    with pytest.raises(UsageError, match=f"holds '{mine}', which --data did not put there"):
        source.copy(later)
    assert source.contents() == {"d": None, mine: b"x"}


def test_a_folder_that_holds_other_files_or_is_being_read_is_left_alone(source):
    source.folder.mkdir(parents=True)
    (source.folder / "mine").touch()
    with pytest.raises(UsageError, match="did not put there"):
        source.copy({"a": b"1"})
    (source.folder / "mine").unlink()
    source.copy({"a": b"1"})
    with (source.aside / mirror.READERS_LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        assert source.copy({"a": b"1"}) == set()
        with pytest.raises(UsageError, match="Another job is using"):
            source.copy({"a": b"2"})
    assert source.contents() == {"a": b"1"}


def test_a_mount_point_is_refused_before_the_first_read(source, monkeypatch):
    monkeypatch.setattr(type(source.folder), "is_mount", lambda path: path == source.folder)
    with pytest.raises(UsageError, match="Give a FOLDER inside it"):
        source.copy({"a": b"1"})
    assert not any(source.aside.iterdir())


def test_nothing_is_written_through_a_link_that_a_script_left(source, tmp_path):
    source.copy({"a": b"1"})
    (outside := tmp_path / "outside").mkdir()
    (source.folder / "b").symlink_to(outside)
    with pytest.raises(UsageError, match="holds 'b'"):
        source.copy({"b/c": b"1"})
    assert not any(outside.iterdir())
