"""Lightning splits a custom sampler by having every rank draw all of it, which is right only if all draw the same."""

from __future__ import annotations

from typing import Any

import torch

from elastic_agent.integrations.lightning import loops
from elastic_agent.integrations.lightning.patching import Call, Package
from elastic_agent.training import resumable, seeds


def adapt(package: Package, fabric: Package) -> None:
    isolate_rng = package.get("utilities.seed:isolate_rng")

    @fabric.around("utilities.distributed:DistributedSamplerWrapper.__iter__", loops.fitting)
    def draw_by_the_epoch(draw: Call, wrapper: Any) -> Any:
        """So an interrupted epoch is also drawn the same again."""
        job = resumable.current()
        if job is None:
            return draw()
        seed = seeds.derive(job.job_name, "sampler", wrapper.epoch)
        with isolate_rng(include_cuda=False):
            seeds.seed_host(seed)
            if isinstance(own := getattr(wrapper.dataset._sampler, "generator", None), torch.Generator):
                own.manual_seed(seed)
            return draw()
