"""What a terminal is shown while a job runs."""

import contextlib
import io
import sys
import threading
from types import SimpleNamespace

import pytest
from rich.cells import cell_len
from rich.console import Console

from elastic_agent.cli.destination import Remote
from elastic_agent.cli.lookup import FoundJob
from elastic_agent.cli.render import display, following, live, panel
from elastic_agent.protocol.status import JobStatus, LogEntry, WorkerStatus

BARE = JobStatus(name="run", state="running", step=7)


def worker(number, **fields):
    place = {"node": f"node{number // 4}", "address": f"10.0.0.{number // 4}", "pid": None, "actor_pid": None}
    return WorkerStatus(id=number, state="training", rank=number, **place, **fields)


def shown(status, width=59, silence=None):
    lines = panel.lines(Console(file=io.StringIO()), status, silence, width)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def test_256_workers_fit_a_small_window():
    workers = [worker(n, instance_type="g5.12xlarge", spot=True, seconds_left=120 - n) for n in range(20)]
    workers += [worker(n, instance_type="g6.12xlarge", spot=False) for n in range(20, 256)]
    figures = {"samples_per_second": 12345.6, "seconds_left": 7400, "goodput": 0.973, "checkpoint_age": 12}
    cost = {"spend": 12.3, "on_demand_spend": 41, "budget": 200}
    place = {"step": 4200, "total_steps": 10000, "checkpoint_step": 4000, "world_size": 256, "workers": workers}
    metrics = {"lr": 0.001, "loss": None}
    lines = shown(JobStatus(name="run", state="running", reason="Why.", metrics=metrics, **figures, **cost, **place))
    assert lines.pop(2).endswith(" 42%, step 4200/10000, 2 h 3 min left")
    assert lines == [
        "run  running, world size 256",
        "Why.",
        "notices     10.0.0.4 preempted in 101 s",
        "            10.0.0.3 preempted in 105 s",
        "            and 3 more nodes",
        "metrics     loss not finite, lr 0.001",
        "speed       12,346 samples/s, goodput 97.3%",
        "checkpoint  step 4000, 12 s old",
        "spend       $12.30, budget $200.00 ($41.00 on demand)",
        "workers     59 nodes of g6.12xlarge on demand: 236 training",
        "            5 nodes of g5.12xlarge spot: 20 training",
    ]


def test_what_is_unknown_is_not_guessed():
    status = BARE.model_copy(update={"workers": (worker(0),)})
    assert shown(status)[1:] == ["progress    step 7", "checkpoint  none yet", "workers     10.0.0.0: 1 training"]
    assert "spend       unknown, budget $5.00" in shown(BARE.model_copy(update={"budget": 5}))
    assert shown(BARE, silence=20)[1].startswith("No news for 20 s")


@pytest.mark.parametrize("width", [1, 20, 59, 200])
def test_names_and_reasons_stay_text(width):
    odd = "[red]:x:\x1b[2J\n精度"
    lines = shown(BARE.model_copy(update={"metrics": {odd: 1.0}, "reason": odd * 10_000}), width)
    assert len(lines) < 14 and all(cell_len(line) <= width and line.isprintable() for line in lines)
    assert width < 59 or "metrics     [red]:x:\ufffd[2J 精度 1" in lines


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.saw_news = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "step 8" in text:
            self.saw_news.set()
        return super().write(text)


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "60", "LINES": "24", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    return Terminal()


def test_the_log_scrolls_above_a_view_that_ctrl_c_takes_away(terminal):
    with contextlib.redirect_stdout(terminal):
        with pytest.raises(KeyboardInterrupt), live.view(BARE, lambda: BARE.model_copy(update={"step": 8})):
            display.say("[bold]line\x1b[2J")
            assert terminal.saw_news.wait(60)
            raise KeyboardInterrupt
        assert sys.stdout is terminal
    _, *frames, left = terminal.getvalue().split("\r\x1b[J")
    assert left == "" and sum(frame.startswith("[bold]line\ufffd[2J\n") for frame in frames) == 1
    for frame in frames:  # The cursor goes back up by as many lines as the view took.
        assert frame.partition("\x1b[?7l")[2].count("\n") == 3 and frame.endswith("\r\x1b[3A")
        assert "\x1b[32m" not in frame


@pytest.mark.parametrize("dumb", [False, True])
def test_pipes_and_dumb_terminals_get_plain_lines(terminal, monkeypatch, dumb):
    monkeypatch.setenv(*(("TERM", "dumb") if dumb else ("FORCE_COLOR", "1")))
    with contextlib.redirect_stdout(terminal if dumb else io.StringIO()) as output, live.view(BARE, lambda: BARE):
        display.say("line")
    assert output.getvalue() == "line\n"


def test_the_view_finds_the_relay_that_replaces_a_dead_one():
    cluster = SimpleNamespace(
        status={"dead": BARE, "new": BARE.model_copy(update={"step": 8})}.get, find=lambda _: "new"
    )
    feed = following._RelayFeed(cluster, "run", "dead")
    assert [feed().step for _ in range(12)] == [7] * 11 + [8]


def test_watching_shows_only_new_lines_and_ends_with_the_cost(capsys):
    entries = [LogEntry(run=1, number=at, time=at, topic="info", text=f"at {at}") for at in (1, 3)]
    end = BARE.model_copy(update={"state": "succeeded", "spend": 1.5, "on_demand_spend": 4})
    cluster = SimpleNamespace(follow=lambda _, shape: entries, status=lambda _: end)
    job = FoundJob(BARE.model_copy(update={"updated": 2}), None, cluster, "relay", Remote("", None, "", ""))
    assert following.watch(job) == 0
    out = capsys.readouterr().out
    assert out.startswith("Job run: running\n") and "at 1" not in out
    assert out.endswith("at 3\nJob run succeeded after 7 steps.\nIt cost $1.50 ($4.00 on demand).\n")
