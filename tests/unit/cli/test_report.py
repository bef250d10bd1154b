"""The report's page, as a browser would parse it."""

import math
import random
import re
import select
import shutil
import socket
import sys
from array import array
from html.parser import HTMLParser

import numpy as np
import pytest

from elastic_agent.cli import main
from elastic_agent.cli.render.html import columns
from elastic_agent.cli.render.html.document import render
from elastic_agent.cli.render.html.past import Past
from elastic_agent.cli.render.html.time_axis import TimeAxis
from elastic_agent.jobstore.history.reader import Timeline
from elastic_agent.jobstore.history.series import Series
from elastic_agent.protocol.history import NodeSpan, WorldSize
from elastic_agent.protocol.status import JobStatus, LogEntry, Spending, TimeSpent
from tests.unit.telemetry.test_history import FIXTURES, Chronicled

START, HOUR = 1_750_000_000, 3600


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(re.sub(r"(?s)<style>.*?</style>", "", page, count=1))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():  # The rest is the template's indentation.
            self.text += data

    def paths(self, kind):
        return [found["d"] for tag, found in self.tags if tag == "path" and found["class"] == kind]


def points(path):
    return np.array(re.findall(r"-?\d+", path), int).reshape(-1, 2)


def made_up(metrics, preemptions=0, event="Lost a worker.", **fields):
    """One run of an hour."""
    spent = TimeSpent(training=3000, redone=200, stalled=0.4, waiting=300, starting=99.6)
    defaults = {"name": "job", "state": "succeeded", "updated": START + HOUR, "run_id": "x", "time_spent": spent}
    status, timeline = JobStatus(**defaults | fields), Timeline({}, [], [WorldSize(time=START, step=0, size=4)], [])
    timeline.runs[1] = status
    for number in range(preemptions):
        when, ending = START + HOUR * (number + 0.5) / preemptions, "preempted" if number % 3 else "lost"
        timeline.nodes.append(NodeSpan(node=str(number), address=event, start=START, end=when, ending=ending))
        timeline.events.append(LogEntry(run=1, number=number, time=when, topic="loss", text=event))
        timeline.world_sizes.append(WorldSize(time=when, step=0, size=3 + number % 2))
    timeline.world_sizes.append(WorldSize(time=START + HOUR, step=0, size=0))

    def series(values):
        steps, times = np.arange(1, len(values) + 1), np.linspace(START, START + HOUR, len(values))
        return Series(*(array(each.dtype.char, each.tobytes()) for each in (steps, times, np.array(values, float))))

    return Past(status, timeline, {name: series(values) for name, values in metrics.items()}, START + HOUR + 5)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["elastic-train", "report", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            main.main()
        return ending.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


def test_a_stored_job_is_reported_without_its_cluster_and_despite_damage(cli, tmp_path, monkeypatch):
    run = Chronicled(tmp_path / "runs", monkeypatch, "a", "b").start(1, 2)
    run.steps(range(1, 7), 1, 2, accuracy=0.5, loss=0.25)
    run.store()
    with socket.create_server(("127.0.0.1", 0)) as dashboard, monkeypatch.context() as patch:
        patch.setenv("RAY_ADDRESS", f"http://127.0.0.1:{dashboard.getsockname()[1]}")
        assert cli("job", "--storage", "runs") == (0, "Wrote job.html.\n")
        assert not select.select([dashboard], [], [], 0)[0]
    page = Parsed((tmp_path / "job.html").read_text())
    assert re.search("No: it failed.*Step 6.*loss 0.25.*silent.*No preemptions.*World size.*accuracy", page.text)
    run.storage.put(run.storage.keys("metrics")[0], b"damaged")
    code, said = cli("job", "--storage", "runs")
    assert code == 0 and "is damaged" in said and "is damaged" in (tmp_path / "job.html").read_text()


def test_a_job_from_before_there_was_a_history(cli, tmp_path):
    shutil.copytree(FIXTURES / "elastic", tmp_path / "runs/old")
    (tmp_path / "cluster.yaml").write_text("[broken, and not needed")
    assert cli("old", "--storage", "runs", "-o", "new/Old.HTML")[0] == 0
    page = Parsed((tmp_path / "new/Old.HTML").read_text())
    assert re.search("Step 5 of 12.*Not recorded.*kept no history.*World size 2", page.text, re.DOTALL)
    assert not page.paths("line")


def test_an_unchanged_script_from_before_there_was_a_history(cli, tmp_path):
    shutil.copytree(FIXTURES / "synced", tmp_path / "runs/old")
    assert cli("old", "--storage", "runs")[0] == 0
    assert re.search(r"Not recorded.*cost\?unknown.*kept no history", Parsed((tmp_path / "old.html").read_text()).text)


def test_a_job_that_took_no_step(cli, tmp_path, monkeypatch):
    run = Chronicled(tmp_path / "runs", monkeypatch)
    run.wait(3)
    run.store("cancelled")
    assert cli("job", "--storage", "runs")[0] == 0
    text = Parsed((tmp_path / "job.html").read_text()).text
    assert re.search("No: cancelledNo step.*s waiting for nodes.*No metrics are stored", text, re.DOTALL)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("mine.html", "is not a report"),
        ("job.py", "name of an .html file"),
        (".", "name of an .html file"),
        ("mine.html/in.html", "is a file"),
        ("s3://bucket/a.html", "on this machine"),
        ("fine.html", "There is no job named job"),
    ],
)
def test_bad_input_changes_nothing(cli, tmp_path, output, message):
    (tmp_path / "mine.html").write_text("<!DOCTYPE html><p>Mine")
    code, said = cli("job", "--storage", "runs", "-o", output)
    assert code == 1 and message in said
    assert [file.read_text() for file in tmp_path.iterdir()] == ["<!DOCTYPE html><p>Mine"]


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"spend": 30, "on_demand_spend": 120}, r"\$30.00Saved \$90.00 \(75%\)On demand: \$120.00"),
        ({"spend": 3, "on_demand_spend": 2}, r"\$1.00 more than on demand"),
        ({"spend": 0, "on_demand_spend": 0}, r"Saved \$0.00On"),
        ({"spend": 3, "budget": 9}, r"\$3.00Saving: unknownOn demand: unknown Budget: \$9.00"),
        (Spending(known=7, on_demand=14).figures(), r"cost\?\$7.00Saved \$7.00 \(50%\)"),
        (Spending(known=7, whole=False, on_demand=20).figures(), r"cost\?unknownAt least \$7.00.*Saving: unknown"),
        ({}, r"3 preemptions2 with notice, 1 without notice 0.4 s stalled.*83.3% of 1 h 0 min.*cost\?unknown"),
        ({"state": "running", "step": 2, "world_size": 4}, "Yes, trainingStep 2 4 workers loss 1, logged 5 s ago"),
        ({"state": "waiting", "reason": "No node."}, "No: waitingNo step yet.*No node.What"),
        ({"state": "failed", "reason": "It exited.\nline 3\nKeyError"}, "It exited.\nKeyErrorWhat.*in full.*\nline 3"),
    ],
)
def test_the_three_answers(fields, told):
    assert re.search(told, Parsed(render(made_up({"lr": [3, 3], "loss": [2, 1]}, 3, **fields))).text)


