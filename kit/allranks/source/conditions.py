"""The conditions that decide whether a line runs, and what may have been assigned since one was tested."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from allranks.source.structure import LOOPS, SCOPES, Position, blocks, spans

_MUTATORS = ("add", "append", "clear", "extend", "pop", "popleft", "remove", "update")


class Condition(NamedTuple):
    """The test of an `if`, `while` or `match`, or what a `for` runs over."""

    expression: ast.expr
    is_iterable: bool = False
    is_exit: bool = False  # it can end a loop or a pass of it, or return
    arm: range = range(0)  # for a condition around the line: the lines of the body that holds it


def conditions(position: Position) -> Iterator[Condition]:
    """Those around the line, outermost first, those within it, and those that may jump over it."""
    for node, block in zip(position.statements, position.blocks[1:]):
        arm = range(block[0].lineno, (block[-1].end_lineno or 0) + 1)
        if isinstance(node, ast.For | ast.AsyncFor):
            yield Condition(node.iter, is_iterable=True, is_exit=True, arm=arm)
        elif isinstance(node, ast.If | ast.While):
            yield Condition(node.test, is_exit=isinstance(node, ast.While), arm=arm)
        elif isinstance(node, ast.Match):
            yield Condition(node.subject, arm=arm)
    for part in position.expressions():
        if isinstance(part, ast.IfExp):
            yield Condition(part.test)
        elif isinstance(part, ast.BoolOp):
            yield Condition(part.values[0])
        elif isinstance(part, ast.comprehension):
            yield Condition(part.iter, is_iterable=True)
    for path in _paths_to_jumps(position.scope, []):
        loops = [node for node in path if isinstance(node, LOOPS)]
        if isinstance(path[-1], ast.Return):
            skips_it = path[-1].lineno < position.line or any(spans(loop, position.line) for loop in loops)
        else:
            skips_it = bool(loops) and spans(loops[-1], position.line)
            skips_it &= isinstance(path[-1], ast.Break) or path[-1].lineno < position.line
        if skips_it:
            yield from (Condition(node.test, is_exit=True) for node in path if isinstance(node, ast.If))


def _paths_to_jumps(node: ast.AST, path: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    for child in (statement for block in blocks(node) for statement in block):
        if isinstance(child, ast.Break | ast.Continue | ast.Return):
            yield [*path, child]
        elif not isinstance(child, SCOPES):
            yield from _paths_to_jumps(child, [*path, child])


def assigned_since(condition: Condition, at: Position, line: int | None) -> set[str]:
    """The names and attributes assigned on the way from a condition, which is `at`, to a later or earlier `line`.

    A line of 0 stands for the end of the function, and None for any number of further passes.
    """
    ran_on = line is None
    start, line = condition.expression.lineno, line or 2**31
    loops = [node for node in at.statements if isinstance(node, LOOPS)]
    lines = [range(start + 1, line)]
    for loop in reversed(loops):
        whole = range(loop.lineno, (loop.end_lineno or loop.lineno) + 1)
        if line in whole:
            if line < start:  # the loop has come round
                lines += [range(whole.start, line), range(start + 1, whole.stop)]
            break
        if condition.is_exit and not ran_on and loop is loops[-1]:
            lines = [range(whole.stop, line)]
        else:
            lines.append(whole)
    stores = list(_stores(at.scope))
    if line not in condition.arm and not condition.is_exit and not ran_on:  # or it would have made the call in that arm
        stores = [node for node in stores if node.lineno not in condition.arm]
    return {ast.unparse(node) for node in stores if any(node.lineno in part for part in lines)}


def _stores(scope: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(scope):
        match node:
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                yield node
            case ast.Subscript(ctx=ast.Store()):
                yield node.value
            case ast.Attribute() if node.attr in _MUTATORS:
                yield node.value


def names_in(expression: str) -> set[str]:
    try:
        nodes = ast.walk(ast.parse(expression, mode="eval"))
    except (SyntaxError, ValueError):
        return set()
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
