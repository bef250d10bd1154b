"""`python -m tests.gpu.evidence.part MODULE PART` runs one part of a stage. Its processes all import this module."""

import importlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

REHEARSAL = os.environ.get("TEST_DEVICE") == "cpu"


def record(**facts):
    """Adds a line to records.jsonl, and to the summary. Any process of the part may call it."""
    with open(Path(os.environ["EVIDENCE_LOGS"], "records.jsonl"), "a") as file:
        file.write(json.dumps(facts, default=str) + "\n")


def seconds_left():
    return float(os.environ["EVIDENCE_DEADLINE"]) - time.monotonic()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs begin by ignoring it.
    # A normal exit would wait for workers and threads that may be stuck. The subreaper kills them.
    try:
        importlib.import_module(sys.argv[1]).run(sys.argv[2], Path(os.environ["EVIDENCE_FOLDER"]))
    except BaseException as error:
        traceback.print_exc()
        Path(os.environ["EVIDENCE_LOGS"], "reason").write_text(" ".join(f"{type(error).__name__}: {error}".split()))
        os._exit(1)
    os._exit(0)
