"""The working folder is the job's disk: through any fault, it ends as it would under `python job.py`."""

import os
import signal
import textwrap

import pytest
import torch

from elastic_agent.jobstore import download
from tests.rig.scripts import write_script
from tests.rig.story import JOBS, Cue, checkpoint, freeze, join, kill, replace_all, wait_for

# It keeps a table in a file that stays open, a best score, the last two snapshots, and a row for each step.
KEEPS_FILES = f"""
    sys.path.append({str(JOBS)!r})
    from pathlib import Path
    from points import add_points_inside_the_library, point, where

    add_points_inside_the_library()
    prepare()
    table = open("scores.csv", "w")
    print("step,score", file=table)

    def evaluate():
        if job.rank == 0:
            done = step.index + 1
            print(done, score := 100 - abs(done - 4), sep=",", file=table)
            if not (best := job.output_dir / "best.txt").exists() or score > int(best.read_text()):
                best.write_text(str(score))
            torch.save(torch.zeros(300_000), f"snapshot-{{done:02}}.pt")
            for old in sorted(Path().glob("snapshot-*.pt"))[:-2]:
                old.unlink()
        point("evaluating")
        dist.barrier()

    job.every(2, evaluate)
    for step in steps(total=12):
        where.update(step=step.index, rank=job.rank, world_size=job.world_size)
        point("before")
        train(step)
        where.update(rank=job.rank, world_size=job.world_size)
        if job.rank == 0:
            with open("steps.csv", "a") as file:
                print(step.index, file=file)
        point("after")
    assert torch.load("snapshot-12.pt").numel() == 300_000, "Every rank finds the files after the loop."
    if job.rank == 0:
        torch.save(model.state_dict(), "final.pt")
"""
SCORES = "step,score\n" + "".join(f"{step},{100 - abs(step - 4)}\n" for step in range(2, 13, 2))
STEPS = "".join(f"{step}\n" for step in range(12))
KEPT = {"scores.csv", "steps.csv", "best.txt", "snapshot-10.pt", "snapshot-12.pt", "final.pt"}


def plain_script(folder, text):
    preamble = f"import os, sys, torch\nsys.path.append({str(JOBS)!r})\nfrom points import point, trace, where\n"
    (path := folder / "job.py").write_text(preamble + textwrap.dedent(text))
    return path


def downloaded(stage):
    folder = stage.download(stage.folder / f"download-{len(list(stage.folder.glob('download-*')))}")
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_kept(stage):
    files = downloaded(stage)
    assert (stage.result.state, stage.result.failures, set(files)) == ("succeeded", 0, KEPT)
    assert [files[name].decode() for name in ("scores.csv", "steps.csv", "best.txt")] == [SCORES, STEPS, "100"]


def kill_script(**where):
    return Cue(lambda stage, visit: stage.scripts[visit.node].signal(signal.SIGKILL), **where)


def test_each_new_rank_0_finds_the_files_of_the_one_before(s3_stage, tmp_path):
    def warn(stage, visit):
        stage.warn(visit.node, seconds=8)
        return "await the next group"

    cues = (
        kill(at="before", step=2, rank=0),
        freeze(at="before", step=6, rank=0),
        join("d", step=6),
        Cue(warn, at="after", step=8, rank=0),
    )
    s3_stage.run(write_script(tmp_path, KEEPS_FILES), *cues, heartbeat_timeout=2)
    assert_kept(s3_stage)


@pytest.mark.parametrize(
    "fault",
    [kill(at="evaluating", step=5, rank=1), kill(at="closing a call", step=5, rank=0)],
    ids=["a peer is lost", "the writer is lost once it has stored them"],
)
def test_what_an_interrupted_call_wrote_is_undone_before_it_runs_again(stage, tmp_path, fault):
    stage.run(write_script(tmp_path, KEEPS_FILES), fault, nodes="ab")
    assert_kept(stage)


def test_workers_that_share_a_node_share_its_files(stage, tmp_path):
    def kill_own_process(stage, visit):
        os.kill(visit.pid, signal.SIGKILL)

    stage.slots, cue = {"a": 2}, Cue(kill_own_process, at="evaluating", step=5, rank=0)
    stage.run(write_script(tmp_path, KEEPS_FILES), cue, nodes="a", min_workers=2)
    assert_kept(stage)


@pytest.mark.parametrize("fault", [replace_all("b", at="before", step=9), kill_script(at="before", step=9)])
@pytest.mark.parametrize("saved", [True, False])
def test_a_resume_finds_the_files_of_its_checkpoints_step(stage, tmp_path, fault, saved):
    def stop_saving(stage, visit):
        state = stage._driver._state
        stage._call(lambda: setattr(state, "spec", state.spec.model_copy(update={"checkpoint_every": 1000})))

    fault.fired = 0
    cues = [*checkpoint(5), Cue(stop_saving, at="before", step=5)] if saved else []
    stage.run(write_script(tmp_path, KEEPS_FILES), *cues, fault, nodes="a", checkpoint_every=0.01 if saved else None)
    assert ("Resumed from the checkpoint" in stage.said("resume")) == saved
    assert_kept(stage)


