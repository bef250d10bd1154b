import pytest

from elastic_agent.cluster import download, record
from elastic_agent.protocol.errors import ElasticError, KeyExists, MissingKey, StorageError
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.storage import job_storage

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
        record.claim_run(job_storage(str(tmp_path / "file"), "job"), SPEC, "")


def test_a_worker_with_a_private_folder_is_noticed(tmp_path):
    run = record.claim_run(job_storage(str(tmp_path / "head"), "job"), SPEC, "")
    with pytest.raises(StorageError, match="does not see what the driver wrote"):
        record.check_access(job_storage(str(tmp_path / "worker"), "job"), run)


def test_a_dead_drivers_job_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "STATUS_PERIOD", 0.1)
    storage = job_storage(str(tmp_path), "job")
    assert [record.claim_run(storage, SPEC, "").number for _ in range(2)] == [1, 2]


def test_a_download_stays_in_its_folder(tmp_path):
    storage = job_storage(str(tmp_path), "job")
    record.write_outputs(storage, record.claim_run(storage, SPEC, ""), {"../escaped": "runs/000001/run.json"})
    with pytest.raises(ElasticError, match="outside the download folder"):
        download.fetch(storage, tmp_path / "download", checkpoint=False, warn=print)
