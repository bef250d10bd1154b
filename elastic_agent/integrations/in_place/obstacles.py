"""Finds what would make a framework's script wrong if its workers kept their processes through a change of ranks."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from elastic_agent import torch_private
from elastic_agent.integrations.accelerate import carried
from elastic_agent.recovery.restart_client import STAYS_IN_RESTART_MODE, RestartClient
from elastic_agent.training.guards.source import parsed, words_in
from elastic_agent.training.variables import ScriptVariables

_RANK = re.compile(
    r"(LOCAL_|NODE_|GROUP_)?RANK|WORLD_SIZE|get_rank|get_world_size|(global|local|node)_rank|world_size|num_processes"
    r"|(local_)?process_index|is_(world|local)_process_zero|is_(local_)?main_process|is_global_zero|should_save"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def obstacle(job: RestartClient) -> str | None:
    """Collective. Returns why the training must recover by restart, or "" if that is not worth saying."""
    if job.spec.max_workers == 1 or job.noted(STAYS_IN_RESTART_MODE):
        return ""
    own_groups = job.has_other_groups(torch_private.process_groups())
    found = "the script has made a process group of its own" if own_groups else _rank_read_in_hooks()
    return next(filter(None, job.gather(found)), None)


def decline(job: RestartClient, reason: str) -> None:
    if reason:
        job.warn(f"This training recovers by restarting every worker, and not in place, because {reason}.")


def rank_read_later() -> str | None:
    """Describes a variable that holds the rank of the set-up, and that the running functions read further down."""
    for file, line in ScriptVariables.running().stack():
        scope = carried.Line(file, line).scope
        module = parsed(file)
        scope = scope if isinstance(scope, _FUNCTIONS) else module
        kept = _kept(module, line if scope is module else None) | _kept(scope, line)
        later = [each for each in _statements(scope) if each.lineno > line]
        if names := kept & set[str]().union(*map(_reads, later)):
            return f"`{min(names)}`, which holds an earlier rank or world size"
    return None


def _rank_read_in_hooks() -> str | None:
    """Looks at the methods of the script's classes, since training calls those of callbacks, trainers and models."""
    script = ScriptVariables.running()
    for file in script.files():
        module, lines = parsed(file), [line for each, line in script.stack() if each == file]
        for kind in (each for each in ast.walk(module) if isinstance(each, ast.ClassDef)):
            around = [each for each in ast.walk(module) if isinstance(each, _FUNCTIONS) and kind in ast.walk(each)]
            kept = set[str]().union(*(_kept(each, min(lines, default=None)) for each in (module, *around)))
            methods = [each for each in kind.body if isinstance(each, ast.FunctionDef)]
            first = [each for each in methods if each.name in ("__init__", "setup")]
            kept |= {name for each in first for name in _kept(each, None) if "." in name}
            for method in (each for each in methods if each not in first):
                own = {each.arg for each in ast.walk(method) if isinstance(each, ast.arg)} | _assigned(method)
                if names := kept & set[str]().union(*map(_reads, _statements(method))) - own:
                    return (
                        f"{kind.name}.{method.name} reads `{min(names)}`, which keeps the rank or the world size of "
                        "the set-up. Ask the trainer for it each time, to recover in place"
                    )
    return None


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
    return set[str]().union(*map(_targets, _statements(scope)))


def _kept(scope: ast.AST, before: int | None) -> set[str]:
    """Returns what is assigned a rank, a world size, or a comparison of one, such as `is_main = rank == 0`."""
    kept: set[str] = set()
    for each in _statements(scope):
        if isinstance(each, ast.Assign | ast.AnnAssign) and each.value and each.lineno < (before or each.lineno + 1):
            kept |= _targets(each) if _is_rank(each.value, kept) else set()
    return kept


def _is_rank(value: ast.expr, kept: set[str]) -> bool:
    match value:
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
    return isinstance(value, ast.Name) and value.id in kept


def _reads(statement: ast.stmt) -> set[str]:
    """Returns the names and attributes that a statement's own line reads, unless it only prints or logs."""
    if carried.only_logs(statement):
        return set()
    own = (each for each in ast.iter_child_nodes(statement) if not isinstance(each, ast.stmt))
    read = (each for part in own for each in ast.walk(part) if isinstance(each, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in read if isinstance(each.ctx, ast.Load)}
