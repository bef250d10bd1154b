"""A stand-in for the client of Ray's Jobs API. It takes a job, which then runs until the test ends it."""

import asyncio
import base64
import zipfile
from types import SimpleNamespace

from ray.job_submission import JobStatus as RayStatus

from elastic_agent.client import jobs_api
from elastic_agent.client.relay_terms import STATUS_KEY
from elastic_agent.protocol.spec import Submission
from elastic_agent.protocol.status import JobStatus, LogEntry
from elastic_agent.storage.environment import SUBMISSION_VARIABLE


class JobsApi:
    def __init__(self, monkeypatch):
        self.jobs, self.reachable = {}, True
        monkeypatch.setattr(jobs_api, "JobSubmissionClient", self._connect)
        monkeypatch.setattr(jobs_api.bundle, "packages", lambda *_: [])  # Copying them takes seconds.
        monkeypatch.setattr(jobs_api.requests, "get", lambda *_, **__: None)

    def end(self, state, warning="The end."):
        self._job.log = LogEntry(run=1, number=1, time=0, topic="warning", text=warning).to_json().decode() + "\n"
        self._publish(state)
        self._job.status = RayStatus.SUCCEEDED

    def _connect(self, url, headers):
        self.token = (headers or {}).get("Authorization")
        return self

    def _publish(self, state):
        spec = self.submission.spec
        self._job.metadata[STATUS_KEY] = JobStatus(name=spec.name, state=state, storage=spec.storage).to_json().decode()

    def submit_job(self, entrypoint, submission_id, runtime_env, metadata):
        self.submission = Submission.from_json(base64.b64decode(runtime_env["env_vars"][SUBMISSION_VARIABLE]))
        with zipfile.ZipFile(runtime_env["working_dir"]) as archive:
            self.files = {name: archive.read(name) for name in archive.namelist()}
        self._job = self.jobs[submission_id] = SimpleNamespace(
            submission_id=submission_id, status=RayStatus.RUNNING, metadata=metadata, start_time=len(self.jobs), log=""
        )
        self._publish("running")
        return submission_id

    def stop_job(self, submission_id):
        self.end("cancelled")

    def list_jobs(self):
        return list(self.jobs.values())

    def get_job_info(self, submission_id):
        if not self.reachable:
            raise ConnectionError
        return self.jobs[submission_id]

    def get_job_logs(self, submission_id):
        return self.get_job_info(submission_id).log

    async def tail_job_logs(self, submission_id):
        while not self.get_job_info(submission_id).status.is_terminal():
            await asyncio.sleep(0.01)
        yield self.get_job_logs(submission_id)
