"""Starts the scripts in jobs/ with the test rig: as a job under the real driver, or as plain ranks."""

import signal
import time
from pathlib import Path

from tests.gpu.evidence.part import REHEARSAL
from tests.rig.processes import ForkedScript
from tests.rig.stage import Stage
from tests.rig.transports import sharing_one_gpu

SCRIPTS = Path(__file__).with_name("jobs")


class SharedCard(Stage):
    """Runs jobs with nothing of the library's replaced: over NCCL, or over gloo in a rehearsal."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        super().__init__(folder)
        self.gpu = None if REHEARSAL else "0"

    def succeed(self, script, *cues, **options):
        spec = {"checkpoint_every": 10_000, "keep": 1, "heartbeat_timeout": 30, "max_failures": 0}
        result = self.run(SCRIPTS / script, *cues, **spec | options)
        assert result.state == "succeeded", f"The job {result.state}: {result.reason}"

    def _environment(self, node):
        return super()._environment(node) | sharing_one_gpu(node)


def run_ranks(command, size, folder, env=None, lost=None):
    """Runs ranks that meet in the file $STORE. All must succeed but the rank `lost`, which is killed in the end."""
    ranks, shared = [], {"WORLD_SIZE": str(size), "STORE": str(folder / "store")} | (env or {})
    try:
        for rank in range(size):
            (own := folder / f"rank{rank}").mkdir(parents=True)
            variables = shared | sharing_one_gpu(f"rank{rank}") | {"RANK": str(rank)}
            ranks.append(ForkedScript(list(map(str, command)), variables, own))
        while True:
            codes = {rank: each.exit_code() for rank, each in enumerate(ranks) if rank != lost}
            if None not in codes.values() or any(codes.values()):
                break
            time.sleep(0.05)
    finally:
        for rank, each in enumerate(ranks):
            each.signal(signal.SIGKILL)
            print(f"Rank {rank} printed:", *(log.read_text(errors="replace") for log in each.logs), sep="\n")
    for rank, code in codes.items():
        assert not code, f"Rank {rank} ended with {code}: {ranks[rank].logs[1].read_text(errors='replace')[-250:]}"
