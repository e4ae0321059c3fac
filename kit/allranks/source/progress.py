"""What a function runs on its way from one line to another."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from allranks.source.structure import END, LOOPS, SCOPES, Definition, Position, children, lines_of, spans


class Passage(NamedTuple):
    statements: set[ast.stmt]  # those that may have run
    loop: ast.stmt | None  # of which a further pass has begun


def passage(scope: ast.AST, start: Position | None, stop: Position | None) -> Passage:
    """What a scope runs from the statement at `start` up to, but without, the one at `stop`.

    Without a `start` it begins at the top, and without a `stop` it goes to the end.
    """
    first = start.line if start else 0
    last = stop.line if stop else END
    loop = None
    if start and last <= first:
        loop = _innermost_shared_loop(start, last)
    passed = [range(first, last)]
    if loop:
        passed = [range(first, lines_of(loop).stop), range(loop.lineno, last)]
    ran = set()
    for node in statements(scope):
        if any(node.lineno in lines for lines in passed):
            ran.add(node)
    return Passage(ran, loop)


def _innermost_shared_loop(position: Position, line: int) -> ast.stmt | None:
    for node in reversed(position.statements):
        if isinstance(node, LOOPS) and spans(node, line):
            return node
    return None


def statements(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements inside a statement or scope, without those of inner functions and classes."""
    for _, child in children(node):
        yield child
        if not isinstance(child, SCOPES):
            yield from statements(child)


def arms_around(position: Position) -> Iterator[list[ast.stmt]]:
    """The arms of `if` and `match` that a line is in."""
    for node, block in position.enclosing():
        if isinstance(node, ast.If | ast.Match):
            yield block


def assigned_names(statement: ast.stmt) -> set[str]:
    """The names that a statement binds anew or deletes, without its bodies."""
    if isinstance(statement, Definition):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    names = set()
    for node in _own_nodes(statement):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.add(node.id)
    return names


def root_name(node: ast.expr) -> str:
    """The `a` of `a.b[0]`. Empty where the expression does not begin with a variable."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if isinstance(node, ast.Name):
        return node.id
    return ""


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a statement without its bodies, and without the variables of its comprehensions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.Lambda):
            continue
        if isinstance(node, ast.comprehension) and child is node.target:
            continue
        yield child
        yield from _own_nodes(child)
