"""The step time when one of three workers runs at half speed. A sleep stands in for GPU time."""

import itertools
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist

import elastic_agent

SECONDS = (0.1, 0.2, 0.1)  # The time for one micro-batch, by rank.
MICRO_BATCHES, STEPS = 20, 40
IDEAL, EVEN = 8 * SECONDS[0], 7 * SECONDS[1]  # Splits of 8, 4, 8 and of 7, 7, 6.


def train() -> None:
    job = elastic_agent.init()
    model = job.replicate(torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    job.track(model=model, optimizer=optimizer)
    ends, taken = [], [0] * STEPS
    for step in job.steps(torch.randn(2000, 16), global_batch=MICRO_BATCHES, micro_batch=1, total=STEPS):
        for x in step:
            time.sleep(SECONDS[job.rank])
            step.backward(model(x).square().mean())
            taken[step.index] += 1
        optimizer.step()
        ends.append(time.perf_counter())
    if job.rank == 1:
        settled = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends[STEPS // 2 :]))
        print(f"The slow worker's micro-batches in each step: {taken}")
        print(f"Median step in the second half: {settled:.3f} s, {settled / IDEAL - 1:.1%} over the ideal {IDEAL:g} s.")
        print(f"The even split takes at least {EVEN:g} s.")


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        train()
    else:
        options = ["--nproc-per-node=3", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *options, __file__], check=True)
