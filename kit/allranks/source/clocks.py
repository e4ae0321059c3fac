"""The variables that hold nothing but times from a clock. They differ between healthy ranks."""

from __future__ import annotations

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from allranks.source.structure import parse

_CLOCK = re.compile(
    r"time\.(time|monotonic|perf_counter|process_time|thread_time)(_ns)?|timeit\.default_timer|mpi4py\.MPI\.Wtime"
    r"|datetime\.datetime\.(now|utcnow)"
)


@functools.lru_cache(maxsize=256)
def timed_names(source: str) -> frozenset[str]:
    """The names and attributes to which a file assigns only readings of a clock, spans in any unit, or constants."""
    tree = parse(source)
    imported = dict(_imports(tree))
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
                first, dot, rest = ast.unparse(node.func).partition(".")
                return bool(_CLOCK.fullmatch(imported.get(first, first) + dot + rest))
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return is_time(node.left) and is_time(node.right)
            case ast.BinOp(time, ast.Mult() | ast.Div(), ast.Constant()) | ast.BinOp(ast.Constant(), ast.Mult(), time):
                return is_time(time)
        return ast.unparse(node) in timed

    # Each round finds the names that are computed from those of the round before.
    while found := {name for name in values.keys() - timed if all(map(is_time, values[name]))}:
        timed |= found
    return frozenset(timed)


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
