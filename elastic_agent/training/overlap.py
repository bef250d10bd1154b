"""Watches a script's steps, to decide how far the next join may overlap one. See `Overlap`.

A newcomer best takes no micro-batch of the step in which it gets the state. Yet many a script uses its last `loss`
after the inner loop, and would fail on a worker that has never had one. The source does not always show that, so the
session also restarts such a worker if it fails, and repairs it if it differs.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator

from elastic_agent.comm.process_group import Group
from elastic_agent.recovery.protocol import Overlap
from elastic_agent.training.guards.source import Function, names_in, parsed
from elastic_agent.training.variables import ScriptVariables

_PASSES_READ = 16


class OverlapWatch:
    def __init__(self) -> None:
        self._most, self._passes = Overlap.NO_MICRO_BATCH, 0
        self._position: object = None
        self._position_after: object = None

    def step_begins(self) -> None:
        self._position = Group.position

    def pass_starts(self) -> Overlap:
        # Peers would wait for a newcomer in a collective of the script's, where a failed transfer could not be redone.
        if self._position not in (None, Group.position):
            self._most = Overlap.NONE
        self._position, self._passes = None, self._passes + 1
        if self._passes <= _PASSES_READ and self._most is Overlap.NO_MICRO_BATCH:
            stack = ScriptVariables.running().stack()
            if not stack or needs_a_micro_batch(*stack[0]):
                self._most = Overlap.ONE_MICRO_BATCH
        return self._most

    def pass_ends(self) -> None:
        self._position_after = Group.position

    def step_ends(self) -> Overlap:
        # A collective of the script's would spread what a newcomer lacks, or its failure, to the others.
        if self._position_after != Group.position:
            self._most = min(self._most, Overlap.ONE_MICRO_BATCH)
        return self._most


@functools.cache
def needs_a_micro_batch(file: str, line: int) -> bool:
    """Whether other code may use what the inner loop at this line has made. When in doubt, it says yes."""
    tree = parsed(file)
    kinds = ast.For | Function
    around = [
        each for each in ast.walk(tree) if isinstance(each, kinds) and each.lineno <= line <= (each.end_lineno or 0)
    ]
    if not around or not isinstance(loop := around[-1], ast.For) or line > (loop.iter.end_lineno or 0):
        return True
    if any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(loop)):  # The real loop is the caller's.
        return True
    scope = next((each for each in reversed(around) if isinstance(each, Function)), tree)
    later = [each for each in ast.walk(scope) if getattr(each, "lineno", 0) > (loop.end_lineno or 0)]
    read = {each.id for each in later if isinstance(each, ast.Name)}
    attributes = {each.attr for each in later if isinstance(each, ast.Attribute)}
    if isinstance(scope, Function):  # Its caller can see what it does to arguments, attributes and globals.
        shared = (each.names for each in ast.walk(scope) if isinstance(each, ast.Global | ast.Nonlocal))
        read.update(*shared, set(_written(loop)) - names_in(scope, ast.Store))
    for function in ast.walk(tree):
        if isinstance(function, Function | ast.Lambda) and function not in around:
            parameters = {each.arg for each in ast.walk(function) if isinstance(each, ast.arg)}
            read |= names_in(function, ast.Load) - names_in(function, ast.Store) - parameters
            # A forward pass may leave a value in an attribute.
            if getattr(function, "name", "") != "__init__" and attributes & set(_stored_attributes(function)):
                return True
    return bool(read & (set(_written(loop)) - names_in(loop.iter, ast.Load)))


def _stored_attributes(tree: ast.AST) -> Iterator[str]:
    return (each.attr for each in ast.walk(tree) if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store))


def _written(loop: ast.For) -> Iterator[str]:
    """Yields the variables that the loop assigns, or may change as in `meter.update(x)` and `record(losses, x)`."""
    for node in ast.walk(loop):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            yield from names_in(node, ast.Store) | names_in(node, ast.Load)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if isinstance(call.func, ast.Attribute) or names_in(call, ast.Load) != names_in(call.func, ast.Load):
                yield from names_in(call.func, ast.Load)
            if getattr(call.func, "attr", "") not in ("backward", "average"):
                yield from (each.id for each in call.args if isinstance(each, ast.Name))