@pytest.mark.parametrize("elastic", [True, False])
def test_finished_files_are_stored_after_an_exception_and_half_a_save_is_not(stage, tmp_path, elastic):
    body = """
        def write(text):
            with open("last.pt", "w") as file:
                file.write(text)
                if text == "ha":
                    with open("crash.json", "w") as dump:
                        dump.write("{}")
                    point("dying")
                    raise ValueError
    """
    loop = f"""
        sys.path.append({str(JOBS)!r})
        from points import point
        prepare()
        for step in steps():
            train(step)
            write(["whole", "ha"][step.index])
            point("saved")
    """
    plain = """
        write("whole")
        point("saved")
        write("ha")
    """

    def stored(stage, visit):
        wait_for(lambda: "last.pt" in next(download.newest_files(stage.storage, print)), "the whole save")

    script = write_script(tmp_path, body + loop) if elastic else plain_script(tmp_path, body + plain)
    assert stage.run(script, Cue(stored, at="saved"), nodes="a", max_failures=0).state == "failed"
    assert downloaded(stage) == {"last.pt": b"whole", "crash.json": b"{}"}


def test_a_cancelled_job_has_its_files_and_a_finished_one_keeps_them_if_the_next_run_fails(stage, tmp_path):
    script = write_script(tmp_path, KEEPS_FILES)
    cancel = Cue(lambda stage, visit: stage.cancel() or "await an order to save", at="after", step=4)
    assert stage.run(script, cancel, nodes="a").state == "cancelled"
    assert downloaded(stage)["steps.csv"] == b"0\n1\n2\n3\n4\n"
    stage.run(script, nodes="b")
    assert_kept(stage)
    script.write_text(script.read_text().replace("assert torch.load", "assert not torch.load"))
    assert stage.run(script, nodes="c", max_failures=0).state == "failed"
    assert set(downloaded(stage)) == KEPT


BY_A_FLAG = """
    os.mkdir("out")
    weight, first = torch.nn.Parameter(torch.zeros(())), 0
    if "--resume" in sys.argv:
        weight.data, first = torch.load(sys.argv[-1])
    trace(resumed=first)
    optimizer = torch.optim.SGD([weight], lr=1)
    with open("out/rows.csv", "a") as rows:
        for step in range(first + 1, 10):
            optimizer.zero_grad()
            (-weight).backward()
            optimizer.step()
            if step % 4 == 0:
                torch.save((weight.data, step), f"out/ckpt-{step}.pt")
            print(step, file=rows, flush=True)
            where.update(step=step)
            point("after")
    torch.save(weight.data, sys.argv[1])
"""


def once_stored(name, rows, then):
    def act(stage, visit):
        def has_both():
            files = next(download.newest_files(stage.storage, print))
            return name in files and files["out/rows.csv"].size == 2 * rows

        wait_for(has_both, name)
        return then.action(stage, visit)

    return Cue(act, at="after", step=rows, times=then.times)


def test_a_script_that_resumes_by_a_flag_has_each_row_once_and_its_model_wherever_it_saved_it(stage, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    stage.run(
        plain_script(tmp_path, BY_A_FLAG),
        once_stored("out/ckpt-4.pt", 6, replace_all("b")),
        nodes="a",
        args=(str(tmp_path / "elsewhere/weights"),),
        resume_args=("--resume", "{latest}"),
    )
    assert [row["resumed"] for row in stage.trace.rows("resumed")] == [0, 4]
    assert downloaded(stage)["out/rows.csv"].split() == [b"%d" % step for step in range(1, 10)]
    assert stage.output("elsewhere/weights") == torch.tensor(9)


def test_a_script_that_would_overwrite_an_earlier_runs_save_is_stopped(stage, tmp_path):
    script, cancel = plain_script(tmp_path, BY_A_FLAG), Cue(lambda stage, visit: stage.cancel() or "hang")
    stage.run(script, once_stored("out/ckpt-4.pt", 6, cancel), nodes="a", args=("model.pt",))
    script.write_text(script.read_text().replace('point("after")', '__import__("time").sleep(600)'))
    result = stage.run(script, nodes="b", args=("model.pt",))
    assert result.state == "failed"
    assert "It had out/ckpt-4.pt" in result.reason and "--resume-args" in result.reason
    assert "out/ckpt-4.pt" in downloaded(stage)


def test_a_full_disk_is_named(stage, tmp_path):
    text = """
        import shutil, types
        shutil.disk_usage = lambda path: types.SimpleNamespace(free=0)
        os.symlink("/dev/full", "model.pt")
        torch.save(torch.zeros(100_000), "model.pt")
    """
    assert "This worker's disk is full" in stage.run(plain_script(tmp_path, text), nodes="a", max_failures=0).reason
