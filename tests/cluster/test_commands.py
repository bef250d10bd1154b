"""The verbs, as a user types them, against a cluster that has only Ray and torch."""

import contextlib
import json
import os
import re
import shutil
import signal

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from autoscaler.local import LocalCluster
from tests.rig.installs import bare_python
from tests.rig.ray_stage import Background, cli, is_gone
from tests.rig.scripts import write_script
from tests.rig.story import wait_for

ENDLESS = """
    import json, subprocess, importlib.util, sibling
    daemon = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, capture_output=True).stdout
    print("facts", json.dumps({
        "args": sys.argv[1:], "secret": os.environ["SECRET"], "backwards": os.environ["SECRET"][::-1],
        "sibling": sibling.VALUE, "files": sorted(os.listdir()),
        "threads": torch.get_num_threads(), "daemon": int(daemon), "typer": bool(importlib.util.find_spec("typer")),
    }))
    prepare()
    for step in steps(total=100_000):
        train(step)
        job.log(loss=step.loss, odd=float("nan"))
        if step.index == 3:
            print("marker", flush=True)
            # Holds the GIL for longer than the heartbeat timeout.
            import ctypes; ctypes.PyDLL(None).sleep(4)
        time.sleep(0.02)
        if os.environ["SECRET"] == "enough":
            job.stop()
    save(step=step.index)
"""


@pytest.fixture(scope="module")
def head(s3_url, tmp_path_factory):
    python = bare_python(tmp_path_factory.mktemp("bare"), "ray[default]", "torch")
    with contextlib.closing(LocalCluster(os.environ | {"AWS_ENDPOINT_URL": s3_url}, str(python))) as cluster:
        cluster.head.wait_until_up()
        cluster.add_node(cpus=4).wait_until_up()
        yield cluster


