"""What rank 0's successor adds to the files that it has been given."""

import pytest

from elastic_agent.integrations.in_place.appends import Appends


@pytest.fixture
def ranks(tmp_path):
    for name in ("first", "next"):
        (tmp_path / name).mkdir()
    return Appends(str(tmp_path / "first")), Appends(str(tmp_path / "next"))


def write(tmp_path, rank_0, text):
    (file := tmp_path / "first/log").write_text(text)
    return rank_0.collect([str(file.resolve())])


@pytest.mark.parametrize(
    ("stored", "result"),
    [("1\n", "1\n22\n3\n"), ("1\n2", "1\n22\n3\n"), ("1\n22\n3\n4\n", "1\n22\n3\n4\n"), ("9\n", "9\n"), ("", "")],
)
def test_the_rows_that_were_not_stored_are_added_once(tmp_path, ranks, stored, result):
    rank_0, successor = ranks
    assert write(tmp_path, rank_0, "1\n") is None
    for text in ("1\n22\n", "1\n22\n", "1\n22\n3\n"):
        successor.keep(write(tmp_path, rank_0, text))
    (file := tmp_path / "next/log").write_text(stored)
    successor.make_up()
    assert file.read_text() == result


@pytest.mark.parametrize("text", ["2\n3\n", "", "1\n" + "x" * 2**21], ids=["rewritten", "emptied", "large"])
def test_any_other_change_must_be_stored(tmp_path, ranks, text):
    write(tmp_path, ranks[0], "1\n")
    assert write(tmp_path, ranks[0], text) is None
