"""--notify reaches the driver from every way to submit, and never reaches storage."""

import getpass
import sys
from pathlib import Path

import pytest

from elastic_agent.client import options, submitting
from elastic_agent.protocol.errors import ElasticError
from tests.unit.client.test_sending import cluster  # noqa: F401

URL = "https://hooks.example.invalid/services/T0/B0/sEcReT"


@pytest.mark.parametrize("typed", [URL, f" {URL}\r\n", f"<{URL}>"])
def test_ways_to_type_it(typed):
    assert options.webhook(typed) == URL


@pytest.mark.parametrize(
    "typed", ["", "h.invalid/sEcReT", "file:///sEcReT", "https://h:sEcReT/", f"{URL} x", "http://["]
)
def test_a_mistake_is_refused_without_being_repeated(typed):
    with pytest.raises(ElasticError, match="takes a webhook's URL") as caught:
        options.webhook(typed)
    assert "sEcReT" not in str(caught.value)


@pytest.mark.parametrize("given", [("--notify", URL), ("--config", "job.yaml")])
def test_it_is_not_stored_even_from_a_file_that_spells_it_out(cluster, given):  # noqa: F811
    Path("job.yaml").write_text(f"notify: {URL}")
    Path("other.yaml").write_text(f"script: job.py\nnotify: {URL}2")
    Path("run.sh").write_text(f"elastic-train submit job.py --notify {URL}")
    Path("notes.ipynb").write_text(" " * 2**20 + URL)
    cluster.run("submit", *given)
    assert "notes.ipynb" in cluster.package.selection.inventory.private
    assert cluster.package.submission.notify == URL
    assert b"sEcReT" not in cluster.stored_bytes() and "sEcReT" not in repr(cluster.package)


def test_a_script_that_spells_it_out_is_refused(cluster, monkeypatch):  # noqa: F811
    monkeypatch.setattr(submitting, "connect", lambda spec: (spec, {}))
    Path("job.py").write_text(f"HOOK = {URL!r}")
    with pytest.raises(ElasticError, match=r"job\.py spells out the --notify URL.*--env") as caught:
        submitting.pack("job.py", notify=URL)
    assert "sEcReT" not in str(caught.value)


def test_python_takes_it_too(cluster, monkeypatch):  # noqa: F811
    monkeypatch.setattr(submitting, "connect", lambda spec: (spec, {}))
    assert submitting.pack("job.py", notify=URL).submission.notify == URL


def test_resume_takes_it_again_asks_for_it_or_warns(cluster, capsys, monkeypatch):  # noqa: F811
    def resume(*args):
        assert cluster.run("resume", *args) == revision
        return cluster.package.submission.notify, "posts nothing" in capsys.readouterr().err

    revision = cluster.run("submit", "--notify", URL)
    assert resume("--notify", f"{URL}2") == (f"{URL}2", False)
    assert resume("--notify", "None") == (None, False)
    assert resume() == (None, False)

    cluster.run("submit", "--notify", URL)
    with monkeypatch.context() as terminal:
        terminal.setattr(sys.stdin, "isatty", lambda: True)
        terminal.setattr(getpass, "getpass", lambda prompt: URL)
        assert resume() == (URL, False)
    assert resume() == (None, True)
    assert cluster.changes == ["The last run had --notify, and this one has not."]
    assert b"sEcReT" not in cluster.stored_bytes()
