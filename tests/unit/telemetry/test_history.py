"""What the driver keeps of a job's past, on a clock that the test moves."""

import asyncio
import dataclasses
import math
import random
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from autoscaler.billing import Instance, Product
from autoscaler.node_types import MARKET_LABEL
from elastic_agent.control import actions, events
from elastic_agent.driver.journal import Journal, JournalRecord
from elastic_agent.driver.ray_pool import describe_machine
from elastic_agent.jobstore import runs
from elastic_agent.jobstore.history import reader
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.storage import job_storage
from elastic_agent.telemetry import collector, history_writer, job_log
from tests.unit.control.test_control import READY, Driver, node

FIXTURES = Path(__file__).parents[2] / "fixtures/format1"


class Chronicled(Driver):
    """One run, with the calls that the driver's loop makes."""

    def __init__(self, folder, monkeypatch, *nodes):
        self.storage = job_storage(str(folder), "job")
        self.run = runs.claim_run(self.storage, JobSpec(name="job", script="job.py"), str(folder))
        self.record, self._journal = JournalRecord.first(self.run, ""), Journal(folder / self.run.id)
        monkeypatch.setattr(collector, "time", SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now))
        self.now, self.actions = 0.0, []
        self._open({})
        self.see(*map(node, nodes))

    def _open(self, earlier):
        self.state = self.record.driver_state.state
        self.job_log = job_log.JobLog(self.storage, self.run, self.record.telemetry, earlier)
        self.collector = collector.MetricsCollector(self.run, self.state, self.job_log)

    def __call__(self, event):
        for action in (decided := super().__call__(event)):
            if isinstance(action, actions.Record):
                self.job_log.add(action.topic, action.text)
        if isinstance(event, events.Received):
            self.collector.hear(event.agent, event.message)
        elif isinstance(event, events.NodesSeen):
            self.collector.survey()
        else:
            self.collector.tick()
        return decided

    def start(self, *workers, step=0):
        self.greet(*workers)
        self.hear(m.Initialized(), *workers)
        self.hear(READY, *workers)
        source = "checkpoint" if step else "set-up"
        self.hear(m.Entered(generation=self.state.mode.generation, step=step, source=source), *workers)
        return self

    def log(self, step, *workers, **values):
        self.hear(m.Logged(rows=(m.Row(step=step, values=values),)), *workers)

    def steps(self, steps, *workers, seconds=1, **values):
        for step in steps:
            self.wait(seconds)
            self.log(step, *workers, **values)
            self.hear(m.Progress(step=step), *workers)
            self(events.Tick())

    def store(self, state="running"):
        self._journal.write(self.record, self.job_log)
        status = self.status.model_copy(update=self.collector.figures() | {"state": state, "updated": self.now})
        asyncio.run(self.job_log.store(status))
        return status

    def restart(self):
        self.record, earlier = self._journal.read()
        self._open(earlier)

    def metrics(self):
        found = reader.read_metrics(self.storage, pytest.fail)
        return {name: list(zip(series.steps, series.values, strict=True)) for name, series in found.items()}

    def shown(self):
        """By the rule of TensorBoard's reader: a session's start voids that step and later ones."""
        points = []
        for data in map(self.storage.get, self.storage.keys("tensorboard")):
            while data:
                length, head = struct.unpack("<QI", data[:12])
                body, (tail,) = data[12 : 12 + length], struct.unpack_from("<I", data, 12 + length)
                assert (head, tail) == (masked_crc32c(data[:8]), masked_crc32c(body))
                event, data = Event.FromString(body), data[16 + length :]
                if event.session_log.status == event.session_log.START:
                    points = [point for point in points if point[1] < event.step]
                points += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
        return {name: [point[1:] for point in points if point[0] == name] for name, _, _ in points}


@pytest.fixture
def run(tmp_path, monkeypatch):
    return lambda *nodes: Chronicled(tmp_path, monkeypatch, *nodes)


def test_steps_that_are_rolled_back_are_replaced_in_this_run_and_the_next(run):
    first = run("a", "b").start(1, 2)
    first.steps(range(1, 7), 1, 2, loss=1)
    first.log(5, 2, accuracy=1)
    first.store()
    first(events.AgentGone(1, "killed"))
    first(events.AgentGone(2, "killed"))
    first.see(node("c"))
    first.start(3, step=2).steps([3, 4, 5], 3, loss=2)
    first.store("cancelled")
    assert first.metrics() == first.shown() == {"loss": [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]}

    second = run("d").start(1, step=3)
    second.log(3, 1, accuracy=3)
    second.steps([4], 1, loss=3)
    status = second.store()
    assert second.metrics() == second.shown() == {"loss": [(1, 1), (2, 1), (3, 2), (4, 3)], "accuracy": [(3, 3)]}
    assert (status.run_id, status.goodput) == (first.run.id, 0)


def test_a_script_that_resumes_by_itself_shows_where_by_what_it_logs(run):
    job = run("a")
    job.greet(1)
    for step in range(5):
        job.log(step, 1, loss=1)
    job.hear(m.Exited(code=-9), 1)
    for step in (0, 3):
        job.log(step, 1, loss=2)
    job.store()
    assert job.state.mode.generation == 2
    assert job.metrics() == job.shown() == {"loss": [(0, 1), (1, 1), (2, 1), (3, 2)]}


