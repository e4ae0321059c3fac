"""What a function runs on its way from one line to another."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from allranks.source.structure import LOOPS, SCOPES, Position, blocks, spans

END = 2**31


class Way(NamedTuple):
    statements: set[ast.stmt]  # those that may have run
    loop: ast.stmt | None  # of which a further pass has begun


def way(scope: ast.AST, start: Position | None, stop: Position | None) -> Way:
    """From the statement at `start`, or the top, up to but without the one at `stop`, or to the end."""
    first, last = start.line if start else 0, stop.line if stop else END
    around = start.statements if start else ()
    shared_loops = [node for node in around if isinstance(node, LOOPS) and spans(node, last)]
    lines, loop = [range(first, last)], None
    if shared_loops and last <= first:
        loop = shared_loops[-1]
        lines = [range(first, (loop.end_lineno or first) + 1), range(loop.lineno, last)]
    return Way({node for node in statements(scope) if any(node.lineno in part for part in lines)}, loop)


def statements(node: ast.AST) -> Iterator[ast.stmt]:
    """All that are inside a statement or scope, without those of inner functions and classes."""
    for child in (statement for block in blocks(node) for statement in block):
        yield child
        if not isinstance(child, SCOPES):
            yield from statements(child)


def arms_around(position: Position) -> Iterator[list[ast.stmt]]:
    """The arms of `if` and `match` that a line is in."""
    for node, block in zip(position.statements, position.blocks[1:]):
        if isinstance(node, ast.If | ast.Match):
            yield block


def assigned_names(statement: ast.stmt) -> set[str]:
    """Those that it binds anew or deletes, without its bodies."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    names = (node for node in _own_nodes(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if not isinstance(name.ctx, ast.Load)}


def root_name(node: ast.expr) -> str:
    """The `a` of `a.b[0]`. Empty where the expression does not begin with a variable."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Those of a statement without its bodies. A comprehension's variables are its own."""
    for child in ast.iter_child_nodes(node):
        is_own_variable = isinstance(node, ast.comprehension) and child is node.target
        if not (is_own_variable or isinstance(child, ast.stmt | ast.Lambda)):
            yield child
            yield from _own_nodes(child)