def test_each_of_a_few_preemptions_is_marked_at_its_time():
    page = Parsed(render(made_up({"loss": [2, 1]}, 5)))
    marks = [found["style"] for _, found in page.tags if "Lost a worker." in found.get("title", "")]
    assert sorted(marks) == [f"left:{place}.00%" for place in (10, 30, 50, 70, 90)]
    assert "M0 1000H0V0H100V250H300V0H500V250H700V0H900V250H1000V1000" in page.paths("line")


def test_no_curve_is_drawn_across_a_time_with_no_workers():
    past = made_up({"loss": np.linspace(2, 1, 1000)})
    past.timeline.world_sizes[1:1] = (
        WorldSize(time=START + share * HOUR, step=0, size=size) for share, size in ((0.4, 0), (0.6, 4))
    )
    for column in past.metrics["loss"].columns():
        del column[400:600]
    before, after = map(points, Parsed(render(past)).paths("line")[0].split("M")[1:])
    assert (before[-1, 0], after[0, 0]) == (400, 600)


def test_a_running_jobs_world_size_does_not_end_at_zero():
    assert "M0 1000H0V0H1000V0" in Parsed(render(made_up({}, state="running", world_size=4))).paths("line")


def test_a_million_steps_make_a_small_page_that_keeps_a_spike_and_counts_every_preemption():
    loss = np.random.default_rng(0).uniform(1, 2, 1_000_000)
    loss[700_000] = 8
    past = made_up({"loss": loss}, 3000)
    past.timeline.events.insert(0, LogEntry(run=1, number=-1, time=START, topic="failure", text="An early bug."))
    page = Parsed(text := render(past))
    assert len(text) < 150_000
    assert [x for x, y in points(page.paths("band")[0]) if y < 700] == [700]
    assert "highest 8 at step 700,001" in page.text and "An early bug." in page.text
    bars = (re.match(r"(\d+) from", found.get("title", "")) for _, found in page.tags)
    assert sum(int(bar[1]) for bar in bars if bar) == 3000 + 1


