"""Answer, on a rank, what the conditions around a divergence read. The diagnosis asks, and picks one."""

from __future__ import annotations

import ast
import math
import sys
import time
import traceback
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from allranks.rank.probes import frames
from allranks.rank.probes.frames import variables
from allranks.rank.probes.patching import Patches
from allranks.rank.variables.standins import StandIn, scalars, stand_in, text_of
from allranks.source.names import NOT_THE_USERS
from allranks.trace.entries import Question, Reading
from allranks.verbose import tolerate

_BUILTINS: dict[str, object] = {
    each.__name__: each for each in (abs, all, any, bool, float, int, len, max, min, range, round)
}
# All that is asked of a loop is its length, which these keep.
_AROUND_ITERABLES: dict[str, object] = {
    **dict.fromkeys(("enumerate", "list", "reversed", "sorted"), lambda items, *args, **kwargs: items),
    "zip": lambda *lists, **kwargs: min(lists, key=len),
}
_MOST_SCALARS = 200
_MOST_CHAINED_ERRORS = 8
_MONITORING_TOOL = 4  # 0, 1, 2 and 5 are those of debuggers, coverage, profilers and optimisers
_TIME_SHARE = 0.005  # of a rank's time, at most, goes into copying one function's variables
_SAVED_UP_SECONDS = 10.0  # of which that share may be spent at once


class Scope(NamedTuple):
    """The variables of one of the user's functions."""

    line: int  # where it stands; 0 once it has returned
    local: Mapping[str, object]
    module: Mapping[str, object]


Scopes = dict[CodeType, Scope]


class Readings:
    """Finds a function's variables: on the stack, in a traceback, or as they were at its return."""

    def __init__(self) -> None:
        self._failed: Scopes = {}
        self._returned: Scopes = {}
        self._next_copy: dict[CodeType, float] = {}
        self._monitoring: Any = None

    def install(self, patches: Patches) -> None:
        """Prepare to copy a function's variables as it returns, which needs Python 3.12.

        A rank that leaves its loop early has often left `main` by the time of the verdict.
        """
        monitoring = getattr(sys, "monitoring", None)
        if monitoring and monitoring.get_tool(_MONITORING_TOOL) is None:
            self._monitoring = monitoring
            monitoring.use_tool_id(_MONITORING_TOOL, "allranks")
            monitoring.register_callback(_MONITORING_TOOL, monitoring.events.PY_RETURN, self._on_return)
            patches.on_undo(lambda: monitoring.free_tool_id(_MONITORING_TOOL))
            patches.on_undo(lambda: monitoring.register_callback(_MONITORING_TOOL, monitoring.events.PY_RETURN, None))

    def watch(self, code: CodeType) -> None:
        """Copy this function's variables at its returns. It is one of the user's that communicates."""
        if self._monitoring and not code.co_name.startswith("<"):
            self._monitoring.set_local_events(_MONITORING_TOOL, code, self._monitoring.events.PY_RETURN)

    def _on_return(self, code: CodeType, offset: int, result: object) -> None:
        began = time.monotonic()
        self._returned.pop(code, None)
        due = max(self._next_copy.get(code, -math.inf), began - _SAVED_UP_SECONDS)
        if began >= due:
            with tolerate(f"copy the variables of {code.co_name}", Exception):
                frame = sys._getframe(1)
                copies = {name: stand_in(value) for name, value in variables(frame).items()}
                self._returned[code] = Scope(0, copies, frame.f_globals)
            self._next_copy[code] = due + (time.monotonic() - began) / _TIME_SHARE

    def forget(self) -> None:
        self._failed, self._returned, self._next_copy = {}, {}, {}

    def cell_failed(self, error: BaseException | None) -> None:
        """Keep the variables in the tracebacks of the error that ended the cell, and of those before it.

        A `with` or `finally` may have raised again, so that only an earlier traceback holds the call.
        """
        self._failed = {}
        for _ in range(_MOST_CHAINED_ERRORS):
            if error is not None:
                self._failed = _scopes(traceback.walk_tb(error.__traceback__)) | self._failed
                error = error.__context__

    def read(self, questions: Iterable[Question], thread: int, namespace: Mapping[str, object]) -> Iterator[Reading]:
        """Answer the questions whose function can be found.

        `thread` runs the cell, and may be stuck in it. `namespace` holds the cell's global variables.
        """
        scopes = self._returned | self._failed
        if innermost := sys._current_frames().get(thread):
            scopes |= _scopes(reversed(list(traceback.walk_stack(innermost))))
        for question in questions:
            scope = _scope_of(question, scopes, namespace)
            if scope is None:
                continue
            with tolerate(f"read {question.expression or question.function}", Exception):  # of any object
                if question.expression:
                    yield _condition(question, scope)
                else:
                    yield _all_scalars(question, scope)


