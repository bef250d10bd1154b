"""Creates and aborts NCCL communicators with no driver and no Group, to tell NCCL's faults from ours."""

from tests.gpu.evidence.launch import SCRIPTS, run_ranks
from tests.gpu.evidence.part import REHEARSAL
from tests.rig.story import JOBS


def run(part, folder):
    command = [SCRIPTS / "bare_nccl.py", part]
    if REHEARSAL:
        command.insert(0, JOBS / "transports.py")
    run_ranks(command, 3, folder, {"TRANSPORT": "cpu"}, lost=None if part == "overlap" else 2)
