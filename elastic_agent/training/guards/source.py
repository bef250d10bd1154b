"""Analyses the script's source, to tell a variable that affects training from one that is only printed or logged.

The analysis follows a value through assignments, conditions and calls of the script's own functions, in the order in
which they run. A value that it cannot follow counts as harmless, and is left to the run-time checks in steps.py.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef
_WEIGHTS = {"parameters", "named_parameters", "state_dict", "weight", "bias", "grad"}
_TRAINING_CALLS = {"step", "stop", "update_parameters", "add_param_group"}
_SAVES = {"save", "save_file", "save_pretrained"}
_TRAINERS = re.compile(r"opt|sched|plateau|job|model|ema|swa")
_CLOCK = re.compile(r"time$|^time|perf_counter|monotonic|elapsed|seconds|duration")
_DEEPEST = 4
_INTO_LOSS = "goes into the loss"


class SourceCode:
    """The script's parsed source. `stack` has the file and line of each of its running frames, innermost first."""

    def __init__(self, files: Iterable[str], stack: list[tuple[str, int]]) -> None:
        trees = {file: parsed(file) for file in {*files, *(file for file, _ in stack)}}
        self.functions: dict[str, list[Function]] = {}
        self.files: dict[ast.AST, str] = {}
        loops: dict[tuple[str, int], ast.For] = {}
        self._effect_of: dict[str, str | None] = {}
        self._conditions: list[ast.If] = []
        self._words = set[str]().union(*map(words_in, trees.values()))
        for file, tree in trees.items():
            for node in ast.walk(tree):
                if isinstance(node, Function):
                    self.functions.setdefault(node.name, []).append(node)
                elif isinstance(node, ast.For):
                    loops |= {(file, line): node for line in range(node.lineno, (node.iter.end_lineno or 0) + 1)}
                elif isinstance(node, ast.If):
                    self._conditions.append(node)
                if isinstance(node, ast.stmt):
                    self.files[node] = os.path.basename(file)
        self.loop = next((loops[each] for each in stack if each in loops), None)
        # The training loop's body, and the functions that it mentions directly or through other functions.
        self._parts: list[ast.AST] = [*self.loop.body] if self.loop else []
        for part in self._parts:
            named = (each for word in sorted(words_in(part)) for each in self.functions.get(word, ()))
            self._parts += [each for each in named if each not in self._parts]

    def checksum(self) -> int:
        """Returns a checksum of the code that a step runs, ignoring comments and layout."""
        return zlib.crc32("\n".join(sorted(map(ast.unparse, self._parts))).encode())

    def constants(self) -> set[str]:
        """Returns the names, attributes and keys that a step reads and does not assign."""
        stores = (each for part in self._parts for each in ast.walk(part) if isinstance(_context(each), ast.Store))
        return set().union(*map(words_in, self._parts)) - {_last_word(each) for each in stores}

    def enumerated(self) -> str | None:
        """Returns the name of `n` if the loop is `for n, step in enumerate(job.steps(...))`."""
        if self.loop and isinstance(self.loop.target, ast.Tuple) and "enumerate" in words_in(self.loop.iter):
            return _last_word(self.loop.target.elts[0])
        return None

    def effect_of(self, name: str) -> str | None:
        """Says how a variable's value at a step's start affects training, as in "goes into the loss at job.py:12"."""
        if name not in self._effect_of:
            self._effect_of[name] = next(self._effects(name), (None,))[0]
        return self._effect_of[name]

    def effect_of_losing(self, name: str) -> str | None:
        """Like `effect_of`, but only for a variable that depends on earlier steps, such as a count or a best score."""
        nodes = [node for entry in self._entries(name) for node in ast.walk(entry)]
        updates = [
            node for node in nodes if isinstance(node, ast.Assign | ast.AugAssign) and _reads_and_sets(node, name)
        ]
        if any(_CLOCK.search(word) for node in updates for word in words_in(node)):
            return None
        tests = [node.test for node in nodes if isinstance(node, ast.If) and name in names_in(node, ast.Store)]
        if updates or any(map(_picks_steps, tests)):
            return self.effect_of(name)
        # As in `if step.epoch != last`, the variable may only save the script from setting the same value twice.
        if any(isinstance(node, ast.If) and _reads_and_sets(node, name) for node in nodes):
            return next((effect for effect, repeatable in self._effects(name) if not repeatable), None)
        return None

    def effect_on_loss(self, name: str, body: list[ast.stmt]) -> str | None:
        """Says where a variable's value at the start of these statements goes into the loss, if it does."""
        (trace := _Trace(self)).block(body, _Scope({name}, {name}), None)
        return next((effect for effect, _ in trace.effects if effect.startswith(_INTO_LOSS)), None)

    def makes(self, number: str, names: set[str]) -> bool:
        """Whether a test of `number` may decide that one of `names` is assigned, as in `if n > self.cached: ...`."""
        if number not in self._words:  # The number belongs to a library, whose source is not read.
            return True
        for node in self._conditions:
            if number in words_in(node.test) and not any(isinstance(each, ast.Mod) for each in ast.walk(node.test)):
                called = [each for word in words_in(node) for each in self.functions.get(word, ())]
                parts = (each for part in (node, *called) for each in ast.walk(part))
                if any(_written_by(each) in names for each in parts):
                    return True
        return False

    def _entries(self, name: str) -> list[ast.For | Function]:
        functions = (each for named in self.functions.values() for each in named if name in _shared_names(each))
        return [*([self.loop] if self.loop else []), *functions]

    def _effects(self, name: str) -> Iterator[tuple[str, bool]]:
        for entry in self._entries(name):
            trace = _Trace(self)
            trace.block(entry.body, _Scope({name}, {name}), None)
            yield from trace.effects


