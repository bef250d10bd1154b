"""Real uv, on top of this Python's own packages, with folders of tiny wheels."""

import asyncio
import base64
import functools
import http.server
import importlib.metadata
import os
import subprocess
import sys
import threading
import tomllib
import zipfile
from pathlib import Path

import pytest

from elastic_agent.packages import node_packages, reading
from elastic_agent.packages.installer import Installer
from elastic_agent.packages.uv import NoSolution, Uv
from elastic_agent.protocol.packages import split_logins
from tests.rig.wheels import offline_uv, wheel

TORCH, PYDANTIC = map(importlib.metadata.version, ("torch", "pydantic"))
node = functools.cache(node_packages.NodePackages)


@pytest.fixture
def project(tmp_path, monkeypatch):
    offline_uv(monkeypatch, tmp_path)
    (tmp_path / "node").mkdir()
    (folder := tmp_path / "project").mkdir()
    return folder


def installer(project, node=node):
    lines, logins = split_logins(reading.find(project, pytest.fail)[1])
    scratch = project.parent / "node"
    return Installer(lines, node(), Uv(scratch, project, os.environ | logins, 0, print), scratch)


def install_and_run(project, made, lock, program):
    asyncio.run(made.install(lock, project.parent / "env", project))
    return subprocess.check_output([project.parent / "env/bin/python", "-c", program], text=True).split()


def test_a_list_that_was_frozen_beside_another_torch_leaves_the_nodes_own_alone(project):
    wheels = project / "wheels"
    wheel(wheels, "torch", "2.4.0")
    wheel(wheels, "pydantic", "1.10.0")
    for version, torch in {"0.1": "2.4.0", "0.2": TORCH.partition("+")[0], "0.3": "99"}.items():
        wheel(wheels, "torchvision", version, f"torch=={torch}")
    wheel(wheels, "jinja2", "3.0.99")
    wheel(wheels, "argparse", "1.4")  # This one must not hide the standard library's.
    wheel(wheels, "plugin", "1", "elastic-train", files={"plugin.pth": "import sys; sys.plugged = 'in'"})
    frozen = "torch==2.4.0 torchvision==0.1 nvidia-cudnn-cu12==9.1 pydantic==1.10.0 Jinja2==3.0.99 argparse plugin"
    lines = ["--no-index", "-f wheels", "elastic_train[tune]==9", "gone; os_name == 'nt'", *frozen.split()]
    (project / "requirements.txt").write_text("\n".join(lines))

    lock = asyncio.run((made := installer(project)).resolve(None))

    assert node().lacking(lock.pins) == ["argparse==1.4", "jinja2==3.0.99", "plugin==1", "torchvision==0.2"]
    assert f"pydantic=={PYDANTIC}" in lock.pins  # A later node may have another of its own.
    assert made.unmet(lock) == [
        f"torch {TORCH} instead of ==2.4.0",
        "torchvision 0.2 instead of ==0.1",
        f"pydantic {PYDANTIC} instead of ==1.10.0",
    ]
    program = "import sys, jinja2, tenacity, argparse; print(jinja2.VERSION, sys.plugged, hasattr(argparse, 'Action'))"
    assert install_and_run(project, made, lock, program) == ["3.0.99", "in", "True"]


def test_a_package_that_needs_another_pydantic_is_refused(project):
    wheel(project / "wheels", "pydantic", "1.10.0")
    wheel(project / "wheels", "old", "1", "pydantic<2")
    (project / "requirements.txt").write_text("--no-index\n--find-links wheels\nold")
    with pytest.raises(NoSolution, match="pydantic<2"):
        asyncio.run(installer(project).resolve(None))


def test_nothing_comes_before_the_nodes_cuda_torch(project, monkeypatch):
    """This torch is not in site-packages, and its NCCL has been upgraded by hand."""
    for package in [("torch", "2.99", "nvidia-nccl-cu13==2.1"), ("nvidia-nccl-cu13", "2.2"), ("triton", "3")]:
        with zipfile.ZipFile(wheel(project.parent / "built", *package)) as archive:
            archive.extractall(project.parent / "elsewhere")
    monkeypatch.syspath_prepend(project.parent / "elsewhere")
    for name in ("torch", "nvidia-nccl-cu12", "pytorch-triton"):
        wheel(project / "wheels", name, "3")
    wheel(project / "wheels", "xgboost", "1", "nvidia-nccl-cu12")
    wheel(project / "wheels", "torchvision", "1", "torch")
    wheel(other_cuda := project / "download.pytorch.org/whl/cu118", "torchvision", "1+cu118", "torch")
    lines = ["--no-index", "-f wheels", f"-f {other_cuda.as_uri()}", "xgboost", "torchvision", "pytorch-triton"]
    (project / "requirements.txt").write_text("\n".join(lines))

    cuda_node = functools.cache(node_packages.NodePackages)
    lock = asyncio.run(installer(project, cuda_node).resolve(None))

    assert cuda_node().lacking(lock.pins) == ["torchvision==1", "xgboost==1"]


