"""What the stories about tests/jobs/frozen_base.py check."""

from elastic_agent.checkpoint import catalog, extract
from tests.jobs.frozen_base import BYTES
from tests.rig.story import JOBS, Cue, wait_for

SCRIPT = JOBS / "frozen_base.py"


def bases(stage, moved, nodes=None):
    """How many copies of the base the nodes have "written", "fetched" or "received"."""
    return round(sum(row[moved] for row in stage.trace.rows(moved) if row["node"] in (nodes or row["node"])) / BYTES, 1)


def stored_bases(stage):
    return round(sum(len(stage.storage.get(key)) for key in stage.storage.keys("checkpoints")) / BYTES, 1)


def final_model(stage):
    assert stage.result.state == "succeeded"
    manifest = catalog.read_manifest(stage.storage, catalog.committed(stage.storage)[0])
    return extract.read(stage.storage, manifest, ["model"])


def saved(step):
    """A cue that waits for the checkpoint that --keep-every makes of this step."""
    return Cue(lambda stage, _: wait_for(lambda: stage.status().checkpoint_step == step, "it"), step=step, rank=0)
