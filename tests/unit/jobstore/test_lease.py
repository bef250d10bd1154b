"""One writer a job, in folders and on a real S3 server."""

import contextlib
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from elastic_agent.checkpoint import catalog, keeping
from elastic_agent.filesync import catalog as versions
from elastic_agent.jobstore import lease, runs
from elastic_agent.jobstore.lease import LeasedStorage, LeaseLost
from elastic_agent.protocol.errors import ElasticError, UsageError
from elastic_agent.protocol.manifest import CheckpointId, Layout, Manifest
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.status import JobStatus
from elastic_agent.protocol.versions import Changes, SyncedFile, Tree, VersionInfo
from elastic_agent.storage import job_storage, output_index
from tests.jobs.recipe import Recipe
from tests.rig.earlier_releases import write_output_index
from tests.rig.story import Cue, wait_for

SPEC = JobSpec(name="job", script="job.py")


@pytest.fixture(autouse=True)
def short_term(monkeypatch):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.001)


@pytest.fixture(params=["folder", "s3"])
def storage(request, tmp_path):
    return job_storage(request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path), "job")


class Freezing:
    """`meanwhile` happens once, after the driver has decided on a request and before storage gets it."""

    def __init__(self, storage):
        self._storage, self.before, self.meanwhile = storage, None, None

    def __getattr__(self, name):
        if name == self.before:
            self.before = None
            self.meanwhile()
        return getattr(self._storage, name)


class Driver:
    def __init__(self, storage):
        self.run, self.requests = runs.claim_run(storage, SPEC, ""), Freezing(storage)
        self.storage, self._unfrozen = LeasedStorage(self.requests, self.run.number), storage

    def freeze(self, before, meanwhile):
        self.requests.before, self.requests.meanwhile = before, meanwhile

    def checkpoint(self, step):
        saved = CheckpointId(run=self.run.number, generation=1, step=step)
        catalog.commit(self.storage, Manifest(checkpoint=saved, layout=Layout(tree="", tensors=()), shards=()))

    def version(self, number):
        run = self.run.number
        self.storage.upload(key := versions.new_key(run, 1, number), Path(os.devnull))
        changes = Changes(round=number, rank=0, written={"model.pt": SyncedFile(key=key)})
        self._unfrozen.put(versions.changes_key(run, 1, number), changes.seal())
        tree = Tree(spans={1: (number - 1, number)})
        versions.Catalog(self.storage, run).commit(VersionInfo(run=run, number=number), tree)

    def prune(self):
        keeping.prune(self.storage)
        versions.Catalog(self.storage, self.run.number).prune()


def checkpoints(storage):
    return [(each.run, each.step) for each in catalog.committed(storage)]


def synced(storage):
    found, _ = versions.read(storage)
    assert {each.files["model.pt"].key for each in found} <= set(storage.keys("synced/files"))
    return [(each.run, each.number) for each in found]


KINDS = pytest.mark.parametrize(("commit", "listed"), [(Driver.checkpoint, checkpoints), (Driver.version, synced)])


@KINDS
def test_a_commit_that_lands_after_a_takeover_never_counts(storage, commit, listed):
    old = Driver(storage)
    commit(old, 1)
    old.freeze("put", lambda: Driver(storage))
    with pytest.raises(LeaseLost, match="Run 2 has taken the job over"):
        commit(old, 2)
    assert listed(storage) == [(1, 1)]
    commit(third := Driver(storage), 1)
    assert listed(storage) == [(3, 1), (1, 1)]
    third.prune()
    assert len(storage.keys("checkpoints") + storage.keys("synced/versions")) == 2


@KINDS
@pytest.mark.parametrize("before", ["keys", "delete"])
def test_a_driver_that_wakes_in_its_pruning_spares_the_new_run(storage, commit, listed, before):
    def take_over():
        new = Driver(storage)
        for number in (1, 2):
            commit(new, number)

    old = Driver(storage)
    for number in (1, 2, 3, 4):
        commit(old, number)
    old.freeze(before, take_over)
    with pytest.raises(LeaseLost):
        old.prune()
        old.storage.renew()
    assert listed(storage)[:3] == [(2, 2), (2, 1), (1, 4)]


