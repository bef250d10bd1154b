"""Serves an Accelerate loop that does not call `epochs`, and so resumes from its own `save_state` or from step 0.

Either way the loop keeps the first generation's global batch and schedule, which together are called its plan.
"""

from __future__ import annotations

import base64
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from elastic_agent.checkpoint.fingerprint import fingerprint
from elastic_agent.data import seeds
from elastic_agent.integrations.accelerate import epochs, schedules, topology, training_state
from elastic_agent.integrations.accelerate.feed import BatchTerms
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import adapter_state, restart_client
from elastic_agent.recovery.finite import FiniteCheck, not_finite

if TYPE_CHECKING:
    from elastic_agent.integrations.accelerate.loop import AccelerateLoop

_FILE = "elastic_train.bin"  # The plan is added to each folder that `save_state` writes.
_TWO_LINES = (
    "write the loop as `for epoch in elastic_agent.epochs(n)`, and keep the numbers that it carries from step to step "
    "in `state = elastic_agent.state(done=0, best=...)`"
)
planned = 0  # The number of loops that have taken a step.


class Restarts:
    def __init__(self, loop: AccelerateLoop) -> None:
        self._loop, self.job = loop, restart_client.current()
        self._plan: dict[str, Any] = {}
        self._finite: FiniteCheck | None = None
        self._own_save: str | None = None
        self._loaded = self._pinned = self._saved_on_last_batch = False
        self._checked = 0

    def held_terms(self, terms: BatchTerms) -> BatchTerms:
        """Returns the first generation's terms if they are known, or else `terms`.

        A script asks for its loader's length before it loads its save, so the save is looked for in its arguments.
        """
        if not self.job:
            return terms
        files = [Path(argument.rpartition("=")[2], _FILE) for argument in sys.argv[1:] if len(argument) < 255]
        noted = self.job.noted(f"plan-{planned}")
        for data in [*(file.read_bytes() for file in files if file.is_file()), base64.b64decode(noted or "")]:
            plan = adapter_state.load(data) if data else {}
            if plan.get("terms") and plan["job"] == self.job.job_name and plan["terms"]["samples"] == terms.samples:
                self._plan = plan
                return BatchTerms(**plan["terms"])
        return terms

    def before_step(self, mixed: bool) -> None:
        """`mixed` is true if the step's batch comes from a prepared loader whose samples we do not deal."""
        loop, job = self._loop, self.job
        if job and mixed and not self._pinned:
            self._pinned = True
            workers = loop.feed.terms.workers if loop.begun else loop.accelerator.num_processes
            job.only_at([workers], "the script trains on a loader that cannot keep its global batch")
        if job and not self._finite:
            self._begin(job)

    def _begin(self, job: restart_client.RestartClient) -> None:
        global planned
        loop, saved = self._loop, epochs.next_save()
        if saved and not saved.get("first_step"):
            raise UsageError(
                f"The job was saved in its training loop at step {saved['step']}, and this script would start from "
                f"step 0. To go on from there, {_TWO_LINES}. The saves are as they were. Or submit under a new --name."
            )
        optimizers = [each.optimizer for each in loop.accelerator._optimizers]
        watched = training_state.named_objects(model=loop.accelerator._models, optimizer=optimizers)
        self._finite = FiniteCheck(watched)
        job.last_checks.append(self._check)
        if not loop.begun:  # With no loader that we deal, the script is treated as a plain torchrun script.
            return
        first = not self._plan
        self._keep_plan(job, optimizers)
        planned += 1
        if epochs.begun:  # The steps after a finished `epochs` are redone from its last checkpoint.
            return
        job.watch(watched, replicated=not topology.averages_now_and_then())
        job.form_group()
        if not (self._loaded or job.spec.resume_args or saved):
            self._begin_from_zero(job)
        if first:
            self.warn_of_larger_batches(loop.driven)

    def _begin_from_zero(self, job: restart_client.RestartClient) -> None:
        """Goes back to the submitted files, unless the weights show that the script has loaded a save by itself."""
        weights = str(fingerprint(self._loop.parameters(), ()))
        if planned > 1:
            return
        if job.in_submitted_folder():
            job.note("first weights", weights)
            job.warn(
                "Unless the script loads a save of its own, a restart runs this Accelerate loop again from step 0. "
                f"To resume it mid-epoch, {_TWO_LINES}. If it resumes by a flag, give that with --resume-args."
            )
        elif weights == job.noted("first weights"):
            job.start_over()

    def _keep_plan(self, job: restart_client.RestartClient, optimizers: list[Any]) -> None:
        loop, plan, size = self._loop, self._plan, self._loop.accelerator.num_processes
        workers, schedulers = loop.feed.terms.workers, loop.schedulers()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if plan and size != workers and not loop.driven:
            pairs = zip(schedulers, plan["schedules"], strict=False)
            if not all(schedules.hold(each, described, workers, size, ()) for each, described in pairs):
                job.only_at([workers], schedules.DEPENDS_ON_SIZE)
            if not self._loaded:  # A rate or a length may have been worked out from the world size.
                for group, settings in zip(groups, plan["groups"], strict=False):
                    group.update(settings)
                for scheduler, state in zip(schedulers, plan["schedulers"], strict=False):
                    scheduler.load_state_dict(state)
        else:
            self._plan = {
                "job": job.job_name,
                "terms": loop.feed.terms.model_dump(),
                "groups": [{key: group[key] for key in group.keys() - {"params", "param_names"}} for group in groups],
                "schedulers": [each.state_dict() for each in schedulers],
                "schedules": [schedules.describe(each, workers, size) for each in schedulers],
            }
        if adapter_state.unloadable(self._plan):
            self._plan |= {"groups": [], "schedulers": []}
            job.only_at([workers], schedules.DEPENDS_ON_SIZE)
        self._plan = adapter_state.load(data := adapter_state.dump(self._plan))
        if loop.accelerator.is_main_process:
            job.note(f"plan-{planned}", base64.b64encode(data).decode())

    def after_step(self) -> None:
        loop = self._loop
        if self.job and not math.isfinite(loop.probe()):
            self._check()
        # The ranks compare their replicas now and then.
        if self.job and loop.begun and not epochs.begun and loop.step > self._checked:
            self._checked = loop.step
            self.job.due(loop.step)

    def _check(self) -> None:
        if self._finite and (problem := self._finite.problem()):
            raise not_finite(problem, self._loop.step, self._own_save)

    def before_save_state(self, models: list[Any], weights: list[Any], folder: str) -> None:
        """Adds the plan to the script's save. This is not collective, since a script may save on one rank alone."""
        loop = self._loop
        if self.job and self._plan and not loop.epochs:
            self._check()
            self._own_save, self._saved_on_last_batch = str(folder), bool(loop.accumulation.part and not loop.open)
            if loop.accelerator.is_main_process:
                over = loop.trained and not loop.accumulation.part
                position = (loop.passes + 1, 0, False) if over else (loop.passes, loop.done, self._saved_on_last_batch)
                torch.save(self._plan | {"step": loop.step, "position": position}, Path(folder, _FILE))

    def before_load_state(self, models: list[Any], folder: str) -> None:
        loop = self._loop
        if loop.trained or loop.step:  # The script is loading its best model, or going back on purpose.
            return
        loop.leave_unsaved("resumes for itself with load_state()")
        plan = adapter_state.load(file.read_bytes()) if self.job and (file := Path(folder, _FILE)).is_file() else {}
        self._loaded = True
        if not self.job or plan.get("job") != self.job.job_name or not loop.trains_on(loop.likely_loader()):
            return
        terms, now = BatchTerms(**plan["terms"]), loop.feed.terms
        if terms.workers != now.workers:
            self.job.only_at(
                [terms.workers], "the script's own save counts its position in batches of that many workers"
            )
        self._plan, self._own_save, loop.step = plan, str(folder), plan["step"]
        loop.feed.terms = now.model_copy(update={"seed": terms.seed})
        loop.passes, loop.done, on_last_batch = plan["position"]
        # Scripts differ in whether they go on with the empty rest of that pass, or with the next.
        loop.trained = self._saved_on_last_batch = on_last_batch

    def goes_on_in_pass(self, skip: int) -> bool:
        return self._loaded and not self._finite and skip == self._loop.done

    def begin_pass(self) -> None:
        if self._saved_on_last_batch:
            # A script that resumes from that save leaves out its code for the end of the epoch, which may draw numbers.
            self._saved_on_last_batch = False
            seeds.seed_all(seeds.derive(torch.initial_seed(), self._loop.passes), self._loop.accelerator.device)

    def warn_of_larger_batches(self, driven: bool) -> None:
        workers = self._loop.feed.terms.workers
        if self.job and not driven and 1 < workers == self._loop.accelerator.num_processes:
            self.job.warn(
                f"The job keeps the global batch of {workers} workers, so with fewer each takes a larger batch. "
                "If that may not fit in memory, raise the minimum of --workers or call elastic_agent.exact()."
            )
