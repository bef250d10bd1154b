"""code/packages.json, as the first release with it wrote it."""

import shutil
from pathlib import Path

import pytest

from elastic_agent.driver.requirements import Requirements
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec, Submission
from elastic_agent.storage import job_storage


def test_a_later_run_begins_with_the_stored_versions_unless_they_are_damaged(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/packages", tmp_path / "job")
    storage = job_storage(str(tmp_path), "job")
    requirements = Requirements(Submission(spec=JobSpec(name="job", script=""), requirements=("tiny",)), tmp_path)

    lock = requirements.packages(storage).lock

    assert lock.request == "2d711642b726b04401627ca9fbac32f5c8530fb1903cc4db02258717921a4881"
    private = "git+https://${ELASTIC_TRAIN_LOGIN_HOST}@host/private@11f6ad8ec52a2984abaafd7c3b516503785c2072"
    assert lock.pins == ("./lib", f"private @ {private}", "tiny==1.0")
    storage.put("code/packages.json", storage.get("code/packages.json").replace(b"tiny==1.0", b"tiny==2.0"))
    with pytest.raises(ElasticError, match=r"packages\.json is damaged"):
        requirements.packages(storage)