def test_a_fenced_driver_of_an_earlier_release_changes_no_output(storage):
    old = Driver(storage)
    storage.put(first := f"outputs/{1:032x}", b"")
    write_output_index(old.storage, old.run, {"a": first})
    Driver(storage)
    write_output_index(old.storage, old.run, {"a": f"outputs/{2:032x}", "b": f"outputs/{3:032x}"})
    with pytest.raises(LeaseLost):
        old.storage.delete([first])
    assert (output_index.read(storage), storage.keys("outputs")) == ({"a": first}, [first])


def test_of_several_clusters_that_claim_at_once_one_wins(storage, monkeypatch):
    Driver(storage)
    together = threading.Barrier(3)
    monkeypatch.setattr(lease, "is_renewed", lambda *_: together.wait() < 0)
    with ThreadPoolExecutor(3) as pool:
        claims = [pool.submit(runs.claim_run, storage, SPEC, "") for _ in range(3)]
    assert sorted("already running" in str(claim.exception()) for claim in claims) == [False, True, True]
    assert lease.runs(storage) == [1, 2]


def test_a_renewal_keeps_the_job_and_an_end_frees_it_at_once(storage, monkeypatch):
    old = Driver(storage)
    monkeypatch.setattr(lease.time, "sleep", lambda seconds: old.storage.renew())
    with pytest.raises(ElasticError, match="already running"):
        Driver(storage)
    runs.write_status(old.storage, old.run, JobStatus(name="job", state="cancelled"))
    monkeypatch.setattr(lease.time, "sleep", lambda seconds: pytest.fail("It waited."))
    assert Driver(storage).run.number == 2


@pytest.mark.parametrize(("status", "sign"), [(200, "replace an existing object"), (501, "NotImplemented")])
def test_a_store_without_conditional_writes_is_refused(proxy, bucket, status, sign):
    proxy.rule = lambda method, path: status if method == "PUT" else None
    with pytest.raises(UsageError, match=f"does not support conditional writes .*{sign}.*Give --storage"):
        Driver(job_storage(bucket, "job"))


def test_a_folder_without_hard_links_is_refused(stage, monkeypatch):
    def link(*paths):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(UsageError, match="no hard links"):
        Driver(stage.storage)
    assert stage.storage.keys("") == []


def test_a_conflict_between_conditional_writes_is_retried(proxy, bucket):
    conflicts = [409]
    proxy.rule = lambda method, path: conflicts.pop() if conflicts and method == "PUT" and "run.json" in path else None
    assert (Driver(job_storage(bucket, "job")).run.number, conflicts) == (1, [])


def test_an_outage_costs_no_lease_but_a_takeover_ends_the_job(proxy, s3_stage, monkeypatch):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.2)
    refused = []

    def fail_everything(stage, visit):
        proxy.rule = lambda method, path: refused.append(path) or 403

    def outlast_the_term(stage, visit):
        wait_for(lambda: sum(path.endswith("/lease") for path in refused) > 5, "renewals to fail")
        assert stage.status().state == "running"
        proxy.rule = lambda method, path: None

    def claim(stage):
        with contextlib.suppress(ElasticError):  # A renewal may have been on its way.
            return runs.claim_run(stage.storage, SPEC, "")

    def freeze_the_driver_until_taken_over(stage, visit):
        stage._call(lambda: wait_for(lambda: claim(stage), "the takeover"))
        wait_for(lambda: stage.demand is None, "the nodes to be released")

    cues = Cue(fail_everything, step=1), Cue(outlast_the_term, step=3), Cue(freeze_the_driver_until_taken_over, step=6)
    result = s3_stage.train(Recipe(), *cues, nodes="a", heartbeat_timeout=60)
    assert (result.state, result.workers, len(s3_stage.trace.rows())) == ("failed", (), 6)
    assert result.reason.startswith(f"Run 2 has taken the job over in {s3_stage.location}/job")
    assert runs.read_status(s3_stage.storage).state == "starting"
