"""Does the work of `submit` and `resume`: starts a job on a remote or an embedded cluster, and follows it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autoscaler.trace import Trace
from elastic_agent.aws import cluster_file, job_places, upgrade
from elastic_agent.cli.destination import Remote, reach
from elastic_agent.cli.render import following, phrases
from elastic_agent.cli.render.display import LogPrinter, OutputLost, complain, say
from elastic_agent.client import bundle, local_cluster, paths
from elastic_agent.client.chaos import FaultInjector
from elastic_agent.client.jobs_api import Client
from elastic_agent.filesync.selection import Selection
from elastic_agent.jobstore import runs
from elastic_agent.protocol.spec import Submission
from elastic_agent.storage import job_storage
from elastic_agent.storage.environment import default_storage

_INTERRUPTED = 130


@dataclass(frozen=True)
class JobPackage:
    submission: Submission
    selection: Selection

    def with_settings(self, **changes: object) -> JobPackage:
        return dataclasses.replace(self, submission=self.submission.with_settings(**changes))

    def send(self, client: Client, env: dict[str, str]) -> str:
        say(self.selection.summary())
        if start := self.submission.spec.start_from:
            say(f"Before a new job starts, the checkpoint of {start} is copied for it.")
        with tempfile.TemporaryDirectory() as scratch:
            archive = bundle.pack(self.selection, Path(scratch))
            return client.submit(self.submission, archive, env)


@dataclass(frozen=True)
class Faults:
    chaos: float | None = None
    trace: Trace | None = None
    speed: float = 1


def run(package: JobPackage, cluster: str | Path | None, detach: bool, faults: Faults) -> int:
    """Returns the command's exit code."""
    if package.submission.spec.budget and detach and isinstance(cluster, str):
        # A user who detaches will not see the driver's own warning.
        complain(
            "Warning: --budget stops the job only if `ray up` started this cluster on AWS. "
            "If `elastic-train status` shows its spend as unknown, see `elastic-train logs`."
        )
    price = None
    if isinstance(cluster, Path):
        from elastic_agent.aws.estimate import Estimate  # Imports boto3, which is slow.

        package = dataclasses.replace(package, submission=cluster_file.bound_for(cluster, package.submission))
        price = Estimate(cluster, package.submission.spec).text  # The look-up runs while the tunnel opens.
        for warning in upgrade.warnings(cluster):
            complain(f"Warning: {warning}")
    with reach(cluster) as remote:
        return submit_remote(package, remote, detach, price) if remote else submit_embedded(package, faults)


def submit_remote(package: JobPackage, remote: Remote, detach: bool, price: Callable[[], str] | None) -> int:
    name = package.submission.spec.name
    client = Client(remote.url, remote.token)
    say(f"Job {name} runs on {remote.description}.")
    if price:
        say(price())
    come_back = f"Follow it with: elastic-train logs {name} --follow {remote.option}"
    relay = package.send(client, {})
    try:
        location = client.wait_until_accepted(relay, say).storage
        job_places.remember(remote.file, name, location)
        if detach:
            if package.submission.down:  # The job's log says so too, but this user will not see that.
                say("The cluster will end itself once the job is stored and no other is running.")
            say(come_back)
            return 0
        return following.submitted(client, name, relay, LogPrinter())
    except KeyboardInterrupt:
        job_places.remember(remote.file, name, package.submission.spec.storage)  # It may not have been accepted yet.
        say(f"\nDetached. The job goes on. {come_back}")
        return _INTERRUPTED
    except OutputLost:
        complain(f"The output was closed. The job goes on. {come_back}")
        raise


def submit_embedded(package: JobPackage, faults: Faults) -> int:
    spec = local_cluster.fit_to_machine(package.submission.spec)
    if not (storage := spec.storage or default_storage()).startswith("s3://"):
        paths.writable_folder("--storage", Path(os.path.expanduser(storage)))
    if spec.start_from or spec.go_back_to is not None:  # A mistake need not wait for a cluster to start.
        runs.plan_start(job_storage(storage, spec.name), spec, storage)
    spec = spec.model_copy(update={"storage": storage})
    package = package.with_settings(**dict(spec))
    nodes = phrases.count(spec.max_workers or 0, "GPU node" if spec.gpus_per_worker else "CPU node")
    say(f"Job {spec.name} runs on this machine, in an embedded cluster of {nodes}. It is stored in {spec.storage}.")
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is not signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so.
            signal.signal(stop, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with local_cluster.start(spec) as cluster:
        client, printer = cluster.client, LogPrinter()
        if faults.trace:
            cluster.cloud.set_capacity(0)  # No node may launch until the replay begins.
        relay = package.send(client, local_cluster.actor_environment())
        client.wait_until_accepted(relay, say)
        injector, plans = FaultInjector(cluster.cloud), list[Callable[[], None]]()
        if faults.chaos:
            plans.append(functools.partial(injector.chaos, faults.chaos, lambda: client.status(relay)))
        if faults.trace:
            plans.append(functools.partial(injector.replay, faults.trace, faults.speed))
        try:
            with injector.running(plans):
                return following.submitted(client, spec.name, relay, printer)
        except (KeyboardInterrupt, OutputLost):
            client.cancel(relay)
            return _follow_until_stopped(client, spec.name, relay, printer) and _INTERRUPTED


def _follow_until_stopped(client: Client, name: str, relay: str, printer: LogPrinter) -> int:
    """Keeps the cluster up for the last checkpoint, even if Ctrl-C has ended `tee` or the terminal has closed."""
    with contextlib.suppress(OutputLost):
        say("\nSaving a checkpoint and stopping. Press Ctrl-C again to stop at once.")
    while True:
        with contextlib.suppress(OutputLost):
            return following.submitted(client, name, relay, printer)
