"""The worker's main function: waits for its launch, runs the script as `python` would, and reports how it ended."""

from __future__ import annotations

import gc
import json
import os
import re
import runpy
import sys
import traceback

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from elastic_agent import oom
from elastic_agent.integrations.in_place import late_set_up
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError, PeerLost, UsageError, name_missing_extra
from elastic_agent.protocol.spec import SETUP_VARIABLE, ScriptSetup
from elastic_agent.recovery import agent_client, files, gpu_check, metrics, restart_client, stacks
from elastic_agent.recovery.connection import Connection
from elastic_agent.recovery.watchdog import RestartWatchdog
from elastic_agent.runner import autodetect, spare, unsent
from elastic_agent.runner.file_hooks import FileHooks
from elastic_agent.training import job

# Gloo raises plain RuntimeErrors, so a lost peer can only be told from the message.
_TRANSPORT = re.compile(r"gloo/transport|Connection (closed|reset) by peer|NCCL (error|communicator was aborted)")


def main(command: list[str]) -> int:
    connection, file_hooks = None, None
    if given := os.environ.get(SETUP_VARIABLE):
        stacks.write_to((setup := ScriptSetup.from_json(given)).stacks_file)
        connection = spare.wait_for_launch(setup)
        command = [*command, *json.loads(os.environ.pop(m.RESUME_ARGS_VARIABLE))]
        file_hooks = FileHooks(setup, connection.send)
        late_set_up.guard(setup.working_dir)
        autodetect.watch(file_hooks, connection.send)
    gc.freeze()  # Otherwise every full collection would pause a step to walk all of torch.
    gc.enable()
    if watchdog := connection and RestartWatchdog(connection.send):
        watchdog.start()
    errors = get_error_handler()
    errors.initialize()
    try:
        _run(command)
        unsent.check()
        job.script_succeeded()
        for check in saves.last_checks if (saves := restart_client.current()) else ():
            check()
        if connection:
            files.flush()
            connection.send(m.MainEnded())
    except Exception as caught:
        if file_hooks:
            file_hooks.note_exception(caught)
        job.explain(error := name_missing_extra(caught))
        _drop_own_frames(error)
        errors.record_exception(error)
        if isinstance(error, UsageError) or not isinstance(error, ElasticError):
            traceback.print_exception(error)
        _report(error, connection)
        return 1
    finally:
        metrics.flush()
        if watchdog:
            watchdog.end()
    return 0


def _run(command: list[str]) -> None:
    try:
        if command[0] == "-m":
            sys.argv = command[1:]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            script = os.path.abspath(command[0])
            sys.argv = [script, *command[1:]]
            sys.path.insert(0, os.path.dirname(script))
            runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    except FileNotFoundError:
        unsent.check()
        raise


def _report(error: Exception, connection: Connection | None) -> None:
    metrics.flush()
    if (adapter := restart_client.current()) and adapter.joining:
        reason = f"A new worker could not set up alone: {type(error).__name__}: {str(error).strip()[:500]}"
        adapter.send(m.Fallback(reason=reason, joins_only=True, own_set_up=True))
    elif agent_client.current:
        agent_client.current.report_failure(error)
    elif connection and isinstance(error, ElasticError):
        connection.send(m.Refused(reason=str(error)))
    elif connection:
        gpu_check.restart_if_faulty(error, connection.send)
        broken = 0 if _caused_by_a_peer(error) else None
        connection.send(oom.failing(error, broken))


def _caused_by_a_peer(error: BaseException) -> bool:
    if isinstance(error, PeerLost | dist.DistError) or _TRANSPORT.search(str(error)):
        return True
    return error.__cause__ is not None and _caused_by_a_peer(error.__cause__)


def _drop_own_frames(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    error.__traceback__ = frames