def test_the_time_is_accounted_for_and_each_node_has_its_span(run):
    job = run("a", "b", "c")
    job.wait(5)
    job.start(1, 2, 3).steps(range(1, 5), 1, loss=0)
    assert [job.store().samples_per_second, job.store().seconds_left] == pytest.approx([12, 20])
    job.wait(3.5, silent=[3])
    job.see(node("a"), node("b"))
    job.enter()
    job.steps([5, 6], 1, loss=0)
    job.hear(m.NoticeReport(seconds_left=100), 1)
    job(events.AgentGone(1, "killed"))
    job(events.AgentGone(2, "killed"))
    job.see()
    for tried in list(job.state.agents):
        job(events.AgentGone(tried, "no such node"))
    job.wait(7)
    job.see(node("d"))
    job.wait(2)
    job.start(*job.state.agents, step=4).steps([5, 6, 7], *job.state.agents, loss=0)
    status = job.store()

    timeline = reader.read_timeline(job.storage, pytest.fail)
    spent = {"training": 7, "redone": 2, "stalled": 3.5, "waiting": 7, "starting": 7}
    assert timeline.time_spent.model_dump() == pytest.approx(spent, abs=0.25)
    assert status.goodput == pytest.approx(7 / 12.5, abs=0.02)
    assert [each.size for each in timeline.world_sizes] == [3, 2, 1, 0, 1, 0]
    assert [(span.node, round(span.start, 1), round(span.end, 1), span.ending) for span in timeline.nodes] == [
        ("a", 0, 14.5, "preempted"),
        ("b", 0, 14.5, "lost"),
        ("c", 0, 12.5, "lost"),
        ("d", 21.5, 26.5, None),
    ]
    assert [entry.topic for entry in timeline.events].count("loss") == len(timeline.preemptions) == 3


@pytest.mark.parametrize("seed", range(3))
def test_outages_and_restarts_of_the_driver_lose_and_repeat_nothing(run, monkeypatch, seed):
    def fail_now_and_then(*args, **options):
        if chance.random() < 0.3:
            raise StorageError("is cut off")
        return put(*args, **options)

    monkeypatch.setattr(history_writer, "OBJECT_VALUES", 7)
    job, chance = run("a").start(1), random.Random(seed)
    put = job.storage.put
    with monkeypatch.context() as outages:
        outages.setattr(job.storage, "put", fail_now_and_then)
        for step in range(1, 41):
            job.log(step, 1, up=step, down=-step)
            if chance.random() < 0.5:
                try:
                    job.store()
                except StorageError:
                    job.restart()
    job.store()
    expected = {name: [(step, sign * step) for step in range(1, 41)] for name, sign in (("up", 1), ("down", -1))}
    assert job.metrics() == job.shown() == expected
    assert len(job.job_log.buffers["points"].between(0, job.record.telemetry.points)) < 4


def test_a_long_outage_costs_the_oldest_rows_and_says_so(run, monkeypatch):
    monkeypatch.setattr(job_log, "MOST_VALUES", 3)
    job = run("a").start(1)
    job.store()
    for step in range(1, 9):
        job.log(step, 1, loss=0)
    job.store()
    job.store()
    assert job.metrics() == {"loss": [(6, 0), (7, 0), (8, 0)]}
    assert job.job_log.after(0)[-1].text == "Storage fell so far behind that 5 rows of metrics were dropped."


def test_odd_numbers_and_names_break_nothing(run, monkeypatch):
    monkeypatch.setattr("elastic_agent.protocol.history.MOST_METRICS", 3)
    job = run("a").start(1)
    job.log(1, 1, **{"x" * 201: 0, "nan": None, "<b>\n\udcff": 1, "huge": 1e300, "fourth": 4})
    job.log(2**70, 1, huge=1)
    assert list(job.store().metrics) == list(job.metrics()) == ["nan", "<b>\n\udcff", "huge"]
    assert math.isnan(job.metrics()["nan"][0][1]) and math.isnan(job.shown()["nan"][0][1])
    assert (job.metrics()["huge"], job.shown()["huge"]) == ([(1, 1e300)], [(1, math.inf)])
    assert [entry.topic for entry in job.job_log.after(0) if "left out" in entry.text] == ["warning"]


@pytest.mark.parametrize(("folder", "read"), [("metrics", reader.read_metrics), ("timeline", reader.read_timeline)])
def test_a_damaged_object_is_named_and_a_newer_one_refused(run, folder, read):
    job, warnings = run("a").start(1), []
    job.log(1, 1, loss=1)
    job.store()
    data = job.storage.get(key := job.storage.keys(folder)[0])
    job.storage.put(key, data[:-3])
    read(job.storage, warnings.append)
    assert warnings == [f"{job.storage.url}/{key} is damaged, and is left out."]
    job.storage.put(key, data.replace(b'"format":1', b'"format":2', 1))
    with pytest.raises(ElasticError, match="Upgrade"):
        read(job.storage, pytest.fail)


def test_ec2_says_what_a_node_is_after_the_job_has_taken_it(run):
    job, instance = run("a"), Instance("i-1", "a", Product("g6.xlarge", "us-east-1b"), 5, zone="us-east-1b")
    assert describe_machine(None, {MARKET_LABEL: "on-demand"}).spot is False
    job.see(dataclasses.replace(node("a"), machine=describe_machine(instance, {})))
    [worker], [span] = job.store().workers, reader.read_timeline(job.storage, pytest.fail).nodes
    assert (worker.instance_type, worker.spot) == (span.instance_type, span.spot) == ("g6.xlarge", True)
    assert (span.zone, span.launched) == ("us-east-1b", 5)


def test_a_job_from_before_the_history_has_its_events():
    storage = job_storage(str(FIXTURES), "elastic")
    timeline = reader.read_timeline(storage, pytest.fail)
    assert "World size 2 at step 0." in [entry.text for entry in timeline.events]
    assert (timeline.nodes, timeline.time_spent.goodput, reader.read_metrics(storage, pytest.fail)) == ([], None, {})
