"""`make bench`: how long training stalls when one of three nodes is killed, goes silent or joins."""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from autoscaler.local import LocalCluster, LocalNode
from elastic_agent.cli.submit import Parcel
from elastic_agent.cluster.client import Client
from elastic_agent.protocol.spec import JobSpec, Submission

JOB, UNCHANGED_JOB = (Path(__file__).with_name(name).resolve() for name in ("stall_job.py", "torchrun_job.py"))
NORMAL_STEPS = 8
# After a restart, the next spare processes need a while to import torch on a machine that they all share.
REST = 15.0


class StepTimes:
    def __init__(self, file: Path) -> None:
        self._file = file
        file.touch()

    def by_worker(self) -> list[list[tuple[float, int]]]:
        """When each step ended, and at what world size."""
        steps = defaultdict(list)
        for line in self._file.read_text().split("\n")[:-1]:
            pid, ended, world_size = line.split()
            steps[pid].append((float(ended), int(world_size)))
        return list(steps.values())

    def wait_for(self, world_size: int) -> list[tuple[float, int]]:
        """The steps of the longest-lived worker, once it has settled at this world size."""
        since, deadline = time.time(), time.monotonic() + 180
        while time.monotonic() < deadline:
            for steps in sorted(self.by_worker(), key=len, reverse=True):
                latest = steps[-2 * NORMAL_STEPS :]
                if len(latest) == 2 * NORMAL_STEPS and all(at > since and size == world_size for at, size in latest):
                    return steps
            time.sleep(0.5)
        raise TimeoutError(f"The job did not reach world size {world_size}.")


def stall(steps: list[tuple[float, int]]) -> tuple[float, float]:
    """The longest gap around the last resize less a normal step, and that step: the slower of before and after."""
    gaps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(steps)]
    resize = max(index for index in range(len(gaps)) if steps[index][1] != steps[index + 1][1])
    before, after = gaps[resize - 2 - NORMAL_STEPS : resize - 2], gaps[resize + 3 : resize + 3 + NORMAL_STEPS]
    normal = max(statistics.median(before), statistics.median(after))
    return max(gaps[resize - 2 : resize + 3]) - normal, normal


def freeze(node: LocalNode) -> None:
    for process in psutil.Process(node.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()


def measure(events: int, unchanged: bool, scratch: Path, cluster: LocalCluster) -> dict[str, list[tuple[float, float]]]:
    times, stalls, chance = StepTimes(scratch / "times"), defaultdict(list), random.Random(0)
    cluster.head.wait_until_up()
    for _ in range(3):
        cluster.add_node()
    job = UNCHANGED_JOB if unchanged else JOB
    spec = JobSpec(
        name="stall",
        script=job.name,
        args=(str(scratch / "times"),),
        sync="checkpoints" if unchanged else None,
        storage=str(scratch),
        max_workers=3,
    )
    Parcel(Submission(spec=spec), job.parent, [job]).send(Client(cluster.url, cluster.token), {})
    times.wait_for(3)
    for kind in (["killed"] if unchanged else ["killed", "silent"]) * events:
        time.sleep(REST * unchanged + chance.random())  # At any point of a step.
        node = chance.choice(cluster.nodes)
        (freeze if kind == "silent" else LocalNode.kill)(node)
        stalls[kind].append(stall(times.wait_for(2)))
        cluster.kill_node(node)
        cluster.add_node()
        stalls["joins"].append(stall(times.wait_for(3)))
        print(f"{kind}: {stalls[kind][-1][0]:.2f} s, then a join: {stalls['joins'][-1][0]:.2f} s", flush=True)
    return stalls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=5, help="losses of each kind")
    parser.add_argument("--unchanged", action="store_true", help="a torchrun script that saves for itself")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(LocalCluster()) as cluster:
        results = measure(args.events, args.unchanged, Path(scratch), cluster)
    print(f"\n{'Node':8}{'Events':>7}{'Median stall':>14}{'Range':>16}{'Normal step':>13}")
    for kind, measured in results.items():
        stalls, normal = zip(*measured, strict=True)
        spread = f"{min(stalls):.2f} to {max(stalls):.2f} s"
        print(
            f"{kind:8}{len(stalls):7}{statistics.median(stalls):12.2f} s{spread:>16}{statistics.median(normal):11.2f} s"
        )


if __name__ == "__main__":
    main()
