"""Gathers evidence of how the CUDA path behaves on one GPU, within a fixed time. See docs/reference/gpu-evidence.md."""

import argparse
import math
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu import wheels
from tests.gpu.evidence.stages import PLANNED_SECONDS, STAGES


def main(arguments=None, stages=STAGES):
    began = time.monotonic()
    names = [stage.name for stage in stages]
    parser = argparse.ArgumentParser("python -m tests.gpu.evidence", description=__doc__)
    parser.add_argument("--seconds", type=float, default=PLANNED_SECONDS, help="It ends within this time.")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="Replaces an earlier run's files.")
    parser.add_argument("--cpu", action="store_true", help="Rehearse with small sizes, as it does with no GPU.")
    parser.add_argument(
        "--stages",
        nargs="+",
        default=names,
        metavar="STAGE[/TEXT]",
        help=f"Any of {', '.join(names)}. TEXT chooses the parts that have it in their names, as in steps/gpt.",
    )
    options = parser.parse_args(arguments)
    if not 10 <= options.seconds < math.inf:
        parser.error("--seconds must be 10 or more.")
    texts = {}
    for choice in " ".join(options.stages).lower().replace(",", " ").split():
        name, _, text = choice.partition("/")
        if name not in names:
            parser.error(f"There is no stage {name!r}. Choose from {', '.join(names)}.")
        if (parts := stages[names.index(name)].parts) and not any(text in part.lower() for part in parts):
            parser.error(f"No part of {name} has {text!r} in its name. Its parts are {', '.join(parts)}.")
        texts.setdefault(name, []).append(text)
    if not texts:
        parser.error(f"--stages is empty. Choose from {', '.join(names)}.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must name a folder that can be written: {error}")
    # torch is not asked, so that a GPU that it cannot use fails the stages and does not start a rehearsal.
    rehearsal = options.cpu or not (Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi"))

    with tempfile.TemporaryDirectory(prefix="evidence-", ignore_cleanup_errors=True) as scratch:
        unpacked = wheels.unpack(site := Path(scratch, "site"))
        sys.path.insert(0, str(site))
        from tests.gpu.evidence.report import Report
        from tests.gpu.evidence.schedule import Schedule  # It needs psutil, which may be one of the wheels.

        report = Report(options.out, rehearsal, unpacked)
        schedule = Schedule(report, Path(scratch), site, began, options.seconds)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: schedule.stopped.set())
        schedule.run({stage: texts[stage.name] for stage in stages if stage.name in texts})
        report.print_summary()
    return report.exit_code


if __name__ == "__main__":
    sys.exit(main())
