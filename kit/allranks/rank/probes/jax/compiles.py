"""Record when JAX traces and compiles, and why it does so again."""

from __future__ import annotations

import inspect
import re
import weakref
from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from types import CodeType
from typing import Any, NamedTuple

import jax

from allranks.rank.probes import frames, jax_frames
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.jax.private import compiler
from allranks.rank.probes.jax.signatures import Signature
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.base import Frame
from allranks.trace.records import Flag, Kind, State
from allranks.trace.tables import Operation
from allranks.verbose import tolerate

_KINDS = {
    "jaxpr_trace_duration": Kind.TRACE,
    "jaxpr_to_mlir_module_duration": Kind.TRACE,
    "backend_compile_duration": Kind.COMPILE,
}


class _Stage(NamedTuple):
    """Tracing, lowering or compiling, while it is under way."""

    serial: int
    is_tracing: bool


class _LatestCall(NamedTuple):
    signature: Signature
    reason: str = ""  # why the function is being compiled
    is_new: bool = False  # whether for the first time


class Compiles:
    """Listens to JAX's monitoring events, and compares each jitted function's arguments with its previous ones."""

    def __init__(self, recorder: Recorder, sites: Sites, after_lowering: list[Callable[[], None]]) -> None:
        self._recorder, self._sites = recorder, sites
        self._open: dict[int, list[_Stage]] = defaultdict(list)  # by thread
        self._last: weakref.WeakKeyDictionary[object, _LatestCall] = weakref.WeakKeyDictionary()  # by function
        self._after_lowering = after_lowering

    def install(self, patches: Patches) -> None:
        jax.monitoring.register_scalar_listener(self._started)
        jax.monitoring.register_event_time_span_listener(self._ended)
        patches.on_undo(lambda: compiler.unregister_listeners(self._started, self._ended))

    def open_record(self) -> int:
        """The serial of what this thread is compiling, or 0."""
        stages = self._open[get_ident()]
        if not stages or self._is_inspection():
            return 0
        return stages[-1].serial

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
        site = self._sites.line()
        serial = recorder.ring.append(
            kind, State.ENTERED, flags, recorder.cell, recorder.operation(operation), site, thread=thread
        )
        self._open[thread].append(_Stage(serial, is_tracing=event.endswith("trace_duration")))
        self._note_stages(thread)

    def _ended(self, event: str, start: float, end: float, **details: object) -> None:
        thread = get_ident()
        if event.rpartition("/")[2] not in _KINDS or not self.open_record():
            return
        self._recorder.ring.advance(self._open[thread].pop().serial, State.DONE)
        self._note_stages(thread)
        if event.endswith("module_duration"):
            for action in self._after_lowering:
                action()

    def _is_inspection(self) -> bool:
        """Whether the user compiles this at the prompt, which is no part of the cell."""
        recorder = self._recorder
        return recorder.looking and not recorder.replaying and get_ident() == recorder.thread

    def _note_stages(self, thread: int) -> None:
        self._recorder.vitals.note_compiling(thread, bool(self._open[thread]))
        if any(stage.is_tracing for stage in self._open[thread]):
            self._recorder.tracing.add(thread)
        else:
            self._recorder.tracing.discard(thread)

    def _explain(self, name: str, kind: int) -> Operation:
        """Describe the function that is being compiled, and how its arguments differ from the last call's."""
        call = jax_frames.jit_call_in_progress()
        if call is None:
            return Operation(name)
        now = Signature.of(call)
        before, reason, is_new = self._last.get(call.function, _LatestCall(now, is_new=True))
        if changes := now.changes_since(before):  # without any, this is the next stage of the same compilation
            reason = changes
        if kind == Kind.COMPILE:  # the last stage
            self._last[call.function] = _LatestCall(now)
        else:
            self._last[call.function] = _LatestCall(now, reason, is_new)
        code = code_of(call.function)
        if code is None:
            return Operation(name, reason=reason, user=False, is_new=is_new)
        if name == jax_frames.PMAP_WRAPPER:
            name = code.co_name
        is_users = frames.is_users(code.co_filename)
        is_within_reach = is_users or jax_frames.jit_is_called_by_user()
        definition = None
        if is_within_reach and not jax_frames.is_in_jax(code.co_filename):
            definition = Frame(code.co_filename, code.co_firstlineno, code.co_name, user=is_users)
        return Operation(name, reason=reason, user=is_users, definition=definition, is_new=is_new)


def code_of(function: Any) -> CodeType | None:
    """The code of the function that lies under partials and decorators, or of a callable object."""
    function = inspect.unwrap(getattr(function, "func", function))
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
