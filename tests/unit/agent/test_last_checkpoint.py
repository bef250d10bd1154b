"""Cut-off workers, storage and other writers. tests/recovery/test_cut_off.py has real scripts."""

import asyncio

import pytest

from elastic_agent.agent import last_checkpoint
from elastic_agent.agent.last_checkpoint import LastCheckpoint
from elastic_agent.checkpoint import catalog, keeping
from elastic_agent.filesync.catalog import changes_key, new_key
from elastic_agent.jobstore import download, runs
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import StorageError
from elastic_agent.protocol.manifest import CheckpointId, Layout, Manifest, Shard
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.status import JobStatus
from elastic_agent.protocol.versions import Changes, SyncedFile, Tree
from elastic_agent.storage import job_storage

SPEC = JobSpec(name="job", script="job.py")
LAYOUT = Layout(tree="", tensors=())
AT_7 = "The last checkpoint is at step 7."


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.001)
    monkeypatch.setattr(last_checkpoint, "_POLL", 0.01)


@pytest.fixture
def storage(tmp_path):
    return job_storage(str(tmp_path), "job")


@pytest.fixture(autouse=True)
def run(quick, storage):
    return runs.claim_run(storage, SPEC, "")


def store_change(storage, position, generation, rank, path):
    storage.put(key := new_key(1, *position), b"")
    changes = Changes(round=generation, rank=rank, written={path: SyncedFile(key=key)})
    storage.put(changes_key(1, *position), changes.seal())
    return key


def downloadable(storage):
    return {path: file.key for path, file in next(download.newest_files(storage, print)).items()}


class Worker:
    """One of two in generation 1. Its script answers an order to save with a shard of step 7, if it `obeys`."""

    def __init__(self, rank, obeys=True, digest=0):
        self.rank, self.obeys, self.digest, self.last = rank, obeys, digest, LastCheckpoint(run=1)
        self.files = None
        self.enter(1)

    def enter(self, generation):
        self.generation = generation
        self.last.note(m.Generation(number=generation, rank=self.rank, world_size=2, planned=False))
        self.last.note(m.Entered(generation=generation, step=0, source="kept"))

    def shard(self, request, step=7, final=False):
        return m.ShardSaved(
            checkpoint=CheckpointId(run=1, generation=self.generation, step=step, final=final),
            request=request,
            rank=self.rank,
            world_size=2,
            shard=Shard(file=f"__{self.rank}_0.distcp", size=0, sha256="", pieces=()),
            layout_digest=self.digest,
            layout=None if self.rank else LAYOUT,
            files=self.files,
        )

    def output(self, storage, path):
        self.files = self.rank + 1, self.files[1] + 1 if self.files else 1
        return store_change(storage, self.files, self.generation, self.rank, path)

    def obey(self, order):
        if self.obeys:
            asyncio.get_running_loop().call_later(0.02, self.last.note, self.shard(order.request))


class Meddled:
    """`meanwhile` happens once, just before a write to a key with `part` in it."""

    def __init__(self, storage, part, meanwhile):
        self._storage, self._part, self._pending = storage, part, [meanwhile]

    def __getattr__(self, name):
        return getattr(self._storage, name)

    def put(self, key, data, **options):
        if self._part in key and self._pending:
            self._pending.pop()()
        self._storage.put(key, data, **options)


def cut_off(storage, *workers):
    async def together():
        return await asyncio.gather(*(worker.last.save(storage, worker.obey) for worker in workers))

    return asyncio.run(together())


def steps(storage):
    return [checkpoint.step for checkpoint in catalog.committed(storage)]


def set_status(storage, run, state, generation=1):
    runs.write_status(storage, run, JobStatus(name="job", state=state, generation=generation))


def test_the_manifest_is_the_drivers_and_the_reports_are_pruned_with_it(storage):
    def fail():
        raise StorageError("cannot write")

    workers = Worker(0), Worker(1)
    assert cut_off(Meddled(storage, "report-1", fail), *workers) == [AT_7, AT_7]
    (saved,) = catalog.committed(storage)
    catalog.commit(storage, Manifest(checkpoint=saved, layout=LAYOUT, shards=[w.shard(0).shard for w in workers]))
    newer = CheckpointId(run=2, generation=1, step=8)
    catalog.commit(storage, Manifest(checkpoint=newer, layout=LAYOUT, shards=()))
    keeping.prune(storage)  # The first has no shards here, so it is not kept.
    assert storage.keys("checkpoints") == [catalog.key_of(newer, catalog.MANIFEST)]


@pytest.mark.parametrize("final", [False, True])
def test_scripts_that_stand_still_already_are_saved_from_what_the_driver_missed(storage, final):
    workers = Worker(0, obeys=False), Worker(1, obeys=False)
    for worker in workers:
        if final:
            worker.last.note(m.Ended(generation=1, world_size=2, step=7, saved=worker.shard(0, final=True)))
        else:
            worker.last.note(m.Save(request=3, halt=True))
            worker.last.note(worker.shard(3))
    assert cut_off(storage, *workers) == [AT_7, AT_7]
    assert [(each.step, each.final) for each in catalog.committed(storage)] == [(7, final)]