def _scope_of(question: Question, scopes: Scopes, namespace: Mapping[str, object]) -> Scope | None:
    for code, scope in scopes.items():
        if _holds(code, question):
            return scope
    if question.function == "<module>":
        return Scope(0, namespace, namespace)
    return None


def _holds(code: CodeType, question: Question) -> bool:
    if (code.co_filename, code.co_name) != (question.file, question.function):
        return False
    if code.co_name == "<module>":
        return True
    lines = [line for _, _, line in code.co_lines() if line]
    return min(lines) <= question.line <= max(lines)


def _scopes(stack: Iterable[tuple[FrameType, int]]) -> Scopes:
    """Of the user's functions on a stack, which is outermost first, so that the innermost call of each counts."""
    scopes = {}
    for frame, line in stack:
        if frames.is_users(frame.f_code.co_filename):
            scopes[frame.f_code] = Scope(line or 0, variables(frame), frame.f_globals)
    return scopes


def _all_scalars(question: Question, scope: Scope) -> Reading:
    def found() -> Iterator[tuple[str, str]]:
        for name, value in reversed(list(scope.local.items())):
            if not NOT_THE_USERS.fullmatch(name):
                yield from scalars(name, stand_in(value, depth=1), depth=1)

    return Reading(question, scope.line, values=dict(islice(found(), _MOST_SCALARS)))


def _stand_ins(tree: ast.AST, scope: Scope) -> dict[str, object]:
    """A stand-in for each variable that an expression names."""
    known = ChainMap(dict(scope.local), dict(scope.module))
    copies, by_id = {}, {}  # one for each object, so that `is` holds
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in known:
            value = known[node.id]
            if id(value) not in by_id:
                by_id[id(value)] = stand_in(value)
            copies[node.id] = by_id[id(value)]
    return copies


def _only_reads(node: ast.AST, source: str) -> bool:
    """Whether this part of an expression is worth showing: a variable, a part of one, a getter or a length."""
    if isinstance(node, ast.Call):
        return not node.args or source.startswith("len(")
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def _condition(question: Question, scope: Scope) -> Reading:
    """Evaluate a condition, or the length of a loop, and the values that it reads."""
    tree = ast.parse(question.expression, mode="eval").body
    copies = _stand_ins(tree, scope)
    functions, measure = _BUILTINS, "bool"
    if question.is_iterable:
        functions, measure = _BUILTINS | _AROUND_ITERABLES, "len"
    literals = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    values: dict[str, str] = {}
    attributes: dict[str, str] = {}

    def evaluate(source: str) -> object:
        try:
            return eval(source, {"__builtins__": functions, **copies})
        except Exception:  # it needs more than a stand-in can give
            return StandIn({})

    def collect(node: ast.AST) -> None:
        source = ast.unparse(node)
        if _only_reads(node, source):
            value = evaluate(source)
            if text := text_of(value, literals):
                values[source] = text
                return
            attributes.update(islice(scalars(source, value, depth=2), _MOST_SCALARS))
        for child in ast.iter_child_nodes(node):
            collect(child)

    collect(tree)
    outcome = evaluate(f"{measure}({question.expression})")
    return Reading(question, scope.line, text_of(outcome), values, attributes)
