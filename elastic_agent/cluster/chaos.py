"""`--chaos`: kills a random node of the embedded cluster every so often, and replaces it."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Iterator

from elastic_agent.cluster.embedded import EmbeddedCluster
from elastic_agent.protocol.errors import ElasticError


@contextlib.contextmanager
def chaos(cluster: EmbeddedCluster, relay: str, period: float) -> Iterator[None]:
    calm = threading.Event()

    def wait_for_step_beyond(step: int) -> int | None:
        """A job that got no further between kills would never end."""
        while not calm.wait(0.2):
            with contextlib.suppress(ElasticError):  # Following the job reports a lost cluster.
                status = cluster.client.status(relay)
                if status.state == "running" and step < status.step < (status.total_steps or 0):
                    return status.step
        return None

    def run() -> None:
        step = wait_for_step_beyond(0)
        while step is not None and not calm.wait(period):
            if (step := wait_for_step_beyond(step)) is not None:
                cluster.replace(random.choice(cluster.nodes))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        calm.set()
        thread.join()
