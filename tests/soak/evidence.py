"""Follows what the job has done, by reading its trace of steps and its log as they grow."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from elastic_agent.protocol.status import LogEntry
from tests.soak.job.regression import EVALUATED_EVERY, LOGGED_EVERY, plain_pytorch

SCRIPT, TRAINER_SCRIPT = (Path(__file__).parent / "job" / name for name in ("train.py", "with_trainer.py"))


def plain_python(steps):
    """Trains the bitwise job's reference result, by running its script with no cluster."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, SCRIPT, folder, "--bitwise", "--steps", str(steps)]
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        rows = [json.loads(line) for line in Path(folder, "trace.jsonl").read_text().splitlines()]
        result = torch.load(Path(folder, "outputs/result.pt"))
    return result | {"losses": [row["loss"] for row in rows], "samples": [set(row["ids"]) for row in rows]}


def check_history(history, steps):
    """The Trainer must have logged and evaluated once at each due step, with plain PyTorch's values in float32."""
    losses = plain_pytorch(steps + 1)["losses"]
    means = {at: sum(losses[at - LOGGED_EVERY : at]) / LOGGED_EVERY for at in range(LOGGED_EVERY, steps, LOGGED_EVERY)}
    scores = {at: losses[at] for at in range(EVALUATED_EVERY, steps, EVALUATED_EVERY)}
    for name, expected in (("loss", means), ("eval_loss", scores)):
        rows = [row for row in history if name in row and row["step"] < steps]
        logged = [row["step"] for row in rows]
        assert logged == list(expected), f"The Trainer logged {name} at the steps {logged}."
        for row in rows:
            assert abs(row[name] - expected[row["step"]]) < 1e-5, f"{name} should be {expected[row['step']]}: {row}"


class Tail:
    def __init__(self):
        self._offsets = {}

    def new_lines(self, path):
        with path.open("rb") as file:
            file.seek(self._offsets.setdefault(path, 0))
            lines = file.read().split(b"\n")[:-1]
        self._offsets[path] += sum(len(line) + 1 for line in lines)
        return lines


class Trace:
    def __init__(self, path):
        self._path, self._tail = path, Tail()
        path.touch()
        self.rows = []
        self.steps = self.redone = 0
        self.starts = []  # The first step of each script.
        self._latest = {}  # The last step of each script, which is a host's name and a process id.
        self._ranks = {}
        self._current = set()  # The scripts that have reported a step since the job last went back.

    def read(self, hosts):
        """Reads new rows. Only those of `hosts` count as progress, as a cluster that lost the job may still train."""
        for row in map(json.loads, self._tail.new_lines(self._path)):
            self.rows.append(row)
            if row["host"] not in hosts:
                continue
            script, step = (row["host"], row["pid"]), row["step"]
            if (before := self._latest.get(script)) is None:
                self.starts.append(step)
            self._latest[script], self._ranks[script] = step, row.get("rank")
            # A woken script reports an old step late, and a rank that then died may have ended a step alone.
            if step < (self.steps - 2 if before is None else before + 1):
                self.redone += max(0, self.steps - step)
                self.steps, self._current = step, set()
            self._current.add(script)
            self.steps = max(self.steps, step + 1)

    def scripts(self):
        """Returns the scripts that took part in the last steps."""
        return {script for script in self._current if self._latest[script] >= self.steps - 2}

    def groups(self, size):
        """Returns those scripts in the groups that are lost together. With a size of 1, each is alone."""
        groups = {}
        for script in self.scripts():
            groups.setdefault(self._ranks[script] // size if size > 1 else script, set()).add(script)
        return list(groups.values())

    def greatest_difference(self, result, reference, tolerance):
        """Compares the model, the running totals and each step's loss with `reference(steps)`. Returns the top gap."""
        steps = result["totals"]["steps"]
        assert steps == self.steps, f"The job counted {steps} steps, and its trace ends after {self.steps}."
        missing = set(range(steps)) - {row["step"] for row in self.rows}
        assert not missing, f"Step {min(missing)} was skipped."
        expected = reference(steps)
        # A cluster that lost the job may have got further than the one that finished it.
        each = reference(last + 1) if (last := max(row["step"] for row in self.rows)) >= steps else expected
        differences = [abs(result["totals"]["weights"] - expected["totals"]["weights"])]
        differences += [(result["model"][name] - value).abs().max().item() for name, value in expected["model"].items()]
        for row in self.rows:
            assert set(row["ids"]) <= each["samples"][row["step"]], f"Wrong samples: {row}"
            differences.append(abs(row["loss"] - each["losses"][row["step"]]))
            assert differences[-1] <= tolerance, f"The loss should be {each['losses'][row['step']]}: {row}"
        assert all(difference <= tolerance for difference in differences), f"The result is off: {differences[:3]}"
        return max(differences)


class Survivors:
    """The scripts that train now. While one of their groups is spared, it must keep its processes and redo no step."""

    def __init__(self, trace, group_size):
        self._trace, self._groups, self._redone = trace, trace.groups(group_size), trace.redone

    def excuse(self, nodes):
        names = {node.name for node in nodes}
        self._groups = [group for group in self._groups if not any(host in names for host, _ in group)]

    def excuse_all(self):
        self._groups = []

    def check(self):
        redone, gone = self._trace.redone - self._redone, set().union(*self._groups) - self._trace.scripts()
        assert not (self._groups and redone), f"{redone} steps were redone, though a holder lived."
        assert not gone, f"No fault should have cost the scripts {gone}."


class Log:
    """The job's log, read from the relays' output on the heads' disks, which stays readable during any fault."""

    def __init__(self, folder, clock):
        self._folder, self._clock, self._tail = folder, clock, Tail()
        self.path, self._entries = folder / "job.log", {}
        self.path.touch()

    def read(self):
        # Every node that starts makes the link session_latest anew, so it may be missing for a moment.
        for path in self._folder.glob("head*/ray/session_[0-9]*/logs/job-driver-*.log"):
            for line in self._tail.new_lines(path):
                with contextlib.suppress(ValueError):  # Ray writes to the same file.
                    self.add(LogEntry.from_json(line))

    def add(self, entry):
        if (key := (entry.run, entry.number, entry.time)) not in self._entries:
            self._entries[key] = entry
            with self.path.open("a") as file:
                print(self._clock(entry.time), f"run {entry.run} {entry.topic}: {entry.text}", file=file)

    def since(self, time, text="", topic=None):
        entries = self._entries.values()
        return [each for each in entries if each.time > time and text in each.text and topic in (None, each.topic)]
