"""Bundles the checks that `job.steps` and Horovod's elastic functions share, and their part of the job's state."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from elastic_agent.checkpoint import catalog, keeping
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError, MissingKey
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.spec import JobSpec, Run
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.finite import FiniteCheck, last_checkpoint, not_finite
from elastic_agent.recovery.state import Tracked
from elastic_agent.storage import Storage
from elastic_agent.training.guards.carried import CarriedValues
from elastic_agent.training.guards.counters import Counters
from elastic_agent.training.guards.draws import Draws
from elastic_agent.training.guards.inputs import LoopInputs
from elastic_agent.training.guards.iterators import CarriedIterators
from elastic_agent.training.guards.source import SourceCode
from elastic_agent.training.guards.steps import StepChecks, StepRecord
from elastic_agent.training.guards.terms import changed_terms, terms_of
from elastic_agent.training.guards.untracked import Untracked, find
from elastic_agent.training.settings import TrainingSettings
from elastic_agent.training.variables import ScriptVariables

_TRACK = "add `job.track({name}={value})`"
_TRACK_IN_HOROVOD = "add `{name}={value}` to the TorchState"


class Safeguards:
    """Runs all the guards for one script. Create it on the script's call stack, after the set-up and before any load.

    `world_size` is the one that the set-up saw, or None if it did not ask. `length` holds the settings that say how
    long the job is. `leftovers` is what `leftovers()` gave at the end of the loop before, if any.
    """

    def __init__(
        self,
        tracked: Tracked,
        client: AgentClient,
        checkpointer: Checkpointer,
        world_size: int | None,
        length: Mapping[str, Any],
        dataset: object = None,
        horovod: bool = False,
        leftovers: Mapping[str, int] | None = None,
    ) -> None:
        spec = client.setup.run.spec
        self._tracked, self._client, self._checkpointer = tracked, client, checkpointer
        script = ScriptVariables.running()
        script.hidden = leftovers or {}
        self._set_up = script.identities()
        found, source = find(script, tracked, dataset), SourceCode(script.files(), [] if horovod else script.stack())
        self._counters = Counters(source, [] if horovod else found, spec.ignore)
        self._terms, self._loaded_terms = terms_of(spec.args, source, found), dict[str, Any]()
        self.untracked = Untracked(
            tracked, script, found, spec.ignore, _TRACK_IN_HOROVOD if horovod else _TRACK, horovod
        )
        if not horovod:
            self.untracked.watch_plain_values(found, source)
        # An elastic function creates its local variables again each time that it is entered.
        self.untracked.late_state.new_variables_count = not horovod
        self._inputs = None if leftovers is None else LoopInputs(script, found, source, tracked, spec.ignore)
        self._loaded_inputs: dict[str, float] = {}
        self.finite = FiniteCheck(tracked.objects)
        self._settings = TrainingSettings(self.objects(), spec, world_size or 1, length)
        self.steps = StepChecks(checkpointer, self._settings.revision, spec.ignore, self._counters.harmless, self._warn)
        self.draws, self._carried = Draws([]), CarriedValues(script, source, spec.ignore)
        self._iterators = CarriedIterators(script, source, [] if horovod else found, tracked, spec.ignore)
        self._has_record = self._looking = False
        self._follows_workers, self._horovod = world_size is not None, horovod
        self._lost: list[str] = []
        self._loaded_counters: dict[str, str] = {}
        self._warnings: list[str] = []
        self._steps_here = 0
        tracked.safeguards, tracked.run, checkpointer.best = self, client.setup.run, lambda: tracked.best

    def objects(self) -> dict[str, Any]:
        """Returns the tracked objects, and the script's other optimizers, schedulers and scalers."""
        tracked = set(map(id, self._tracked.objects.values()))
        inner = {name: each for name, each in self.untracked.trainers.items() if id(each) not in tracked}
        return inner | self._tracked.objects

    def state_dict(self) -> dict[str, Any]:
        return {
            "settings": self._settings.record(self._tracked.finished),
            "terms": self._terms,
            "inputs": self._inputs.values if self._inputs else {},
            "counters": self._counters.state_dict(),
            "adopted": self.untracked.state_dict(),
            "expected": self.steps.expected and self.steps.expected.to_json().decode(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded_terms, self._loaded_counters = state.get("terms", {}), state.get("counters", {})
        self._loaded_inputs = state.get("inputs", {})
        self._lost = self.untracked.load_state_dict(state.get("adopted", {}))
        self.steps.expected = StepRecord.from_json(state["expected"]) if state.get("expected") else None
        self.steps.begin()
        self._has_record = "settings" in state
        if self._has_record:
            self._settings.resume(state["settings"])

    def restored(self, finished: bool) -> None:
        """Compares the settings with those of the checkpoint just loaded. `finished` means that no step is left."""
        checkpoint, settings = self._checkpointer.loaded, self._settings
        assert checkpoint
        if not self._has_record:
            earlier, workers = self._checkpointer.retrying(lambda storage: _origin(storage, checkpoint))
            settings.resume(None, earlier, workers if self._follows_workers else None)
            self._loaded_terms = {"args": earlier.args} if earlier else {}
        self.steps.expect_after(checkpoint)
        self._warnings = [report] if (report := settings.report()) else []
        self._warnings += self._tracked.notes
        if (best := self._tracked.best) and not self._checkpointer.retrying(keeping.has_best):
            self._tracked.best = None  # A later step had replaced it, and the job has gone back from that one.
            self._warnings.append(f"The best step so far, {best.step}, is no longer kept, so keep_best begins anew.")
        if names := ", ".join(self._tracked.unloaded):
            self._warnings.append(f"The checkpoint does not hold {names}, so the job goes on with the set-up's.")
        if names := ", ".join(self._lost[:5]):
            self._warnings.append(f"The checkpoint holds {names}, which the script no longer has in that form.")
        if finished:
            if settings.resubmitted and not settings.changes:
                settings.changes = changed_terms(self._loaded_terms, self._terms)
            settings.refuse_if_changed(self._tracked.step, extendable=not self._horovod, stopped=self._tracked.stopped)
        if finished and settings.resubmitted and self._has_record:
            self._warnings.append(
                f"The job finished at step {self._tracked.step}, so only the code after its loop runs. "
                "To train with the changed script or files, use a new --name, with --from JOB@STEP to begin at a "
                "checkpoint."
            )

    def begin(self, reporting: bool, over: bool = False) -> None:
        """Starts the guards once the first state is in place. `over` means that no step is left."""
        if not over:
            self.check_counters()
            if self._inputs and not self._settings.resubmitted:
                self._inputs.compare(self._loaded_inputs)
            self._warnings += self._counters.warnings()
            if not self._horovod:
                self._iterators.begin()
        self.untracked.begin()
        self.steps.watch(self.objects())
        if self._client.setup.run.spec.max_workers != 1:
            self.draws = Draws(self.untracked.generators())
        for text in self._warnings if reporting else ():
            self._warn(text)

    def check_counters(self) -> None:
        self._counters.check(self._loaded_counters, self._tracked.step)

    def leftovers(self) -> dict[str, int]:
        """Returns the ids of the values that loops have put in the script's variables, and that are not saved."""
        now, saved = ScriptVariables.running().identities(), self.untracked.state_dict()
        return {name: each for name, each in now.items() if self._set_up.get(name) != each and name not in saved}

    def begin_pass(self) -> None:
        self.draws.inner_loop_starts()
        if self._client.setup.run.spec.max_workers != 1:
            self._carried.pass_starts()

    def end_step(self, rank: int) -> None:
        self.steps.end(rank)
        self.draws.step_ends()
        self._carried.step_ends()
        self._iterators.step_ends()
        self._steps_here += 1
        self._looking = self._steps_here.bit_count() == 1

    def changes(self, state_leaves: bool) -> list[int]:
        """Returns `Untracked.changes()` after steps 1, 2, 4, 8 and so on, and when a checkpoint or a join is due."""
        self._iterators.check_loaders()
        if not (self._looking or state_leaves):
            return []
        self._looking = False
        self.untracked.late_state.check()
        self._iterators.check_variables()
        return self.untracked.changes()

    def is_complete(self) -> bool:
        """Whether the state holds all that has changed on this rank. The next step-boundary sync adds what it lacks."""
        changed = bool(self.untracked.changes())
        self._looking |= changed
        return not changed

    def require_finite(self, step: int) -> None:
        if problem := self.finite.problem():
            raise self.not_finite(problem, step)

    def not_finite(self, problem: str, step: int) -> ElasticError:
        return not_finite(problem, step, last_checkpoint(self._client.setup.run))

    def _warn(self, text: str) -> None:
        self._client.send(m.Warn(text=text))


def _origin(storage: Storage, checkpoint: CheckpointId) -> tuple[JobSpec | None, int]:
    """Returns the spec of the run that saved a checkpoint, and that run's world size at the time."""
    spec = None
    with contextlib.suppress(MissingKey):
        spec = Run.from_json(storage.get(f"runs/{checkpoint.run:06d}/run.json")).spec
    return spec, len(catalog.read_manifest(storage, checkpoint).shards)
