"""Measures elastic-train beside torchft, torchrun and Ray Train, and writes results.json, results.md and results.svg.

A run replaces the figures that it measures and keeps the rest, so the table can be made in parts. Needs Linux and an
otherwise idle machine.
"""

import argparse
import contextlib
import dataclasses
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from autoscaler.trace import BadTrace
from benchmarks import report, runs
from benchmarks.jobs.workload import Workload
from benchmarks.results import Results
from benchmarks.systems.base import Setting
from benchmarks.windows import read_window

_ROOT = Path(__file__).resolve().parents[1]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    option, work = parser.add_argument, Workload()
    option(
        "--parts", nargs="+", type=str.lower, choices=runs.PARTS, help="default: all. Each loss is followed by a join"
    )
    option("--systems", nargs="+", type=str.lower, choices=runs.ENTRANTS, default=runs.ENTRANTS, help="default: all")
    option("--events", type=within(int, 1, 1000), default=5, metavar="N", help="of each kind (default: %(default)s)")
    option("--trace", action="append", default=[], metavar="FILE:FIRST-LAST", help="ticks to replay; may be repeated")
    option(
        "--peers", type=Path, default=os.environ.get("PEERS", _ROOT / ".venv/peers"), help="their environment ($PEERS)"
    )
    option("--output", type=Path, default=Path("outputs/bench"), metavar="FOLDER", help="default: %(default)s")
    option("--width", type=within(int, 1, 4000), default=work.width, help="of the model (default: %(default)s)")
    option("--sleep", type=within(float, 0, 0.4), default=work.sleep, help="in a micro-batch (default: %(default)s s)")
    option("--checkpoint-every", type=within(float, 1, 3600), default=work.checkpoint_every, metavar="SECONDS")
    option("--plan", action="store_true", help="only say what would run, and for how long")
    option("--report", action="store_true", help="only make the table and the plot again")
    return parser.parse_args()


def within(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"give a number from {least} to {most}, not {text}")
        return value

    return number


def stay_on_this_machine() -> None:
    """Clears the environment, so that no process uses a metadata service or the user's cluster, account or proxy."""
    for name in [
        name for name in os.environ if re.match(r"(?i)AWS_|RAY_|GCE_|ELASTIC_TRAIN_|TORCHFT_|.*_proxy$", name)
    ]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull
    )
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", PYTHONPATH=str(_ROOT))


def earlier_results(file: Path, work: Workload) -> Results:
    software = f"torch {version('torch')}, Ray {version('ray')}"
    machine = f"{platform.system()} {platform.machine()}, {len(os.sched_getaffinity(0))} cores, {software}"
    try:
        return Results.read(file) if file.exists() else Results(machine=machine, workload=dataclasses.asdict(work))
    except ValueError:
        sys.exit(f"{file} does not hold results of this benchmark. Move it away, or give another --output.")


def carry_out(run: runs.Run, peers_python: str, results: Results, file: Path) -> bool:
    """Makes one run and returns whether it finished. Figures are stored as they come, so a failure keeps them."""
    logs = file.parent / "logs" / run.name
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    fresh: dict[tuple[str, str], list[float]] = defaultdict(list)
    began, results.failures[run.name] = time.monotonic(), "It was interrupted."
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.closing(run.measure(Setting(peers_python, logs, Path(scratch)))) as figures,
        ):
            for measure, system, value in figures:
                print(f"  {system}: {measure}: {value:.4g}", flush=True)
                fresh[measure, system].append(value)
                results.figures.setdefault(measure, {})[system] = fresh[measure, system]
                results.write(file)
        del results.failures[run.name]
    except Exception as error:  # The other runs take hours, and are still worth having.
        results.failures[run.name] = str(error) or repr(error)
        print(f"  {error}\n  Its logs are in {logs}.", flush=True)
    results.write(file)
    file.with_suffix(".md").write_text(report.markdown(results))
    print(f"  That took {(time.monotonic() - began) / 60:.1f} min, of {run.seconds / 60:.1f} planned.", flush=True)
    return run.name not in results.failures


def main() -> None:
    args = parse()
    work = Workload(width=args.width, sleep=args.sleep, checkpoint_every=args.checkpoint_every)
    if "trace" in (args.parts or ()) and not args.trace:
        sys.exit("The part `trace` needs --trace FILE:FIRST-LAST.")
    windows = [read_window(text, work.micro_batches) for text in args.trace]
    chosen = list(runs.choose(args.parts or runs.PARTS, args.systems, args.events, work, windows))
    file = args.output.absolute() / "results.json"
    results, peers_python = earlier_results(file, work), str(args.peers.absolute() / "bin" / "python")
    if args.report:
        chosen = []
        if not file.exists():
            sys.exit(f"There is no {file} to report on. Run the benchmark first, or give its --output.")
    elif not chosen:
        sys.exit("None of these --systems takes any of these --parts. Leave one of the two out.")
    elif not results.workload.items() <= dataclasses.asdict(work).items():
        sys.exit(f"{file} holds figures for another workload. Move it away, or give another --output.")
    else:
        print(*(f"{run.seconds / 60:5.1f} min  {run.name}" for run in chosen), sep="\n")
        print(f"{sum(run.seconds for run in chosen) / 60:5.1f} min  in all, on two idle cores")
    if args.plan:
        return
    has_peers = Path(peers_python).with_name("torchft_lighthouse").exists()
    if not has_peers and any(run.needs_peers for run in chosen):
        sys.exit(
            f"The peers are not installed in {args.peers}. Run `make bench-peers`, give --peers, or --systems ours."
        )
    stay_on_this_machine()
    finished = []
    for run in chosen:
        print(f"\n{run.name}", flush=True)
        finished.append(carry_out(run, peers_python, results, file))
    file.with_suffix(".md").write_text(table := report.markdown(results))
    print(f"\n{table}", flush=True)
    if has_peers:
        plot = subprocess.run([peers_python, "-m", "benchmarks.plot", file, file.with_suffix(".svg")])
        finished.append(not plot.returncode)
    else:
        print("There is no plot, since matplotlib comes with the peers.")
    sys.exit(not all(finished))


if __name__ == "__main__":
    try:
        main()
    except (BadTrace, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
