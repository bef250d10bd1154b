"""The head's watcher and a job's driver, against moto, with a stand-in for what Ray says of its jobs."""

import asyncio
import gc
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from autoscaler.ray_private import JobActivity
from elastic_agent.aws import autostop, layout, template, termination
from elastic_agent.driver import tenancy
from elastic_agent.driver.journal import Journal, JournalRecord
from elastic_agent.driver.loop import DriverLoop
from elastic_agent.jobstore import runs
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.spec import JobSpec, Submission
from elastic_agent.protocol.status import DriverStatus
from elastic_agent.storage import job_storage
from tests.rig.account import FILE, client, launch, run

IDLE, HOUR, S3 = JobActivity("first", (0, frozenset()), busy=False), 3600, "s3://mine/jobs"


class HeadMachine:
    def __init__(self, monkeypatch):
        self.now, self.ray, self.raylet, self.log, self.watchers = 0, IDLE, True, [], []
        self.head, self.worker, self.stranger = launch(), launch(kind="worker"), launch("theirs", "worker")
        self.ray_up("1h")
        monkeypatch.setattr(tenancy, "own_addresses", lambda: {self.head["PrivateIpAddress"]})
        monkeypatch.setattr(tenancy, "_LOCK_WAIT", 0)
        monkeypatch.setattr(tenancy, "subprocess", SimpleNamespace(**vars(subprocess) | {"run": self._run}))
        monkeypatch.setattr(autostop, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(autostop, "_ask_ray", lambda: self.ray)
        monkeypatch.setattr(autostop, "_raylet_lives", lambda: self.raylet)
        monkeypatch.setattr(termination, "signal", SimpleNamespace(signal=lambda *_: None, SIGTERM=0, SIG_IGN=0))
        monkeypatch.setattr(termination, "_SWEEPS", 1)
        monkeypatch.setattr(termination, "_SWEEP_EVERY", 0)

    def ray_up(self, time):
        config = yaml.safe_load(template.render(template.ClusterSettings("us-east-1", autostop=time)))
        tenancy.cluster_config().write_text(yaml.safe_dump(config | {"cluster_name": "mine"}))
        os.utime(tenancy.cluster_config(), (self.now, self.now))

    def _run(self, command, **_):
        if command[-1] == "down":
            return self.watchers.append(autostop.IdleWatcher(tenancy.DOWN_AFTER, for_down=True))
        try:
            autostop.main(command[-1])
        except ElasticError as error:
            raise subprocess.CalledProcessError(1, command, stderr=str(error)) from error

    def driver(self, location=S3, down=False, name="job"):
        """The driver lives for as long as the result is kept."""
        driver = tenancy.Tenancy(Submission(spec=JobSpec(name=name, script="job.py"), down=down), "")
        driver.check(location)
        driver.begin(location)
        driver.announce(self)
        return driver

    def add(self, topic, text):
        self.log.append(text)

    def wait(self, watcher, *spans):
        """Lets the watcher look after each span of time, and returns whether it is done."""
        for span in spans:
            self.now += span
            if watcher.look():
                return True
        return False

    def running(self):
        found = client("ec2").describe_instances(Filters=[{"Name": "instance-state-name", "Values": ["running"]}])
        return len(found["Reservations"]) - 1  # The stranger's must stay.


@pytest.fixture
def head(account, monkeypatch):
    return HeadMachine(monkeypatch)


def test_every_kind_of_job_restarts_the_clock_and_the_head_goes_last(head, account):
    watcher = autostop.IdleWatcher(HOUR, for_down=False)
    assert not head.wait(watcher, 0, HOUR - 1)
    head.ray = IDLE._replace(jobs=(1, frozenset()))  # A job came and went between two looks.
    assert not head.wait(watcher, 5, HOUR - 1)
    head.ray = head.ray._replace(busy=True)
    assert not head.wait(watcher, HOUR, HOUR)
    head.ray = None  # Ray is silent, and may only be overloaded.
    assert not head.wait(watcher, HOUR, HOUR)
    head.ray, driver = IDLE, head.driver()  # Only the lock tells of a driver on an embedded cluster.
    assert not head.wait(watcher, 0, HOUR, HOUR)
    del driver
    assert not head.wait(watcher, 0, HOUR - 1) and head.running() == 2

    answer, terminated = account.answer, []

    def race(operation, arguments):
        if operation == "TerminateInstances":
            terminated.extend(arguments["InstanceIds"])
            launch(kind="worker") if len(terminated) <= 3 else None  # The autoscaler replaces them.
            with pytest.raises(ElasticError, match="cluster is ending"):
                head.driver()
        return answer(operation, arguments)

    account.answer = race
    assert head.wait(watcher, 1) and head.running() == 0
    assert terminated[0] == head.worker["InstanceId"] and terminated[2] == head.head["InstanceId"]


def test_a_head_whose_ray_has_crashed_ends_once_aws_lets_it(head, account):
    head.ray, head.raylet = None, False
    watcher = autostop.IdleWatcher(60, for_down=False)
    assert not head.wait(watcher, 60, 200)  # Workers may still be storing a checkpoint.
    account.refusals["TerminateInstances"] = "Unavailable"
    with pytest.raises(Exception, match="Unavailable"):
        head.wait(watcher, 40)
    account.refusals = {}
    assert head.running() == 2 and head.wait(watcher, 5) and head.running() == 0


def test_a_job_that_comes_while_the_workers_are_terminated_keeps_the_head(head, account):
    watcher, answer = autostop.IdleWatcher(HOUR, for_down=False), account.answer

    def submit(operation, arguments):
        head.ray = IDLE._replace(busy=operation == "TerminateInstances" or head.ray.busy)
        return answer(operation, arguments)

    account.answer = submit
    assert not head.wait(watcher, 0, HOUR) and head.running() == 1
    head.driver()


def test_the_only_copy_of_a_job_or_of_its_log_keeps_the_head(head, tmp_path, monkeypatch):
    monkeypatch.setattr(tenancy, "on_own_disk", lambda _: True)
    (tmp_path / "disk/job/runs").mkdir(parents=True)
    head.driver(str(tmp_path / "disk"))
    head.driver(down=True, name="other")
    assert "leaves the cluster up" in head.log[-1] and "Job job is stored on the head" in head.log[-1]
    assert not head.wait(watcher := head.watchers[0], HOUR, HOUR)
    shutil.rmtree(tmp_path / "disk/job")

    client("s3").create_bucket(Bucket="mine")
    claimed = runs.claim_run(job_storage(S3, "job"), JobSpec(name="job", script="job.py"), S3)
    monkeypatch.setattr(runs, "write_status", mock.Mock(side_effect=StorageError))

    async def cancelled_job():
        record, identity = JournalRecord.first(claimed, "127.0.0.1"), DriverStatus(pid=0, node="head")
        journal, pool = Journal(tmp_path / "journal"), mock.AsyncMock()
        loop = DriverLoop(record, journal, pool, identity, tenancy=head.driver(down=True))
        loop.cancel()
        await loop.run()
        return [entry.text for entry in loop.job_log.after(0)]

    assert "keeps its log for a day" in asyncio.run(cancelled_job())[-1]
    gc.collect()
    assert not head.wait(watcher, HOUR, HOUR)
    tomorrow = tenancy.time.time() + 25 * HOUR
    monkeypatch.setattr(tenancy, "time", SimpleNamespace(time=lambda: tomorrow))
    assert head.wait(watcher, HOUR) and head.running() == 0


def test_down_waits_for_its_own_job_and_for_others(head):
    own, other = head.driver(down=True), head.driver(name="other")
    (watcher,) = head.watchers
    assert "once they have ended too" in head.log[0] and not head.wait(watcher, HOUR, HOUR)
    del own
    assert not head.wait(watcher, HOUR, HOUR)
    del other
    assert not head.wait(watcher, tenancy.DOWN_AFTER - 1) and head.running() == 2
    assert head.wait(watcher, 1) and head.running() == 0


def test_another_ray_up_withdraws_down_and_the_earlier_time(head):
    head.driver(down=True)
    earlier, later = autostop.IdleWatcher(HOUR, for_down=False), autostop.IdleWatcher(HOUR, for_down=False)
    head.ray = IDLE._replace(session="second")
    assert head.wait(head.watchers[0], HOUR) and head.wait(earlier, HOUR) and not head.wait(later, 0)
    head.ray_up("never")
    assert head.wait(later, HOUR) and head.running() == 2


def test_down_is_refused_where_it_cannot_work(head, account, monkeypatch):
    def refusal(location=S3):
        with pytest.raises(ElasticError) as caught:
            head.driver(location, down=True)
        return str(caught.value)

    assert "Give a --storage on S3" in refusal("/mnt/jobs")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL_S3", f"http://{head.head['PrivateIpAddress']}:9000")
        assert "out of reach" in refusal()
    account.refusals["TerminateInstances"] = "UnauthorizedOperation"
    assert "may not terminate itself" in refusal()
    monkeypatch.setattr(tenancy, "own_addresses", set)
    assert "is not the head" in refusal()
    tenancy.cluster_config().unlink()
    assert "only a cluster that `ray up` started" in refusal()
    assert not head.watchers and head.running() == 2


@pytest.mark.parametrize("edit", ["", "# Mine.\n"], ids=["unedited", "edited"])
def test_init_keeps_changes_and_removes_the_time(account, monkeypatch, edit):
    monkeypatch.setattr("elastic_agent.cli.commands.doctor.report", lambda _: None)
    run("--gpu-types=g5.xlarge")
    FILE.write_text(before := FILE.read_text() + edit)
    for options, expected in [(["--autostop", " 1H 30min"], "90m"), ([], "90m"), (["--autostop=120m"], "2h")]:
        run(*options)
        assert layout.read(FILE).autostop == expected
    Path("venv/bin").mkdir(parents=True)
    Path("venv/bin/python").symlink_to(shutil.which("echo"))
    command = yaml.safe_load(FILE.read_text())["head_start_ray_commands"][-1]
    assert f"-m {tenancy.WATCHER} 2h" in subprocess.getoutput(f"ray() {{ :; }}; {command}")
    with pytest.raises(ElasticError, match="--autostop must be at least 30s"):
        run("--autostop=0m")
    run("--autostop=Never")
    assert FILE.read_text() == before
