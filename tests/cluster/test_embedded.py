"""The embedded cluster, and the package as users install it."""

import contextlib
import ipaddress
import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil

from tests.rig.installs import bare_python
from tests.rig.ray_stage import Background, cli, is_gone
from tests.rig.scripts import write_script
from tests.rig.story import wait_for

ROOT = Path(__file__).parent.parent.parent
SLOW = "prepare()\nfor step in steps(total=100_000):\n    train(step); time.sleep(0.02)\n"


def test_chaos_then_ctrl_c_saves_stops_and_leaves_nothing_behind(tmp_path):
    args = ("submit", write_script(tmp_path, SLOW), "--name", "rehearsal", "--chaos", "1s", "--workers", "2")
    processes, addresses = set(), set()

    def look(until):
        for process in psutil.Process(submit.process.pid).children(recursive=True):
            processes.add(process)
            with contextlib.suppress(psutil.Error):
                addresses.update(end.ip for c in process.net_connections("tcp") for end in (c.laddr, c.raddr) if end)
        return until in submit.screen

    # If the embedded cluster heeded this, it would find nothing there.
    with contextlib.closing(Background(tmp_path, *args, env={"RAY_ADDRESS": "http://127.0.0.1:9"})) as submit:
        wait_for(lambda: look("Waiting for"), "the driver")
        assert json.loads(cli("status", "rehearsal", "--json")[1])["driver"]["pid"]
        assert "already running" in cli(*args)[1]
        wait_for(lambda: look("Lost worker"), "a node to be killed")
        submit.press_ctrl_c()
        assert submit.process.wait() == 130

    assert submit.screen.startswith("Job rehearsal runs on this machine")
    assert all(is_gone(process.pid) for process in processes)
    assert all((getattr(ip := ipaddress.ip_address(each), "ipv4_mapped", None) or ip).is_loopback for each in addresses)
    status = json.loads(cli("status", "rehearsal", "--json")[1])
    assert (status["state"], status["checkpoint_step"]) == ("cancelled", status["step"])
    assert "Lost worker" in cli("logs", "rehearsal")[1]


def test_digits_from_a_wheel_that_pip_built_from_a_git_url(tmp_path):
    def run(*command, cwd=tmp_path):
        return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout

    source = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test", cwd=source)
    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", f"git+file://{source}")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    python = bare_python(tmp_path / "venv", *project["dependencies"], *project["optional-dependencies"]["examples"])
    run(*pip, "--python", python, "install", "--no-index", *tmp_path.glob("*.whl"))
    installed = {"command": [python.with_name("elastic-train")], "cwd": tmp_path}

    code, screen = cli("submit", source / "examples/digits.py", "--name", "digits", "--", "--steps", "150", **installed)

    assert code == 0
    assert float(re.search(r"held-out digits: ([\d.]+)%", screen)[1]) > 95
    assert cli("download", "digits", **installed) == (0, "digits/digits.pt\n")