@dataclass
class _Scope:
    """What is known about the variables of one function while a value is traced through it."""

    following: set[str]  # The variables that depend on the traced value.
    outer: set[str]  # The traced variables that a called function sees, unless it shadows them.
    weights: set[str] = field(default_factory=set)  # The variables that hold a model's tensors.
    groups: set[str] = field(default_factory=set)  # The variables that hold an optimizer's parameter groups.
    returns: bool = False


class _Trace:
    """Follows one value through the source, and collects its effects on training."""

    def __init__(self, source: SourceCode) -> None:
        self._source, self._calls = source, list[Function]()
        self.effects: list[tuple[str, bool]] = []  # Each effect in words, and whether it is idempotent.

    def block(self, body: list[ast.stmt], scope: _Scope, condition: ast.expr | None) -> None:
        """Traces statements. `condition` is an enclosing test that depends on the traced value, if there is one."""
        for node in body:
            if isinstance(node, ast.If):
                inner = node.test if self._follows(node.test, node, scope, condition) else condition
                before = set(scope.following)
                self.block(node.body, scope, inner)
                after, scope.following = scope.following, before
                self.block(node.orelse, scope, inner)
                scope.following |= after
            elif isinstance(node, ast.For):
                self._bind(node.target, node.iter, self._follows(node.iter, node, scope, condition), scope)
                self.block(node.body, scope, condition)
            elif isinstance(node, ast.While | ast.With | ast.Try):
                self.block(node.body, scope, condition)
            elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
                follows = self._follows(node.value, node, scope, condition)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(node, target, node.value, follows, scope, condition)
            elif isinstance(node, ast.Expr | ast.Return) and node.value:
                follows = self._follows(node.value, node, scope, condition)
                scope.returns |= isinstance(node, ast.Return) and (follows or condition is not None)

    def _assign(
        self, node: ast.stmt, target: ast.expr, value: ast.expr, follows: bool, scope: _Scope, test: ast.expr | None
    ) -> None:
        words, in_place = words_in(target), isinstance(node, ast.AugAssign)
        if isinstance(target, ast.Subscript) and (follows or test) and words & {"param_groups", *scope.groups}:
            effect = "sets the learning rate" if "lr" in words else "sets an option of the optimizer"
            self._reach(node, effect, repeatable=not in_place and ast.unparse(target) not in ast.unparse(value))
        averages = isinstance(value, ast.BinOp) and not in_place and ast.unparse(target) in ast.unparse(value)
        if follows and averages and not isinstance(target, ast.Name) and _holds_weights(value, scope):
            self._reach(node, "changes weights")
        if follows and isinstance(target, ast.Attribute) and target.attr in ("data", "grad"):
            self._reach(node, "changes weights")
        if in_place and (follows or test):
            scope.following |= names_in(target, ast.Store)
        elif not in_place:
            self._bind(target, value, follows or test is not None, scope)

    def _bind(self, target: ast.expr, value: ast.expr, follows: bool, scope: _Scope) -> None:
        names, is_group = names_in(target, ast.Store), "param_groups" in words_in(value)
        is_group &= not isinstance(value, ast.Dict | ast.JoinedStr)
        scope.following = scope.following | names if follows else scope.following - names
        scope.weights = scope.weights | names if _holds_weights(value, scope) else scope.weights - names
        scope.groups = scope.groups | names if is_group else scope.groups - names

    def _follows(self, node: ast.AST, statement: ast.stmt, scope: _Scope, condition: ast.expr | None) -> bool:
        """Whether an expression depends on the traced value. It also records the effects of the calls in it."""
        if isinstance(node, ast.Name):
            return node.id in scope.following
        if isinstance(node, ast.Lambda):
            return False
        parts = {part: self._follows(part, statement, scope, condition) for part in ast.iter_child_nodes(node)}
        if not isinstance(node, ast.Call):
            return any(parts.values())
        name, given = _last_word(node.func), any(parts[each] for each in (*node.args, *node.keywords))
        if name == "backward" and given:
            self._reach(statement, _INTO_LOSS, repeatable=True)
        if (condition or given) and name in _TRAINING_CALLS and _TRAINERS.search(called := ast.unparse(node.func)):
            self._reach(statement, f"decides whether {called}() is called" if condition else f"goes into {called}()")
        if name in ("isnan", "isinf", "isfinite"):
            return False
        changes = (
            re.fullmatch(r"\w*[a-z]_", name)
            and name != "requires_grad_"
            and (given or (condition and not name.startswith("clip")))
        )
        if changes and _holds_weights(node, scope):
            self._reach(statement, "changes weights or gradients")
        if condition and name in _SAVES and _ranks_scores(condition):
            self._reach(statement, "decides which model is saved")
        functions = self._source.functions.get(name, [])
        if len(functions) != 1 or functions[0] in self._calls or len(self._calls) >= _DEEPEST:
            return any(parts.values())
        return self._call(functions[0], node, parts, scope, condition) or parts[node.func]

    def _call(
        self, function: Function, call: ast.Call, parts: dict[ast.AST, bool], scope: _Scope, condition: ast.expr | None
    ) -> bool:
        names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        own = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
        own |= names_in(function, ast.Store) - _shared_names(function)
        given = {
            name
            for name, each in zip(names[names[:1] in (["self"], ["cls"]) :], call.args, strict=False)
            if parts[each]
        }
        given |= {each.arg for each in call.keywords if each.arg and parts[each]}
        inner = _Scope(given | (scope.outer & scope.following) - own, scope.outer - own)
        if inner.following or condition:
            self._calls.append(function)
            self.block(function.body, inner, condition)
            self._calls.pop()
        return inner.returns

    def _reach(self, node: ast.stmt, effect: str, repeatable: bool = False) -> None:
        self.effects.append((f"{effect} at {self._source.files[node]}:{node.lineno}", repeatable))


