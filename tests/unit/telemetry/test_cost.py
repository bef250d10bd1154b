"""What a job spends and when its budget stops it, on a clock that the test moves."""

import dataclasses
import math
import pickle
import random
import time

import pytest

from autoscaler.billing import Billing, Instance, Product, Quote
from autoscaler.demand import Grant
from elastic_agent.cli import app
from elastic_agent.cli.commands import submit
from elastic_agent.cli.render import display, phrases
from elastic_agent.client import options, submitting
from elastic_agent.control import actions, budget, events
from elastic_agent.jobstore import runs, stored_code
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import CANCEL_DEADLINE, JobSpec
from elastic_agent.protocol.status import JobStatus, Spending
from elastic_agent.storage import job_storage
from elastic_agent.telemetry.cost import InstanceTime, Meter
from tests.unit.control.test_control import Driver, node

HOUR, IDLE = 3600, 120
HEAD, EAST, WEST = Product("m5.large"), Product("g6.xlarge", "a"), Product("g6.xlarge", "b")
PRICES = {HEAD: 0.1, EAST: 1.0, WEST: 2.0, EAST.on_demand: 5.0}


class Job(Driver):
    """Each node is an instance of the same name, beside a head that has been up for a day."""

    def __init__(self, *nodes, before=None, prices=PRICES, **spec):
        self.meter, self.nodes, self.changes, self.jobs, self.trouble = Meter(before), nodes, {}, 1, {}
        self.prices = prices
        self.instances = [Instance("head", "head", HEAD, -24 * HOUR, head=True)]
        self.instances += [Instance(each.id, each.address, EAST, -HOUR) for each in nodes]
        super().__init__(*nodes, **spec)
        self.spend(0)

    def spend(self, seconds, every=60):
        for _ in range(max(1, seconds // every)):
            self.now += min(seconds, every)
            quotes = {
                product: Quote(((-math.inf, price), *self.changes.get(product, ())), self.now)
                for product, price in self.prices.items()
            }
            billing = dataclasses.replace(Billing(IDLE, 4, self.now, tuple(self.instances), quotes), **self.trouble)
            self(events.NodesSeen(self.nodes, Grant(jobs=self.jobs, billing=billing)))
            self(self.meter.read(self.state, self.now))
        return self.meter.spending

    @property
    def warnings(self):
        return [action.text for action in self.did(actions.Record) if action.topic == "warning"]


def test_it_pays_for_the_head_and_for_boots_and_idling_at_each_zones_price_of_the_time():
    job = Job(node("a")).train(1)
    job.spend(HOUR)
    job.instances.append(Instance("never joins", None, WEST, HOUR + 20))
    job.spend(HOUR)
    job.changes[EAST] = [(2 * HOUR - 300, 4.0)]  # Published late.
    job.meter = pickle.loads(pickle.dumps(job.meter))
    job.instances.pop()
    job.spend(HOUR)
    job(events.Received(1, m.Refused(reason="no")))
    spending = job.spend(0)
    a, other = 2 * HOUR - 300 + 4 * (300 + HOUR + IDLE), HOUR - 20
    assert spending.whole and spending.known == pytest.approx(0.3 + (a + 2 * other) / HOUR)
    assert spending.on_demand == pytest.approx(0.3 + 5 * (3 * HOUR + IDLE + other) / HOUR)
    assert job.spend(HOUR) == spending


def test_jobs_that_share_nodes_pay_the_bill_once():
    shared, own = node("shared", 16, 4), node("own", 4, 1)
    jobs = Job(shared, max_workers=1), Job(own, shared, max_workers=4)
    jobs[0].instances = jobs[1].instances
    jobs[0].nodes = jobs[1].nodes = [dataclasses.replace(each, free_cpus=0, free_gpus=0) for each in (shared, own)]
    for job in jobs:
        job.jobs, job.meter = 2, Meter()
        job.spend(0)
    assert [job.spend(HOUR).known for job in jobs] == pytest.approx([0.05 + 0.25, 0.05 + 0.75 + 1])
    for job in jobs:  # The second job has let a node go, and pays while it idles.
        job.nodes = [job.nodes[0], own]
        job.state.retry_at["own"] = math.inf
    del jobs[1].state.agents[1]
    assert [job.spend(HOUR).known for job in jobs] == pytest.approx([0.6, 3.6])


def test_settling_changes_no_total_and_keeps_the_tab_short():
    rng, used, exact, changes = random.Random(0), InstanceTime(), 0.0, [(0, 1.0)]
    for start in range(0, 6 * HOUR, 60):
        if rng.random() < 0.1:
            changes.append((start, rng.uniform(0.5, 2)))
        used.add(EAST, start, start + 60, instances := rng.randint(0, 8) / 2)
        exact += instances * changes[-1][1] / 60
        used.settle({EAST: Quote(tuple(each for each in changes if each[0] <= max(0, start - 600)), start)})
    assert used.total({EAST: Quote(tuple(changes))}) == (pytest.approx(exact), set())
    assert len(used.open[EAST]) < 20


@pytest.mark.parametrize("quote", [Quote(((1, 1.0),)), Quote(((0, 1.0),), as_of=10)])
def test_a_price_is_not_stretched_over_time_that_it_does_not_cover(quote):
    (used := InstanceTime()).add(EAST, 0, 2 * HOUR, 1)
    used.settle({EAST: quote})
    assert used.total({EAST: quote})[1] == {EAST}


def test_spend_is_unknown_until_a_missing_price_comes_and_then_right():
    job = Job(node("a"), prices={product: price for product, price in PRICES.items() if product != WEST})
    job.instances.append(Instance("b", "b", WEST, 0))
    status = job.status.model_copy(update=job.spend(HOUR).figures())
    assert phrases.spend(status) == "unknown, at least $1.10 ($10.10 on demand)"
    assert job.warnings == ["The job's spend is unknown: there is no price for g6.xlarge spot in b."]
    job.prices = PRICES
    assert job.spend(HOUR).figures()["spend"] == pytest.approx(6.2)
    job.trouble = {"listed_at": None, "instances": (), "quotes": {}}  # The fleet has restarted.
    assert job.spend(60).figures()["spend"] == pytest.approx(6.2 + 3.1 / 60)
    assert job.state.cancelled_at is None


@pytest.mark.parametrize("late_nodes", [0, 3])
def test_a_budget_covers_the_slowest_last_save_and_nodes_that_come_meanwhile(late_nodes):
    job = Job(node("a"), before=Spending(known=1.6), budget=2, max_workers=1 + late_nodes).train(1)
    while job.state.cancelled_at is None:
        job.spend(10)
    assert job.sent(m.Save)[-1][1].halt and job.status.state == "stopping"
    job.instances += [Instance(f"late {n}", None, EAST, job.now) for n in range(late_nodes)]
    spending = job.spend(int(CANCEL_DEADLINE) + 2, every=2)
    assert job.status.state == "cancelled" and "such as --budget 4:" in job.status.reason
    assert 1.9 < spending.known <= 2


def test_a_budget_leaves_time_and_money_for_a_long_upload():
    job = Job(node("a"), before=Spending(known=1.2), budget=2, max_workers=1).train(1)
    job.state.checkpoints.duration = 200
    while job.state.cancelled_at is None:
        job.spend(10)
    job.spend(590, every=2)
    assert job.status.state == "stopping"
    assert 1.9 < job.spend(12, every=2).known <= 2 and job.status.state == "cancelled"


def test_a_driver_stores_its_spend_and_asks_for_no_node_once_its_budget_is_used_up(stage, monkeypatch):
    head, booting = Instance("head", "head", HEAD, 0, head=True), Instance("a", None, EAST, 0)
    quotes = {product: Quote(((0, 3.6),)) for product in PRICES}
    stage.grant = Grant(billing=Billing(10_000, 1, time.time(), (head, booting), quotes))
    first = stage.run("job.py", nodes="", budget=5)
    assert (first.state, first.budget, runs.read_status(stage.storage)) == ("cancelled", 5, first)
    assert first.spend == first.on_demand_spend >= 10
    monkeypatch.setattr(stage, "survey", pytest.fail)
    again = stage.run("job.py", nodes="", budget=15)
    assert again.spend == first.spend and "budget of $15.00 is used up" in again.reason


@pytest.mark.parametrize("trouble", [{"quotes": {}}, {"listed_at": None, "instances": ()}])
def test_a_budget_with_no_price_on_aws_warns_and_then_stops(trouble):
    job = Job(node("a"), budget=200).train(1)
    job.meter, job.trouble = Meter(), trouble | {"problem": "AWS refuses"}
    job.spend(int(budget.BLIND_FOR))
    assert job.state.cancelled_at is None and "AWS refuses. Its budget cannot be kept" in job.warnings[0]
    assert not job.spend(300).whole
    assert job.status.state == "cancelled" and "AWS refuses. Put that right" in job.status.reason


@pytest.mark.parametrize(("embedded", "spend"), [(True, 7), (False, None)])
def test_a_budget_off_aws_warns_and_what_was_spent_there_is_kept(embedded, spend):
    job, meter = Driver(budget=200), Meter(Spending(known=7))
    for _ in range(2):
        job(events.NodesSeen((), Grant(embedded=embedded)))
        job(meter.read(job.state, 0))
    [warning] = job.did(actions.Record)
    assert "will NOT stop this run" in warning.text
    assert (meter.spending.figures()["spend"], meter.spending.known) == (spend, 7)
    assert bool(Job(before=meter.spending, budget=200).warnings) != embedded


def test_spend_adds_up_over_runs_even_past_one_that_left_no_status(tmp_path, monkeypatch):
    storage, spec = job_storage(str(tmp_path), "job"), JobSpec(name="job", script="job.py")
    for total in (1.1, 2.2):
        run = runs.claim_run(storage, spec, str(tmp_path))
        figures = Job(node("a"), before=run.spent_before).spend(HOUR).figures()
        runs.write_status(storage, run, JobStatus(name="job", state="cancelled", **figures))
        assert runs.read_status(storage).spend == pytest.approx(total)
    storage.put("runs/000003/run.json", run.to_json())
    monkeypatch.setattr(runs.lease, "is_renewed", lambda *_: False)
    runs.claim_run(storage, spec, str(tmp_path))
    status = runs.read_status(storage)
    assert (status.state, status.spend, status.on_demand_spend) == ("starting", pytest.approx(2.2), pytest.approx(10.2))


def test_the_result_names_the_known_part_of_an_unknown_cost(capsys):
    figures = Spending(known=3, whole=False, on_demand=None).figures()
    display.LogPrinter().show_result(JobStatus(name="job", state="succeeded", **figures))
    assert capsys.readouterr().out.endswith("Its cost is unknown, at least $3.00.\n")


def test_a_job_file_sets_a_budget_and_resume_keeps_raises_or_lifts_it(tmp_path, monkeypatch):
    def sent(*args):
        app.app([*args, "--local", "--storage", str(tmp_path / "runs")], standalone_mode=False)
        return packages.pop().submission

    packages = []
    monkeypatch.setattr(submit, "submit_embedded", lambda package, faults: packages.append(package) or 0)
    (code := tmp_path / "code").mkdir()
    (code / "job.py").touch()
    (file := code / "job.yaml").write_bytes(b"script: job.py\r\nname: job\r\nBudget: $1,200 \r\n")
    assert sent("submit", "--config", str(file), "--budget", "none").spec.budget is None
    first = sent("submit", "--config", str(file))
    storage = job_storage(first.spec.storage, "job")
    stored_code.store(storage, runs.claim_run(storage, first.spec, first.spec.storage), first, code)
    changes = [], ["--budget", "2000"], ["--budget", "None"]
    assert [sent("resume", "job", *change).spec.budget for change in changes] == [1200, 2000, None]


def test_python_takes_a_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(submitting, "connect", lambda spec: (spec, {}))
    (script := tmp_path / "job.py").touch()
    assert submitting.pack(script, budget=12.5).submission.spec.budget == 12.5


@pytest.mark.parametrize(
    "given", [1200, 1200.0, "1200", "$1200", " $ 1,200.00\r", "1200$", "1200\xa0USD", "US$1200", "1200 dollars"]
)
def test_a_budget_as_people_type_it(given):
    assert options.job_spec("job.py", False, (), "job", {"budget": given}, True).budget == 1200


@pytest.mark.parametrize("given", ["", "00", 0, -5, "1,50", "0,500", "€200", "2k", math.nan, math.inf, True, "9" * 400])
def test_a_budget_that_could_be_misread_is_refused(given):
    with pytest.raises(ElasticError, match="--budget takes dollars") as refusal:
        options.budget(given)
    assert given != "00" or "leave the $ out" in str(refusal.value)
