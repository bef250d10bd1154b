"""`python -m elastic_agent.verify.probe SCRIPT [ARG...]`: runs a shortened script, and records each of its steps."""

from __future__ import annotations

import os
import runpy
import sys
from pathlib import Path
from typing import Any

from elastic_agent.filesync.scope import in_a_cache
from elastic_agent.integrations import import_hook
from elastic_agent.integrations.patching import Call, Framework
from elastic_agent.protocol.file_kinds import named_like_a_save
from elastic_agent.recovery.agent_client import AgentClient
from elastic_agent.runner import file_hooks
from elastic_agent.training import job
from elastic_agent.verify import records
from elastic_agent.verify.recorder import Recorder
from elastic_agent.verify.records import Orders
from elastic_agent.verify.shortening import Shortening
from elastic_agent.verify.watched_framework import WatchedFramework
from elastic_agent.verify.watched_job import WatchedJob


def _protect_saves(recorder: Recorder) -> None:
    """Refuses to overwrite a model outside the scratch folder, which a run of a few steps would otherwise destroy."""
    scratch, began = os.path.dirname(recorder.orders.folder), os.stat(recorder.orders.began).st_ctime

    def check(target: Any, is_model: bool = False) -> None:
        path = os.path.realpath(os.fsdecode(target)) if isinstance(target, str | bytes | os.PathLike) else scratch
        if path.startswith(scratch) or in_a_cache(path) or not (is_model or named_like_a_save(Path(path).name)):
            return
        if os.path.exists(path) and os.path.getsize(path) and os.stat(path).st_mtime < began:
            recorder.refuse(
                f"The script is about to replace or remove {path}, with what it has after only a few steps. "
                "Have it save to a relative path for verify, which runs in a copy of its folder."
            )

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.remove", "shutil.rmtree") or (event == "open" and arguments[2] & os.O_TRUNC):
            check(arguments[0])
        elif event == "os.rename":
            check(arguments[1])

    def saving(save: Call, value: Any, *args: Any, **options: Any) -> Any:
        """Checks the target of a save function, which opens its file in native code where no audit hook sees it."""
        check(args[0] if args else options.get("f", options.get("filename")), is_model=True)
        return save(value, *args, **options)

    sys.addaudithook(audit)
    Framework("torch", "").install({":save": saving, "safetensors.torch:save_file": saving})


def _main() -> None:
    orders, node = Orders.from_json(os.environ.pop(records.ORDERS_VARIABLE)), os.environ.pop(records.NODE_VARIABLE)
    recorder = Recorder(orders, node, Path.cwd())

    def refuse() -> None:
        """Refuses a script whose loop cannot be shortened, which would otherwise train to its end."""
        loop = "the Horovod interface" if "elastic_agent.horovod" in sys.modules else "a loop of its own"
        recorder.refuse(
            f"The script trains with {loop}, and verify checks only job.steps(), Lightning's and Hugging Face's "
            "Trainers and Accelerate. Rehearse it with `elastic-train submit --chaos 20s`."
        )

    def watched_job(seed: int, link: AgentClient | None, bitwise: bool) -> job.Job:
        watcher.close()
        return WatchedJob(seed, link, bitwise, recorder)

    # The probe's own files are not the script's, and must not be stored with them.
    file_hooks.unwatched_folders.update((orders.folder, orders.sums))
    watcher = WatchedFramework(recorder, refuse)
    import_hook.when_adapted(Shortening(orders, watcher).adapt)
    job.Job = watched_job  # type: ignore[assignment, misc]
    _protect_saves(recorder)
    del sys.argv[0]
    if orders.module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(script := os.path.abspath(sys.argv[0]))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _main()
