"""Options and files as users type and save them."""

import os
import subprocess
import sys

import pytest

from elastic_agent.agent.log_tail import LONGEST_LINE, LogTail
from elastic_agent.cli import lookup, main
from elastic_agent.cli.commands import running, submit
from elastic_agent.cli.lookup import FoundJob
from elastic_agent.cli.render import display
from elastic_agent.client import local_cluster, options
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import JobSpec, worker_range
from elastic_agent.protocol.status import JobStatus


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["elastic-train", *args])
        with pytest.raises(SystemExit) as ending:
            main.main()
        return ending.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("submit missing.py", "The script missing.py does not exist"),
        ("submit folder", "is a folder"),
        ("submit job.py --workers 5:2", "the minimum is above the maximum"),
        ("submit job.py --workers 0", "at least 1 worker"),
        ("submit job.py --workers 1-3", "takes N, MIN:MAX or a list"),
        ("submit job.py --workers 2,,4", "takes N, MIN:MAX or a list"),
        ("submit job.py --workers 0,2", "at least 1 worker"),
        ("submit job.py --exclude ../up", "takes a pattern as in .gitignore"),
        ("submit job.py --resume-args 'open", "cannot be split into words"),
        ("submit job.py --resume-args --from={last}", "Write {latest}"),
        ("submit job.py --idle-timeout 20", "with its unit"),
        ("submit job.py --sync ../up", "holds more than the script's saves"),
        ("submit job.py --sync /", "holds more than the script's saves"),
        ("submit job.py --sync s3://bucket", "the path that the script saves to"),
        ("submit -m job.py", "a module's name"),
        ("submit job.py --workers 100", "at most 32 nodes"),
        ("submit job.py --name ../up", "is not a job name"),
        (f"submit job.py --name {'x' * 64}", "is not a job name"),
        ("submit job.py --checkpoint-every 5", "with its unit"),
        ("submit job.py --heartbeat-timeout 0s", "at least 0.5s"),
        ("submit job.py --storage gs://bucket", "s3://BUCKET/PREFIX or a folder"),
        ("submit job.py --storage s3://", "s3://BUCKET/PREFIX or a folder"),
        ("submit job.py --env secret", "NAME=VALUE"),
        ("submit job.py --working-dir folder", "outside --working-dir"),
        ("submit job.py --requirements missing.txt", "Cannot read missing.txt"),
        ("submit job.py --detach", "--detach needs --address"),
        ("submit job.py --chaos 5s --address http://127.0.0.1:9", "Give one"),
        ("submit job.py --address http://127.0.0.1:9", "No Ray dashboard answers"),
        ("submit jobb.py", "Did you mean job.py?"),
        ("submit job.yaml", "put --config before it"),
        ("submit job.py --address head:port", "take a URL such as"),
        ("submit job.py --address s3://bucket", "take a URL such as"),
        ("submit job.py --address http://[", "take a URL such as"),
        ("submit job.py --storage job.py/runs", "job.py is a file. Give --storage a folder"),
        ("submit job.py --sync ~nobody-here/x --speed 2", "--speed goes with --replay"),
        (f"submit {'x' * 300}", "Check the path"),
        ("download run -o job.py", "job.py is a file. Give --output a folder"),
        ("scale run 3:1", "Write MIN:MAX, as in 1:3"),
        ("status unknown", "There is no job named unknown"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, cli, args, message):
    write(tmp_path, {"job.py": "", "job.yaml": "", "folder/file": ""})
    code, out, err = cli(*args.split())
    assert (code, out, len(err.splitlines())) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("sumbit", "Did you mean 'submit'? See `elastic-train --help`."),
        ("submit", "Missing argument 'SCRIPT'. See `elastic-train submit --help`."),
        ("submit job.py --lr 3", "If it is the script's, put -- before it."),
        ("submit job.py --wokers 3", "--workers"),
        ("submit job.py --max-failures many", "'--max-failures'"),
        ("submit job.py --name", "requires an argument. See `elastic-train submit --help`."),
        ("status one two", "extra argument"),
    ],
)
def test_a_mistyped_command_gets_one_line(cli, args, message):
    code, out, err = cli(*args.split())
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_help_loads_nothing_slow():
    slow = {"aiohttp", "boto3", "numpy", "psutil", "ray", "requests", "rich", "torch", "yaml"}
    check = f"""if True:
        import sys
        from elastic_agent.cli.app import app
        for words in [], ["submit"], ["status"], ["init"]:
            app([*words, "--help"], standalone_mode=False)
        sys.exit(", ".join({slow} & set(sys.modules)) or None)
    """
    ran = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert (ran.stderr, ran.stdout.count("Usage:")) == ("", 4)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("sub", ["submit"]), ("submit --work", ["--workers", "--working-dir"]), ("status r", ["remembered", "run-1"])],
)
def test_completion(tmp_path, monkeypatch, cli, typed, offered):
    files = [".elastic-train/local/remembered.json", "runs/run-1/a", "runs/other/a", "runs/r $(x)/a", "runs/r.txt"]
    write(tmp_path, dict.fromkeys(files, ""))
    shell = {"_ELASTIC_TRAIN_COMPLETE": "complete_bash", "COMP_WORDS": f"elastic-train {typed}"}
    place = {"COMP_CWORD": len(typed.split()), "HOME": tmp_path, "ELASTIC_TRAIN_STORAGE": tmp_path / "runs"}
    for name, value in (shell | place).items():
        monkeypatch.setenv(name, str(value))
    assert cli()[1].splitlines() == offered


