"""Submitting to the cluster of a cluster.yaml, from the command and from Python, with a stand-in for the Jobs API."""

import os
import threading
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

import elastic_agent
from autoscaler.prices import PriceBook
from elastic_agent.aws import estimate, submitting, template
from elastic_agent.cli.app import app
from elastic_agent.client import connecting, relayed_handle
from elastic_agent.jobstore.history import series
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.history import Point
from elastic_agent.protocol.spec import JobSpec
from tests.rig.account import FILE, launch
from tests.rig.jobs_api import JobsApi
from tests.unit.cli.test_job_commands import store

TYPES = (template.GpuType("g5.xlarge", 4, 1), template.GpuType("g5.12xlarge", 48, 4))
SETTINGS = template.ClusterSettings("us-east-1", "us-east-1a,us-east-1b", "mine", "ami-0a", "2", "2", TYPES)
# The last zone is not one of the file's.
SPOT = {("g5.xlarge", "a"): 0.4, ("g5.xlarge", "b"): 0.5, ("g5.12xlarge", "a"): 2.5, ("g5.xlarge", "c"): 9}


@pytest.fixture(autouse=True)
def cluster(account, after_ray_up, monkeypatch):
    FILE.write_text(template.render(SETTINGS))
    Path("code").mkdir()
    Path("code/job.py").write_text("the code")
    launch(cluster=template.CLUSTER_NAME)
    rows = [
        {
            "InstanceType": name,
            "AvailabilityZone": f"us-east-1{zone}",
            "SpotPrice": str(price * factor),
            "Timestamp": at,
        }
        for (name, zone), price in SPOT.items()
        for factor, at in [(1, datetime(2026, 1, 2, tzinfo=UTC)), (3, datetime(2026, 1, 1, tzinfo=UTC))]
    ]
    answer, history = account.answer, {"DescribeSpotPriceHistory": {"SpotPriceHistory": rows}}
    account.answer = lambda operation, arguments: answer(operation, arguments) or history.get(operation)
    account.refusals["GetProducts"] = "AccessDeniedException"
    monkeypatch.setattr(estimate, "LONGEST_WAIT", 60)
    monkeypatch.setattr(relayed_handle, "_POLL", 0.01)
    return JobsApi(monkeypatch)


def submit(*options):
    result = CliRunner().invoke(app, ["submit", "code/job.py", "--detach", *options], catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def test_the_price_is_shown_before_the_job_is_sent(cluster):
    lines = submit("--workers=2:8").splitlines()
    assert lines[1] == (
        "Its workers will cost about $0.80 to $5.00 an hour, at today's spot prices. "
        "The head, disks and traffic are extra."
    )
    assert len(cluster.jobs) == 1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "$0.40 to $10.00 an hour"),
        ({"min_workers": 6, "max_workers": 6}, "about $5.00 an hour"),
        ({"min_workers": 2, "on_demand_after": 0}, "its minimum costs up to $6.00. The head adds $0.10."),
        ({"min_workers": 17}, "unknown. No one node type holds the job."),
    ],
)
def test_the_price_follows_the_workers_that_a_node_holds(monkeypatch, settings, expected):
    on_demand = {"m5.large": 0.096, "g5.xlarge": 1, "g5.12xlarge": 6}
    monkeypatch.setattr(PriceBook, "on_demand_price", lambda _, product: on_demand[product.instance_type])
    assert expected in estimate.Estimate(FILE, JobSpec(name="job", script="job.py", **settings)).text()


def test_a_user_who_detaches_is_told_that_the_cluster_will_end(cluster):
    assert "The cluster will end itself" in submit("--down")


def test_a_refused_or_silent_look_up_does_not_hold_up_the_job(account, cluster, monkeypatch):
    account.refusals["DescribeSpotPriceHistory"] = "UnauthorizedOperation"
    assert "price is unknown. AWS refused DescribeSpotPriceHistory" in submit()
    answered = threading.Event()
    monkeypatch.setattr(PriceBook, "spot_prices", lambda *_: answered.wait() and {})
    monkeypatch.setattr(estimate, "LONGEST_WAIT", 0.01)
    assert "AWS has not answered" in submit()
    answered.set()
    assert len(cluster.jobs) == 2


