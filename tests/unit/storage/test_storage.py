import gc
import io
import weakref
import zlib
from pathlib import Path

import boto3
import pytest
import torch
from botocore.response import StreamingBody
from urllib3.exceptions import SSLError

from elastic_agent.checkpoint import catalog, keeping, restore, shards, tree
from elastic_agent.checkpoint.staging import Staging
from elastic_agent.jobstore import download, runs
from elastic_agent.protocol.errors import ElasticError, KeyExists, MissingKey, StorageError
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.status import JobStatus
from elastic_agent.storage import job_storage
from tests.rig.disk import full_disk
from tests.rig.earlier_releases import write_output_index
from tests.rig.s3 import CREDENTIALS

SPEC = JobSpec(name="job", script="job.py")


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path / "storage")


def test_both_kinds_behave_alike(location, tmp_path):
    storage = job_storage(location, "job")
    job_storage(location, "job2").put("a/other", b"")
    storage.put("a/b/c", b"1", replace=False)
    storage.put("a/b/c", b"1", replace=False)
    with pytest.raises(KeyExists):
        storage.put("a/b/c", b"2", replace=False)
    (tmp_path / "large").write_bytes(large := bytes(range(256)) * 40_000)
    storage.upload("a/large", tmp_path / "large")
    storage.download("a/large", tmp_path / "copy")
    storage.put("ab", b"")
    assert (storage.get("a/b/c"), (tmp_path / "copy").read_bytes()) == (b"1", large)
    assert [storage.get_range("a/large", at, 2) for at in (1, len(large) - 1, len(large))] == [b"\1\2", b"\xff", b""]
    assert storage.keys("a") == ["a/b/c", "a/large"]
    storage.delete(["a/b/c", "a/large", "a/never"])
    assert storage.keys("a") == []
    with pytest.raises(MissingKey):
        storage.get("a/large")
    with pytest.raises(MissingKey):
        storage.download("a/large", tmp_path / "copy")


def test_a_file_in_the_folders_place_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"file/job \(Not a directory\)"):
        runs.claim_run(job_storage(str(tmp_path / "file"), "job"), SPEC, "")


def test_a_node_with_a_private_folder_is_noticed(tmp_path):
    run = runs.claim_run(job_storage(str(tmp_path / "head"), "job"), SPEC, "")
    with pytest.raises(StorageError, match="does not see what the driver wrote"):
        runs.check_access(job_storage(str(tmp_path / "worker"), "job"), run)


def test_a_dead_drivers_job_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.1)
    storage = job_storage(str(tmp_path), "job")
    assert [runs.claim_run(storage, SPEC, "").number for _ in range(2)] == [1, 2]


def test_a_download_stays_in_its_folder(tmp_path):
    storage = job_storage(str(tmp_path), "job")
    write_output_index(storage, runs.claim_run(storage, SPEC, ""), {"../escaped": f"outputs/{0:032x}"})
    (tmp_path / "download").mkdir()
    with pytest.raises(ElasticError, match="outside its folder"):
        download.fetch(storage, tmp_path / "download", checkpoint=False, warn=print)


def save(storage, step, generation=1):
    checkpoint, state = CheckpointId(run=1, generation=generation, step=step), tree.split({"w": torch.ones(2000)})
    shard = shards.write_shard(storage, checkpoint, shards.take_snapshot(state, 0, 1))
    catalog.commit(storage, Manifest(checkpoint=checkpoint, layout=state.layout, shards=(shard,)))
    return checkpoint


def abandon_a_write(location, folder):
    if location.startswith("s3://"):
        bucket, _, prefix = location.removeprefix("s3://").partition("/")
        boto3.client("s3").create_multipart_upload(Bucket=bucket, Key=f"{prefix}/{folder}/large")
    else:
        Path(location, folder).mkdir(parents=True, exist_ok=True)
        Path(location, folder, f"{0:032x}.partial").touch()


