"""What the source of the loop around a thread's place says about whether it moves.

A healthy rank may be in the same call in every sample. Its passes then show only in its local variables.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from allranks.source.structure import LOOPS, position
from allranks.trace.entries.base import Frame


class _EnclosingLoop(NamedTuple):
    frame: Frame
    statement: ast.stmt


def may_loop_unseen(frames: Sequence[Frame], sources: Mapping[str, str]) -> bool:
    """Whether a thread could go round the innermost loop without any change that py-spy sees."""
    loop = _innermost_loop(frames, sources)
    if loop is None:
        return False
    if loop.frame.function == "<module>":  # py-spy reads no global variables
        return True
    if any(_is_count(node) for node in ast.walk(loop.statement)):
        return False
    if isinstance(loop.statement, ast.While):
        return True
    return _repeats_one_value(loop.statement)


def is_in_for_loop(frames: Sequence[Frame], sources: Mapping[str, str]) -> bool:
    """Whether the innermost loop around a place is likely to run out, unlike a `while` that polls."""
    loop = _innermost_loop(frames, sources)
    return loop is not None and isinstance(loop.statement, ast.For)


def _innermost_loop(frames: Sequence[Frame], sources: Mapping[str, str]) -> _EnclosingLoop | None:
    for frame in frames:
        if not frame.user:
            continue
        for statement in reversed(position(sources.get(frame.file, ""), frame.line).statements):
            if isinstance(statement, LOOPS):
                return _EnclosingLoop(frame, statement)
    return None


def _is_count(node: ast.AST) -> bool:
    """Whether this is a statement like `step += 1`."""
    if not isinstance(node, ast.AugAssign):
        return False
    return isinstance(node.target, ast.Name) and isinstance(node.value, ast.Constant)


def _repeats_one_value(loop: ast.stmt) -> bool:
    """Whether a `for` runs over `itertools.repeat`, so that its variable never changes."""
    if not isinstance(loop, ast.For) or not isinstance(loop.iter, ast.Call):
        return False
    return ast.unparse(loop.iter.func).rpartition(".")[2] == "repeat"
