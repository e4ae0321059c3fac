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
from allranks.rank.probes.callsite.operands import variables
from allranks.rank.probes.callsite.standins import StandIn, scalars, stand_in, text_of
from allranks.rank.probes.patching import Patches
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
        """A rank that leaves its loop early has often left `main` by the verdict. Python 3.12 can tell us when."""
        monitoring = getattr(sys, "monitoring", None)
        if monitoring and monitoring.get_tool(_MONITORING_TOOL) is None:
            self._monitoring = monitoring
            monitoring.use_tool_id(_MONITORING_TOOL, "allranks")
            monitoring.register_callback(_MONITORING_TOOL, monitoring.events.PY_RETURN, self._on_return)
            patches.on_undo(lambda: monitoring.free_tool_id(_MONITORING_TOOL))
            patches.on_undo(lambda: monitoring.register_callback(_MONITORING_TOOL, monitoring.events.PY_RETURN, None))

    def watch(self, code: CodeType) -> None:
        """Called once for each function of the user's that communicates."""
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
        """A `with` or `finally` may have raised again, so that only an earlier traceback holds the call."""
        self._failed = {}
        for _ in range(_MOST_CHAINED_ERRORS):
            if error is not None:
                self._failed = _scopes(traceback.walk_tb(error.__traceback__)) | self._failed
                error = error.__context__

    def read(self, questions: Iterable[Question], thread: int, namespace: Mapping[str, object]) -> Iterator[Reading]:
        """`thread` runs the cell, and may be stuck in it. `namespace` holds the cell's global variables."""
        innermost = sys._current_frames().get(thread)
        stack = list(traceback.walk_stack(innermost)) if innermost else []
        scopes = self._returned | self._failed | _scopes(reversed(stack))
        for question in questions:
            scope = next((scope for code, scope in scopes.items() if _holds(code, question)), None)
            if scope is None and question.function == "<module>":
                scope = Scope(0, namespace, namespace)
            if scope:
                with tolerate(f"read {question.expression or question.function}", Exception):
                    yield _condition(question, scope) if question.expression else _all_scalars(question, scope)


def _holds(code: CodeType, question: Question) -> bool:
    if (code.co_filename, code.co_name) != (question.file, question.function):
        return False
    lines = [line for _, _, line in code.co_lines() if line]
    return code.co_name == "<module>" or min(lines) <= question.line <= max(lines)


def _scopes(stack: Iterable[tuple[FrameType, int]]) -> Scopes:
    """Outermost first, so that the innermost call of a function counts."""
    own = ((frame, line) for frame, line in stack if frames.is_users(frame.f_code.co_filename))
    return {f.f_code: Scope(line or 0, variables(f), f.f_globals) for f, line in own}


def _all_scalars(question: Question, scope: Scope) -> Reading:
    named = (item for item in reversed(list(scope.local.items())) if not NOT_THE_USERS.fullmatch(item[0]))
    found = (pair for name, value in named for pair in scalars(name, stand_in(value, depth=1), depth=1))
    return Reading(question, scope.line, values=dict(islice(found, _MOST_SCALARS)))


def _condition(question: Question, scope: Scope) -> Reading:
    tree = ast.parse(question.expression, mode="eval").body
    known = ChainMap(dict(scope.local), dict(scope.module))
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    by_id = {id(known[name]): stand_in(known[name]) for name in names if name in known}  # so that `is` holds
    copies = {name: by_id[id(known[name])] for name in names if name in known}
    functions = _BUILTINS | _AROUND_ITERABLES if question.is_iterable else _BUILTINS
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
        is_getter = isinstance(node, ast.Call) and (not node.args or source.startswith("len("))
        if is_getter or isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            value = evaluate(source)
            if text := text_of(value, literals):
                values[source] = text
                return
            attributes.update(islice(scalars(source, value, depth=2), _MOST_SCALARS))
        for child in ast.iter_child_nodes(node):
            collect(child)

    collect(tree)
    outcome = evaluate(f"{'len' if question.is_iterable else 'bool'}({question.expression})")
    return Reading(question, scope.line, text_of(outcome), values, attributes)
