"""Stops a script that collects values in one pass over a step, and trains on them in a later pass.

A worker collects only its own micro-batches' values, and after a loss it has other micro-batches.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator

from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.spec import is_ignored
from elastic_agent.training.guards.source import Function, SourceCode, names_in, parsed
from elastic_agent.training.variables import ScriptVariables

_COLLECTING = {"append", "extend", "insert", "setdefault"}


class CarriedValues:
    """Reads the source of each inner loop that another pass follows, once."""

    def __init__(self, script: ScriptVariables, source: SourceCode, ignore: Collection[str]) -> None:
        self._script, self._source, self._ignore = script, source, ignore
        self._checked: set[tuple[str, int]] = set()
        self._last: list[tuple[str, int]] = []

    def pass_starts(self) -> None:
        earlier, self._last = self._last, self._script.stack()[:1]
        for place in set(earlier) - self._checked:
            self._checked.add(place)
            self._check(*place)

    def step_ends(self) -> None:
        self._last = []

    def _check(self, file: str, line: int) -> None:
        around = [
            node
            for node in ast.walk(parsed(file))
            if isinstance(node, ast.For | Function) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        if len(around) < 2 or not isinstance(loop := around[-1], ast.For) or line > (loop.iter.end_lineno or 0):
            return
        if loop not in self._source.files:  # Its module was imported after the set-up.
            return
        # The step's code is the training loop's body, or else that of the function that holds the inner loop.
        outer = next((each for each in around[-2::-1] if each is self._source.loop or isinstance(each, Function)), None)
        rest = [node for node in (outer or around[0]).body if (node.end_lineno or 0) >= line]
        for name in sorted(set(_collected(loop)) - names_in(loop, ast.Store)):
            if not is_ignored(name, self._ignore) and (effect := self._source.effect_on_loss(name, rest)):
                raise UsageError(
                    f"The script's `{name}` collects values in one pass over a step, and {effect}. It holds only this "
                    "worker's micro-batches, and a lost worker would change which those are. Get the values with "
                    f"`{name} = step.gather(fn)` under torch.no_grad(), and use `{name}[step.rows]` in the inner loop. "
                    f"If it holds nothing of the kind, submit with --ignore {name}."
                )


def _collected(loop: ast.For) -> Iterator[str]:
    """Yields the variables that the loop adds items to, as in `old.append(x)` and `old[ids] = x`."""
    for node in ast.walk(loop):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method)) if method in _COLLECTING:
                yield name
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()) if not isinstance(node.slice, ast.Constant):
                yield name
