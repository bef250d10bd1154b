"""Reads the script's source to find the variables that a loop carries from one run of its body to the next.

A restart cannot assign to a variable, so this decides where a checkpoint is sound. It never changes what is trained.
"""

from __future__ import annotations

import ast
import functools
import shlex
import sys
from collections.abc import Collection, Iterable

from elastic_agent.training import variables
from elastic_agent.training.guards.source import names_in, parsed, words_in

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOGGING = {"print", "log", "debug", "info", "warning", "set_postfix", "set_description"}


class Line:
    """The line at which one of the script's functions is running, and the innermost loop around that line."""

    def __init__(self, file: str, number: int) -> None:
        nothing = ast.Tuple([])
        none = ast.While(nothing, [], [], lineno=number, end_lineno=number)
        self.scope = ast.AST()
        self.loop: ast.For | ast.While = none
        for node in ast.walk(parsed(file)):
            if getattr(node, "lineno", 0) <= number <= getattr(node, "end_lineno", number):
                if isinstance(node, (ast.Module, *_FUNCTIONS)):
                    self.scope, self.loop = node, none
                elif isinstance(node, ast.For | ast.While):
                    self.loop = node
        self._target: ast.expr = getattr(self.loop, "target", nothing)
        self.targets, self.header = names_in(self._target, ast.Store), words_in(getattr(self.loop, "iter", nothing))
        self.yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(self.loop))

    @classmethod
    def running(cls) -> list[Line]:
        """Returns the line of each of the script's running functions, innermost first."""
        return [_line(*place) for place in variables.ScriptVariables.running().stack()]

    def read_after(self) -> set[str]:
        """Returns the names that the loop assigns and the code after it reads."""
        return names_in(self.loop, ast.Store) & _read_first(self._after(), set())

    def temporaries(self) -> set[str]:
        """Returns the names that the loop assigns, and whose values nothing needs from an earlier run of its body."""
        if self.yields:
            return set()  # The caller's variables may have the same names.
        assigned = set(self.targets)
        test = [self.loop.test] if isinstance(self.loop, ast.While) else []
        carried = _read_first([*test, *self.loop.body], assigned) | _read_first(self._after(), assigned)
        for inner in ast.walk(self.scope):
            if isinstance(inner, _FUNCTIONS) and inner is not self.scope:
                own = names_in(inner, ast.Store) | {each.arg for each in ast.walk(inner) if isinstance(each, ast.arg)}
                carried |= names_in(inner, ast.Load) - own - self.targets
        shared = (each for each in ast.walk(self.scope) if isinstance(each, ast.Global | ast.Nonlocal))
        return names_in(self.loop, ast.Store) - carried - {name for each in shared for name in each.names}

    def count(self) -> str | None:
        """Names the loop's count of its items if the script uses it, since that would start again in mid-epoch."""
        if self.header & {"range", "trange"}:
            return "the count of range()"
        target, words = self._target, set(self.header)
        for node in ast.walk(self.scope):  # As in `bar = tqdm(enumerate(loader))`.
            if isinstance(node, ast.Assign) and names_in(node, ast.Store) & self.header:
                words |= words_in(node.value)
        if "islice" in words:
            return "the count of islice()"
        if not (words & {"enumerate", "count"} and isinstance(target, ast.Tuple)):
            return None
        after = set[str]().union(*map(_used, self._after())) & self.read_after()
        return min(names_in(target.elts[0], ast.Store) & after.union(*map(_used, self.loop.body)), default=None)

    def _after(self) -> list[ast.stmt]:
        def later(node: ast.AST) -> Iterable[ast.stmt]:
            for part in ast.iter_child_nodes(node):
                if isinstance(part, ast.stmt) and part.lineno > (self.loop.end_lineno or 0):
                    yield part
                elif not isinstance(part, _FUNCTIONS):
                    yield from later(part)

        return [*self.loop.orelse, *later(self.scope)]


