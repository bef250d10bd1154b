"""One job goes through random faults, and must end as one process does. Start it with tests/soak/run."""

import contextlib
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import boto3
import torch

from elastic_agent.jobstore import runs
from tests.cloud import network
from tests.rig.s3 import CREDENTIALS, FaultyProxy, s3_server
from tests.soak.evidence import Survivors, check_history, plain_python
from tests.soak.host import role_of
from tests.soak.job.regression import plain_pytorch
from tests.soak.scene import BUCKET, NAME, Scene
from tests.soak.schedule import DISASTERS, KINDS, schedule

_VARIANTS = ("BITWISE", "SHARDED", "TRAINER")


def main():
    seed, count = int(os.environ.get("SEED") or 1), int(os.environ.get("FAULTS") or 200)
    kinds = os.environ["KINDS"].split(",") if os.environ.get("KINDS") else list(KINDS)
    if unknown := set(kinds) - set(KINDS):
        sys.exit(f"There is no fault {min(unknown)!r}. KINDS takes {','.join(KINDS)}.")
    variants = [name for name in _VARIANTS if (os.environ.get(name) or "0") != "0"]
    if [os.environ[name] for name in variants] not in ([], ["1"]):
        sys.exit(f"{', '.join(_VARIANTS)} take 0 or 1, and only one of them may be 1.")
    if any(Path(path).resolve().is_relative_to("/tmp") for path in (__file__, sys.prefix, sys.base_prefix)):
        sys.exit("Each host has a /tmp of its own, so the repository and its Python must be somewhere else.")
    network.make_bridge()
    folder = Path(tempfile.mkdtemp(prefix="soak-", dir="/var/tmp"))
    print(f"Seed {seed}, {count} faults. The job's log is {folder}/job.log, and Ray's are under HOST/ray beside it.")
    with stage(folder, variants[0].lower() if variants else None) as scene:
        try:
            soak(scene, schedule(seed, count, kinds))
        except Exception:
            failure = traceback.format_exc()
            try:
                dump(scene)
            finally:
                sys.exit(f"\n{failure}\nSeed {seed} FAILED. Its files are in {folder}.")
        scene.cluster.power_off()
    for part in filter(Path.is_dir, folder.iterdir()):
        shutil.rmtree(part)
    print(f"Seed {seed} passed.")


@contextlib.contextmanager
def stage(folder, variant):
    for name in list(os.environ):
        if name.startswith(("AWS_", "RAY_", "ELASTIC_TRAIN_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(CREDENTIALS, HOME=str(folder), AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
    torch.set_num_threads(1)
    with s3_server(folder / "s3") as endpoint, contextlib.closing(FaultyProxy(endpoint, network.GATEWAY)) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        boto3.client("s3").create_bucket(Bucket=BUCKET)
        yield Scene(folder, proxy, variant)


def soak(scene, faults):
    scene.submit()
    scene.settle()
    seconds, survivors = Counter(), Survivors(scene.trace, scene.group_size)
    for number, (fault, following) in enumerate(zip(faults, [*faults[1:], None], strict=True), 1):
        began = time.monotonic()
        inflict(scene, fault, f"{number}/{len(faults)} {fault.kind}", survivors)
        if not following or following.alone:
            scene.settle()
            survivors.check()
            survivors = Survivors(scene.trace, scene.group_size)
        elif not following.hasty:
            scene.await_steps("two workers to train", workers=2)
        seconds[fault.kind] += time.monotonic() - began
    bitwise, result = scene.variant == "bitwise", finish(scene)
    reference, tolerance = (plain_python, 0.0) if bitwise else (plain_pytorch, 1e-9)
    difference = scene.trace.greatest_difference(result, reference, tolerance)
    if scene.variant == "trainer":
        check_history(result["history"], scene.trace.steps)

    print(f"\n{len(faults)} faults in {seconds.total():.0f} s")
    for kind, times in Counter(fault.kind for fault in faults).most_common():
        print(f"  {times:4} {kind}, {seconds[kind] / times:.1f} s each")
    sizes = Counter({row["step"]: row["world_size"] for row in scene.trace.rows}.values())
    print(f"{scene.trace.steps} steps, {scene.trace.redone} redone. By world size: {dict(sorted(sizes.items()))}")
    print(f"Scripts started: {len(scene.trace.starts)}. Their own failures: {len(scene.log.since(0, topic='failure'))}")
    print(f"Greatest difference from {'plain python, bitwise' if bitwise else 'plain PyTorch'}: {difference:.1e}")
    rows = scene.usage.against_bounds(scene.storage)
    for name, value, bound in rows:
        print(f"  {value:5} of {bound:4} {name}")
    assert not (over := [row for row in rows if row[1] > row[2]]), f"Out of bounds: {over}"


def inflict(scene, fault, title, survivors):
    rng = random.Random(fault.seed)
    scene.wait(rng.uniform(0, 2))
    scene.alone = fault.alone
    scene.note(title + ", alone" * fault.alone)
    lost = fault.action(scene, rng)
    survivors.excuse_all() if fault.action in DISASTERS else survivors.excuse(lost)
    if fault.alone:
        scene.await_checkpoint()
        scene.await_steps("steps after the fault")
        survivors.check()


def finish(scene):
    """Tells the job to stop, and returns the result that it saved."""
    scene.note("the job is told to stop")
    scene.tended = False
    (scene.folder / "stop").touch()
    status = scene.until(lambda: (now := runs.read_status(scene.storage)).ended and now, "the job to end")
    assert status.state == "succeeded", f"The job has {status.state}: {status.reason}"
    scene.cli("download", NAME, "--output", scene.folder / "download")
    return torch.load(scene.folder / "download/result.pt")


def dump(scene):
    scene.note("FAILED")
    print("\nFaults so far:\n" + (scene.folder / "faults.log").read_text())
    for host in scene.cluster.hosts() if scene.cluster else []:
        roles = [f"{role} ({each.status()})" for each in host.processes() if (role := role_of(each))]
        print(f"{host} runs {', '.join(roles) or 'nothing of ours'}")
    scene.log.read()
    for entry in runs.read_log(scene.storage):  # This adds the entries that no relay was running to print.
        scene.log.add(entry)
    status = runs.read_status(scene.storage)
    print("\nStored status:", status and f"{scene.clock(status.updated)} {status.to_json().decode()}")
    lines = [line for line in scene.log.path.read_text().splitlines() if " progress: " not in line]
    print("\nEnd of the log:", *lines[-60:], sep="\n")


if __name__ == "__main__":
    main()
