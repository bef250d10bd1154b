"""How long training waits when an `every` function writes 10,000 small files, and at each call after that.

`python -m benchmarks.many_files` submits this file to the embedded cluster, with MinIO as its storage.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import elastic_agent

FILES, STEPS = 10_000, 20


def train() -> None:
    job = elastic_agent.init()
    model = job.replicate(torch.nn.Linear(1, 1))
    job.track(model=model)
    own, ends, waits = [], [], []

    def write() -> None:
        began = time.perf_counter()
        if step.index == 1:
            os.mkdir("samples")
            for number in range(FILES):
                Path(f"samples/{number}.txt").write_text(str(number))
        with open("scores.csv", "a") as file:
            print(step.index, file=file)
        own.append(time.perf_counter() - began)

    job.every(1, write)
    for step in job.steps(torch.ones(4, 1), global_batch=4, micro_batch=4, total=STEPS):
        if ends:
            waits.append(time.perf_counter() - ends[-1] - own[-1])
        for x in step:
            step.backward(model(x).mean())
        ends.append(time.perf_counter())
    later = statistics.median(waits[2:])
    print(f"Writing took {own[1]:.2f} s, and training waited {waits[1]:.2f} s more. Later calls: {later:.3f} s each.")


def main() -> None:
    import boto3

    from tests.rig.s3 import CREDENTIALS, s3_server

    with tempfile.TemporaryDirectory() as scratch, s3_server(Path(scratch, "minio")) as endpoint:
        os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=endpoint, AWS_DEFAULT_REGION="us-east-1")
        boto3.client("s3").create_bucket(Bucket="bench")
        command = Path(sys.executable).with_name("elastic-train")
        options = ["--local", "--workers=1", "--storage=s3://bench/jobs"]
        subprocess.run([command, "submit", __file__, *options, "--", "train"], check=True)


if __name__ == "__main__":
    train() if "train" in sys.argv else main()