def test_a_closed_pipe_does_not_cost_the_last_checkpoint(monkeypatch):
    class Cluster:
        ended = False

        def follow(self, relay, shape):
            self.ended = True
            return []

        def status(self, relay):
            return JobStatus(name="run", state="cancelled")

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patched:
        patched.setattr(sys, "stdout", pipe)
        assert submit._follow_until_stopped(cluster := Cluster(), "run", "relay", display.LogPrinter()) == 1
    assert cluster.ended


def test_scale_warns_of_a_minimum_that_stops_the_job(monkeypatch, capsys):
    before = JobStatus(name="run", state="running", min_workers=1, max_workers=2, world_size=2)
    after = JobStatus(name="run", state="waiting", reason="The job needs 40 workers, and this cluster can have 32.")
    monkeypatch.setattr(running, "_TIME_TO_PLAN", 0)
    monkeypatch.setattr(FoundJob, "again", lambda _: FoundJob(after, None))
    running._warn_if_short(FoundJob(before, None), 40)
    assert "can have 32.\nTo go back: elastic-train scale run 1:2 --local" in capsys.readouterr().err


def test_a_range_of_workers_in_words():
    said = [worker_range(*options.workers(text)) for text in ("1", "4", "2:8", "2,4,8")]
    assert said == ["1 worker", "4 workers", "2 to 8 workers", "2 or 4 or 8 workers"]


def test_a_printed_command_quotes_what_the_user_typed():
    job = FoundJob(JobStatus(name="run", state="cancelled"), "/my runs/$HOME")
    assert running._cannot_scale(job, "2, 4").endswith("resume run --workers '2, 4' --storage '/my runs/$HOME' --local")


def test_options_as_typed():
    assert [options.duration("", text) for text in (" 5S ", "1.5 min", "1h30m", "250ms")] == [5, 90, 5400, 0.25]
    assert options.workers(" 2 : 8 ") == (2, 8, ())
    assert options.workers("8, 2,4,2,") == (2, 8, (2, 4, 8))
    assert options.sync(" ./runs//one/ ") == "runs/one"
    assert options.storage(" S3://bucket//a b/ ", on_this_machine=False) == "s3://bucket/a b"
    assert options.address("head:8265/") == options.address("HTTP://head:8265") == "http://head:8265"
    assert options.environment(["A=b=c", "EMPTY="]) == {"A": "b=c", "EMPTY": ""}


def test_env_takes_a_value_from_the_shell(monkeypatch):
    monkeypatch.setenv("TOKEN", "a=b")
    assert options.environment(["TOKEN"]) == {"TOKEN": "a=b"}
    with pytest.raises(ElasticError, match="does not export NOT_SET"):
        options.environment(["NOT_SET"])


def test_ctrl_c_while_the_command_loads_gives_no_traceback():
    start = """if True:
        import signal, sys
        def interrupt(event, args):
            if event == "import" and args[0] in ("typer", "pydantic"):
                signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt)
        from elastic_agent.cli.main import main
        main()
    """
    ran = subprocess.run([sys.executable, "-c", start], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (130, "")


def test_download_overwrites_nothing_different_without_force(tmp_path, cli, monkeypatch):
    def fetch(job, folder, checkpoint):
        write(folder, {"a/new": "new", "same": "same", "z": "theirs"})
        (folder / "a/new").chmod(0o750)

    job = FoundJob(JobStatus(name="run", state="succeeded"), "store")
    monkeypatch.setattr(lookup, "find", lambda *_: job)
    monkeypatch.setattr(FoundJob, "_fetch", fetch)
    write(tmp_path, {"run/same": "same", "run/z": "my own"})
    code, _, err = cli("download", "run")
    assert (code, sorted(os.listdir("run")), (tmp_path / "run/z").read_text()) == (1, ["same", "z"], "my own")
    assert "differ from run/z, so nothing was written. Add --force" in err
    assert cli("download", "run", "--force")[0] == cli("download", "run")[0] == 0
    assert ((tmp_path / "run/z").read_text(), os.stat("run/a/new").st_mode & 0o777) == ("theirs", 0o750)
    write(tmp_path, {"other/a": "a file"})
    assert "other/a is a file" in cli("download", "run", "-o", "other", "--force")[2]


@pytest.mark.parametrize(("visible", "expected"), [(None, ["0", "1", "2"]), ("2, 0", ["2", "0"]), ("", []), ("-1", [])])
def test_the_embedded_cluster_uses_the_machines_gpus(tmp_path, monkeypatch, visible, expected):
    write(tmp_path, {"nvidia-smi": "#!/bin/sh\nprintf '0\\n1\\n2\\n'"})
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    spec = local_cluster.fit_to_machine(JobSpec(name="job", script="job.py"))
    assert (local_cluster.local_gpus(), spec.max_workers, spec.gpus_per_worker) == (
        expected,
        len(expected) or 2,
        bool(expected),
    )


def test_odd_output_stays_text(tmp_path, capsys):
    (log := tmp_path / "log").write_bytes(b"10%\r100%\r\n\xff\x1b[31m[bold]\x1b[2J\n" + b"x" * (LONGEST_LINE + 1))
    tail = LogTail([log])
    for line in tail.read():
        display.say(line)
    assert capsys.readouterr().out.splitlines() == ["100%", "\ufffd[bold]\ufffd[2J", "x" * LONGEST_LINE]
    assert tail.read(ended=True) == ["x"]
