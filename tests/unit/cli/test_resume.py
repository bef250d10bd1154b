"""Stored code, and the secrets that are not stored with it."""

import pytest

from elastic_agent.agent.redaction import Secrets
from elastic_agent.checkpoint import catalog
from elastic_agent.cli import lookup
from elastic_agent.cli.commands.resume import stored_package
from elastic_agent.filesync import revision
from elastic_agent.filesync.inventory import Inventory
from elastic_agent.jobstore import runs, stored_code
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.manifest import CheckpointId, Layout, Manifest
from elastic_agent.protocol.spec import FUNCTION_MODULE, JobSpec, Run, Submission
from elastic_agent.protocol.status import JobStatus
from elastic_agent.storage import job_storage


def test_resume_checks_the_code_and_asks_for_secrets_again(tmp_path):
    (tmp_path / "project/package").mkdir(parents=True)
    (tmp_path / "project/package/job.py").write_text("print(1)")
    spec, location = JobSpec(name="job", script="package/job.py", args=("--x",), max_workers=8), str(tmp_path / "store")
    storage, submission = (
        job_storage(location, "job"),
        Submission(spec=spec, env={"TOKEN": "hunter2"}, requirements=("a",)),
    )
    with pytest.raises(ElasticError, match="no stored code"):
        stored_package("job", location, None, {}, tmp_path / "out")
    for number in (1, 2):
        stored_code.store(
            storage, Run(spec=spec, storage="s3://old", number=number, id=""), submission, tmp_path / "project"
        )
    (archive,) = [key for key in storage.keys("code") if key.endswith(".zip")]
    assert not any(b"hunter2" in storage.get(key) for key in storage.keys("code"))

    with pytest.raises(ElasticError, match="Give them again: --env TOKEN="):
        stored_package("job", location, None, {}, tmp_path / "out")
    package = stored_package("job", location, "2", {"TOKEN": "hunter2"}, tmp_path / "out")
    assert package.submission.spec == spec.model_copy(update={"storage": location, "min_workers": 2, "max_workers": 2})
    assert ([file.read_text() for file in package.selection.files.values()], package.submission.requirements) == (
        ["print(1)"],
        ("a",),
    )

    storage.put(archive, storage.get(archive) + b"x")
    with pytest.raises(ElasticError, match="does not match its recorded hash"):
        stored_package("job", location, None, {"TOKEN": "new"}, tmp_path / "other")
    storage.put("code/run-000002.json", b"{")
    with pytest.raises(ElasticError, match=r"record of the job's code .* is damaged"):
        stored_package("job", location, None, {"TOKEN": "new"}, tmp_path / "other")


REFUSED = {"state": "failed", "step": 0}
SAVED = {"state": "failed", "step": 5, "checkpoint_step": 5, "saves": True}


@pytest.mark.parametrize(
    ("earlier", "chosen"),
    [
        ([SAVED, REFUSED, REFUSED], 1),
        ([SAVED, SAVED | {"saves": False}], 1),
        ([SAVED, SAVED | {"saves": False, "step": 6}], 2),
        ([SAVED, SAVED], 2),
        ([SAVED, {"state": "waiting"}], 2),
        ([REFUSED, REFUSED], 2),
    ],
)
def test_resume_passes_over_code_that_failed_before_it_trained(tmp_path, capsys, earlier, chosen):
    (tmp_path / "project").mkdir()
    storage = job_storage(location := str(tmp_path / "store"), "job")
    for number, facts in enumerate(earlier, 1):
        spec = JobSpec(name="job", script=f"{number}.py")
        run = Run(spec=spec, storage=location, number=number, id="")
        stored_code.store(storage, run, Submission(spec=spec), tmp_path / "project")
        runs.write_status(storage, run, JobStatus(name="job", **facts))
        if facts.get("saves"):
            saved = CheckpointId(run=number, generation=1, step=5)
            catalog.commit(storage, Manifest(checkpoint=saved, layout=Layout(tree="", tensors=()), shards=()))
    assert stored_package("job", location, None, {}, tmp_path / "out").submission.spec.script == f"{chosen}.py"
    assert (f"code and options of run {chosen}" in capsys.readouterr().err) == (chosen != len(earlier))


def test_a_function_job_that_was_stored_under_its_modules_earlier_name_is_the_same_job(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (project := tmp_path / "project").mkdir()
    storage = job_storage(location := str(tmp_path / "store"), "job")
    spec = JobSpec(name="job", script=FUNCTION_MODULE, module=True)
    earlier = spec.model_copy(update={"script": "elastic_agent.api.call"})
    stored_code.store(storage, run := runs.claim_run(storage, earlier, location), Submission(spec=earlier), project)
    runs.write_status(storage, run, JobStatus(name="job", state="cancelled"))
    assert b"elastic_agent.api.call" in storage.get("code/run-000001.json")

    assert [status.state for status in lookup.find_all(None, location)] == ["cancelled"]
    with pytest.raises(ElasticError, match="submitted as a function"):
        stored_package("job", location, None, {}, tmp_path / "out")
    changes = stored_code.store(storage, runs.claim_run(storage, spec, location), Submission(spec=spec), project)
    assert changes == []
    resubmitted = revision.revised(Submission(spec=spec), Inventory(), "call").spec
    assert resubmitted.revision == "4f6408c098a3af0b756ef2a26cac1074"  # As computed under the earlier name.


def test_secrets_are_hidden_however_a_script_prints_them():
    env = {"TOKEN": 'pass"wörd\\123', "KEY": "-----BEGIN KEY\nabcdefghijk\n", "DEBUG": "1"}
    secrets = Secrets(env)
    lines = (f"is {env['TOKEN']}!", repr(env["TOKEN"]), '"pass\\"w\\u00f6rd\\\\123"', "abcdefghijk", "step 1")
    assert secrets.hide(m.Output(lines=lines)).lines == ("is $TOKEN!", "'$TOKEN'", '"$TOKEN"', "$KEY", "step 1")
    assert secrets.hide(m.Failing(traceback=env["TOKEN"], broken=None)).traceback == "$TOKEN"
    assert secrets.hide(m.Exited(code=1, detail=env["KEY"])).detail == "$KEY\n$KEY\n"