def test_the_next_run_removes_orphaned_objects_and_nothing_else(location):
    location += "/debris"  # MinIO lists the uploads of other tests' buckets too.
    storage, used, stray = job_storage(location, "job"), f"outputs/{1:032x}", f"outputs/{2:032x}"
    run = runs.claim_run(storage, SPEC, "")
    for key in (used, stray, "outputs/notes.txt", probe := f"runs/000001/probe-{3:032x}"):
        storage.put(key, b"")
    for folder in ("job/checkpoints/step-1", "job/synced/files", "job/nested/outputs", "job2/outputs"):
        abandon_a_write(location, folder)
    write_output_index(storage, run, {"result.pt": used})
    runs.write_status(storage, run, JobStatus(name="job", state="failed"))
    assert len(storage.unfinished()) == 3
    runs.claim_run(storage, SPEC, "")
    assert storage.keys("outputs") == [used, "outputs/notes.txt"]
    assert probe not in storage.keys("runs")
    assert [write.key.split("/")[0] for write in storage.unfinished()] == ["nested"]
    assert len(job_storage(location, "job2").unfinished()) == 1


def test_a_running_job_removes_only_what_was_orphaned_at_the_sweep_before(tmp_path):
    storage, (stray, slow, fresh) = job_storage(str(tmp_path), "job"), (f"outputs/{n:032x}" for n in range(3))
    run = runs.claim_run(storage, SPEC, "")
    storage.put(stray, b"")
    storage.put(slow, b"")
    abandon_a_write(str(tmp_path), "job/logs")
    left = runs.sweep(storage, 1, set())
    assert (storage.keys("outputs"), len(storage.unfinished())) == ([stray, slow], 1)
    write_output_index(storage, run, {"result.pt": slow})
    storage.put(fresh, b"")
    assert runs.sweep(storage, 1, left) == {fresh}
    assert (storage.keys("outputs"), storage.unfinished()) == ([slow, fresh], [])


def test_a_damaged_index_costs_no_output(tmp_path):
    storage = job_storage(str(tmp_path), "job")
    storage.put(key := f"outputs/{1:032x}", b"")
    storage.put("runs/000001/outputs.json", b"{")
    with pytest.raises(StorageError, match="it is damaged"):
        runs.sweep(storage, 1)
    assert storage.keys("outputs") == [key]


def test_damaged_checkpoints_do_not_push_good_ones_out(tmp_path):
    storage = job_storage(str(tmp_path), "job")
    good, flipped, torn, unreadable = (save(storage, step) for step in (10, 20, 30, 40))
    storage.put(catalog.key_of(flipped, "__0_0.distcp"), b"junk")
    storage.delete([catalog.key_of(torn, "__0_0.distcp")])
    storage.put(catalog.key_of(unreadable, catalog.MANIFEST), b"{")
    keeping.prune(storage)
    assert catalog.committed(storage) == [unreadable, torn, flipped, good]
    assert catalog.read_newest(storage, restore.read_state, print)
    after_falling_back = save(storage, 11, generation=2)
    keeping.prune(storage)
    assert catalog.committed(storage) == [after_falling_back, good]


def test_a_listing_follows_its_pages(bucket):
    storage, keys = job_storage(bucket, "job"), [f"logs/{number}" for number in range(5)]
    storage._client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    for key in keys:
        storage.put(key, b"")
    assert storage.keys("logs") == keys


@pytest.mark.parametrize("first_key", ["expired", None])
def test_new_credentials_are_picked_up(proxy, bucket, tmp_path, monkeypatch, first_key):
    def write_credentials(key):
        secret = CREDENTIALS["AWS_SECRET_ACCESS_KEY"]
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}" if key else "")

    for variable in CREDENTIALS:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    write_credentials(first_key)
    storage, proxy.expired_key = job_storage(bucket, "job"), "expired"
    with pytest.raises(StorageError, match="ExpiredToken" if first_key else "Unable to locate credentials"):
        save(storage, 1)
    write_credentials(CREDENTIALS["AWS_ACCESS_KEY_ID"])
    assert [save(storage, 1)] == catalog.committed(storage)


def test_a_full_disk_is_an_outage_of_a_folder_and_no_damage(tmp_path):
    storage = job_storage(str(tmp_path), "job")
    manifest = catalog.key_of(save(storage, 1), catalog.MANIFEST)
    before = storage.keys("checkpoints")
    for attempt in (lambda: save(storage, 2), lambda: storage.put(manifest, bytes(2048))):
        with pytest.raises(StorageError), full_disk():
            attempt()
    assert storage.keys("checkpoints") == before
    assert catalog.read_newest(storage, restore.read_state, pytest.fail)


