"""PyTorch Lightning, under either of its names. See docs/lightning.md."""

from __future__ import annotations

from types import ModuleType

from elastic_agent.integrations.lightning import evaluation, exact, folders, lengths, loops, sampling, topology
from elastic_agent.integrations.lightning.patching import Package
from elastic_agent.training import resumable, seeds


def adapt(module: ModuleType) -> None:
    if job := resumable.current():
        # Or a script with no seed would split its data differently on each worker, and again after each restart.
        seeds.seed_unless_seeded(seeds.derive(job.job_name))
    if module.__name__ == "lightning_fabric":
        topology.adapt_fabric(Package("lightning_fabric"))
        return
    trainer = Package(module.__name__)
    if module.__name__ == "lightning.pytorch":
        fabric = Package("lightning.fabric")
        topology.adapt_fabric(fabric)
    else:
        fabric = Package("lightning_fabric")
    topology.adapt_trainer(trainer, fabric)
    folders.adapt(trainer, fabric)
    evaluation.adapt(trainer)
    sampling.adapt(trainer, fabric)
    lengths.adapt(trainer)
    exact.adapt(trainer)
    loops.adapt(trainer)
