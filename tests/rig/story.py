"""The vocabulary of fault tests, each of which is a list of cues such as `kill(rank=0, step=5)`.

A test job calls `point(name)` from tests/jobs/points.py at named places. If a cue matches that visit, the test runs the
cue's action, and the job waits until the action has returned.
"""

import json
import socketserver
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.jobs.recipe import plain_pytorch

JOBS = Path(__file__).parent.parent / "jobs"


def wait_for(condition, what, seconds=150):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return value


@dataclass
class Cue:
    """An action to run when a worker visits the point `at`. A `step`, `rank` or `node` of None matches any."""

    action: Callable  # Called with the stage and the visit. A string that it returns is sent to the worker.
    at: str = "forward"
    step: int | None = None
    rank: int | None = None
    node: str | None = None
    times: float = 1
    fired: int = 0

    def matches(self, visit):
        wanted = {"point": self.at, "step": self.step, "rank": self.rank, "node": self.node}
        return self.fired < self.times and all(value in (None, getattr(visit, key)) for key, value in wanted.items())


def kill(**where):
    return Cue(lambda stage, visit: stage.kill(visit.node), **where)


def freeze(**where):
    return Cue(lambda stage, visit: stage.freeze(visit.node), **where)


def answer(text, **where):
    """A cue that only sends `text` to the worker, as the result of its `point()` call."""
    return Cue(lambda stage, visit: text, **where)


def join(*nodes, size=None, **where):
    """A cue that adds nodes, which take part from the next step on, or from the one after it."""

    def action(stage, visit):
        last = (size or visit.world_size + len(nodes)) - 1
        stage.add(*nodes)
        wait_for(lambda: [worker.rank for worker in stage.status().workers].count(last), f"{nodes} to join")
        return "await the next group"

    return Cue(action, **{"at": "after", "rank": 0} | where)


def notice(seconds=60, **where):
    """A cue that gives a notice in restart mode. The worker goes on once a checkpoint is due or on SIGTERM."""

    def action(stage, visit):
        stage.warn(visit.node, seconds=seconds)
        return "await a request to stop"

    return Cue(action, **where)


def grow(*nodes, **where):
    """A cue that adds nodes to a framework's job. The worker goes on once the checkpoint before the resize is due."""

    def action(stage, visit):
        stage.add(*nodes)
        wait_for(lambda: "save and stop" in (stage.status().reason or ""), f"{nodes} to be ready")
        return "await a request to stop"

    return Cue(action, **{"rank": 0} | where)


def replace_all(*nodes, **where):
    """A cue that kills every node, and adds `nodes` once the job is waiting for capacity."""

    def action(stage, visit):
        stage.kill_all()
        wait_for(lambda: stage.status().state == "waiting" and not stage.status().world_size, "the job to wait")
        stage.add(*nodes)

    return Cue(action, **{"at": "forward", "rank": 0} | where)


def checkpoint(step, committed=True):
    """Cues that start a checkpoint of `step` steps, in a job with a tiny --checkpoint-every."""

    def wait(stage, visit):
        wait_for(lambda: stage.status().checkpoint_step == step, f"the checkpoint at step {step}")

    # A newcomer may hold an order that its peers served just before it joined, so it must wait for a newer one.
    served, last = [], {"step": step - 1, "times": float("inf")}
    ordered = [
        Cue(lambda stage, visit: served.append(visit.served), at="before", **last),
        Cue(lambda stage, visit: f"await an order to save newer than {max(served)}", at="after", **last),
    ]
    return [*ordered, Cue(wait, at="before", step=step, rank=0)] if committed else ordered


class Director:
    """The server that workers call at their points. It runs the matching cues, and `check` raises their errors."""

    def __init__(self, stage, cues, folder):
        self.cues, self.errors, self.trace = cues, [], Trace(folder / "trace.jsonl")
        lock, director = threading.Lock(), self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                visit = SimpleNamespace(**json.loads(self.rfile.readline() or "{}"))
                with lock:
                    due = [cue for cue in cues if vars(visit) and cue.matches(visit)]
                    for cue in due:
                        cue.fired += 1
                try:
                    answers = [cue.action(stage, visit) for cue in due]
                except BaseException as error:
                    director.errors.append(error)
                    return
                self.request.sendall(next((text for text in answers if isinstance(text, str)), "").encode() + b"\n")

        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        self._server.daemon_threads = True
        self._server.handle_error = lambda *_: None  # The calling worker has often been killed by now.
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.env = {
            "STORY_POINTS": json.dumps([[cue.at, cue.step] for cue in cues]),
            "STORY_PORT": str(self._server.server_address[1]),
            "STORY_TRACE": str(self.trace.path),
        }

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def check(self):
        if self.errors:
            raise self.errors[0]
        assert [cue for cue in self.cues if not cue.fired] == [], "Some cues never fired."


class Trace:
    """The file to which a test job's workers append a JSON row for each step that they finish."""

    def __init__(self, path):
        self.path = path
        path.write_text("")

    def rows(self, having="step"):
        return [row for row in map(json.loads, self.path.read_text().splitlines()) if having in row]

    def of(self, node):
        return [row for row in self.rows() if row["node"] == node]

    def world_sizes(self):
        sizes = [row["world_size"] for row in sorted(self.rows(), key=lambda row: row["step"])]
        return [size for index, size in enumerate(sizes) if sizes[index - 1 : index] != [size]]

    def assert_undisturbed(self, node, steps):
        """Asserts that one process on `node` took every step, once."""
        assert [row["step"] for row in self.of(node)] == list(range(steps))
        assert len({row["pid"] for row in self.of(node)}) == 1

    def assert_replicas_agree(self):
        """Asserts that all ranks had the same weights, rate and loss in each step. No step may have been redone."""
        facts = {(row["step"], row["weights"], row["lr"], row["loss"]) for row in self.rows()}
        assert len(facts) == len({fact[0] for fact in facts})


def arguments(recipe):
    return [json.dumps(asdict(recipe))]


def assert_same_model(result, expected):
    torch.testing.assert_close(result["model"], expected["model"], rtol=0, atol=1e-9, check_device=False)
    torch.testing.assert_close(result["tally"], expected["tally"], rtol=0, atol=1e-9)


def assert_matches_plain_pytorch(result, trace, recipe, steps=None):
    expected = plain_pytorch(recipe, steps)
    assert_same_model(result, expected)
    for row in trace.rows():
        assert abs(row["loss"] - expected["losses"][row["step"]]) < 1e-9
