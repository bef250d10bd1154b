"""Lets a worker start ahead of need as a spare: it imports torch, leaves CUDA alone, and waits for its launch."""

from __future__ import annotations

import importlib
import os
import queue

from elastic_agent import debug
from elastic_agent.integrations import import_hook
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import ScriptSetup
from elastic_agent.recovery import gpu_check, metrics, restart_client
from elastic_agent.recovery.connection import Connection
from elastic_agent.runner import unsent

# Frameworks would take their ranks from these variables, which describe whatever launched Ray and not this job.
_OTHER_LAUNCHERS = (
    *("SLURM_", "OMPI_", "PMI_", "PMIX_", "MV2_", "MPI_LOCAL", "HYDRA_PROC", "HOROVOD_"),
    *("LSB_JOBID", "JSM_NAMESPACE_", "TORCHELASTIC_"),
)
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def wait_for_launch(setup: ScriptSetup) -> Connection:
    # This forks, so it comes before any thread starts. The check then runs during the imports.
    verdict = gpu_check.check_in_child(setup.unchecked_gpu) if setup.unchecked_gpu else None
    connection, launches = Connection(setup.socket), queue.SimpleQueue[m.Launch]()
    saves = restart_client.RestartClient(setup, connection)
    connection.listen(lambda order: launches.put(order) if isinstance(order, m.Launch) else saves.obey(order))
    _warm_up()
    if verdict:
        gpu_check.report(verdict(), connection.send)
    connection.send(m.Warm())
    _adopt((launch := launches.get()).env, setup)
    debug.configure(os.environ)
    debug.set_context_from(launch)
    saves.joining = bool(os.environ.pop(m.JOINING_VARIABLE, None))
    restart_client.make_current(saves)
    metrics.send_through(connection.send)
    import_hook.install()
    unsent.watch(setup.working_dir, connection.send)
    return connection


def _warm_up() -> None:
    # CUDA reads CUDA_VISIBLE_DEVICES once, and that only comes with the launch, so torch must count GPUs through NVML.
    ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    importlib.import_module("torch._dynamo")  # Creating the first optimizer would spend seconds on this.
    if ours:
        del os.environ[_NVML_CHECK]


def _adopt(env: dict[str, str], setup: ScriptSetup) -> None:
    for name in list(os.environ):
        if name.startswith(_OTHER_LAUNCHERS) and name != "TORCHELASTIC_ERROR_FILE":
            del os.environ[name]
    os.environ.update(env)
    os.chdir(setup.working_dir)
    importlib.invalidate_caches()  # A folder on the import path may have been restored since the process started.