@functools.cache
def parsed(file: str) -> ast.Module:
    """Returns the file's syntax tree, which is empty if the file cannot be read or parsed."""
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


def words_in(tree: ast.AST) -> set[str]:
    """Returns the names, attribute names and constant keys that occur in a syntax tree."""
    return {_last_word(node) for node in ast.walk(tree)} - {""}


def _last_word(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return str(node.slice.value) if isinstance(node.slice, ast.Constant) else ""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _written_by(node: ast.AST) -> object:
    if isinstance(node, ast.Call) and _last_word(node.func) == "register_buffer" and node.args:
        return getattr(node.args[0], "value", None)
    return _last_word(node) if isinstance(_context(node), ast.Store) else None


def _context(node: ast.AST) -> object:
    return getattr(node, "ctx", None)


def names_in(tree: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _reads_and_sets(node: ast.If | ast.Assign | ast.AugAssign, name: str) -> bool:
    reads = isinstance(node, ast.AugAssign) or name in names_in(
        node.test if isinstance(node, ast.If) else node, ast.Load
    )
    return reads and name in names_in(node, ast.Store)


def _shared_names(function: ast.AST) -> set[str]:
    statements = (node for node in getattr(function, "body", ()) if isinstance(node, ast.Global | ast.Nonlocal))
    return {name for node in statements for name in node.names}


def _holds_weights(tree: ast.AST, scope: _Scope) -> bool:
    """Whether an expression gives a model's tensors. A norm or another number computed from them does not count."""
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    if attributes & {"norm", "item", "sum", "mean"}:
        return False
    return bool(attributes & _WEIGHTS or names_in(tree, ast.Load) & scope.weights)


def _picks_steps(test: ast.expr) -> bool:
    """Whether a test picks single steps, like `step.index == 100`. `>= 100` would hold again in a new process."""
    picks = any(isinstance(node, ast.Eq | ast.In | ast.Mod) for node in ast.walk(test))
    return picks and bool(words_in(test) & {"index", "epoch"})


def _ranks_scores(test: ast.expr) -> bool:
    """Whether a test compares scores, as `loss < best` does, and not counts or times."""
    words = " ".join(words_in(test))
    operators = (operator for node in ast.walk(test) if isinstance(node, ast.Compare) for operator in node.ops)
    ordered = any(isinstance(each, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for each in operators)
    return ordered and bool(re.search(r"best|loss|acc|score|metric", words, re.IGNORECASE))
