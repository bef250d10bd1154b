"""--down from the user's side: what is sent and refused, and the commands once the cluster has gone."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import elastic_agent
from elastic_agent.aws import estimate, template
from elastic_agent.cli.app import app
from elastic_agent.client import jobs_api, relayed_handle
from elastic_agent.jobstore import runs
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.status import LogEntry
from tests.rig.account import FILE, client, launch
from tests.rig.jobs_api import JobsApi
from tests.unit.cli.test_job_commands import store

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(autouse=True)
def cluster(account, after_ray_up, monkeypatch):
    FILE.write_text(template.render(template.ClusterSettings("us-east-1", "us-east-1a", "mine", "ami-0a", "2", "2")))
    Path("code").mkdir()
    Path("code/job.py").touch()
    for bucket in ("mine", "own"):
        client("s3").create_bucket(Bucket=bucket)
    monkeypatch.setattr(estimate.Estimate, "_look_up", lambda *_: None)
    monkeypatch.setattr(jobs_api, "_RECONNECT_FOR", 0)
    cluster = JobsApi(monkeypatch)
    cluster.head = launch(cluster=template.CLUSTER_NAME)["InstanceId"]
    return cluster


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_down_is_sent_from_the_command_and_the_job_file_or_refused_at_once(cluster):
    assert "safeguards" not in command("submit code/job.py --detach").output and not cluster.submission.down
    Path("job.yaml").write_text("script: code/job.py\ndown: true\n")
    shutil.copy(FIXTURES / "cluster-files/first.yaml", "old.yaml")
    Path("old.yaml").write_text(Path("old.yaml").read_text().replace("us-west-2", "us-east-1"))
    output = command("submit --config job.yaml --detach --cluster old.yaml").output
    assert cluster.submission.down and "lacks the billing safeguards. `elastic-train init` and then `ray up`" in output

    for line, message in [("--local", "embedded cluster"), ("--storage /mnt/jobs", "Give a --storage on S3")]:
        with pytest.raises(ElasticError, match=message):
            command(f"submit code/job.py --down {line}")
    with pytest.raises(ElasticError, match="embedded cluster"):
        elastic_agent.submit("code/job.py", local=True, down=True)
    with pytest.raises(ElasticError, match="True or False"):
        elastic_agent.submit("code/job.py", down="no")
    assert len(cluster.jobs) == 2


@pytest.mark.parametrize(("state", "code"), [("succeeded", 0), ("failed", 1)])
def test_a_follower_that_slept_through_the_end_tells_the_outcome(cluster, state, code):
    async def sleep(relay):
        last = LogEntry(run=1, number=1, time=0, topic="output", text="The last line.")
        runs.write_log(store("s3://own/jobs", "mine", state), [last])
        cluster.reachable = False
        raise ConnectionError
        yield

    cluster.tail_job_logs = sleep
    result = command("submit code/job.py --name mine --down --storage s3://own/jobs")
    assert result.exit_code == code and "The last line." in result.output and f"Job mine {state}" in result.output


def test_python_learns_the_outcome_after_the_cluster_has_gone(cluster, monkeypatch):
    monkeypatch.setattr(relayed_handle, "_LONGEST_OUTAGE", 0)
    monkeypatch.setattr(relayed_handle, "_POLL", 0.01)
    job = elastic_agent.submit("code/job.py", name="mine", storage="s3://own/jobs", down=True)
    store("s3://own/jobs", "mine", "succeeded")
    cluster.reachable = False
    assert cluster.submission.down and job.result(timeout=60) is None


def test_jobs_are_read_without_the_cluster_and_resumed_on_the_next(cluster):
    for file in filter(Path.is_file, (folder := FIXTURES / "format3/elastic").rglob("*")):
        client("s3").put_object(Bucket="mine", Key=f"jobs/elastic/{file.relative_to(folder)}", Body=file.read_bytes())
    command("submit code/job.py --name apart --detach --storage s3://own/runs")
    store("s3://own/runs", "apart", "succeeded")
    client("ec2").terminate_instances(InstanceIds=[cluster.head])

    listed = {job["name"]: job["storage"] for job in json.loads(command("list --json").stdout)}
    assert listed == {"elastic": "s3://mine/jobs", "apart": "s3://own/runs"}
    assert "Job apart: succeeded" in command("status apart").stdout
    for verb in ("logs", "events", "metrics", "report", "download --checkpoint", "export"):
        assert "is from s3://mine/jobs" in (result := command(f"{verb} elastic")).stderr and result.stdout
    assert all(Path(made).exists() for made in ("elastic/manifest.json", "elastic.safetensors", "elastic.html"))
    with pytest.raises(ElasticError, match=r"no job named other in s3://mine/jobs\. Check the name with"):
        command("status other")
    with pytest.raises(ElasticError, match="Start it with `ray up"):
        command("resume apart")

    launch(cluster=template.CLUSTER_NAME)
    cluster.jobs.clear()
    assert "Job apart: succeeded" in command("status apart").stdout
    with pytest.raises(ElasticError, match="no stored code"):
        command("resume apart --down")
    command("delete apart --yes")
    assert "Contents" not in client("s3").list_objects_v2(Bucket="own")
