"""What reaches the workers, what reaches storage, and what a later run is told of the difference."""

import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from elastic_agent.agent.redaction import Secrets
from elastic_agent.cli import app
from elastic_agent.cli.commands import submit
from elastic_agent.client import bundle
from elastic_agent.filesync import selection
from elastic_agent.jobstore import runs, stored_code
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.storage import file_checksum, job_storage
from tests.unit.cli.test_options import write


class Cluster:
    """Unpacks what a command sends, and stores it as the driver does."""

    def __init__(self, folder):
        self.scratch, self.location = folder, str(folder / "project/runs")
        self.storage = job_storage(self.location, "job")
        self.runs = 0

    def take(self, package, faults):
        self.runs += 1
        self.folder, self.package = self.scratch / f"worker-{self.runs}", package
        self.summary = package.selection.summary()
        with zipfile.ZipFile(bundle.pack(package.selection, self.scratch)) as archive:
            stored_code.extract(archive, self.folder)
        run = runs.claim_run(self.storage, package.submission.spec, self.location)
        self.changes = stored_code.store(self.storage, run, package.submission, self.folder)
        runs.write_status(self.storage, run, runs.JobStatus(name="job", state="cancelled"))
        return 0

    def run(self, command, *args):
        target = ["job"] if command == "resume" else ["job.py", "--name", "job"]
        app.app([command, *target, "--local", "--storage", self.location, *args], standalone_mode=False)
        return self.package.submission.spec.revision

    def files(self):
        return {str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()}

    def stored_bytes(self):
        archives = [zipfile.ZipFile(path) for path in Path(self.location).rglob("*.zip")]
        plain = [path.read_bytes() for path in Path(self.location).rglob("*") if path.is_file()]
        return b"".join([*plain, *(archive.read(name) for archive in archives for name in archive.namelist())])


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    write(tmp_path / "project", {"job.py": "the code", ".gitignore": "local.yaml\ndata/"})
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(submit, "submit_embedded", (cluster := Cluster(tmp_path)).take)
    return cluster


def test_private_files_reach_the_workers_and_never_storage(cluster, tmp_path):
    key = "-----BEGIN " + "PRIVATE KEY-----\\nhush" + "A" * 40
    private = {"local.yaml": "hush", "data/a": "hush", "data/b": "hush", "sub/.env": "A=hush", "project-1.json": key}
    write(Path(), private | {"run.sh": "", "notes.tmp": "", "other.yaml": "script: a.py\nenv: {A: hush}"})
    write(tmp_path, {"outside/file": "hush", "project/job.yaml": "env:\n  PIN: hush"})
    (tmp_path / "void").mkdir()
    for link, target in {"linked": "../outside", "saves": "../void", "alias": "sub/.env"}.items():
        Path(link).symlink_to(target)
    Path("empty").mkdir()
    Path("run.sh").chmod(0o750)
    cluster.run("submit", "--exclude", "*.tmp", "--config", "job.yaml")
    sent = {*private, "linked/file", "alias", "other.yaml", "job.py", "run.sh", ".gitignore", ".elastic-train"}
    for _ in range(2):
        assert cluster.files() == sent
        assert (cluster.folder / "saves").is_dir() and (cluster.folder / "empty").is_dir()
        assert (cluster.folder / "run.sh").stat().st_mode & 0o777 == 0o750
        assert "never to storage: alias, data/, linked/file, local.yaml" in cluster.summary
        cluster.run("resume", "--env", "PIN=hush")
    assert b"the code" in cluster.stored_bytes() and b"hush" not in cluster.stored_bytes()


def test_resume_asks_for_the_files_that_it_lacks(cluster, tmp_path, monkeypatch):
    write(Path(), {"local.yaml": "lr: 1", ".env": "A=1"})
    first = cluster.run("submit", "--env", "PIN=1234")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "another machine"))
    with pytest.raises(ElasticError, match=r"(?s)--env PIN=.* lacks \.env, local\.yaml\. Give --working-dir"):
        cluster.run("resume")
    assert cluster.run("resume", "--env", "PIN=1234", "--working-dir", "project") == first
    assert (cluster.folder / "local.yaml").read_text() == "lr: 1"
    assert cluster.changes[0].endswith("cannot be compared: .env, PIN, local.yaml.")
    assert cluster.run("resume", "--env", "PIN=1234", "--without", ".env", "--without", "*.yaml") != first
    assert cluster.changes == ["Files removed since the last run: .env, local.yaml."]


def test_the_revision_follows_what_the_script_is_given(cluster):
    write(Path(), {"local.yaml": "lr: 1"})
    first = cluster.run("submit", "--env", "LR=1")
    assert (cluster.run("resume", "--env", "LR=1"), cluster.changes) == (first, [])
    assert cluster.run("submit", "--env", "LR=1", "--workers", "3", "--idle-timeout", "never") == first
    assert cluster.changes == [
        "--workers changed from 1 or more workers to 3 workers.",
        "--idle-timeout changed from 900s to never.",
    ]
    revisions = [first, cluster.run("resume", "--env", "LR=2")]
    assert cluster.changes == ["--env values changed since the last run: LR."]
    revisions.append(cluster.run("submit", "--env", "LR=2", "--", "--lr", "1e-5"))
    assert cluster.changes[0] == "The arguments changed from none to `--lr 1e-5`."
    for name in ("local.yaml", "job.py"):
        write(Path(), {name: "edited"})
        revisions.append(cluster.run("submit", "--env", "LR=2", "--", "--lr", "1e-5"))
        assert cluster.changes == [f"Files changed since the last run: {name}."]
    assert len(set(revisions)) == 5


