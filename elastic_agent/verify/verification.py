"""Runs the script twice, once calm (with no faults) and once disturbed (with faults), and compares the runs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from elastic_agent.agent.supervisor import Launcher
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import is_ignored
from elastic_agent.verify import comparison, files
from elastic_agent.verify.forks import Forks
from elastic_agent.verify.records import FIRST, PAIR, REPLACEMENT, Orders
from elastic_agent.verify.report import VerifyReport
from elastic_agent.verify.trial import Trial, TrialOutcome, TrialScript

# verify needs one step before all nodes are lost, one after that, and one after the resize.
_FEWEST_STEPS = 3
_AFTER = {FIRST: "before any fault", REPLACEMENT: "after the total loss"} | dict.fromkeys(PAIR, "after the resize")


@dataclasses.dataclass(frozen=True)
class Request:
    script: TrialScript
    steps: int
    timeout: float
    ignore: Collection[str] = ()

    def ignores(self, name: str) -> bool:
        return is_ignored(name, self.ignore)


def verify(request: Request, say: Callable[[str], None]) -> VerifyReport:
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="et-verify-"))).resolve()
        threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
        given = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads) | request.script.env
        env = _environment(scratch) | given
        # Each run has its own server, or both would share a process's random choices, such as the order of sets.
        calm, disturbed = (cleanup.enter_context(contextlib.closing(Forks(scratch, env))) for _ in range(2))
        visible = (os.environ | env).get("CUDA_VISIBLE_DEVICES", "0")
        gpu = visible.partition(",")[0].strip() if calm.gpus and disturbed.gpus else None
        request = dataclasses.replace(request, script=dataclasses.replace(request.script, env=given))
        return compare_runs(request, scratch, calm.launch, disturbed.launch, gpu, say)


def compare_runs(
    request: Request, scratch: Path, first: Launcher, second: Launcher, gpu: str | None, say: Callable[[str], None]
) -> VerifyReport:
    (sums := scratch / "sums").mkdir()
    (began := scratch / "began").touch()
    folders = {"folder": scratch / "calm", "calm_folder": scratch / "calm", "sums": sums, "began": began}
    paths: dict[str, Any] = {name: str(path) for name, path in folders.items()}
    orders = Orders(module=request.script.module, steps=request.steps, asked=request.steps, **paths)
    say(f"Calm run: {orders.steps} steps on 1 worker, on {f'GPU {gpu}' if gpu else 'the CPU'}.")
    calm = Trial(request.script, orders, first, gpu).run(request.timeout)
    steps = _steps_taken(calm, request.steps)
    if steps < request.steps:
        say(f"The script ends after {steps} steps, so those are compared.")
    if not all(math.isfinite(moment.loss or 0) for moment in calm.moments):
        say("The loss is not finite in some steps, so a match shows little.")
    grows = calm.moments[0].most_workers > 1
    framework = calm.moments[0].framework
    faults = {"calm": False, "framework": framework, "lose_at": steps // 2, "grow_at": steps - 1 if grows else None}
    orders = orders.model_copy(update=faults | {"folder": str(scratch / "disturbed"), "steps": steps})
    resize = f"a second worker joins before step {orders.grow_at}" if grows else "one micro-batch leaves no resize"
    resize = "the script resumes with two workers and then with one" if framework else resize
    say(f"Disturbed run: every node is lost before step {orders.lose_at}, and {resize}.")
    disturbed = Trial(request.script, orders, second, gpu).run(request.timeout)

    both = calm.moments, disturbed.moments
    gaps = [gap.size for moment in disturbed.moments for gap in moment.gaps[:1]]
    if calm.failure:
        say(f"The script does not end well after so few steps, so its files are not compared.\n{calm.failure}")
    bitwise = calm.moments[0].bitwise
    saved = (
        files.differences(calm.files, disturbed.files, request.ignores, bitwise)
        if calm.files and disturbed.files
        else None
    )
    resized = any(moment.world_size > 1 for moment in disturbed.moments)
    return VerifyReport(
        orders if resized else orders.model_copy(update={"grow_at": None}),
        comparison.first_divergence(*both, request.ignores),
        comparison.lost_variables(*both, request.ignores),
        [] if framework else comparison.dormant_state(calm.moments, request.ignores),
        comparison.unseeded_generators(*both) if disturbed.moments else [],
        _shortfall(disturbed, orders, ends_well=not calm.failure),
        max(gaps, default=0.0),
        saved,
        min((moment.step for moment in disturbed.moments if moment.node == REPLACEMENT), default=orders.lose_at or 0),
        bitwise,
    )


def _steps_taken(calm: TrialOutcome, asked: int) -> int:
    steps = sum(moment.edge == "end" for moment in calm.moments)
    if calm.failure and steps < asked:
        where = f"in step {calm.moments[-1].step}" if calm.moments else "before its first step"
        raise ElasticError(f"The script fails {where}, with no fault, so there is nothing to compare.\n{calm.failure}")
    if not calm.moments:
        raise ElasticError("The script ended without a step of job.steps(), of a Trainer or under Accelerate.")
    if steps < _FEWEST_STEPS:
        raise ElasticError(
            f"The script ends after {steps} of the {_FEWEST_STEPS} steps that verify needs. Give it more."
        )
    return steps


def _shortfall(disturbed: TrialOutcome, orders: Orders, ends_well: bool) -> str | None:
    if disturbed.failure and " ran out of " in disturbed.failure.partition("\n")[0]:
        raise ElasticError(
            "This machine lacks the memory for two workers, so nothing is verified. Use a smaller model or "
            "micro_batch for it, or leave the GPU out with --env CUDA_VISIBLE_DEVICES=."
        )
    finished = [moment for moment in disturbed.moments if (moment.step + 1, moment.edge) == (orders.steps, "end")]
    complete = len(finished) > (orders.grow_at is not None and not orders.framework)
    if disturbed.failure and (ends_well or not complete):
        advice = " A new process has only the set-up and the tracked state." if disturbed.node != FIRST else ""
        return f"failed {_AFTER[disturbed.node]}.{advice}\n{disturbed.failure}"
    if not complete:
        return f"ended early, {_AFTER[disturbed.node]}. Decide when to stop from the step or from state that is saved."
    return None


def _environment(scratch: Path) -> dict[str, str]:
    """Returns the fork servers' variables. As part of the job's own, they would be redacted from output as secrets."""
    (temporary := scratch / "tmp").mkdir()
    return {
        "TMPDIR": str(temporary),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # torch's deterministic mode asks for it.
        "WANDB_MODE": "disabled",  # Each process would start a run in the user's project.
    }
