"""Lets a test write a short training script inline. `PREAMBLE` gives the script a job, data and a few functions."""

import textwrap

from tests.rig.processes import ForkedScript

PREAMBLE = """
import os, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset
import elastic_agent

job = elastic_agent.init()
data = TensorDataset(torch.randn(30, 4, dtype=torch.float64), torch.randn(30, 1, dtype=torch.float64))

def prepare(module=None, **more):
    global model, optimizer
    model = job.replicate((module or nn.Linear(4, 1)).double())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    job.track(model=model, optimizer=optimizer, **more)

def steps(**options):
    return job.steps(data, **{"global_batch": 12, "micro_batch": 4, "total": 6} | options)

def loss_of(x, y):
    return nn.functional.mse_loss(model(x), y)

def train(step):
    for x, y in step:
        step.backward(loss_of(x, y))
    optimizer.step()

def save(**more):
    if job.rank == 0:
        torch.save({"model": model.state_dict(), **more}, job.output_dir / "result.pt")
"""


def write_script(folder, body):
    path = folder / "job.py"
    path.write_text(PREAMBLE + textwrap.dedent(body))
    return path


def run_alone(folder, script, *args):
    """Runs a script with no driver, and returns its exit code and output. Its files go to `folder`/alone/outputs."""
    (folder / "alone").mkdir()
    return ForkedScript([str(script), *args], {}, folder / "alone").wait()