def test_a_guess_at_a_secret_cannot_be_checked_without_the_users_key(cluster, tmp_path, monkeypatch):
    write(Path(), {".env": "PIN=1234"})
    first, before = cluster.run("submit", "--env", "PIN=1234"), cluster.package.selection.inventory
    monkeypatch.setenv("HOME", str(tmp_path / "reader"))
    assert cluster.run("submit", "--env", "PIN=1234") != first
    guess = cluster.package.selection.inventory
    assert guess.env != before.env and guess.private != before.private


def test_code_that_was_stored_with_no_inventory_resumes_and_is_compared(cluster, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "old.zip", "w") as packed:
        packed.writestr("job.py", "old code")
        packed.writestr(".env", "A=1")
    cluster.storage.upload(f"code/{file_checksum(archive)}.zip", archive)
    spec = JobSpec(name="job", script="job.py")
    old = stored_code.StoredCode(spec=spec, code_sha256=file_checksum(archive), env_names=(), requirements=())
    cluster.storage.put("code/run-000000.json", old.seal())
    assert cluster.run("resume") == ""
    assert (cluster.folder / ".env").read_text() == "A=1"
    assert set(cluster.package.selection.inventory.public) == {"job.py"}
    cluster.storage.delete(["code/run-000001.json"])
    cluster.run("submit")
    assert "Files changed since the last run: job.py." in cluster.changes


def test_a_large_folder_is_left_out_if_it_is_ignored_and_refused_if_not(cluster):
    write(Path(), {"data/labels": "", "data/big": "", "local.yaml": ""})
    os.truncate("data/big", 120 * 2**20)
    cluster.run("submit")
    assert cluster.files() == {"job.py", "local.yaml", ".gitignore", ".elastic-train"}
    assert cluster.summary.endswith("never to storage: local.yaml. Left out as too large: data.")
    cluster.run("submit", "--without", "/data")
    assert not cluster.package.selection.inventory.left_out
    Path(".gitignore").unlink()
    os.truncate("data/big", 2**40)
    with pytest.raises(ElasticError, match="limit is 250 MB, and data takes the most"):
        cluster.run("submit")


def test_what_a_script_prints_of_its_secrets_is_hidden(cluster):
    files = {
        ".env": "# Keys\r\nexport API='s3cr3t value'\r\nDB=postgres://me:pa55@host/db # Ours\r\nDEBUG=1\r\nLR=0.001",
        "kaggle.json": json.dumps({"user": "someone", "key": "0a1b2c3d"}),
        "hf_token.txt": "hf_abcdef\n",
        ".netrc": "machine a.b login me password letmein9",
        "local.yaml": "model: resnet50\nwandb_key: abc123",
    }
    write(Path(), files)
    cluster.run("submit")
    secrets = Secrets({"PIN": "hunter2", "CODE": "4821", "ON": "1", "STEPS": "1000", "MODE": "train"}, cluster.folder)
    plain = "train step 1 of 1000, loss 0.4821, lr 0.001, 14821 samples, resnet50"
    lines = plain, "xhunter2x 4821.", "s3cr3t value pa55 0a1b2c3d hf_abcdef letmein9 abc123"
    hidden = plain, "x$PINx $CODE.", "$API $DB $key $hf_token.txt $.netrc $wandb_key"
    assert secrets.hide(m.Output(lines=lines)).lines == hidden


def test_rules_come_from_the_whole_repository(tmp_path):
    private = ["data/big", "sub/a.log", "sub/local", "mine"]
    public = ["job.py", "keep.log", "local", "sub/module.py"]
    rules = {".gitignore": "\ufeffdata/\r\n!keep.log\r\njob.py\r\n", "sub/.gitignore": "/local"}
    write(tmp_path, {".git/info/exclude": "/project/mine", ".gitignore": "*.log\n"})
    write(root := tmp_path / "project", dict.fromkeys([*private, *public, "env/pyvenv.cfg"], "") | rules)
    (root / "sub/circle").symlink_to("..")
    inventory = selection.select(root, root / "job.py").inventory
    assert (set(inventory.public), set(inventory.private)) == ({*public, *rules}, set(private))


@pytest.mark.parametrize(
    "patterns",
    [
        "* !*/ !*.py",
        "data/** !data/labels.json",
        "data/** !data/**/ !*.yaml",
        "data/* !data/c",
        "/a.py c/ **/lib/*.t?t \\#x [^j]*.json",
    ],
)
def test_the_same_files_are_stored_as_git_would_keep(tmp_path, patterns):
    names = ["job.py", "a.py", "#x", "lib/a.py", "lib/b.txt", "lib/c", "data/labels.json", "data/c/a.yaml", "data/c/b"]
    write(tmp_path, dict.fromkeys(names, "") | {".gitignore": "\n".join(patterns.split())})
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    kept = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=tmp_path, text=True)
    assert set(selection.select(tmp_path, tmp_path / "job.py").inventory.public) == set(kept.split())
