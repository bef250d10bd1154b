"""A worker needs only what a stock Ray node with torch has, and what travels with the job."""

import subprocess

from elastic_agent.client import bundle
from elastic_agent.protocol.spec import JobSpec
from tests.rig.installs import bare_python

LOOP = """
import torch

import elastic_agent

job = elastic_agent.init()
model = job.replicate(torch.nn.Linear(2, 1))
optimizer = torch.optim.Adam(model.parameters())
job.track(model=model, optimizer=optimizer)
for step in job.steps(torch.ones(8, 2), global_batch=4, micro_batch=4, epochs=1):
    for rows in step:
        step.backward(model(rows).mean())
    optimizer.step()
    print("took step", step.index)
"""


def test_a_worker_trains_with_only_torch_and_pydantic_installed(tmp_path):
    bundle.packages(tmp_path / "sent", JobSpec(name="job", script="loop.py", storage="/a/folder"))
    python = bare_python(tmp_path / "venv", "torch", "pydantic")
    (tmp_path / "loop.py").write_text(LOOP)
    program = (
        "import elastic_agent.recovery.session; from elastic_agent.runner import script; exit(script.main(['loop.py']))"
    )

    printed = subprocess.check_output([python, "-c", program], env={"PYTHONPATH": tmp_path / "sent"}, cwd=tmp_path)

    assert "took step 1" in printed.decode()