def that_matter(names: Collection[str]) -> list[str]:
    """Leaves out the variables that the script only prints or logs, such as a running loss."""
    files: list[ast.AST] = [parsed(file) for file in variables.ScriptVariables.running().files()] if names else []
    shared = {name for tree in files for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    functions = [line.scope for line in Line.running() if isinstance(line.scope, _FUNCTIONS)] if names else []

    def matters(name: str) -> bool:
        name, _, function = name.partition(" in ")
        holder, _, name = name.rpartition(".")  # The holder is a closure or another module.
        if holder in sys.modules or not name.isidentifier():
            return True
        is_global = name in shared or function == "<module>"
        scopes = [each for each in functions if name in names_in(each, ast.Store) and not is_global] or files
        return any(name in _used(each) for each in scopes) or not any(
            name in names_in(each, ast.Store) for each in scopes
        )

    return list(filter(matters, names))


def step_counts(accumulates: bool) -> set[str]:
    """Returns the attributes that are only ever changed by `+= 1`, once for each optimizer step."""
    nodes = [node for file in variables.ScriptVariables.running().files() for node in ast.walk(parsed(file))]
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
    lines = [
        line
        for loop in loops
        for line in loop.body
        if not (accumulates or "epochs" in words_in(getattr(loop, "iter", loop)))
    ]
    steps = [node for node in nodes if isinstance(node, ast.If) and "sync_gradients" in words_in(node.test)]
    lines += [line for node in steps for line in node.body]
    raised = [line.target for line in lines if isinstance(line, ast.AugAssign) and ast.unparse(line).endswith(" += 1")]
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {node.attr for node in stored} - {node.attr for node in stored if node not in raised}


def remedy(names: list[str]) -> str:
    name = names[0].partition(" in ")[0].rpartition(".")[2]
    return (
        f"it changes {', '.join(names)}, which a restart would reset. Use `state = elastic_agent.state({name}=...)` "
        f"and `state.{name}`, or if it may start again, `--ignore {shlex.quote(names[0])}`"
    )


_line = functools.cache(Line)


def _used(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return names_in(node, ast.Load)
    if isinstance(node, ast.Assign) and len(node.targets) == 1 and isinstance(node.targets[0], ast.Name):
        return _used(node.value) - {node.targets[0].id}  # As in `total = total + loss`.
    return set() if only_logs(node) else set[str]().union(*map(_used, ast.iter_child_nodes(node)))


def only_logs(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return all(map(only_logs, node.body + node.orelse))
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return False
    return ast.unparse(call.func).rpartition(".")[2] in _LOGGING and all(each.arg != "file" for each in call.keywords)


def _read_first(block: Iterable[ast.AST], assigned: set[str]) -> set[str]:
    """Returns the names that may be read before they are assigned. Names that are always assigned join `assigned`."""
    read: set[str] = set()
    for node in block:
        if isinstance(node, ast.For):
            read |= _read_first([node.iter, node.target, *node.body], assigned)
            read |= _read_first(node.orelse, set(assigned))
        elif isinstance(node, ast.With):
            read |= _read_first([*node.items, *node.body], assigned)
        elif isinstance(node, ast.If | ast.While):
            read |= _read_first([node.test], assigned)
            one, other = set(assigned), set(assigned)
            read |= _read_first(node.body, one) | _read_first(node.orelse, other)
            assigned |= one & other
        elif isinstance(node, ast.Try):
            for part in (node.body + node.orelse, node.handlers, node.finalbody):
                read |= _read_first(part, set(assigned))
        else:
            inner = [each.target for each in ast.walk(node) if isinstance(each, ast.comprehension)]
            own = set[str]().union(*(names_in(each, ast.Store) for each in inner))
            stored = names_in(node, ast.Store) - own
            if isinstance(node, _FUNCTIONS):
                own, stored = own | stored | {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}, set()
            read |= (names_in(node, ast.Load) | (stored if isinstance(node, ast.AugAssign) else set())) - own - assigned
            assigned |= stored
    return read
