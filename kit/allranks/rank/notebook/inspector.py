"""Answer the notebook's questions about a rank's variables, between cells. None of this launches a collective."""

from __future__ import annotations

import ast
import contextlib
import itertools
import signal
import threading
import traceback
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from IPython.core.completer import provisionalcompleter
from IPython.utils.capture import capture_output

from allranks.arrays import copies, inspection, leaves, pieces
from allranks.errors import AllranksError, Refused
from allranks.protocol import variables
from allranks.rank.notebook import expressions
from allranks.rank.notebook.baseline import Baseline
from allranks.rank.notebook.pushed import Pushed
from allranks.rank.probes.tracer import Tracer
from allranks.rank.supervised.interrupts import interruptible
from allranks.rank.supervised.requests import answers

_MOST_COMPLETIONS = 1000


class Inspector:
    """Answers the requests of `protocol.variables`."""

    def __init__(self, shell: Any, tracer: Tracer) -> None:
        self._shell, self._tracer = shell, tracer
        self._pushed = Pushed(shell.user_ns)
        self.baseline = Baseline(shell.user_ns)
        self.failing: dict[str, object] = {}  # the local variables where the last cell failed

    def _leaves(self, expression: str, wanted: Literal["public", "everything"] = "public") -> variables.Leaves[object]:
        if not expression:
            return leaves.walk(leaves.user_variables(self._shell) | self.failing, "arrays")
        values, errors = {}, []
        for name, part in expressions.parts(expression).items():
            try:
                values[name] = self._evaluate(part)
            except AllranksError as error:
                if isinstance(error.__context__, KeyboardInterrupt):
                    raise
                errors.append(str(error))
        if errors and not values:
            raise AllranksError(errors[0])
        found = leaves.walk(values, wanted)
        return variables.Leaves(found.by_path, found.cut_short, (*errors, *self._namespace.remarks(expression)))

    @property
    def _namespace(self) -> expressions.Namespace:
        return expressions.Namespace(self._shell.user_ns, self.failing)

    def _evaluate(self, tree: ast.expr) -> object:
        with self._running_users_code():
            return self._namespace.evaluate(tree)

    @contextlib.contextmanager
    def _running_users_code(self) -> Iterator[None]:
        try:
            with self._tracer.looking(), interruptible():
                yield
        except Refused:
            raise AllranksError(
                "This expression needs a collective. Compute it in an %%allranks cell, then look."
            ) from None
        except (Exception, KeyboardInterrupt) as error:
            raise AllranksError(traceback.format_exception_only(error)[-1].strip()) from None

    @contextlib.contextmanager
    def _at_a_keystroke(self, seconds: float) -> Iterator[None]:
        """Run the user's code briefly and silently. Nobody would know to interrupt a property that never ends."""
        timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        with self._running_users_code(), capture_output():
            timer.start()
            try:
                yield
            finally:
                timer.cancel()

    @answers(variables.GetLayouts)
    def layouts(self, request: variables.GetLayouts) -> variables.Leaves[variables.LeafLayout]:
        found = self._leaves(request.expression)
        layouts = {path: inspection.layout_of(leaf) for path, leaf in found.by_path.items()}
        return variables.Leaves(layouts, found.cut_short, found.remarks)

    @answers(variables.GetSummaries)
    def summaries(self, request: variables.GetSummaries) -> variables.Leaves[variables.Summary]:
        found = self._leaves(request.expression, "everything")
        return variables.Leaves(inspection.summaries(found.by_path), found.cut_short, found.remarks)

    @answers(variables.GetLocalValues)
    def local_values(self, request: variables.GetLocalValues) -> variables.Leaves[np.ndarray]:
        found = self._leaves(request.expression, "everything").by_path
        return variables.Leaves({path: leaves.local_values(found[path]) for path in request.paths}, [])

    @answers(variables.GetPiece)
    def piece(self, request: variables.GetPiece) -> variables.Leaves[variables.Piece]:
        expression = request.expression
        piece = pieces.piece_of(self._evaluate(expressions.parse(expression)), expression)
        return variables.Leaves({expression: piece}, [], tuple(self._namespace.remarks(expression)))

    @answers(variables.Assign)
    def assign(self, request: variables.Assign) -> None:
        with self._running_users_code():
            for name in self._pushed.assign(request):
                self.failing.pop(name, None)  # or it would hide what was just pushed

    @answers(variables.GetStates)
    def states(self, request: variables.GetStates) -> variables.Leaves[variables.VariableState]:
        namespace = self._shell.user_ns
        with self._tracer.looking():
            states = {name: inspection.state_of(namespace[name]) for name in request.names if name in namespace}
        return variables.Leaves(states, [])

    @answers(variables.GetChanges)
    def changes(self, request: variables.GetChanges) -> variables.Leaves[variables.VariableChange]:
        return variables.Leaves(self.baseline.changes(), [])

    @answers(variables.Pack)
    def pack(self, request: variables.Pack) -> bytes:
        return copies.pack(request.name, self._shell.user_ns[request.name])

    @answers(variables.Unpack)
    def unpack(self, request: variables.Unpack) -> None:
        namespace = self._shell.user_ns
        namespace[request.name] = copies.unpack(request.name, request.packed, namespace.get(request.name))

    @answers(variables.Complete)
    def complete(self, request: variables.Complete) -> list[variables.Completion]:
        with self._at_a_keystroke(request.seconds), provisionalcompleter():
            found = self._shell.Completer.completions(request.code, len(request.code))
            first = itertools.islice(found, _MOST_COMPLETIONS)
            return [variables.Completion(each.start, each.text, each.type or "") for each in first]

    @answers(variables.Describe)
    def describe(self, request: variables.Describe) -> dict[str, str]:
        with self._at_a_keystroke(request.seconds):
            return dict(self._shell.object_inspect_mime(request.name, request.detail))
