"""Which checkpoints stay and which one a user names, on storage alone, and the options as users type them."""

import json
import sys

import pytest

from elastic_agent.checkpoint import catalog, keeping
from elastic_agent.cli import main
from elastic_agent.client import options
from elastic_agent.jobstore import runs
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.manifest import Best, CheckpointId, Layout, Manifest, Marks
from elastic_agent.protocol.spec import JobSpec, Start
from elastic_agent.protocol.status import JobStatus
from elastic_agent.storage import job_storage


@pytest.fixture
def storage(tmp_path):
    return job_storage(str(tmp_path), "job")


def train(storage, *steps, ends=True, generation=1, best=None, location="", **spec):
    """A run that saves these steps, of which the multiples of 10 are milestones."""
    run = runs.claim_run(storage, JobSpec(name="job", script="job.py", **spec), str(location))
    for step in steps:
        marks = Marks(milestone=step % 10 == 0, best=best and Best(metric="loss", mode="min", value=1, step=best))
        checkpoint = CheckpointId(run=run.number, generation=generation, step=step)
        layout = Layout(tree="", tensors=())
        catalog.commit(storage, Manifest(format=2, checkpoint=checkpoint, layout=layout, shards=(), marks=marks))
        keeping.prune(storage, run.spec.keep)
    if ends:
        runs.write_status(storage, run, JobStatus(name="job", state="cancelled"))


def line(storage):
    return [(each.run, each.step) for each in catalog.committed(storage)]


def test_the_line_follows_each_going_back_and_a_takeover_voids_no_abandoned_checkpoint(storage, monkeypatch):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.001)
    train(storage, 10, 20, 30, 33, keep=1)
    train(storage, ends=False, go_back_to=10)
    train(storage, 20, 25, keep=1)
    assert line(storage) == [(3, 25), (3, 20), (1, 10)]
    assert keeping.choose(storage, "job", 20).run == 3
    train(storage, 34, go_back_to="30-run1", keep=1)
    assert line(storage) == [(4, 34), (1, 30), (1, 20), (1, 10)]
    train(storage, go_back_to=25)
    assert line(storage) == [(3, 25), (3, 20), (1, 10)]
    assert keeping.choose(storage, "job", 33).run == 1


def test_a_step_that_is_saved_again_is_kept_once_but_the_first_stays_if_it_is_the_best(storage):
    train(storage, 10, 20, keep=1)
    train(storage, 20, 30, keep=1, best=30)
    train(storage, 30, 31, keep=1, best=30)
    assert line(storage) == [(3, 31), (3, 30), (2, 30), (2, 20), (1, 10)]
    assert keeping.choose(storage, "job", "best").run == 2


def test_the_listing_and_the_refusals_that_need_no_cluster(storage, tmp_path, monkeypatch, capsys):
    def cli(*args):
        monkeypatch.setattr(sys, "argv", ["elastic-train", *args, "--storage", str(tmp_path)])
        with pytest.raises(SystemExit):
            main.main()
        return "".join(capsys.readouterr())

    train(storage, 10, 11, 12, keep=1, best=11)
    train(storage, go_back_to="best")
    assert [" ".join(row.split()) for row in cli("checkpoints", "job").splitlines()] == [
        "STEP AGE SIZE METRICS KEPT",
        "10 unknown 0 bytes newest, --keep-every",
        "11 unknown 0 bytes newest, best loss",
        "12 unknown 0 bytes run 2 went back to step 11, abandoned (12-run1)",
    ]
    assert [each["abandoned"] for each in json.loads(cli("checkpoints", "job", "--json"))] == [False, False, True]
    assert "There is no job named other" in cli("checkpoints", "other")

    (script := tmp_path / "code/job.py").parent.mkdir()
    script.touch()
    stored = sorted(tmp_path.rglob("*"))
    for words, message in {
        "--name new --from job@13": "no checkpoint at step 13. Give the STEP of --from one of: 10, 11, 12.",
        "--name new --from other": "Job other has no checkpoint",
        "--name job --from job@10": "needs another --name",
        "--name job --from other": "has trained already",
        "--name job --step 13": "no checkpoint at step 13",
    }.items():
        assert message in cli("submit", str(script), "--local", *words.split())
    assert sorted(tmp_path.rglob("*")) == stored


def test_the_options_as_typed():
    given = {"keep": " 5", "keep_every": "10k", "start_from": "a.b @ Best", "step": "1,000", "skip_data": ["1:2_000"]}
    spec = options.job_spec("job.py", False, (), "job", given | {"drop": "ema, head"}, True)
    assert (spec.keep, spec.keep_every, spec.go_back_to, spec.skip_data) == (5, 10_000, 1000, ((1, 2000),))
    assert (spec.start_from, spec.drop) == (Start(job="a.b", step="best"), ("ema", "head"))
    assert JobSpec.from_json(spec.to_json()) == spec
    for option, text in {"keep": "0", "keep_every": "5m", "start_from": "a@", "step": "-1", "skip_data": "9:9"}.items():
        with pytest.raises(ElasticError, match=f"^--{option.removeprefix('start_').replace('_', '-')} takes"):
            options.job_spec("job.py", False, (), "job", {option: text}, True)


def test_a_job_that_has_gone_back_to_its_copy_cannot_begin_from_another(storage, tmp_path):
    train(job_storage(str(tmp_path), "old"), 10, 20)
    train(storage, 11, start_from=Start(job="old", step=10), location=tmp_path)
    train(storage, go_back_to=10, location=tmp_path)
    with pytest.raises(ElasticError, match="began from old@10, so it cannot begin from old@20"):
        train(storage, start_from=Start(job="old", step=20), location=tmp_path)
    assert line(storage) == [(0, 10)]


def test_a_job_that_has_saved_nothing_takes_the_newest_step_once_from_names_none(storage, tmp_path):
    train(old := job_storage(str(tmp_path), "old"), 10, 20)
    train(storage, start_from=Start(job="old", step=10), location=tmp_path)
    train(storage, start_from=Start(job="old"), location=tmp_path)
    assert line(storage) == [(0, 20)]
    train(old, 30)
    train(storage, start_from=Start(job="old"), location=tmp_path)
    assert line(storage) == [(0, 20)]


def test_a_damaged_record_of_a_going_back_brings_no_abandoned_checkpoint_back_and_deletes_none(storage):
    train(storage, 11, 12, 13)
    train(storage, go_back_to=11)
    storage.put("runs/000002/fence.json", b"{")
    for use in (catalog.committed, lambda job: keeping.prune(job, 1)):
        with pytest.raises(ElasticError, match=r"fence\.json is damaged"):
            use(storage)
    storage.delete(["runs/000002/fence.json"])
    train(storage, go_back_to=11)
    assert (line(storage), len(catalog.attempts(storage))) == ([(1, 11)], 3)
