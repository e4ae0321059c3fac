"""Find the statement at a line, and the statements around it."""

from __future__ import annotations

import ast
import builtins
import functools
import re
from collections.abc import Iterator

from allranks.source.silence import silenced

LOOPS = (ast.For, ast.AsyncFor, ast.While)
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
END = 2**31  # a line below all others
_DEEPEST = 150

Block = list[ast.stmt]


@functools.lru_cache(maxsize=64)
def parse(text: str) -> ast.Module:
    """Parse a file or a cell. One that is not Python, or too deeply nested to unparse, has no statements."""
    without_time = re.sub(r"(?m)^([ \t]*)%time +", r"\1", text)
    without_magics = re.sub(r"(?m)^([ \t]*)(?:\w+ *= *)?[%!].*", r"\1pass", without_time)
    for version in (text, without_magics):
        try:
            with silenced():
                tree = ast.parse(version)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        if not _is_too_deep(tree):
            return tree
    return ast.Module([], [])


def _is_too_deep(tree: ast.AST) -> bool:
    level = [tree]
    for _ in range(_DEEPEST):
        below: list[ast.AST] = []
        for node in level:
            below += ast.iter_child_nodes(node)
        level = below
    return bool(level)


def blocks(node: ast.AST) -> Iterator[Block]:
    """The bodies of a compound statement, such as the two arms of an `if`."""
    for name in ("body", "orelse", "finalbody"):
        yield getattr(node, name, [])
    for clause in [*getattr(node, "handlers", []), *getattr(node, "cases", [])]:
        yield clause.body


def children(node: ast.AST) -> Iterator[tuple[Block, ast.stmt]]:
    """The statements directly inside a compound statement, each after the body that holds it."""
    for block in blocks(node):
        for child in block:
            yield block, child


def header(statement: ast.stmt) -> Iterator[ast.AST]:
    """The nodes directly inside a statement that are not its bodies, such as the test of an `if`."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt | ast.excepthandler | ast.match_case):
            yield child


def steering_expression(node: ast.AST) -> ast.expr | None:
    """The condition of a branch or a loop, or what a `for` runs over. None for any other node."""
    match node:
        case ast.If() | ast.While() | ast.IfExp():
            return node.test
        case ast.For() | ast.AsyncFor() | ast.comprehension():
            return node.iter
        case ast.Match():
            return node.subject
        case ast.BoolOp():
            return node.values[0]
    return None


def lines_of(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def spans(node: ast.stmt, line: int) -> bool:
    return line in lines_of(node)


def calls_in(node: ast.AST) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call)]


def last_name(node: ast.AST) -> str:
    """The `b` of `a.b` or of `b`."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Name):
        return node.id
    return ""


def is_call_of(node: ast.AST, function: str) -> bool:
    """Whether a node calls a function or a method of this name, in upper or lower case."""
    if not isinstance(node, ast.Call):
        return False
    name = last_name(node.func)
    return bool(name) and name.lower() == function.lower()


class Position:
    """A line within its function. `statements` go from the outermost to the line's own; `blocks` hold each of them."""

    def __init__(self, text: str, line: int) -> None:
        self.scope: ast.AST = parse(text)
        self.statements: list[ast.stmt] = []
        self.blocks: list[Block] = []
        self.line = line  # a statement may be spread over several lines, and its first stands for all
        node: ast.AST = self.scope
        while found := _child_at(node, line):
            block, child = found
            begins_here = bool(self.statements) and self.line == line
            if begins_here and not calls_in(child):
                break  # in `if total(x): break`, it is the test that communicates
            if isinstance(node, SCOPES):
                self.scope, self.statements, self.blocks = node, [], []
            self.statements.append(child)
            self.blocks.append(block)
            self.line = child.lineno
            node = child

    def enclosing(self) -> Iterator[tuple[ast.stmt, Block]]:
        """The compound statements around the line, outermost first, each with its body that holds the line."""
        return zip(self.statements, self.blocks[1:])

    def around(self, *kinds: type[ast.stmt]) -> set[ast.stmt]:
        """Those of its `statements` that are of these kinds."""
        return {node for node in self.statements if isinstance(node, kinds)}

    def expressions(self) -> list[ast.AST]:
        """All nodes of the line's own statement, outermost first and without its bodies."""
        nodes: list[ast.AST] = []
        if self.statements:
            for child in header(self.statements[-1]):
                nodes += ast.walk(child)
        return nodes

    def catches_errors(self) -> bool:
        """Whether the function would go on after a RuntimeError from this line."""
        for node, block in self.enclosing():
            match node:
                case ast.Try() if block is node.body:
                    if any(map(_swallows_runtime_errors, node.handlers)):
                        return True
                case ast.With():
                    if any("suppress(" in ast.unparse(item) for item in node.items):
                        return True
        return False


position = functools.lru_cache(maxsize=4096)(Position)


def _child_at(node: ast.AST, line: int) -> tuple[Block, ast.stmt] | None:
    """The statement directly inside a node that spans a line, after the body that holds it."""
    for block, child in children(node):
        if spans(child, line):
            return block, child
    return None


def _swallows_runtime_errors(handler: ast.ExceptHandler) -> bool:
    if isinstance(handler.body[-1], ast.Raise):
        return False
    if isinstance(handler.type, ast.Tuple):
        return any(map(_may_cover_runtime_errors, handler.type.elts))
    return _may_cover_runtime_errors(handler.type)


def _may_cover_runtime_errors(named: ast.expr | None) -> bool:
    """Whether `except named` may catch one. What is no built-in exception may be JAX's own."""
    if not isinstance(named, ast.Name):
        return True
    kind = getattr(builtins, named.id, None)
    return not isinstance(kind, type) or issubclass(RuntimeError, kind)
