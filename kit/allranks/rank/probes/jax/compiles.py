"""Record when JAX traces and compiles, and why it does so again."""

from __future__ import annotations

import inspect
import itertools
import os
import re
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from types import CodeType
from typing import Any

import jax

from allranks.rank.probes import frames
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.jax.private import compiler, jax_frames
from allranks.rank.probes.jax.signatures import Signature
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries import Frame
from allranks.trace.records import Flag, Kind, State
from allranks.trace.tables import Operation
from allranks.verbose import tolerate

_KINDS = {
    "jaxpr_trace_duration": Kind.TRACE,
    "jaxpr_to_mlir_module_duration": Kind.TRACE,
    "backend_compile_duration": Kind.COMPILE,
}
_JAX = os.path.dirname(jax.__file__) + os.sep


class Compiles:
    """Listens to JAX's monitoring events, and compares each jitted function's arguments with its previous ones."""

    def __init__(self, recorder: Recorder, sites: Sites, after_lowering: list[Callable[[], None]]) -> None:
        self._recorder, self._sites = recorder, sites
        self._open: dict[int, list[tuple[int, bool]]] = defaultdict(list)  # by thread: serial, and whether it traces
        # By function: its latest arguments, why it is being compiled, and whether for the first time.
        self._last: weakref.WeakKeyDictionary[object, tuple[Signature, str, bool]] = weakref.WeakKeyDictionary()
        self._after_lowering = after_lowering

    def install(self, patches: Patches) -> None:
        jax.monitoring.register_scalar_listener(self._started)
        jax.monitoring.register_event_time_span_listener(self._ended)
        patches.on_undo(lambda: compiler.unregister_listeners(self._started, self._ended))

    def open_record(self) -> int:
        """The serial of what this thread is compiling, or 0."""
        stages = self._open[get_ident()]
        return stages[-1][0] if stages and not self._is_inspection() else 0

    def forget(self) -> None:
        self._last.clear()

    def _started(self, event: str, value: float, **details: object) -> None:
        kind = _KINDS.get(event.rpartition("/")[2])
        if not kind or self._is_inspection():
            return
        recorder, thread = self._recorder, get_ident()
        name = re.sub(r"^(?:jit|pmap)\((.*)\)$", r"\1", str(details.get("fun_name", "?")))
        operation = Operation(name)
        with tolerate("say why a function is compiled", Exception):  # it runs the user's own __eq__
            operation = self._explain(name, kind)
        flags = recorder.flags() & Flag.BACKGROUND
        site = self._sites.here()[0]
        serial = recorder.ring.append(
            kind, State.ENTERED, flags, recorder.cell, recorder.operation(operation), site, thread=thread
        )
        self._open[thread].append((serial, event.endswith("trace_duration")))
        self._note_tracing(thread)

    def _ended(self, event: str, start: float, end: float, **details: object) -> None:
        thread = get_ident()
        if event.rpartition("/")[2] in _KINDS and self._open[thread] and not self._is_inspection():
            self._recorder.ring.advance(self._open[thread].pop()[0], State.DONE)
            self._note_tracing(thread)
            if event.endswith("module_duration"):
                for action in self._after_lowering:
                    action()

    def _is_inspection(self) -> bool:
        """What the user compiles at the prompt is no part of the cell."""
        recorder = self._recorder
        return recorder.looking and not recorder.replaying and get_ident() == recorder.thread

    def _note_tracing(self, thread: int) -> None:
        if any(tracing for _, tracing in self._open[thread]):
            self._recorder.tracing.add(thread)
        else:
            self._recorder.tracing.discard(thread)

    def _explain(self, name: str, kind: int) -> Operation:
        call = jax_frames.jit_call_in_progress()
        if call is None:
            return Operation(name)
        now = Signature.of(call)
        before, reason, is_new = self._last.get(call.function, (now, "", True))
        reason = now.changes_since(before) or reason  # without any, this is the next stage of the same compilation
        is_last_stage = kind == Kind.COMPILE
        self._last[call.function] = (now, "", False) if is_last_stage else (now, reason, is_new)
        code = code_of(call.function)
        is_users = bool(code and frames.is_users(code.co_filename))
        definition = None
        if code and not code.co_filename.startswith(_JAX) and (is_users or _is_called_by_user()):
            definition = Frame(code.co_filename, code.co_firstlineno, code.co_name, user=is_users)
        name = code.co_name if code and name == "_fun" else name  # pmap calls every program so
        return Operation(name, reason=reason, user=is_users, definition=definition, is_new=is_new)


def code_of(function: Any) -> CodeType | None:
    """Of the function that lies under partials and decorators, or of a callable object."""
    function = inspect.unwrap(getattr(function, "func", function))
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _is_called_by_user() -> bool:
    """As in `jax.jit(model.apply)(x)`. What a library compiles for its own use is beyond the user's reach."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = itertools.dropwhile(lambda file: not file.endswith("pjit.py"), files)
    return frames.is_users(next((file for file in callers if not file.startswith((_JAX, frames.PACKAGE))), "<none>"))
