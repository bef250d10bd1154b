"""Keeps the output folder up to date. It has five files however many stages run, so that it is easy to carry away."""

import gzip
import json
import re
import shlex
import threading
from collections import Counter

PASSED, NOT_RUN, OUT_OF_TIME = "passed", "not run", "out of time"
_REHEARSAL = "This is a rehearsal on the CPU, with small sizes. It shows nothing about CUDA or NCCL."
_RECORDS = "records.jsonl"
# The file that each kind of a part's logs goes to.
_TARGETS = {_RECORDS: _RECORDS, "output": "output.log", "*.stacks": "stacks.log", "*.nccl": "nccl.log.gz"}
# One part that prints without end must not crowd out the others.
_BYTES_A_PART = {"output.log": 2**20, "stacks.log": 2**20, "nccl.log.gz": 2**24}


class Report:
    def __init__(self, folder, rehearsal, wheels):
        self.rehearsal, self._folder, self._wheels = rehearsal, folder, wheels
        self._stages, self._lock = {}, threading.RLock()
        for name in _TARGETS.values():
            (folder / name).write_bytes(gzip.compress(b"") if name.endswith(".gz") else b"")
        if rehearsal:
            print(_REHEARSAL, flush=True)

    @property
    def exit_code(self):
        """1 if a part failed or hung, and otherwise 3 if one lacked time."""
        outcomes = {part["outcome"] for parts in self._stages.values() for part in parts.values()}
        return 1 if outcomes - {PASSED, NOT_RUN, OUT_OF_TIME} else 3 if outcomes - {PASSED} else 0

    def parts(self, stage, outcome):
        return [name for name, part in self._stages[stage].items() if part["outcome"] == outcome]

    def records(self, stage, part):
        return self._stages[stage][part]["records"]

    def plan(self, stage, parts):
        self._stages.setdefault(stage, {}).update({part: {"outcome": NOT_RUN, "records": []} for part in parts})
        self._save()

    def begin(self, stage, part, logs):
        """Returns a function that copies what the part's processes have added to `logs` since its last call."""
        offsets, copied = Counter(), Counter()

        def collect(everything=False):
            for pattern, target in _TARGETS.items():
                for path in sorted(logs.glob(pattern)):
                    with path.open("rb") as file:
                        file.seek(offsets[path])
                        new = file.read(2**24)
                    new = new if everything else new[: new.rfind(b"\n") + 1]
                    offsets[path] += len(new)
                    if new and target == _RECORDS:
                        self._add_records(stage, part, new)
                    elif new and (room := _BYTES_A_PART[target] - copied[target]) > 0:
                        copied[target] += len(new)
                        text = new[:room] + b"\n(This part's later lines are left out.)" * (len(new) >= room)
                        source = f" {path.stem}" if path.suffix else ""
                        self._append(target, f"[{stage}/{part}{source}] ", text.decode(errors="replace").splitlines())

        self._update(stage, part, outcome="running")
        return collect

    def end(self, stage, part, outcome, seconds, reason):
        self._update(stage, part, outcome=outcome, seconds=round(seconds, 1), reason=reason)
        print(f"{outcome:12}{seconds:6.1f} s  {stage}/{part}", flush=True)

    def print_summary(self):
        lines = []
        for stage, parts in self._stages.items():
            parts = {name: part for name, part in parts.items() if name != "list" or len(parts) == 1}
            counts = Counter(part["outcome"] for part in parts.values())
            lines.append(f"\n{stage}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}")
            for name, part in parts.items():
                if part["outcome"] != PASSED:
                    lines.append(f"  {name}: {part['outcome'].upper()}. {part.get('reason') or ''}"[:400])
                # Records with lists in them are raw data, which only the files have.
                brief = [each for each in part["records"] if not any(type(value) is list for value in each.values())]
                lines += [f"  {name}: {', '.join(map(_describe, each.items()))}" for each in brief]
        verdict = {0: "Every stage passed.", 1: "A stage FAILED.", 3: "None failed, but some parts lacked time."}
        lines.append(f"\n{verdict[self.exit_code]} The files are in {self._folder}.")
        if self.exit_code:
            lines.append(f"To run the parts that did not pass: --stages {shlex.join(self._choices_left())}")
        print(*lines, *[_REHEARSAL] * self.rehearsal, sep="\n", flush=True)

    def _choices_left(self):
        for stage, parts in self._stages.items():
            left = [re.split("[ ,]", name)[0] for name, part in parts.items() if part["outcome"] != PASSED]
            yield from [stage] if "list" in left or len(left) == len(parts) else (f"{stage}/{name}" for name in left)

    def _add_records(self, stage, part, text):
        records = []
        for line in text.decode(errors="replace").splitlines():
            try:
                records.append(json.loads(line))
            except ValueError:  # Its process was killed in mid-write.
                records.append({"damaged": line})
        self._append(_RECORDS, "", [json.dumps({"stage": stage, "part": part} | each) for each in records])
        self._update(stage, part, records=self.records(stage, part) + records)

    def _append(self, target, prefix, lines):
        with self._lock, (gzip.open if target.endswith(".gz") else open)(self._folder / target, "ab") as file:
            file.write("".join(f"{prefix}{line}\n" for line in lines).encode())

    def _update(self, stage, part, **fields):
        with self._lock:
            self._stages[stage][part].update(fields)
            self._save()

    def _save(self):
        summary = {"passed": not self.exit_code, "rehearsal": self.rehearsal, "wheels": self._wheels}
        (new := self._folder / "summary.new").write_text(json.dumps(summary | {"stages": self._stages}, indent=1))
        new.replace(self._folder / "summary.json")


def _describe(fact):
    name, value = fact
    return f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