def test_python_sends_a_script_to_the_files_cluster_and_follows_it(cluster, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(relayed_handle, "_METRICS_POLL", 0.01)
    storage = store(tmp_path / "storage", "mine", "running")
    job = elastic_agent.submit("code/job.py", ["--lr", 3], name="mine", storage=str(tmp_path / "storage"))
    assert cluster.submission.spec.args == ("--lr", "3") and cluster.token == "Bearer secret"
    assert cluster.files["job.py"] == b"the code" and "an hour" in caplog.text
    with pytest.raises(TimeoutError):
        job.result(timeout=0.05)

    rows = job.metrics()
    storage.put("metrics/000001-1.bin", series.encode([Point(0, 1, {"loss": 2, "lr": 1})]))
    assert next(rows) == {"step": 1, "loss": 2, "lr": 1}
    storage.put("metrics/000001-2.bin", series.encode([Point(0, 2, {"loss": 1})]))
    cluster.end("succeeded", warning="Mind the gap.")
    assert list(rows) == [{"step": 2, "loss": 1}]
    assert job.result() is None and caplog.text.count("Mind the gap.") == 1


def test_python_cancels_and_learns_of_a_lost_cluster(cluster, monkeypatch):
    job = elastic_agent.submit("code/job.py", cluster=FILE.rename("other.yaml"))
    job.cancel()
    assert job.status().state == "cancelled"

    monkeypatch.setattr(relayed_handle, "_LONGEST_OUTAGE", 0)
    monkeypatch.setattr("elastic_agent.client.jobs_api._RECONNECT_FOR", 0)
    job = elastic_agent.submit("code/job.py", cluster="other.yaml")
    cluster.reachable = False
    with pytest.raises(ElasticError, match="may still be running"):
        job.result(timeout=30)
    with pytest.raises(ElasticError, match=f"`elastic-train cancel {job.name}`"):
        job.cancel()


@pytest.mark.parametrize("own", [None, "mine"])
def test_the_embedded_clusters_settings_do_not_reach_the_files_cluster(cluster, monkeypatch, own):
    # The environment has credentials, so boto3 has no reason to ask a metadata service.
    del os.environ["AWS_EC2_METADATA_DISABLED"]
    os.environ.update({"RAY_AUTH_TOKEN": own} if own else {})
    monkeypatch.setattr(connecting, "_replaced", {})
    monkeypatch.setattr(connecting, "LocalCluster", lambda **_: Mock(token="embedded"))
    monkeypatch.setattr(connecting, "ray_private", Mock())
    monkeypatch.setattr(connecting, "atexit", Mock())
    connecting._start_embedded(JobSpec(name="here", script="job.py", gpus_per_worker=0))
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"

    elastic_agent.submit("code/job.py").cancel()
    assert cluster.token == f"Bearer {own or 'secret'}"
    assert "AWS_EC2_METADATA_DISABLED" not in os.environ and os.environ["RAY_AUTH_TOKEN"] == "embedded"

    FILE.write_text(FILE.read_text().replace("auth_mode: token", "auth_mode: disabled"))
    elastic_agent.submit("code/job.py").cancel()
    assert cluster.token == ""  # Without this header, Ray would add the embedded cluster's token.


def test_a_cancel_that_does_not_get_through_names_the_command(cluster):
    job = elastic_agent.submit("code/job.py", name="mine")
    cluster.stop_job = Mock(side_effect=ConnectionError)
    with pytest.raises(ElasticError, match=r"No Ray dashboard.*`elastic-train cancel mine`"):
        job.cancel()
    del cluster.stop_job
    job.cancel()
    assert job.status().state == "cancelled"


def test_python_never_runs_here_what_was_meant_for_the_cluster():
    with pytest.raises(ElasticError, match=r"function cannot be sent.*local=True"):
        elastic_agent.submit(print)
    FILE.write_text("provider: [")
    with pytest.raises(ElasticError, match="not valid YAML"):
        elastic_agent.submit("code/job.py")


def test_python_chooses_in_the_commands_order(monkeypatch):
    assert (submitting._choose(None, local=False), submitting._choose(None, local=True)) == (FILE, None)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert (submitting._choose(None, local=False), submitting._choose(FILE, local=False)) == (None, FILE)
    with pytest.raises(ElasticError, match="Drop one"):
        submitting._choose(None, local=True)