def test_a_constant_is_called_one():
    assert "lr3never changed" in Parsed(render(made_up({"lr": [3, 3]}))).text


def test_columns_keep_their_extremes_in_any_order():
    found = columns.reduce(np.array([1, 0, 0.9, 0.1]), np.array([5.0, 1, -3, 2]), 2)
    assert np.array(found).tolist() == [[0, 1], [1, -3], [1.5, 1], [2, 5]]


def test_any_numbers_are_drawn_inside_their_chart():
    chance = random.Random(0)
    odd = [0, 1, -1, 1 + 1e-15, 1 + 1e-8, 1e-4, 40, 5e-324, 1e-280, 1.7e308, -1.7e308, math.nan, math.inf, -math.inf]
    for _ in range(10):
        metrics = {str(name): chance.choices(odd, k=chance.randint(1, 4)) for name in range(25)}
        with np.errstate(over="raise", invalid="raise", divide="raise"):
            page = Parsed(render(made_up(metrics)))
        curves = [path for path in page.paths("line") if "H" not in path]
        assert len(curves) == sum(any(map(math.isfinite, values)) for values in metrics.values())
        assert all(points(path).min() >= 0 and points(path).max() <= 1000 for path in curves)


def test_a_loss_that_is_no_longer_finite_is_on_the_first_screen():
    text = Parsed(render(made_up({"loss": [math.nan, 1, math.inf, math.nan]}))).text
    assert re.search("loss has not been finite since step 3What happened.*3 times, first at step 1", text)


def test_days_between_runs_are_cut_out():
    past = made_up({"loss": [3, 2, 1, 0.5]})
    later = START + 100 * HOUR
    past.timeline.runs[2] = past.status.model_copy(update={"updated": later + HOUR})
    past.metrics["loss"].times[2:] = array("d", [later, later + HOUR])
    assert TimeAxis(past).pauses == [pytest.approx((0.4875, 0.5125, 99 * HOUR))]
    page = Parsed(render(past))
    assert page.paths("line")[0].count("M") == 2 and "between runs (4 d 3 h, cut out)" in page.text


def test_a_jobs_own_text_stays_text_and_the_page_needs_nothing_else():
    text = "\"'></title></style></svg><img src=x>&amp;"
    metrics = {f"{text}{number}\x00\ud800": [1, 2] for number in range(30)}
    page = render(made_up(metrics, 1, event=text, name=text, reason=f"{text}\n\n{text}"))
    parsed = Parsed(page.encode().decode())
    assert all(f"{text}{number}\ufffd\ufffd" in parsed.text for number in range(30))
    assert not {"img", "script", "link"} & {tag for tag, _ in parsed.tags}
    assert not any({"src", "href"} & found.keys() for _, found in parsed.tags)
    assert "url(" not in page and "@import" not in page
