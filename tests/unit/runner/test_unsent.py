"""Scripts whose working folder had more than could be sent."""

import os
import zipfile

import pytest

from elastic_agent.client import bundle
from elastic_agent.filesync import selection
from elastic_agent.jobstore import stored_code
from tests.rig.processes import ForkedScript
from tests.unit.cli.test_options import write

SCRIPT = """
import glob, os, shutil, torch
from pathlib import Path
from elastic_agent.runner import unsent

unsent.watch(os.getcwd(), print)
step = torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step

def save(path):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    torch.save(1, path + ".tmp")
    os.replace(path + ".tmp", path)

{}
step()
print("Trained")
"""
USES = {
    "os.path.exists('data/train/0.bin')": "data/train/0.bin",
    "Path('data').is_dir()": "data",
    "Path('weights.npz').resolve().exists()": "weights.npz",
    "os.access('weights.npz', os.R_OK)": "weights.npz",
    "try: torch.load('checkpoints/old.pt')\nexcept OSError: save('checkpoints/new.pt')": "checkpoints/old.pt",
    "glob.glob('data/*/*.bin')": "data/train/0.bin",
    "list(Path().rglob('w*.npz'))": "weights.npz",
    "list(os.walk('data'))": "data/train",
    "save('data/train/index.json'); os.listdir('data/train')": "data/train/0.bin",
    "list(Path('shards').iterdir())": "shards/large.npz",
    "os.listdir()": "weights.npz",
    "os.listdir('linked')": "linked/big",
    "os.path.isfile('many/deep/5.jpg')": "many/deep/5.jpg",
    "glob.glob('many/deep/*.jpg')": "many/deep/",
    "list(torch.utils.data.DataLoader(['weights.npz'], num_workers=1, collate_fn=lambda b: os.path.exists(b[0])))": (
        "weights.npz"
    ),
}
HARMLESS = [
    "import json; Path('data').resolve(); glob.glob('*.py'); os.path.exists('data/other'); list(Path().glob('*.py'))",
    "save('checkpoints/new.pt'); step(); os.listdir('checkpoints'); glob.glob('checkpoints/*.pt')",
    "shutil.rmtree('checkpoints', ignore_errors=True); Path('checkpoints').mkdir(exist_ok=True)",
    "if not os.path.exists('data'): save('data/train/0.bin')\nglob.glob('data/*/*.bin'); list(os.walk('data'))",
    "if not glob.glob('data/train/*.bin'): save('data/train/0.bin')",
    "step()\nif not Path('checkpoints/old.pt').exists(): save('checkpoints/old.pt')",
    "shutil.rmtree('data', ignore_errors=True); os.path.exists('data/train'); glob.glob('data/*/*.bin')",
    "save('checkpoints/old.pt'); os.remove('checkpoints/old.pt'); step(); os.path.exists('checkpoints/old.pt')",
    "Path('linked/log').write_text('')",
]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(body):
        (worker / "job.py").write_text(SCRIPT.format(body))
        return ForkedScript(["job.py"], {}, worker).wait()

    project, worker = tmp_path / "project", tmp_path / "worker"
    large = ["data/train/0.bin", "checkpoints/old.pt", "weights.npz", "shards/large.npz", "../outside/big"]
    small = ["job.py", "shards/small.npz", *(f"many/deep/{number}.jpg" for number in range(10, 30))]
    write(project, dict.fromkeys([*large, *small], "") | {".gitignore": "data\ncheckpoints/\nmany\n*.npz"})
    (project / "linked").symlink_to("../outside")
    for name in large:
        os.truncate(project / name, 2**30)
    monkeypatch.setattr(selection, "MOST_FILES", 10)
    with zipfile.ZipFile(bundle.pack(selection.select(project), tmp_path)) as archive:
        stored_code.extract(archive, worker)
    return run


@pytest.mark.parametrize("body", USES)
def test_a_script_that_goes_on_without_a_file_stops_at_its_first_step(run, body):
    code, output = run(body)
    assert code == 1 and "Trained" not in output
    assert f"The script looked for {USES[body]}" in output and "add --without /" in output


@pytest.mark.parametrize("body", HARMLESS)
def test_a_script_that_ignores_writes_or_downloads_such_files_goes_on(run, body):
    assert run(body) == (0, "Trained\n")
