"""Answer what the conditions around a divergence read. The diagnosis asks, and picks the condition that decided."""

from __future__ import annotations

import ast
import linecache
import os
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from types import CodeType
from typing import NamedTuple

from allranks.rank.variables.standins import StandIn, scalars, stand_in, text_of
from allranks.source.names import NOT_THE_USERS
from allranks.source.silence import silenced
from allranks.source.structure import SCOPES, parse, spans, steering_expression
from allranks.trace.entries.variables import Question, Reading
from allranks.verbose import tolerate

MODULE = "<module>"

_BUILTINS: dict[str, object] = {
    each.__name__: each for each in (abs, all, any, bool, float, int, len, max, min, range, round)
}
# All that is asked of a loop is its length, which these keep.
_AROUND_ITERABLES: dict[str, object] = {
    **dict.fromkeys(("enumerate", "list", "reversed", "sorted"), lambda items, *args, **kwargs: items),
    "zip": lambda *lists, **kwargs: min(lists, key=len),
}
_MOST_SCALARS = 200
_MOST_UNASKED = 200
_MOST_FUNCTIONS = 1024

# By the id of their code, which must not be reused. The hash of a module's code takes in all that it defines.
_functions: dict[tuple[int, str], tuple[CodeType, Function]] = {}


class Function(NamedTuple):
    """One of the user's functions, or the top level of a file."""

    file: str
    name: str
    first_line: int = 0
    last_line: int = 0

    @classmethod
    def of(cls, code: CodeType, file: str) -> Function:
        if known := _functions.get((id(code), file)):
            return known[1]
        lines = [line for _, _, line in code.co_lines() if line]
        function = cls(file, code.co_name, min(lines, default=0), max(lines, default=0))
        if len(_functions) >= _MOST_FUNCTIONS:
            _functions.clear()
        _functions[id(code), file] = code, function
        return function

    def holds(self, question: Question) -> bool:
        # The question may name the file as another host has it.
        if (os.path.basename(self.file), self.name) != (os.path.basename(question.file), question.function):
            return False
        return self.name == MODULE or self.first_line <= question.line <= self.last_line


class Scope(NamedTuple):
    """The variables that a function sees."""

    function: Function
    line: int  # where it stands; 0 once it has returned
    local: Mapping[str, object]
    module: Mapping[str, object]


def answer(questions: Iterable[Question], scopes: Sequence[Scope]) -> list[Reading]:
    """Answer each question from the first scope that holds its line. Those without one get no answer."""
    readings = []
    for question in questions:
        scope = _scope_for(question, scopes)
        if scope is None:
            continue
        # A warning, such as NumPy's for a division by zero, would land in the program's own output.
        action = f"read {question.expression or question.function}"
        with tolerate(action, Exception), silenced():
            if question.expression:
                readings.append(_Evaluation(question, scope).reading())
            else:
                readings.append(_all_scalars(question, scope))
    return readings


def possible_questions(scopes: Sequence[Scope]) -> list[Question]:
    """Return all that a diagnosis could ask of these scopes, for a rank that may be gone before it is asked.

    Of too many conditions, those nearest to where each function stands are kept.
    """
    for_scalars = []
    distances: dict[Question, int] = {}
    for scope in scopes:
        function = scope.function
        for_scalars.append(Question(function.file, function.name, function.first_line))
        for question in conditions_of(function):
            distances[question] = abs(question.line - (scope.line or function.last_line))
    nearest = sorted(distances, key=distances.__getitem__)[:_MOST_UNASKED]
    return [*nearest, *for_scalars]


def conditions_of(function: Function) -> list[Question]:
    """Return a question for each expression that steers a function, without those of the functions inside it."""
    definition = _definition(function)
    if definition is None:
        return []
    questions = []
    pending = list(ast.iter_child_nodes(definition))
    while pending:
        node = pending.pop()
        if expression := steering_expression(node):
            is_iterable = isinstance(node, ast.For | ast.AsyncFor | ast.comprehension)
            text = ast.unparse(expression)
            questions.append(Question(function.file, function.name, expression.lineno, text, is_iterable))
        if not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)
    return questions


def _definition(function: Function) -> ast.AST | None:
    tree = parse("".join(linecache.getlines(function.file)))
    if function.name == MODULE:
        return tree
    innermost = None
    for node in ast.walk(tree):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        if node.name == function.name and spans(node, function.last_line):
            innermost = node
    return innermost


def _scope_for(question: Question, scopes: Sequence[Scope]) -> Scope | None:
    for scope in scopes:
        if scope.function.holds(question):
            return scope
    return None


def _all_scalars(question: Question, scope: Scope) -> Reading:
    """Read a function's numbers, lengths and shapes, the latest variables first."""
    found: list[tuple[str, str]] = []
    for name, value in reversed(list(scope.local.items())):
        if len(found) >= _MOST_SCALARS:
            break
        if not NOT_THE_USERS.fullmatch(name):
            found += scalars(name, stand_in(value, depth=1), depth=1)
    return Reading(question, scope.line, values=dict(found[:_MOST_SCALARS]))


class _Evaluation:
    """Evaluates a condition, and each part of it, on stand-ins for the variables that it names."""

    def __init__(self, question: Question, scope: Scope) -> None:
        self._question, self._line = question, scope.line
        self._tree = ast.parse(question.expression, mode="eval").body
        self._literals = {node.value for node in ast.walk(self._tree) if isinstance(node, ast.Constant)}
        self._values: dict[str, str] = {}
        self._attributes: dict[str, str] = {}

        functions = _BUILTINS
        if question.is_iterable:
            functions = _BUILTINS | _AROUND_ITERABLES
        self._namespace: dict[str, object] = {"__builtins__": functions}
        known = ChainMap(dict(scope.local), dict(scope.module))
        copies: dict[int, object] = {}  # by id, so that `is` holds
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Name) and node.id in known:
                value = known[node.id]
                if id(value) not in copies:
                    copies[id(value)] = stand_in(value)
                self._namespace[node.id] = copies[id(value)]

    def reading(self) -> Reading:
        self._collect(self._tree)
        measure = "len" if self._question.is_iterable else "bool"
        outcome = self._evaluate(f"{measure}({self._question.expression})")
        return Reading(self._question, self._line, text_of(outcome), self._values, self._attributes)

    def _evaluate(self, source: str) -> object:
        try:
            return eval(source, dict(self._namespace))
        except Exception:  # it needs more than a stand-in can give
            return StandIn({})

    def _collect(self, node: ast.AST) -> None:
        """Note the value of each largest part of the expression that names one."""
        source = ast.unparse(node)
        if _names_a_value(node, source):
            value = self._evaluate(source)
            if text := text_of(value, self._literals):
                self._values[source] = text
                return
            self._attributes.update(islice(scalars(source, value, depth=2), _MOST_SCALARS))
        for child in ast.iter_child_nodes(node):
            self._collect(child)


def _names_a_value(node: ast.AST, source: str) -> bool:
    """Whether it is such as `step`, `args.every`, `sizes[0]`, `len(batch)` or `comm.Get_rank()`."""
    if isinstance(node, ast.Call):
        return not node.args or source.startswith("len(")
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
