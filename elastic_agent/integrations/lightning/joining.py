"""What a newcomer needs to set up as its peers did, and what it gets from them besides a checkpoint's state."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from elastic_agent.integrations.lightning import dealing, folders, reporting, validation
from elastic_agent.integrations.lightning.settings import checksum
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.recovery.restart_client import RestartClient

if TYPE_CHECKING:
    from elastic_agent.integrations.lightning.fit import Fit


def leave_note(job: RestartClient, fit: Fit) -> None:
    """Collective. A newcomer reads the note in place of a checkpoint's part of the same form."""
    note = {"terms": dataclasses.asdict(fit.terms), "logs": folders.log_places(fit.trainer), "shape": _shape(fit)}
    if fit.trainer.is_global_zero:
        job.note(f"{fit.name} set-up", json.dumps(note | fit.settings.collect(finished=False)))


def read_note(job: RestartClient, name: str) -> dict[str, Any]:
    if not (note := job.noted(f"{name} set-up")):
        raise ElasticError("The job trains in a later call of fit(), which a newcomer cannot reach by itself.")
    return dict(json.loads(note))


def check_set_up(fit: Fit, note: dict[str, Any]) -> None:
    """A newcomer sets up as a world of one, and some scripts then make other things than their peers did."""
    if fit.trainer.reload_dataloaders_every_n_epochs > 1:
        raise ElasticError("Its training loader was made in an earlier epoch, and a newcomer's might differ.")
    for what, own in _shape(fit).items():
        if own != note["shape"][what]:
            raise ElasticError(f"The script makes {what} according to the world size.")


def describe(fit: Fit) -> dict[str, Any]:
    return {
        "least": fit.rounds.least,
        "versions": folders.versions,
        "saves": folders.describe_saves(fit.trainer),
        "results": reporting.describe_results(fit.trainer),
    }


def resume(fit: Fit, described: dict[str, Any]) -> None:
    folders.versions.update(described["versions"])
    folders.resume_saves(fit.trainer, described["saves"])
    reporting.make_results(fit.package, fit.trainer, described["results"])


def _shape(fit: Fit) -> dict[str, Any]:
    trainer, reloads = fit.trainer, fit.trainer.reload_dataloaders_every_n_epochs
    return {
        "its learning rate schedule": fit.settings.functions,
        # Batches are dealt at the peers' size, unless the script reloads its loaders and may mean that to change.
        "its training loader": [reloads and each.batch_size for each in fit.rounds.dealers],
        "its validation loader": [
            validation.splits(trainer),
            list(map(dealing.batch_size, validation.loaders(trainer))),
        ],
        "its callbacks": [type(each).__name__ for each in trainer.callbacks],
        "its layers": checksum([type(each).__name__ for each in trainer.lightning_module.modules()]),
    }
