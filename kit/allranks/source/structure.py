"""Find the statement at a line, and the statements around it."""

from __future__ import annotations

import ast
import builtins
import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

LOOPS = (ast.For, ast.AsyncFor, ast.While)
SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_DEEPEST = 150

Block = list[ast.stmt]


@functools.lru_cache(maxsize=64)
def parse(text: str) -> ast.Module:
    """A file or a cell. One that is not Python, or too deeply nested to unparse, has no statements."""
    without_time = re.sub(r"(?m)^([ \t]*)%time +", r"\1", text)
    without_magics = re.sub(r"(?m)^([ \t]*)(?:\w+ *= *)?[%!].*", r"\1pass", without_time)
    for version in (text, without_magics):
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(version)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        level: list[ast.AST] = [tree]
        for _ in range(_DEEPEST):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return tree
    return ast.Module([], [])


def blocks(node: ast.AST) -> Iterator[Block]:
    """The bodies of a compound statement, such as the two arms of an `if`."""
    for name in ("body", "orelse", "finalbody"):
        yield getattr(node, name, [])
    for clause in [*getattr(node, "handlers", []), *getattr(node, "cases", [])]:
        yield clause.body


def spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _calls(node: ast.AST) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call)]


class Position:
    """A line within its function. `statements` go from the outermost to the line's own; `blocks` hold each of them."""

    def __init__(self, text: str, line: int) -> None:
        self.scope: ast.AST = parse(text)
        self.statements: list[ast.stmt] = []
        self.blocks: list[Block] = []
        node: ast.AST = parse(text)
        while found := [(block, child) for block in blocks(node) for child in block if spans(child, line)]:
            if self.statements and self.statements[-1].lineno == line and not _calls(found[0][1]):
                break  # in `if total(x): break`, it is the test that communicates
            if isinstance(node, SCOPES):
                self.scope, self.statements, self.blocks = node, [], []
            block, node = found[0]
            self.statements.append(found[0][1])
            self.blocks.append(block)
        # A statement may be spread over several lines. Its first stands for all.
        self.line = self.statements[-1].lineno if self.statements else line

    def around(self, *kinds: type[ast.stmt]) -> set[ast.stmt]:
        return {node for node in self.statements if isinstance(node, kinds)}

    def expressions(self) -> list[ast.AST]:
        """All nodes of the line's own statement, outermost first and without its bodies."""
        children = ast.iter_child_nodes(self.statements[-1]) if self.statements else ()
        own = (child for child in children if not isinstance(child, ast.stmt | ast.excepthandler | ast.match_case))
        return [node for child in own for node in ast.walk(child)]

    def catches_errors(self) -> bool:
        """Whether the function would go on after a RuntimeError from this line."""
        for node, block in zip(self.statements, self.blocks[1:]):
            if isinstance(node, ast.Try) and block is node.body:
                if any(map(_swallows_runtime_errors, node.handlers)):
                    return True
            elif isinstance(node, ast.With) and any("suppress(" in ast.unparse(item) for item in node.items):
                return True
        return False


def _swallows_runtime_errors(handler: ast.ExceptHandler) -> bool:
    named = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    # A name that is no built-in exception may be JAX's own.
    kinds = (getattr(builtins, node.id, None) if isinstance(node, ast.Name) else None for node in named)
    catches = any(not isinstance(kind, type) or issubclass(RuntimeError, kind) for kind in kinds)
    return catches and not isinstance(handler.body[-1], ast.Raise)


position = functools.lru_cache(maxsize=4096)(Position)


def arms(a: Position, b: Position) -> tuple[Block, Block] | None:
    """Where two lines are alternatives, as in `if` and `else`, the arm that each is in."""
    for depth, (x, y) in enumerate(zip(a.statements, b.statements)):
        if x is y:
            continue
        ours, theirs = a.blocks[depth], b.blocks[depth]
        if ours is not theirs:
            return (ours, theirs) if depth and isinstance(a.statements[depth - 1], ast.If | ast.Match) else None
        if a.line > b.line:
            swapped = arms(b, a)
            return swapped and (swapped[1], swapped[0])
        if isinstance(x, ast.If) and isinstance(x.body[-1], ast.Return) and len(a.statements) > depth + 1:
            return x.body, ours[ours.index(x) + 1 :]  # what follows an early return is its `else`
        if isinstance(x, ast.If) and isinstance(y, ast.If) and _exclude_each_other(x.test, y.test):
            return x.body, y.body
        return None
    return None


def _exclude_each_other(a: ast.expr, b: ast.expr) -> bool:
    """As `rank == 0` excludes `rank != 0`, `rank > 0` and `rank == 1`."""
    match a, b:
        case ast.Compare(x, [ast.Eq()], [ast.Constant(value)]), ast.Compare(y, [operator], [ast.Constant(other)]):
            excludes = (ast.NotEq, ast.Gt, ast.Lt) if value == other else (ast.Eq,)
            return ast.dump(x) == ast.dump(y) and isinstance(operator, excludes)
    return False


def comes_later(own: Position, own_arm: Block, other: Position, other_arm: Block, *, exactly: bool) -> bool:
    """Whether an arm still makes the other line's call after its own, and as often as the other arm does."""
    key: Callable[[ast.Call], str] = ast.dump if exactly else lambda call: ast.dump(call.func)
    calls = (node for node in other.expressions() if isinstance(node, ast.Call))
    wanted = next((key(call) for call in calls if not hasattr(builtins, ast.unparse(call.func))), None)

    def calls_after(start: Position, arm: Block) -> Counter[str | None]:
        end = start.statements[-1].end_lineno or start.line
        return Counter(key(call) for statement in arm for call in _calls(statement) if call.lineno > end)

    return calls_after(own, own_arm)[wanted] > calls_after(other, other_arm)[wanted]
