"""Reads the script's source for variables that keep the rank or the world size of the set-up, and for their uses."""

from __future__ import annotations

import ast
import dis
import inspect
import re
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping

from elastic_agent.integrations.accelerate import carried
from elastic_agent.training.guards.source import parsed, words_in
from elastic_agent.training.variables import ScriptVariables

_WORLD_SIZE = {"WORLD_SIZE", "get_world_size", "world_size", "num_processes"}
_RANK = re.compile(
    r"(LOCAL_|NODE_|GROUP_)?RANK|WORLD_SIZE|get_rank|get_world_size|(global|local|node)_rank|world_size|num_processes"
    r"|(local_)?process_index|is_(world|local)_process_zero|is_(local_)?main_process|is_global_zero|should_save"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SET_UP = ("__init__", "setup")
# What these make on rank 0 only is the adapter's concern, but a rank that they keep goes stale like any other.
_AT_THE_START = ("on_init_end", "on_train_begin", "on_fit_start", "on_train_start")


def asks_for_world_size() -> bool:
    modules = Script.running().modules
    texts = {node.value for module in modules for node in ast.walk(module) if isinstance(node, ast.Constant)}
    return bool(_WORLD_SIZE & texts.union(*map(words_in, modules)))


def has_read_world_size(below: str) -> str | None:
    """Names a running function of the script that has asked for the world size, if `below` has led to its call."""
    files = {file for file, _ in ScriptVariables.running().stack()}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (code := frame.f_code).co_name == below:
            break
        done = (each.argval for each in dis.get_instructions(code) if each.offset < frame.f_lasti)
        if code.co_filename in files and _WORLD_SIZE & set(map(str, done)):
            return code.co_qualname
    return None


class Script:
    """`modules` maps each of the script's modules to the lines at which it is running."""

    def __init__(self, modules: Mapping[ast.Module, Collection[int]]) -> None:
        self.modules = modules
        self._around: dict[ast.AST, list[ast.AST]] = {}  # The scopes around each scope, from its module inwards.
        for module in modules:
            self._note_scopes(module, [])
        self._functions: dict[str, list[ast.AST]] = {}
        for scope, around in self._around.items():
            if isinstance(scope, ast.FunctionDef) and not isinstance(around[-1], ast.ClassDef):
                self._functions.setdefault(scope.name, []).extend([] if self._line_in(scope) else [scope])
        self._kept: dict[ast.AST, set[str]] = {}
        for scope, around in self._around.items():
            outer = self._visible(around[-1]) - _parameters(scope) if around else set()
            self._kept[scope] = _kept(scope, self._line_in(scope), outer)
        for scope, around in self._around.items():
            declared = {name for each in _statements(scope) if isinstance(each, ast.Global) for name in each.names}
            self._kept[[*around, scope][0]] |= declared & self._kept[scope]
        exported = _union(self._kept[module] for module in modules)
        for module in modules:
            names = (name for each in ast.walk(module) if isinstance(each, ast.ImportFrom) for name in each.names)
            self._kept[module] |= {each.asname or each.name for each in names if each.name in exported}

    @classmethod
    def running(cls) -> Script:
        script = ScriptVariables.running()
        stack = script.stack()
        return cls({parsed(file): [line for each, line in stack if each == file] for file in script.files()})

    def read_in_training(self) -> tuple[str, str] | None:
        """Returns a function that training may call, and a kept variable that it reads."""
        named: set[str] = set()  # A function that is handed on may be a collator or `compute_metrics`.
        ranks: dict[str, set[int | str | None]] = {}  # The arguments of each callee that are given a rank.
        for scope in self._around:
            kept = self._visible(scope)
            for call in (each for each in _expressions(_statements(scope)) if isinstance(each, ast.Call)):
                arguments = [*enumerate(call.args), *((each.arg, each.value) for each in call.keywords)]
                named |= {value.id for _, value in arguments if isinstance(value, ast.Name)}
                if places := {place for place, value in arguments if _is_rank(value, kept)}:
                    ranks.setdefault(ast.unparse(call.func).rpartition(".")[2], set()).update(places)
        for kind in (each for each in self._around if isinstance(each, ast.ClassDef)):
            attributes = self._kept_attributes(kind, ranks.get(kind.name, set()))
            for method in (each for each in kind.body if isinstance(each, ast.FunctionDef)):
                if method.name not in _SET_UP:
                    if name := self._read_by(method, attributes):
                        return f"{kind.name}.{method.name}", name
                    named |= _reads(_statements(method))
        return self._read_through(named)

    def read_later(self) -> str | None:
        """Returns a kept variable that the running functions read further down, or in the next turn of a loop."""
        for scope in self._around:
            if line := self._line_in(scope):
                statements = list(_statements(scope))
                loops = [each for each in statements if isinstance(each, ast.For | ast.While) and _holds(each, line)]
                after = min((each.lineno for each in loops), default=line)
                read = _reads(each for each in statements if each.lineno > after)
                if names := read & self._visible(scope):
                    return min(names)
                if found := self._read_through(read):
                    return found[1]
        return None

    def chooses_callbacks_by_rank(self) -> bool:
        for scope in (each for each in self._around if self._line_in(each)):
            kept = self._visible(scope)
            tests = (each for each in _statements(scope) if isinstance(each, ast.If) and _is_rank(each.test, kept))
            if "callbacks" in kept or any(words_in(each) & {"add_callback", "callbacks"} for each in tests):
                return True
        return False

    def _note_scopes(self, node: ast.AST, around: list[ast.AST]) -> None:
        if isinstance(node, (ast.Module, ast.ClassDef, *_FUNCTIONS)):
            self._around[node], around = around, [*around, node]
        for child in ast.iter_child_nodes(node):
            self._note_scopes(child, around)

    def _visible(self, scope: ast.AST) -> set[str]:
        return _union(self._kept[each] for each in (*self._around[scope], scope))

    def _line_in(self, scope: ast.AST) -> int | None:
        """Returns the line at which a scope's own code is running, if it is."""
        module = [*self._around[scope], scope][0]
        assert isinstance(module, ast.Module)
        lines = [line for line in self.modules[module] if scope is module or _holds(scope, line)]
        inner = [each for each, around in self._around.items() if scope in around] if lines else []
        return max((line for line in lines if not any(_holds(each, line) for each in inner)), default=None)

    def _kept_attributes(self, kind: ast.ClassDef, ranks: Collection[int | str | None]) -> set[str]:
        kept = set[str]()
        for method in (each for each in kind.body if isinstance(each, ast.FunctionDef)):
            given = self._visible(kind) - _parameters(method)
            if method.name == "__init__":
                given |= {each.arg for place, each in enumerate(method.args.args[1:]) if place in ranks}
                given |= {name for name in ranks if isinstance(name, str)}
            if method.name in (*_SET_UP, *_AT_THE_START):
                kept |= _kept(method, None, given, by_condition=method.name == "__init__")
        return {name for name in kept if name.startswith("self.")}

    def _read_by(self, function: ast.AST, attributes: Collection[str] = ()) -> str | None:
        kept = _union(self._kept[each] for each in self._around[function]) | set(attributes)
        own = _parameters(function) | _assigned(function)
        return min(kept & _reads(_statements(function)) - own, default=None)

    def _read_through(self, names: Iterable[str]) -> tuple[str, str] | None:
        """Follows the functions of these names, and those that they name in turn."""
        waiting, seen = sorted(names), set[str]()
        while waiting:
            if (name := waiting.pop().rpartition(".")[2]) not in seen:
                seen.add(name)
                for function in self._functions.get(name, ()):
                    if variable := self._read_by(function):
                        return name, variable
                    waiting += sorted(_reads(_statements(function)))
        return None


def _union(sets: Iterable[set[str]]) -> set[str]:
    return set[str]().union(*sets)


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0)


