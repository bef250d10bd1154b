"""Checks its --data folders, and then runs the job that DATA_JOB names. Their files hold their own names."""

import json
import os
import runpy
from pathlib import Path

import torch

for folder, names in json.loads(os.environ["DATA_FILES"]).items():
    found = {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*.txt")}
    assert found == {name: name for name in names}, found
    torch.save({"weight": torch.ones(1)}, Path(folder, "model.pt"))
runpy.run_path(str(Path(__file__).with_name(os.environ["DATA_JOB"])), run_name="__main__")