def test_an_editable_project_wins_over_an_installed_copy(project, monkeypatch):
    monkeypatch.setenv("UV_SYSTEM_PYTHON", "1")  # Many images set this.
    wheel(project / "wheels", "tiny", "1")
    wheel(project / "wheels", "user", "1", "tiny")
    for name, module in {"tiny": "tiny", "jinja2": "jinja2", "ray": "ray", "elastic-train": "autoscaler"}.items():
        (project / name / "src").mkdir(parents=True)
        (project / name / f"src/{module}.py").write_text("VERSION = 'mine'")
        (project / name / "pyproject.toml").write_text(f'[project]\nname = "{name}"')
    (project / "requirements.txt").write_text(
        "--no-index\n-f wheels\nuser\n-e tiny\n-e jinja2\n-e ray\n-e elastic-train"
    )
    lock = asyncio.run((made := installer(project)).resolve(None))
    program = "import tiny, jinja2, sys; print(tiny.VERSION, jinja2.VERSION, sum(p.endswith('/src') for p in sys.path))"
    assert install_and_run(project, made, lock, program) == ["mine", "mine", "2"]


def test_a_uv_project_gets_its_locked_versions_and_its_own_code(project):
    wheel(project / "wheels", "tiny", "1.0")
    wheel(project / "files", "local", "1", "tiny")
    (project / "src").mkdir()
    (project / "src/mine.py").write_text("")
    (project / "pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["local"]\n'
        '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\nexclude-newer = "2020-01-01"\n'
        '[tool.uv.sources]\nlocal = {path = "files/local-1-py3-none-any.whl"}\n'
    )
    uv = Uv(project.parent / "node", project, os.environ, 0, print)
    asyncio.run(uv.run("lock", "--python", sys.executable))
    wheel(project / "wheels", "tiny", "2.0")

    lock = asyncio.run((made := installer(project)).resolve(None))

    assert str(project) not in repr(lock)  # The folder has another path on the next node.
    assert install_and_run(project, made, lock, "import mine, local, tiny; print(tiny.VERSION)") == ["1.0"]


def test_a_source_package_can_be_resolved_with_the_nodes_build_tools(project):
    (project / "lib").mkdir()
    (project / "lib/built.py").write_text("")
    (project / "lib/pyproject.toml").write_text(
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
        '[project]\nname = "built"\ndynamic = ["version"]\n[tool.hatch.version]\nsource = "env"\nvariable = "V"\n'
    )
    (project / "requirements.txt").write_text("--no-index\n./lib")
    (made := installer(project))._uv.env["V"] = "1"
    assert node().lacking(asyncio.run(made.resolve(None)).pins) == ["./lib"]


@pytest.mark.parametrize("login", ["me:hunter2", "${WHO}:hunter2"])
def test_logins_reach_the_index_and_not_the_lock(project, monkeypatch, login):
    monkeypatch.setenv("WHO", "me")
    monkeypatch.setenv("TOKEN", "hunter2")

    class Index(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode():
                return super().send_head()
            self.send_error(401)

    wheel((served := project.parent / "served") / "simple/tiny", "tiny", "1.0")
    wheel(served, "direct", "1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Index, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://{login}@127.0.0.1:{server.server_port}"
        direct = f"direct @ {url}/direct-1-py3-none-any.whl?token=${{TOKEN}}"
        (project / "requirements.txt").write_text(f"-i {url}/simple\ntiny\n{direct}")
        lock = asyncio.run((made := installer(project)).resolve(None))
        printed = install_and_run(project, made, lock, "import direct, tiny; print(tiny.VERSION)")
        server.shutdown()
    assert printed == ["1.0"] and "hunter2" not in repr(lock)


def test_the_nodes_know_this_packages_needs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(node_packages.OWN_NEEDS) <= set(project["dependencies"])
    assert project["optional-dependencies"] | {"dev": []} == node_packages.OWN_EXTRAS | {"dev": []}
