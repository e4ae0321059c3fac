"""The conditions that decide whether a line runs, and what may have been assigned since one was tested."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from allranks.source.structure import (
    END,
    LOOPS,
    SCOPES,
    Position,
    children,
    is_call_of,
    lines_of,
    spans,
    steering_expression,
)

MUTATORS = ("add", "append", "clear", "extend", "insert", "pop", "popleft", "remove", "update")


class Condition(NamedTuple):
    """The test of an `if`, `while` or `match`, or what a `for` runs over."""

    expression: ast.expr
    is_iterable: bool = False
    is_exit: bool = False  # it can end a loop or a pass of it, or return
    arm: range = range(0)  # for a condition around the line: the lines of the body that holds it


def conditions(position: Position) -> Iterator[Condition]:
    """The conditions around a line, outermost first, then those within it, and those that may jump over it."""
    yield from _around(position)
    yield from _within(position)
    for path in _paths_to_jumps(position.scope, []):
        if _may_skip(path, position.line):
            for node in path:
                if isinstance(node, ast.If):
                    yield Condition(node.test, is_exit=True)


def _around(position: Position) -> Iterator[Condition]:
    for node, block in position.enclosing():
        if expression := steering_expression(node):
            arm = range(block[0].lineno, lines_of(block[-1]).stop)
            is_iterable = isinstance(node, ast.For | ast.AsyncFor)
            yield Condition(expression, is_iterable, is_exit=isinstance(node, LOOPS), arm=arm)


def _within(position: Position) -> Iterator[Condition]:
    for node in position.expressions():
        if expression := steering_expression(node):
            yield Condition(expression, is_iterable=isinstance(node, ast.comprehension))


def is_among_arguments(condition: Condition, position: Position, function: str) -> bool:
    """Whether a condition only chooses what a line passes to a function, which is called however it comes out."""
    calls = [node for node in position.expressions() if isinstance(node, ast.Call) and is_call_of(node, function)]
    return bool(calls) and all(_is_passed(condition.expression, call) for call in calls)


def _is_passed(expression: ast.expr, call: ast.Call) -> bool:
    return any(expression in ast.walk(argument) for argument in [*call.args, *call.keywords])


def _paths_to_jumps(node: ast.AST, path: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """For each `break`, `continue` and `return`, the statements around it, and last the jump itself."""
    for _, child in children(node):
        if isinstance(child, ast.Break | ast.Continue | ast.Return):
            yield [*path, child]
        elif not isinstance(child, SCOPES):
            yield from _paths_to_jumps(child, [*path, child])


def _may_skip(path: list[ast.stmt], line: int) -> bool:
    """Whether the jump at the end of a path can keep a line from running."""
    jump, loops = path[-1], _loops(path)
    comes_first = jump.lineno < line
    if isinstance(jump, ast.Return):
        return comes_first or any(spans(loop, line) for loop in loops)
    if not loops or not spans(loops[-1], line):
        return False
    return comes_first or isinstance(jump, ast.Break)


def _loops(statements: list[ast.stmt]) -> list[ast.stmt]:
    return [node for node in statements if isinstance(node, LOOPS)]


def assigned_since(condition: Condition, at: Position, line: int | None) -> set[str]:
    """The names and attributes that may have been assigned since a condition was tested.

    `at` is the position of the condition, and `line` is where the rank now stands, below or above it.
    A line of 0 stands for the end of the function, and None for any number of further passes.
    """
    ran_on = line is None
    line = line or END
    passed = _lines_passed(condition, _loops(at.statements), line, ran_on=ran_on)
    # Had it gone through the arm, it would have made the call in there.
    skipped_the_arm = not (ran_on or condition.is_exit or line in condition.arm)
    names = set()
    for node in _stores(at.scope):
        if skipped_the_arm and node.lineno in condition.arm:
            continue
        if any(node.lineno in lines for lines in passed):
            names.add(ast.unparse(node))
    return names


def _lines_passed(condition: Condition, loops: list[ast.stmt], line: int, *, ran_on: bool) -> list[range]:
    """The lines on the way from a condition to `line`. `loops` are those around the condition, outermost first."""
    start = condition.expression.lineno
    left_by_it = condition.is_exit and not ran_on
    passed = [range(start + 1, line)]
    for loop in reversed(loops):
        whole = lines_of(loop)
        if line in whole:
            if line < start:  # the loop has come round
                passed += [range(whole.start, line), range(start + 1, whole.stop)]
            break
        if left_by_it and loop is loops[-1]:
            passed = [range(whole.stop, line)]
        else:
            passed.append(whole)
    return passed


def _stores(scope: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(scope):
        match node:
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                yield node
            case ast.Subscript(ctx=ast.Store()):
                yield node.value
            case ast.Attribute() if node.attr in MUTATORS:
                yield node.value


def names_in(expression: str) -> set[str]:
    """The names and attributes that an expression reads."""
    try:
        nodes = ast.walk(ast.parse(expression, mode="eval"))
    except (SyntaxError, ValueError):
        return set()
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
