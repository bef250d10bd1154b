"""What a script with no seed draws, in stand-ins for two new processes."""

import json
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy
import torch
import torch.distributed as dist

from elastic_agent.integrations import import_hook
from elastic_agent.recovery import restart_client


def set_up(kind):
    """What a new process draws after importing a stand-in for the package, and after its first step."""
    name = {"own datasets": "datasets", "torchrun": "transformers"}.get(kind, kind)
    folder = tempfile.mkdtemp(dir=Path.cwd())
    Path(folder, f"{name}.py").write_text("" if kind == "own datasets" else "DatasetDict = dict")
    random.seed(), numpy.random.seed(), torch.manual_seed(random.getrandbits(62) + 2**32)
    with (
        mock.patch.dict(sys.modules),
        mock.patch.object(sys, "path", [folder]),
        mock.patch.object(dist, "init_process_group"),
        mock.patch.multiple(import_hook, adapted={"accelerate"}, _seeded=False),
    ):
        sys.modules.pop(name, None)
        __import__(name)
        if kind == "torchrun":
            dist.init_process_group("gloo")
        draws = [(torch.rand(()).item(), numpy.random.rand(), random.random())]
        torch.optim.SGD([torch.zeros(1)]).step()
        return [*draws, (torch.rand(()).item(), numpy.random.rand(), random.random())]


restart_client.make_current(mock.Mock(job_name="job", last_checks=[]))
import_hook.install()
kinds = ("datasets", "transformers", "accelerate", "own datasets", "torchrun")
Path("results.json").write_text(json.dumps({kind: [set_up(kind), set_up(kind)] for kind in kinds}))
