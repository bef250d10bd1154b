"""The command that gathers evidence on a GPU, with stages that need neither a GPU nor torch."""

import gzip
import json
import os
import subprocess
import sys
import zipfile

import psutil
import pytest

from tests.gpu import wheels

STAGE = """
import os, time
from tests.gpu.evidence.part import record

def stuck_in_a_worker():
    record(worker=os.getpid())
    with open(os.environ["NCCL_DEBUG_FILE"].replace("%p", str(os.getpid())), "w", buffering=1) as log:
        log.write("NCCL INFO connecting\\n")
        time.sleep(600)

def run(part, folder):
    if part == "hang":
        if not os.fork():
            os.setsid()
            stuck_in_a_worker()
        os.wait()
    assert part == "pass", "a wrong sum"
"""
COMMAND = """
import sys
from tests.gpu.evidence.__main__ import main
from tests.gpu.evidence.stages import EvidenceStage

first = EvidenceStage("first", 1, 4, ("hang",), package="toy")
sys.exit(main(sys.argv[1:], [first, EvidenceStage("later", 1, 60, ("fail", "pass"), package="toy")]))
"""


def test_a_hanging_stage_is_ended_and_leaves_its_stacks_and_records_and_the_next_runs(tmp_path):
    (tmp_path / "toy").mkdir()
    for name in ("first", "later"):
        (tmp_path / f"toy/{name}.py").write_text(STAGE)
    command = [sys.executable, "-c", COMMAND, "--cpu", "--out", out := tmp_path / "out"]
    env = os.environ | {"PYTHONPATH": wheels.python_path(tmp_path)}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    assert ended.returncode == 1, ended.stderr
    assert "rehearsal on the CPU" in ended.stdout and "fail: FAILED. AssertionError: a wrong sum" in ended.stdout
    assert "--stages first later/fail\n" in ended.stdout
    stages = json.loads((out / "summary.json").read_text())["stages"]
    outcomes = {name: part["outcome"] for parts in stages.values() for name, part in parts.items()}
    assert outcomes == {"hang": "hung", "fail": "failed", "pass": "passed"}
    worker = json.loads((out / "records.jsonl").read_text())["worker"]
    assert stages["first"]["hang"]["records"] == [{"worker": worker}]
    assert not psutil.pid_exists(worker)
    stacks = [line for line in (out / "stacks.log").read_text().splitlines() if f"[first/hang {worker}]" in line]
    assert "in stuck_in_a_worker" in "".join(stacks)
    assert (
        gzip.decompress((out / "nccl.log.gz").read_bytes()).decode() == f"[first/hang {worker}] NCCL INFO connecting\n"
    )


def test_a_wheel_is_used_only_if_its_package_is_missing_or_older(tmp_path):
    def gather(name):
        with zipfile.ZipFile(tmp_path / f"{name}.whl", "w") as wheel:
            wheel.writestr(f"{name.split('-')[0]}.py", "")

    for name in ("absent-1-py3-none-any", "pytest-1-cp27-none-win32", "psutil-999-py3-none-any"):
        gather(name)
    wheels.unpack(site := tmp_path / "site", tmp_path, ["absent", "pytest"])
    assert sorted(os.listdir(site)) == ["absent.py", "psutil.py"]
    with pytest.raises(SystemExit, match=r"lacks other\. Run `make gpu-wheels"):
        wheels.unpack(site, tmp_path, ["other"])
    gather("other-1-cp27-none-win32")
    with pytest.raises(SystemExit, match="is not for this Python"):
        wheels.unpack(site, tmp_path, ["other"])