@pytest.mark.parametrize("halt", [False, True])
def test_an_earlier_checkpoint_is_not_taken_for_the_last(storage, halt):
    workers = Worker(0), Worker(1)
    for worker in workers:
        worker.last.note(m.Save(request=3, halt=halt))
        worker.last.note(worker.shard(3, step=4))
        if halt:
            worker.enter(2)
        worker.last.note(m.Broken(generation=3, reason="A planned group could not connect."))
    assert cut_off(storage, *workers) == [AT_7, AT_7]
    assert steps(storage)[0] == 7


def test_with_a_rank_missing_or_unequal_nothing_is_committed(storage, monkeypatch):
    monkeypatch.setattr(last_checkpoint, "_DEADLINE", 0.3)
    assert "not every rank stored its shard" in cut_off(storage, Worker(0))[0]
    monkeypatch.setattr(last_checkpoint, "_DEADLINE", 40)
    assert "different tensors" in cut_off(storage, Worker(1, digest=1))[0]
    assert steps(storage) == []


@pytest.mark.parametrize("news", [m.Broken(generation=1, reason=""), m.Suspend(), m.Exited(code=1)])
def test_a_worker_whose_script_cannot_save_does_not_wait(storage, news):
    (worker := Worker(0, obeys=False)).last.note(news)
    assert cut_off(storage, worker) == ["Its script could take no further checkpoint."]


@pytest.mark.parametrize(("state", "said"), [("running", "gone on"), ("cancelled", "has ended"), ("waiting", AT_7)])
def test_a_live_driver_is_left_alone_unless_it_waits_for_workers(storage, run, state, said):
    set_status(storage, run, state, generation=2)
    assert all(said in each for each in cut_off(storage, Worker(0), Worker(1)))
    assert bool(storage.keys("checkpoints")) == (state == "waiting")


@pytest.mark.parametrize("ended", [False, True])
@pytest.mark.parametrize("before", ["report", "cut-off", "files.json", "manifest"])
def test_nothing_counts_after_a_takeover(storage, run, before, ended, monkeypatch):
    def take_over():
        set_status(storage, run, "failed" if ended else "running")
        runs.claim_run(storage, SPEC, "")

    with monkeypatch.context() as patch:  # One has left its report and gone, so that only one can commit.
        patch.setattr(last_checkpoint, "_DEADLINE", 0.05)
        while not storage.keys("checkpoints"):
            cut_off(storage, Worker(0))
    (worker := Worker(1)).output(storage, "late.txt")
    assert "Run 2 has taken the job over" in cut_off(Meddled(storage, before, take_over), worker)[0]
    assert steps(storage) == []
    assert downloadable(storage) == {}


def test_the_last_checkpoint_has_the_files_that_the_driver_knew_of_and_those_that_it_never_did(storage):
    a, b = Worker(0), Worker(1)
    a.output(storage, "replaced")
    by_a_lost_worker = {path: store_change(storage, (3, n), 2, 2, path) for n, path in enumerate(["replaced"], 1)}
    b.last.note(m.FilesNoted(tree=Tree(serial=2, spans={1: (0, 1), 3: (0, 1)})))
    for worker in (a, b):
        worker.enter(3)
    b.output(storage, "best")
    expected = by_a_lost_worker | {"best": a.output(storage, "best"), "new": b.output(storage, "new")}
    cut_off(storage, a, b)
    assert downloadable(storage) == expected
    runs.claim_run(storage, SPEC, "")
    assert (steps(storage), downloadable(storage)) == ([7], expected)
    assert storage.keys("synced/files") == sorted(expected.values())


@pytest.mark.parametrize(("last", "committed"), [(11, [5]), (12, [])])
def test_ranks_of_shard_groups_are_compared_with_their_counterparts(storage, last, committed):
    workers = [Worker(rank, obeys=False) for rank in range(4)]
    for worker, fingerprint in zip(workers, [10, 11, 10, last], strict=True):
        worker.last.note(m.Generation(number=1, rank=worker.rank, world_size=4, planned=False, group_size=2))
        worker.last.note(worker.shard(1, step=5).model_copy(update={"fingerprint": fingerprint, "world_size": 4}))
        worker.last.note(m.Suspend())
    cut_off(storage, *workers)
    assert steps(storage) == committed


def test_shards_of_replicas_that_differed_are_not_committed(storage):
    workers = Worker(0), Worker(1)
    for worker in workers:
        worker.last.note(worker.shard(1, step=5).model_copy(update={"fingerprint": 10 + worker.rank}))
        worker.last.note(m.Suspend())
        worker.obeys = False
    assert cut_off(storage, *workers) == ["Its script could take no further checkpoint."] * 2
    assert len([key for key in storage.keys("checkpoints") if "report" in key]) == 2
    assert steps(storage) == []
