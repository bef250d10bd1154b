"""The same file under plain python and under torchrun."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.jobs.recipe import Recipe, plain_pytorch
from tests.rig.story import JOBS, arguments, assert_same_model

RECIPE = Recipe(evaluate_every=4)


def test_plain_python_needs_no_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('Training must not import Ray.')")
    command = [sys.executable, JOBS / "train.py", *arguments(RECIPE)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    assert_same_model(torch.load(tmp_path / "outputs/result.pt"), plain_pytorch(RECIPE))


def test_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", JOBS / "train.py", *arguments(RECIPE)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    assert_same_model(torch.load(tmp_path / "outputs/result.pt"), plain_pytorch(RECIPE))


def test_the_gpt_example_learns(stage, tmp_path):
    result = stage.run(Path(__file__).parents[2] / "examples/gpt.py", args=["--steps", "30"], nodes="ab")
    assert result.state == "succeeded"
    assert result.metrics["held_out_loss"] < 3.6  # Guessing among 128 characters gives 4.85.
    assert "head.weight" in stage.output("gpt.pt")


def test_a_full_disk_does_not_make_print_raise():
    code = "from elastic_agent.runner import stdio; stdio.drop_output_that_does_not_fit(); print(1, flush=True)"
    with open("/dev/full", "w") as full:
        assert subprocess.run([sys.executable, "-c", code], stdout=full).returncode == 0
