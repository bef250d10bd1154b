"""A client and its short-lived relays, joined by a stand-in for Ray's Jobs API that runs each relay in this process."""

import base64
import contextlib
import io
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.job_submission import JobStatus

from elastic_agent.client import relay
from elastic_agent.client.jobs_api import Client
from elastic_agent.jobstore import download
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec, Submission
from elastic_agent.storage import job_storage
from elastic_agent.storage.environment import SUBMISSION_VARIABLE

FIXTURES = Path(__file__).parents[2] / "fixtures/format1"


class JobsApi:
    def __init__(self, monkeypatch):
        sent = base64.b64encode(Submission(spec=JobSpec(name="elastic", script="job.py")).to_json()).decode()
        self.jobs = {"first": SimpleNamespace(runtime_env={"env_vars": {SUBMISSION_VARIABLE: sent}})}
        self.get_job_info, self.delete_job, self.list_jobs = self.jobs.get, self.jobs.pop, list
        self._monkeypatch = monkeypatch

    def submit_job(self, entrypoint, submission_id, runtime_env, metadata):
        self._monkeypatch.setenv(SUBMISSION_VARIABLE, runtime_env["env_vars"][SUBMISSION_VARIABLE])
        self._monkeypatch.setattr(relay.ray_private, "set_job_metadata", lambda _, *item: metadata.update([item]))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            print("A line of Ray's own.")
            status = JobStatus.FAILED if relay.main(*shlex.split(entrypoint)[-2:]) else JobStatus.SUCCEEDED
        self.jobs[submission_id] = SimpleNamespace(status=status, metadata=metadata, log=output.getvalue())
        return submission_id

    def get_job_logs(self, submission_id):
        return self.jobs[submission_id].log


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(relay, "ray", SimpleNamespace(init=lambda **_: None, get=lambda value: value))
    monkeypatch.setattr(relay, "signal", SimpleNamespace(signal=lambda *_: None, SIGTERM=None))
    monkeypatch.setattr(relay, "_LINE_BYTES", 100)
    monkeypatch.setattr("elastic_agent.client.bundle.packages", lambda *_: [])
    client = Client.__new__(Client)
    client._jobs = JobsApi(monkeypatch)
    return client


def test_a_running_job_is_scaled_and_shows_its_stacks(client, monkeypatch):
    asked, stacks = [], "Thread é\n" * 100
    driver = SimpleNamespace(
        scale=SimpleNamespace(remote=lambda *sizes: asked.append(sizes)), stacks=SimpleNamespace(remote=lambda: stacks)
    )
    monkeypatch.setattr(relay.lookup, "find", {"elastic": driver}.get)

    client.scale("first", None, 2, 4, (2, 4))

    assert (asked, client.stacks("first", None)) == ([(2, 4, (2, 4))], stacks)
    assert list(client._jobs.jobs) == ["first"]


def test_a_relays_refusal_reaches_the_user(client, monkeypatch):
    monkeypatch.setattr(relay.lookup, "find", lambda name: None)
    with pytest.raises(ElasticError, match="Job elastic is not running"):
        client.stacks("first", None)


def test_a_job_is_downloaded_and_deleted_through_the_cluster(client, tmp_path):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    shutil.copytree(FIXTURES, location := tmp_path / "storage")
    storage = job_storage(str(location), "elastic")
    (direct := tmp_path / "direct").mkdir()
    download.fetch(storage, direct, True, print)

    client.download("first", str(location), tmp_path / "relayed", checkpoint=True)
    client.delete("first", "elastic", str(location))

    assert files(tmp_path / "relayed") == files(direct) != {}
    assert storage.keys("") == []