def test_a_shard_goes_to_s3_and_back_in_parts_with_no_disk(proxy, bucket):
    storage, checkpoint = job_storage(bucket, "job"), CheckpointId(run=1, generation=1, step=1)
    state, requests = tree.split([torch.rand(3_000_000), torch.rand(1, 1_500_000)]), []
    proxy.rule = lambda method, path: requests.append((method, path))
    with full_disk():
        shard = shards.write_shard(storage, checkpoint, shards.take_snapshot(state, 0, 1))
        catalog.commit(storage, Manifest(checkpoint=checkpoint, layout=state.layout, shards=(shard,)))
        loaded = restore.read_state(storage, checkpoint)
    assert all(map(torch.equal, loaded.tensors, state.tensors))
    assert [method for method, path in requests if ".distcp" in path] == ["POST", *["PUT"] * 3, "POST", *["GET"] * 3]
    stored = storage.get(catalog.key_of(checkpoint, shard.file))
    assert len(stored) == shard.size
    assert all(zlib.crc32(stored[piece.offset : piece.end]) == piece.crc32 for piece in shard.pieces)


def test_the_parts_of_a_huge_object_grow_so_that_10000_suffice(proxy, bucket):
    storage, parts = job_storage(bucket, "job"), []
    proxy.rule = lambda method, path: parts.append(path) if "partNumber" in path else None
    storage.put_chunks("huge", [bytes(17 * 2**20)], most=10_000 * 9 * 2**20)
    assert len(parts) == 2


def test_a_snapshot_takes_the_memory_of_the_last_and_ends_its_upload(location, monkeypatch):
    storage, staging = job_storage(location + "/superseded", "job"), Staging()
    state = tree.split([torch.ones(5_000_000)])
    old, put_chunks, newer = shards.take_snapshot(state, 0, 1, staging), storage.put_chunks, []

    def interrupt(chunks):
        sent = 0
        for chunk in chunks:
            if (sent := sent + len(chunk)) > 19_000_000 and not newer:
                newer.append(shards.take_snapshot(state, 0, 1, staging))
            yield chunk

    monkeypatch.setattr(storage, "put_chunks", lambda key, chunks, most: put_chunks(key, interrupt(chunks), most))
    with pytest.raises(shards.Superseded):
        shards.write_shard(storage, CheckpointId(run=1, generation=1, step=1), old)
    assert (storage.keys("checkpoints"), storage.unfinished()) == ([], [])
    assert newer[0].copies[0][1].values.data_ptr() == old.copies[0][1].values.data_ptr()


def test_a_range_is_asked_for_again_if_its_body_breaks_off(bucket):
    def break_off(parsed, **_):
        if not broken:
            broken.append(parsed["Body"])
            parsed["Body"] = StreamingBody(io.BytesIO(b"b"), 2)

    storage, broken = job_storage(bucket, "job"), []
    storage.put("key", b"abcd")
    storage._client.meta.events.register("after-call.s3.GetObject", break_off)
    assert (storage.get_range("key", 1, 2), len(broken)) == (b"bc", 1)


def test_a_tls_error_in_a_body_is_an_outage(bucket):
    class Garbled(io.BytesIO):
        def read(self, _=None):
            attempts.append(self)
            raise SSLError("bad record mac")

    def garble(parsed, **_):
        parsed["Body"] = StreamingBody(Garbled(), 2)

    storage, attempts = job_storage(bucket, "job"), []
    storage.put("key", b"abcd")
    storage._client.meta.events.register("after-call.s3.GetObject", garble)
    with pytest.raises(StorageError, match="bad record mac"):
        storage.get_range("key", 1, 2)
    assert len(attempts) == 3


def test_only_a_shards_body_goes_unsigned(bucket):
    def note(request, **_):
        unsigned.append(request.headers["X-Amz-Content-SHA256"] == b"UNSIGNED-PAYLOAD")

    storage, unsigned = job_storage(bucket, "job"), []
    for events in (storage._session.events, storage._client.meta.events):
        events.register("before-send.s3.PutObject", note)
    save(storage, 1)
    assert unsigned == [True, False]


def test_a_failed_restore_frees_its_tensors_before_the_next_attempt(proxy, bucket):
    def allocate(layout):
        held.extend(map(weakref.ref, tensors := tree.allocate(layout)))
        return tensors

    storage, held = job_storage(bucket, "job"), []
    checkpoint = save(storage, 1)
    proxy.rule = lambda method, path: 403 if path.endswith(".distcp") else None
    gc.disable()
    try:
        with pytest.raises(StorageError):
            restore.read_state(storage, checkpoint, allocate)
        assert [each() for each in held] == [None]
    finally:
        gc.enable()
