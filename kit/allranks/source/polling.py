"""Find the loops in which a program waits by asking again and again."""

from __future__ import annotations

import ast
import functools

from allranks.source.structure import calls_in, last_name, lines_of, parse

_IDLE_CALLS = frozenset(
    ("sleep", "sched_yield", "time", "monotonic", "perf_counter", "all", "any", "len", "min", "max")
)


@functools.lru_cache(maxsize=64)
def polling_lines(text: str, polls: frozenset[str]) -> frozenset[int]:
    """Return the lines on which time passes only because a poll has failed. `polls` has the names of such methods.

    Those are the poll itself in a `while`, and a sleep that depends on it. Other work in that loop may be of use.
    """
    lines: set[int] = set()
    for loop in ast.walk(parse(text)):
        if not isinstance(loop, ast.While) or polls.isdisjoint(_called(loop)):
            continue
        if _called(loop) <= polls | _IDLE_CALLS:
            lines.update(lines_of(loop))
        for node in ast.walk(loop):
            if isinstance(node, ast.Call) and last_name(node.func) in polls:
                lines.add(node.lineno)
            elif isinstance(node, ast.While | ast.If) and not polls.isdisjoint(_called(node.test)):
                lines.update(_sleeps_of(node, loop))
    return frozenset(lines)


def _sleeps_of(decision: ast.While | ast.If, loop: ast.While) -> list[int]:
    """The sleeps that a poll leads to. Work between calls may be a sleep too, but then it is not all of its branch."""
    if isinstance(decision, ast.While):
        branches = [decision.body]
    else:
        branches = [decision.body, decision.orelse]
        if decision in loop.body and isinstance(decision.body[-1], ast.Break | ast.Continue | ast.Return):
            branches.append(loop.body[loop.body.index(decision) + 1 :])
    lines = []
    for branch in branches:
        if all(_called(statement) <= _IDLE_CALLS for statement in branch):
            lines += [statement.lineno for statement in branch]
    return lines


def _called(node: ast.AST) -> set[str]:
    return {last_name(call.func) for call in calls_in(node)}
