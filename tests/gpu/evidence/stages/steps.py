"""Times a model's steps beside plain PyTorch's.

One rank alone shows what the library adds to a step. Two ranks share the card, so their times say little, but they
show the waits that only a job of several ranks has.
"""

import json
import traceback

from tests.gpu.evidence.launch import SCRIPTS, SharedCard, run_ranks
from tests.gpu.evidence.part import record


def run(part, folder):
    failures = []
    for ranks in (1, 2):
        results = {system: folder / f"{system}{ranks}.json" for system in ("ours", "plain")}
        for system, result in results.items():
            arguments, own = [part, system, str(ranks), str(result)], folder / result.stem
            try:
                if system == "plain":
                    run_ranks([SCRIPTS / "timed_steps.py", *arguments], ranks, own)
                else:
                    SharedCard(own).succeed("timed_steps.py", args=arguments, nodes="ab"[:ranks], min_workers=ranks)
            except AssertionError as error:  # The other runs may still have something to show.
                traceback.print_exc()
                failures.append(f"{system}, {ranks} ranks: {error}")
        if all(result.exists() for result in results.values()):
            ours, plain = (json.loads(result.read_text()) for result in results.values())
            record(ranks=ranks, ours_to_plain=ours / plain)
    assert not failures, failures[0]