def test_submit_detach_status_logs_cancel_resume_and_download(ray_stage, tmp_path):
    stage, project, secret = ray_stage, tmp_path / "my project", "a ${HOME} $(b) 'c'"
    project.mkdir()
    script = write_script(project, ENDLESS)
    for name, text in {"sibling.py": "VALUE = 7", "config.yaml": "", "data.bin": "", ".gitignore": "*.bin\r\n"}.items():
        (project / name).write_text(text)
    options = ("--workers", "2", "--cpus-per-worker", "2", "--env", f"SECRET={secret}", "--", "--flag", "two words; $x")

    with contextlib.closing(Background(tmp_path, *stage.submit_args(script, *options), env=stage.env)) as submit:
        wait_for(lambda: re.search(r"step \d\d+/100000  loss", submit.screen), "progress")
        submit.press_ctrl_c()
        assert submit.process.wait() == 130
        assert f"elastic-train logs {stage.name} --follow --address {stage.cluster.url}" in submit.screen

    status = stage.status_json()
    assert (status["state"], status["world_size"], status["generation"]) == ("running", 2, 1)
    assert status["step"] >= 10
    assert status["metrics"]["odd"] is None
    assert [worker["rank"] for worker in status["workers"]] == [0, 1]
    assert all(script.name in psutil.Process(worker["pid"]).cmdline() for worker in status["workers"])
    assert status["driver"]["node"] not in {worker["node"] for worker in status["workers"]}
    assert psutil.Process(stage.cluster.head.pid) in psutil.Process(status["driver"]["pid"]).parents()

    code, screen = stage.cli(*stage.submit_args(script, "--detach"))
    assert code == 1
    assert "is already running" in screen

    code, log = stage.cli("logs", stage.name)
    assert re.search(r"\[rank \d, generation 1\] marker", log)
    facts = [json.loads(found) for found in re.findall(r"facts (.*)", log)]
    daemons = [each.pop("daemon") for each in facts]
    files = [".elastic-train", ".gitignore", "config.yaml", "data.bin", "job.py", "sibling.py"]
    assert [each | {"files": [name for name in each["files"] if name != "__pycache__"]} for each in facts] == 2 * [
        {
            "args": ["--flag", "two words; $x"],
            "secret": "$SECRET",
            "backwards": secret[::-1],
            "sibling": 7,
            "files": files,
            "threads": 2,
            "typer": False,
        }
    ]

    # The driver does not depend on the Ray job that started it.
    (relay,) = [
        p
        for p in psutil.Process(stage.cluster.head.pid).children(True)
        if "start" in p.cmdline()[3:4] and "relay" in p.cmdline()[2]
    ]
    relay.send_signal(signal.SIGKILL)
    wait_for(lambda: stage.status().step > status["step"] + 300, "a new relay")

    # Nor does that one end with the driver.
    os.kill(status["driver"]["pid"], signal.SIGKILL)
    driver = wait_for(lambda: (now := stage.status().driver).pid != status["driver"]["pid"] and now, "a new driver")

    os.kill(status["workers"][0]["actor_pid"], signal.SIGTERM)
    # In the log and not the status, since the warned workers may leave at once.
    wait_for(lambda: "says SIGTERM" in stage.cli("logs", stage.name)[1], "SIGTERM to count as a notice")

    code, screen = stage.cli("cancel", stage.name)
    cancelled = stage.status_json()
    assert (code, cancelled["state"], cancelled["workers"]) == (0, "cancelled", [])
    assert f"resume from step {cancelled['step']}" in screen
    pids = [
        *daemons,
        *(worker[key] for worker in status["workers"] for key in ("pid", "actor_pid")),
        driver.pid,
    ]
    wait_for(lambda: all(map(is_gone, pids)), "every process of the job to end")

    shutil.rmtree(project)
    resume = "resume", stage.name, "--storage", stage.location, "--workers", "1", "--detach"
    assert "lacks data.bin" in stage.cli(*resume, "--env", "SECRET=enough")[1]
    assert stage.cli(*resume, "--env", "SECRET=enough", "--without", "data.bin")[0] == 0
    assert stage.cli("logs", stage.name, "--follow")[0] == 0
    result = stage.output()
    assert result["step"] == cancelled["step"]

    # With no credentials here, the files come through the cluster.
    no_access = stage.env | {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_MAX_ATTEMPTS": "1"}
    assert cli("download", stage.name, "--checkpoint", env=no_access, cwd=tmp_path)[0] == 0
    loaded = {"model": torch.nn.Linear(4, 1).double().state_dict()}
    dcp.load(loaded, checkpoint_id=tmp_path / stage.name, no_dist=True)
    torch.testing.assert_close(loaded["model"], result["model"], rtol=0, atol=0)


def test_an_exception_ends_the_job_with_its_traceback_last(ray_stage, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "if os.environ['LOCAL_RANK'] == '1':\n"
        "    raise KeyError(f'attempt {os.environ[\"TORCHELASTIC_RESTART_COUNT\"]} of {dist.get_world_size()} ranks')\n"
        "import time; time.sleep(600)\n"
    )
    code, screen = ray_stage.cli(*ray_stage.submit_args(script, "--workers", "2", "--max-failures", "1"))
    assert code == 1
    assert screen.splitlines()[-1] == "KeyError: 'attempt 1 of 2 ranks'"


def test_a_bucket_that_cannot_be_written(ray_stage, tmp_path):
    code, screen = ray_stage.cli("submit", write_script(tmp_path, ""), "--storage", "s3://no-such-bucket/runs")
    assert code == 1
    assert len(screen.splitlines()) == 3
    assert re.search(r"The driver cannot list s3://no-such-bucket/runs/\S+ \(NoSuchBucket\)", screen)


def test_a_wrong_token_and_an_unknown_name(ray_stage):
    code, screen = cli("status", "job", env=ray_stage.env | {"RAY_AUTH_TOKEN": "wrong"})
    assert (code, len(screen.splitlines())) == (1, 1)
    assert "needs its token" in screen
    assert ray_stage.cli("status", "unknown")[1].startswith("Error: There is no job named unknown on the Ray cluster")
