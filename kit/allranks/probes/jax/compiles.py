"""Record when JAX traces and compiles, and why it does so again."""

from __future__ import annotations

import inspect
import re
import weakref
from collections import defaultdict
from collections.abc import Callable
from threading import get_ident

import jax

from allranks.arrays.spelling import shape_of, sharding_of
from allranks.log import tolerate
from allranks.probes import frames
from allranks.probes.callsite.sites import Sites
from allranks.probes.jax import jax_private
from allranks.probes.jax.jax_private import JitCall
from allranks.probes.patching import Patches
from allranks.probes.recorder import Recorder
from allranks.trace.entries import Operation
from allranks.trace.records import Flag, Kind, State

_KINDS = {
    "jaxpr_trace_duration": Kind.TRACE,
    "jaxpr_to_mlir_module_duration": Kind.TRACE,
    "backend_compile_duration": Kind.COMPILE,
}
_MOST_CHANGES = 3

Signature = dict[str, tuple[str, str]]  # by argument: its shape or static value, and its sharding


class Compiles:
    """Listens to JAX's monitoring events, and compares each jitted function's arguments with its previous ones."""

    def __init__(self, recorder: Recorder, sites: Sites, after_lowering: list[Callable[[], None]]) -> None:
        self._recorder, self._sites = recorder, sites
        self._open: dict[int, list[tuple[int, bool]]] = defaultdict(list)  # by thread: serial, and whether it traces
        self._last: weakref.WeakKeyDictionary[object, tuple[Signature, str]] = weakref.WeakKeyDictionary()
        self._after_lowering = after_lowering

    def install(self, patches: Patches) -> None:
        jax.monitoring.register_scalar_listener(self._started)
        jax.monitoring.register_event_time_span_listener(self._ended)
        patches.on_undo(lambda: jax_private.unregister_listeners(self._started, self._ended))

    def forget(self) -> None:
        self._last.clear()

    def _started(self, event: str, value: float, **details: object) -> None:
        kind = _KINDS.get(event.rpartition("/")[2])
        if not kind:
            return
        recorder, thread = self._recorder, get_ident()
        name = re.sub(r"^(?:jit|pmap)\((.*)\)$", r"\1", str(details.get("fun_name", "?")))
        operation = Operation(name)
        with tolerate("say why a function is compiled", Exception):  # it runs the user's own __repr__
            operation = self._explain(name)
        flags = recorder.flags() & Flag.BACKGROUND
        site = self._sites.here()[0]
        serial = recorder.ring.append(
            kind, State.ENTERED, flags, recorder.cell, recorder.operation(operation), site, thread=thread
        )
        self._open[thread].append((serial, event.endswith("trace_duration")))
        self._note_tracing(thread)

    def _ended(self, event: str, start: float, end: float, **details: object) -> None:
        thread = get_ident()
        if event.rpartition("/")[2] in _KINDS and self._open[thread]:
            self._recorder.ring.advance(self._open[thread].pop()[0], State.DONE)
            self._note_tracing(thread)
            if event.endswith("module_duration"):
                for action in self._after_lowering:
                    action()

    def _note_tracing(self, thread: int) -> None:
        if any(tracing for _, tracing in self._open[thread]):
            self._recorder.tracing.add(thread)
        else:
            self._recorder.tracing.discard(thread)

    def _explain(self, name: str) -> Operation:
        call = jax_private.jit_call_in_progress()
        if call is None:
            return Operation(name)
        now = _signature(call)
        before, reason = self._last.get(call.function, (now, ""))
        if now != before:  # otherwise this is the next stage of the same compilation
            reason = _changes(before, now)
        self._last[call.function] = now, reason
        code = getattr(inspect.unwrap(getattr(call.function, "func", call.function)), "__code__", None)
        return Operation(name, reason=reason, user=bool(code and frames.is_users(code.co_filename)))


def _signature(call: JitCall) -> Signature:
    try:
        parameters = inspect.signature(call.function).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):
        names = []
    names += [f"args[{index}]" for index in range(len(names), len(call.args))]
    static = {*call.static_names, *(names[index] for index in call.static_positions if index < len(call.args))}
    signature: Signature = {}
    for name, value in [*zip(names, call.args), *call.kwargs.items()]:
        if name in static:
            signature[f"static argument {name}"] = repr(value)[:80], ""
            continue
        for path, leaf in jax.tree_util.tree_leaves_with_path(value):
            signature[f"argument {name}{jax.tree_util.keystr(path)}"] = shape_of(leaf), sharding_of(leaf)
    return signature


def _changes(before: Signature, now: Signature) -> str:
    changes = []
    for name in {**before, **now}:
        old, new = before.get(name, ("absent", "")), now.get(name, ("absent", ""))
        if old != new:
            part = 1 if old[0] == new[0] else 0  # the sharding is shown only where the shape stayed
            changes.append(f"{name} was {old[part]} and is now {new[part]}")
    more = f"; and {len(changes) - _MOST_CHANGES} more" if len(changes) > _MOST_CHANGES else ""
    return "; ".join(changes[:_MOST_CHANGES]) + more
