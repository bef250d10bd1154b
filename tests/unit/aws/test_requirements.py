"""Which packages a submission asks for, and that the logins in their URLs are never stored."""

from pathlib import Path

import pytest

import elastic_agent
from elastic_agent.cli.commands.resume import stored_package
from elastic_agent.driver.requirements import Requirements
from elastic_agent.jobstore import runs, stored_code
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.storage import job_storage
from tests.rig.account import FILE
from tests.unit.aws.test_submitting import cluster, submit  # noqa: F401 (the fixture is used by every test)
from tests.unit.cli.test_options import write

LOGIN = "ELASTIC_TRAIN_LOGIN_INDEX_TEST"


@pytest.fixture
def sent(cluster, tmp_path):  # noqa: F811
    write(Path("code"), {"requirements.txt": "-i https://me:hunter2@index.test/simple\nfound", "other.txt": "asked"})

    def lines():
        packages = Requirements(cluster.submission, Path("code")).packages(job_storage(str(tmp_path / "s"), "job"))
        return packages and packages.lines[-1]

    return lines


def test_the_folders_file_counts_only_on_a_cluster_that_init_made(sent):
    Path("job.yaml").write_text("requirements: None")
    for options, expected in {
        (): "found",
        ("--requirements", "code/other.txt"): "asked",
        ("--config", "job.yaml"): None,
        ("--address", "head:8265"): None,
    }.items():
        submit(*options)
        assert sent() == expected
    for requirements, expected in [(None, "found"), ([], None), (["listed"], "listed")]:
        elastic_agent.submit("code/job.py", requirements=requirements).cancel()
        assert sent() == expected
    FILE.write_text(FILE.read_text().replace("elastic-train.pth", "mine.pth"))
    submit()
    assert sent() is None


def test_a_login_goes_to_the_workers_and_resume_asks_for_it(sent, cluster, tmp_path):  # noqa: F811
    submit("--requirements", "code/requirements.txt")
    submission, storage = cluster.submission, job_storage(location := str(tmp_path / "store"), "job")
    assert Requirements(submission, Path()).logins == {LOGIN: "me:hunter2"}
    write(tmp_path / "head", {name: data.decode() for name, data in cluster.files.items()})
    stored_code.store(storage, runs.claim_run(storage, submission.spec, location), submission, tmp_path / "head")

    assert "requirements.txt" not in stored_code.fetch(storage, tmp_path / "stored", print)[1].public
    assert not any(b"hunter2" in storage.get(key) for key in storage.keys("code") + storage.keys("runs"))
    with pytest.raises(ElasticError, match=f"--env {LOGIN}="):
        stored_package("job", location, None, {}, tmp_path / "a", Path("code"))
    again = stored_package("job", location, None, {LOGIN: "me:new"}, tmp_path / "b", Path("code")).submission
    assert again.requirements == (f"--index-url https://${{{LOGIN}}}@index.test/simple", "found")
    assert again.spec.revision == submission.spec.revision


def test_resume_reads_the_lines_that_an_earlier_release_stored(sent, cluster, tmp_path):  # noqa: F811
    submit()
    lines = "-e git+https://host/a#egg=a", "--trusted-host=host", "-f gone", '--constrain b<2 ; os_name == "posix"'
    submission = cluster.submission.model_copy(update={"requirements": lines})
    storage = job_storage(location := str(tmp_path / "store"), "job")
    write(tmp_path / "head", {name: data.decode() for name, data in cluster.files.items()})
    stored_code.store(storage, runs.claim_run(storage, submission.spec, location), submission, tmp_path / "head")
    again = stored_package("job", location, None, {}, tmp_path / "a", Path("code")).submission
    assert again.requirements == ("git+https://host/a#egg=a", "--trusted-host host", "--find-links gone", lines[3])
