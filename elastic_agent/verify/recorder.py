"""Writes the probe's records for the trial to read, and pauses the script where the trial is to inject a fault."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from elastic_agent.verify import records
from elastic_agent.verify.records import Edge, Moment, Orders


@dataclass(frozen=True)
class Recorder:
    orders: Orders
    node: str
    code: Path  # The folder of the script's own code.

    def record(self, step: int, edge: Edge, **facts: Any) -> None:
        moment = Moment(step=step, edge=edge, node=self.node, **facts)
        records.write_atomically(records.moment_file(Path(self.orders.folder), step, edge, self.node), moment.to_json())

    def mark(self, name: str, text: str = "") -> None:
        records.write_atomically(Path(self.orders.folder, name), text.encode())

    def refuse(self, reason: str) -> NoReturn:
        self.mark(records.REFUSED, reason)
        wait_to_be_killed()


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.01)


def wait_to_be_killed() -> NoReturn:
    while True:
        threading.Event().wait()
