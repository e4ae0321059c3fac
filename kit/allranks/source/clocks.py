"""The variables that hold nothing but times from a clock. They differ between healthy ranks."""

from __future__ import annotations

import ast
import builtins
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Set

from allranks.source.structure import last_name, parse

_CLOCK = re.compile(
    r"time\.(time|monotonic|perf_counter|process_time|thread_time)(_ns)?|timeit\.default_timer|mpi4py\.MPI\.Wtime"
    r"|datetime\.datetime\.(now|utcnow)"
)
_MEASURING_MODULES = {"time", "timeit", "datetime", "resource", "psutil", "tracemalloc"}
_OF_PROCESS = ("getrusage", "memory_info", "memory_full_info", "get_traced_memory", "getpid", "urandom")


@functools.lru_cache(maxsize=256)
def timed_names(source: str) -> frozenset[str]:
    """The names and attributes to which a file assigns only readings of a clock, spans in any unit, or constants."""
    tree = parse(source)
    imported = _imported(source)
    values: dict[str, list[ast.expr]] = defaultdict(list)
    for target, value in _assignments(tree):
        if not isinstance(value, ast.Constant):
            values[ast.unparse(target)].append(value)
    timed: set[str] = set()

    def is_time(node: ast.expr) -> bool:
        match node:
            case ast.Call(ast.Attribute(moment, "timestamp" | "total_seconds")):
                return is_time(moment)
            case ast.Call(args=[]):
                return _is_clock(node, imported)
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return is_time(node.left) and is_time(node.right)
            case ast.BinOp(time, ast.Mult() | ast.Div(), ast.Constant()) | ast.BinOp(ast.Constant(), ast.Mult(), time):
                return is_time(time)
        return ast.unparse(node) in timed

    # Each round finds the names that are computed from those of the round before.
    while found := {name for name in values.keys() - timed if all(map(is_time, values[name]))}:
        timed |= found
    return frozenset(timed)


def is_measured(source: str, expression: ast.AST) -> bool:
    """Whether an expression of a file may be computed from a clock or from the process's resources, as a rate is."""
    return _reads_measurement(expression, _measured_names(source), _imported(source))


def has_measurements(source: str) -> bool:
    """Whether a file measures anything at all."""
    modules = {name.partition(".")[0] for name in _imported(source).values()}
    return bool(modules & _MEASURING_MODULES) or is_measured(source, parse(source))


@functools.lru_cache(maxsize=256)
def _measured_names(source: str) -> frozenset[str]:
    """A name such as `start`, which holds a time here and an index there, is left out."""
    tree, imported, measured = parse(source), _imported(source), set(timed_names(source))
    flows = []
    for target, value in _assignments(tree):
        if isinstance(target, ast.Subscript):
            flows.append((ast.unparse(target.value), value))
        elif not _is_clock(value, imported):
            flows.append((ast.unparse(target), value))
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name, body=[*_, ast.Return(ast.BinOp() | ast.Name() | ast.Call() as value)]):
                flows.append((name, value))
            case ast.Call(ast.Attribute(container, "append"), [value]):
                flows.append((ast.unparse(container), value))
    while found := {name for name, value in flows if name not in measured and _is_made_of(value, measured, imported)}:
        measured |= found
    return frozenset(measured)


def _is_made_of(value: ast.expr, measured: Set[str], imported: dict[str, str]) -> bool:
    """A function of the user's may take a time and return something else."""
    match value:
        case ast.Call(ast.Name(name), [_, *_]) if name not in vars(builtins):
            return name in measured
    return _reads_measurement(value, measured, imported)


def _reads_measurement(expression: ast.AST, measured: Set[str], imported: dict[str, str]) -> bool:
    for node in ast.walk(expression):
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in measured:
            return True
        if _is_clock(node, imported) or last_name(node) in _OF_PROCESS:
            return True
    return False


def _is_clock(node: ast.AST, imported: dict[str, str]) -> bool:
    if not isinstance(node, ast.Call) or node.args:
        return False
    return bool(_CLOCK.fullmatch(_in_full(node.func, imported)))


def _in_full(name: ast.expr, imported: dict[str, str]) -> str:
    first, dot, rest = ast.unparse(name).partition(".")
    return imported.get(first, first) + dot + rest


@functools.lru_cache(maxsize=256)
def _imported(source: str) -> dict[str, str]:
    """What each imported name stands for, and each other name for a clock."""
    tree = parse(source)
    imported = dict(_imports(tree))
    for target, value in _assignments(tree):
        if isinstance(value, ast.Attribute) and _CLOCK.fullmatch(_in_full(value, imported)):
            imported[ast.unparse(target)] = _in_full(value, imported)
    return imported


def _imports(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, and what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            prefix = ""
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}."
        else:
            continue
        for alias in node.names:
            yield alias.asname or alias.name, prefix + alias.name


def _assignments(tree: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(tree):
        match node:
            case ast.Assign():
                for target in node.targets:
                    yield from _pairs(target, node.value)
            case ast.AugAssign() | ast.NamedExpr() | ast.AnnAssign() if node.value:
                yield node.target, node.value
            case ast.For():
                yield from _pairs(node.target, node.iter)


def _pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    if not isinstance(target, ast.Tuple):
        yield target, value
    elif isinstance(value, ast.Tuple):
        yield from zip(target.elts, value.elts)
    else:
        for each in target.elts:
            yield each, value
