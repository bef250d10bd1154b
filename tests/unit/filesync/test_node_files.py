"""A node's copy of the working folder: what is staged from it, and what a restore does to it."""

import os
import random
import shutil
import subprocess

import pytest

from elastic_agent.filesync import catalog, transfer, writes
from elastic_agent.filesync.inventory import INVENTORY_FILE, Inventory
from elastic_agent.filesync.node import NodeFiles
from elastic_agent.filesync.restore import Restorer
from elastic_agent.jobstore import download
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import DamagedCheckpoint
from elastic_agent.protocol.spec import JobSpec, Run
from elastic_agent.protocol.versions import OUTPUTS, SyncedFile, Tree, VersionInfo
from elastic_agent.storage import job_storage


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def contents(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


class Job:
    """Stands in for the driver."""

    def __init__(self, folder, submitted=(), **spec):
        self.folder, self.submitted, self.tree, self._numbers = folder, folder / "submitted", Tree(), 0
        self.submitted.mkdir()
        write(self.submitted, dict(submitted))
        self.run = Run(spec=JobSpec(name="job", script="", **spec), storage=str(folder / "store"), number=1, id="")
        self.storage = job_storage(self.run.storage, "job")

    def launch(self, node=None, trains=True, **order):
        """On a new node, unless one is given."""
        self._numbers += 1
        if not node:
            (folder := self.folder / f"node-{self._numbers}").mkdir()
            node = NodeFiles(self.storage, self.run, self.submitted, folder)
        restore = m.Restore(**{"number": self._numbers, "tree": self.tree, "stream": self._numbers} | order)
        node.latest = Restorer(node).before_launch(restore)
        if trains:
            self.train(node)
        return node

    def train(self, node):
        subprocess.run(["sleep", "0.011"], check=True)
        node.log.touch()
        writes.append(node.log, os.getpid(), "trains", value=node.log.stat().st_mtime_ns)

    def store(self, node):
        self._numbers += 1
        Restorer(node).advance(self._numbers, 0)
        node.stage()
        self.tree = self.tree.up_to(dict([node.upload()]))
        return {name for name, file in catalog.Catalog(self.storage, 1).files(self.tree).items() if file.key}

    def download(self, warn=pytest.fail):
        catalog.Catalog(self.storage, 1).commit(VersionInfo(run=1, number=self._numbers), self.tree)
        (folder := self.folder / f"download-{self._numbers}").mkdir()
        download.fetch(self.storage, folder, False, warn)
        return folder


def writing(node, path, text, pid=None):
    """As a script does, whose process notes it."""
    writes.append(node.log, pid or os.getpid(), "changes" if path.exists() else "creates", str(path))
    write(path.parent, {path.name: text})


def test_any_series_of_writes_and_removals_reaches_the_other_node(tmp_path):
    chance, job = random.Random(0), Job(tmp_path, {"x": "submitted", "two/given": "submitted"})
    nodes = [job.launch(), job.launch()]
    for number in range(25):
        writer, reader = chance.sample(nodes, 2)
        Restorer(writer).advance(job._numbers + 1, 0)
        for _ in range(3):
            path = writer.root / chance.choice(["x", "step 1/é", "step 1/deep/y", "two/given", "two/run.log"])
            if chance.random() < 0.15:
                shutil.rmtree(writer.root / chance.choice(["step 1", "two"]), ignore_errors=True)
            elif chance.random() < 0.3:
                path.unlink(missing_ok=True)
            else:
                write(path.parent, {path.name: "x" * number * chance.choice([1, 20_000])})
        write(reader.root, {"torn/part": "half", "x": "other"})
        job.store(writer)
        job.launch(reader)
        assert contents(reader.root) == contents(writer.root)
        assert not (reader.root / "torn").exists()
    assert contents(job.launch(nodes[0], tree=Tree()).root) == contents(job.submitted)


def test_a_round_that_a_checkpoint_has_overtaken_does_not_bring_back_older_files(tmp_path):
    node = (job := Job(tmp_path)).launch()
    write(node.root, {"best.json": "old"})
    _, draft = node.draft_round(m.Capture(number=1, purpose="last", rank=0), 0)
    write(node.root, {"best.json": "newer"})
    node.stage("a checkpoint")
    node.accept_round(draft)
    job.tree = job.tree.up_to(dict([node.upload()]))
    assert contents(job.launch().root) == {"best.json": "newer"}


def test_modes_times_and_links_are_kept(tmp_path):
    first = (job := Job(tmp_path)).launch()
    write(first.root, {"out/step-2/model.pt": "2", "run.sh": "", f"{OUTPUTS}/run.sh": "the output folder's"})
    (first.root / "run.sh").chmod(0o750)
    (first.root / "out/last").symlink_to(first.root / "out/step-2")
    (first.root / "last.pt").symlink_to("out/step-2/model.pt")
    job.store(first)
    second = job.launch()
    assert (os.readlink(second.root / "out/last"), second.latest) == ("step-2", "out/step-2")
    before, after = ((node.root / "run.sh").stat() for node in (first, second))
    assert (after.st_mode, after.st_mtime_ns) == (before.st_mode, before.st_mtime_ns)
    assert contents(job.download(warn=print)) == {
        "out/step-2/model.pt": "2",
        "last.pt": "2",
        "run.sh": "the output folder's",
        "other/run.sh": "",
    }


def test_caches_secrets_excluded_files_and_a_downloaded_dataset_are_not_stored(tmp_path):
    inventory = Inventory(private={"local.yaml": "", "old.pt": ""}).to_json().decode()
    submitted = {".env": "A=1", "local.yaml": "token: a", "old.pt": "", INVENTORY_FILE: inventory}
    node = (job := Job(tmp_path, submitted, exclude=("*.tmp", "/scratch/"))).launch(trains=False)
    write(node.root, {"data/images.bin": "fetched", "data/.done": "", "config.json": "from the set-up"})
    job.train(node)
    unstored = ["a.tmp", "scratch/a", ".cache/a", "src/__pycache__/a.pyc", "hub/CACHEDIR.TAG", "hub/a", ".env"]
    write(node.root, dict.fromkeys([*unstored, "local.yaml", "old.pt", "data/scores.csv", "kv_cache/model.pt"], "new"))
    write(node.root, {"backup/settings": "token: a", "cache/best.pt": "trained", "cache/features.pt": ""})
    writes.append(node.log, os.getpid(), "keeps", str(node.root / "cache/best.pt"))
    stored = {"config.json", "old.pt", "data/scores.csv", "kv_cache/model.pt", "cache/best.pt"}
    assert (job.store(node), node.scope.withheld) == (stored, {".env", "backup/settings"})
    assert job.store(job.launch()) == stored
    assert (job.launch(node, tree=Tree()).root / "data/images.bin").exists()
    assert not (node.root / "data/scores.csv").exists()


def test_half_a_dataset_is_removed_before_the_next_script(tmp_path):
    node = (job := Job(tmp_path)).launch(trains=False)
    write(node.root, {"data/images.bin": "hal"})
    assert contents(job.launch(node).root) == {}


def test_a_file_that_the_user_has_edited_and_submitted_again_wins(tmp_path):
    node = (job := Job(tmp_path, {"edited": "1", "same": "1", "deleted": "1", "deleted and edited": "1"})).launch()
    write(node.root, {"edited": "the job's", "same": "the job's", "added": "the job's"})
    for name in ("deleted", "deleted and edited"):
        (node.root / name).unlink()
    job.store(node)
    write(job.submitted, {"edited": "2", "added": "2", "deleted and edited": "2"})
    assert contents(job.launch().root) == {"edited": "2", "same": "the job's", "added": "2", "deleted and edited": "2"}


def test_on_a_shared_disk_only_what_the_job_wrote_is_replaced_or_removed(tmp_path):
    write(shared := tmp_path / "shared", {"there before": "theirs", "appended.log": "theirs"})
    node = (job := Job(tmp_path, sync_paths=(str(shared),))).launch()
    writing(node, shared / "last.pt", "whole")
    write(shared, {"another job's": "1"})
    assert job.store(node) == {str(shared / "last.pt"), str(shared / "another job's")}
    assert contents(job.download()) == {"shared/last.pt": "whole", "shared/another job's": "1"}
    write(shared, {"another job's": "2", "newer": "theirs", "last.pt": "to", "next.pt": "rn", "appended.log": "both"})
    wrote = {str(shared / "last.pt"): False, str(shared / "next.pt"): True, str(shared / "appended.log"): False}
    job.launch(rewinds=False)
    assert (shared / "last.pt").read_text() == "to", "A newcomer must leave alone what its peers are writing."
    job.launch(wrote=wrote)
    expected = {"there before": "theirs", "another job's": "2", "newer": "theirs", "appended.log": "both"}
    assert contents(shared) == expected | {"last.pt": "whole"}


def test_what_is_written_through_a_link_or_saved_elsewhere_is_stored(tmp_path):
    write(tmp_path / "scratch", {"there before": ""})
    node = (job := Job(tmp_path)).launch()
    (node.root / "out").symlink_to(tmp_path / "scratch")
    write(node.root, {"out/a.txt": "linked"})
    for name in ("export/model.safetensors", "export/config.json", "notes/to do"):
        writing(node, tmp_path / name, name)
    job.store(node)
    assert set(contents(job.download())) == {"out/a.txt", "export/model.safetensors", "export/config.json"}


def test_a_file_that_is_open_or_whose_writer_died_does_not_replace_a_whole_one(tmp_path):
    node = (job := Job(tmp_path)).launch()
    write(node.root, {"open.pt": "whole", "dead.pt": "whole"})
    job.store(node)
    (dead := subprocess.Popen(["true"])).wait()
    for name in ("dead.pt", "rows.csv"):
        writing(node, node.root / name, "ha", dead.pid)
    with (node.root / "open.pt").open("w"):
        job.store(node)
    assert contents(job.download()) == {"open.pt": "whole", "dead.pt": "whole", "rows.csv": "ha"}


def test_small_files_share_objects(tmp_path):
    node = (job := Job(tmp_path)).launch()
    write(node.root, files := {f"samples/{number}.txt": str(number) for number in range(500)})
    job.store(node)
    assert (len(job.storage.keys("synced/files")), contents(job.launch().root)) == (2, files)


@pytest.mark.parametrize(
    ("names", "latest"),
    [
        (["config.json", "samples/1.png", "log.csv"], None),
        (["out/ckpt.pt", "out/sample.png"], "out/ckpt.pt"),
        (["run/20260101-1/last.pth.tar", "run/20260101-1/model_best.pth.tar"], "run/20260101-1/last.pth.tar"),
        (["step_9/optimizer.bin", "step_10/model.safetensors", "step_10/optimizer.bin"], "step_10"),
        (["last.pth.tar", "model_ema.pt", "val_logits.pt"], "last.pth.tar"),
        (["ckpt/model-5.pt", "ckpt/embeddings.pt"], "ckpt/model-5.pt"),
        (["state.json"], "state.json"),
    ],
)
def test_the_latest_save(tmp_path, names, latest):
    node = (job := Job(tmp_path)).launch(trains=False)
    write(node.root, {"tokens.pt": "made by the set-up"})
    job.train(node)
    for time, name in enumerate(names):
        write(node.root, {name: ""})
        os.utime(node.root / name, (time + 1, time + 1))
    job.store(node)
    assert job.launch(trained=True).latest == latest


@pytest.mark.parametrize("path", ["../escape", "link/escape", "a/../../escape"])
def test_a_stored_path_cannot_leave_its_folder(tmp_path, path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/link").symlink_to(tmp_path)
    with pytest.raises(DamagedCheckpoint, match="outside its folder"):
        transfer.download(None, {path: SyncedFile(key=catalog.new_key(1, 1, 1))}, tmp_path / "root")


def test_a_save_that_a_resumed_script_writes_again_before_its_first_step_is_still_its_save(tmp_path):
    node = (job := Job(tmp_path)).launch()
    write(node.root, {"runs/42/ckpt.pt": "step 100"})
    job.store(node)
    write((node := job.launch(trains=False)).root, {"runs/42/ckpt.pt": "step 100 again"})
    job.store(node)
    write(job.submitted, {"runs/42/ckpt.pt": "downloaded and submitted"})
    assert job.launch(trained=True).latest == "runs/42/ckpt.pt"


def test_the_save_before_stays_whole_while_the_next_is_not(tmp_path):
    node = (job := Job(tmp_path)).launch()
    write(node.root, whole := {"ck-1.pt": "1", "model.pt": "1", "optimizer.pt": "1"})
    job.store(node)
    (node.root / "ck-1.pt").unlink()
    for name in ("model.pt", "optimizer.pt", "ck-2.pt"):
        writing(node, node.root / name, "2")
    for name in ("optimizer.pt", "ck-2.pt"):
        writes.append(node.log, os.getpid(), "torn", str(node.root / name))
    job.store(node)
    assert contents(job.download()) == whole


def test_a_shared_log_that_was_there_before_keeps_the_rows_of_others(tmp_path):
    write(shared := tmp_path / "shared", {"results.csv": "theirs,"})
    node = (job := Job(tmp_path, sync_paths=(str(shared),))).launch()
    writing(node, shared / "results.csv", "theirs,ours,")
    job.store(node)
    write(shared, {"results.csv": "theirs,ours,theirs again"})
    job.launch(node)
    assert contents(shared) == {"results.csv": "theirs,ours,theirs again"}


def test_an_empty_folder_that_training_made_is_kept_unless_it_may_be_a_save(tmp_path):
    node = (job := Job(tmp_path)).launch()
    for name in ("samples", "checkpoint-50", "filled"):
        (node.root / name).mkdir()
    job.store(node)
    write(node.root, {"filled/a": ""})
    job.store(node)
    for each in (job.launch(), job.launch(node)):
        assert sorted(str(path.relative_to(each.root)) for path in each.root.rglob("*")) == [
            "filled",
            "filled/a",
            "samples",
        ]
    (node.root / "samples").rmdir()
    job.store(node)
    assert os.listdir(job.launch().root) == ["filled"]