def _statements(scope: ast.AST) -> Iterator[ast.stmt]:
    """Yields the statements of a module or function, without those of the functions and classes in it."""
    for node in ast.iter_child_nodes(scope):
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.expr)):
            if isinstance(node, ast.stmt):
                yield node
            yield from _statements(node)


def _targets(statement: ast.stmt) -> set[str]:
    stored = (each for each in ast.walk(statement) if isinstance(getattr(each, "ctx", None), ast.Store))
    return {ast.unparse(each) for each in stored if isinstance(each, ast.Name | ast.Attribute)}


def _assigned(scope: ast.AST) -> set[str]:
    return _union(map(_targets, _statements(scope)))


def _parameters(function: ast.AST) -> set[str]:
    return {each.arg for each in ast.walk(function) if isinstance(each, ast.arg)}


def _kept(scope: ast.AST, before: int | None, given: Iterable[str] = (), by_condition: bool = True) -> set[str]:
    """Returns what is assigned a rank, a world size, or a comparison of one, such as `is_main = rank == 0`.

    With `by_condition`, that includes what only some ranks assign, such as a file that rank 0 opens.
    """
    kept = set(given)
    for each in (each for each in _statements(scope) if before is None or each.lineno < before):
        if isinstance(each, ast.Assign | ast.AnnAssign) and (value := each.value):
            chosen = by_condition and isinstance(value, ast.IfExp) and _tells_ranks_apart(value.test, kept)
            kept |= _targets(each) if chosen or _is_rank(value, kept) else set()
        elif by_condition and isinstance(each, ast.If) and _tells_ranks_apart(each.test, kept):
            kept |= _union(_targets(inner) for inner in _statements(each) if isinstance(inner, ast.Assign))
    return kept


def _tells_ranks_apart(test: ast.expr, kept: set[str]) -> bool:
    return _is_rank(test, kept) and not words_in(test) & _WORLD_SIZE and "-1" not in ast.unparse(test).split()


def _is_rank(value: ast.expr, kept: set[str]) -> bool:
    match value:
        case ast.Name() | ast.Attribute() if ast.unparse(value) in kept:
            return True
        case ast.Tuple(parts) | ast.BoolOp(_, parts):
            return any(_is_rank(each, kept) for each in parts)
        case ast.Compare(inner) | ast.UnaryOp(_, inner) | ast.Call(ast.Name("int" | "bool"), [inner]):
            return _is_rank(inner, kept)
        case ast.IfExp(_, one, other):
            return _is_rank(one, kept) or _is_rank(other, kept)
        case ast.Call(called, [ast.Constant(str(name)), *_]) | ast.Subscript(called, ast.Constant(str(name))):
            return bool(words_in(called) & {"environ", "getenv"} and _RANK.fullmatch(name))
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)) | ast.Attribute(_, name):
            return bool(_RANK.fullmatch(name))
    return False


def _expressions(statements: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    """Yields the nodes of the statements' own lines, without the statements in their bodies."""
    own = (part for each in statements for part in ast.iter_child_nodes(each) if not isinstance(part, ast.stmt))
    return (each for part in own for each in ast.walk(part))


def _reads(statements: Iterable[ast.stmt]) -> set[str]:
    """Returns the names and attributes that the statements' own lines read, but for those that only print or log."""
    nodes = _expressions(each for each in statements if not carried.only_logs(each))
    read = (each for each in nodes if isinstance(each, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in read if isinstance(each.ctx, ast.Load)}
