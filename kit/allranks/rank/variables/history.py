"""Keep the numbers that the user's functions held at a recorded rank's latest calls.

Without the guard nothing holds a rank at its divergence: it may run far ahead, or die in the call. So the rank copies
its numbers before each call, into memory that it shares with its agent. They reach the trace only as answers.
"""

from __future__ import annotations

import mmap
import numbers
import os
import resource
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from time import monotonic, time_ns
from types import CodeType, FrameType, ModuleType
from typing import Any

import msgspec

from allranks.rank.probes import frames
from allranks.rank.probes.frames import variables
from allranks.rank.variables.allowance import TimeAllowance
from allranks.rank.variables.answers import MODULE, Function, Scope
from allranks.rank.variables.standins import StandIn, attributes_of, has_attributes, of_length
from allranks.trace.writing.live import anonymous_file

_SLOTS = 512
_SLOT_SIZE = 4096
_HEADER = struct.Struct("<qI")  # the time, and the length of what follows: 0 from a call on that was not copied
_MOST_ATTRIBUTES = 64
_LARGEST_INT = 2**63 - 1
_MOST_CACHED = 1024

_encode = msgspec.msgpack.Encoder().encode


@dataclass(slots=True)
class _Plan:
    """What to copy of a function besides its own variables. It holds while `other_names` stay undefined."""

    code: CodeType
    function: Function
    global_names: list[str]
    other_names: list[str]  # of attributes, built-ins, and globals that are yet to be defined


# By id, which must not be reused. A class may define ==, and the hash of code is slow.
_plans: dict[int, _Plan] = {}
_without_numbers: dict[int, type] = {}  # classes, such as those of arrays and texts


class _Summary(msgspec.Struct, array_like=True):
    """A collection's length, or the numbers among an object's attributes."""

    length: int | None
    attributes: dict[str, bool | int | float | _Summary | None]


_Copy = bool | int | float | _Summary | None
_Copies = dict[str, _Copy]


class _ScopeCopy(msgspec.Struct, array_like=True):
    function: Function
    line: int
    local: _Copies
    module: _Copies


class HistoryWriter:
    """The rank's side. Where calls follow each other too fast for its allowance of time, it leaves gaps."""

    def __init__(self) -> None:
        self._slots = _SLOTS
        largest_file, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if largest_file != resource.RLIM_INFINITY:  # `ulimit -f` holds for anonymous files too
            self._slots = max(1, min(_SLOTS, largest_file // _SLOT_SIZE))
        self.fd = anonymous_file()
        os.ftruncate(self.fd, self._slots * _SLOT_SIZE)
        self._memory = mmap.mmap(self.fd, 0)
        self.thread = threading.get_ident()  # the rank's main one
        self._allowance = TimeAllowance()
        self._count = 0
        self._gap_ends = 0.0  # on the monotonic clock

    def before_call(self) -> None:
        """Copy the numbers on the stack, if it is the main thread's and there is time for that."""
        began = monotonic()
        if began < self._gap_ends or threading.get_ident() != self.thread:
            return
        if began < self._allowance.due:
            self._write(b"")
            self._gap_ends = self._allowance.due
            return
        try:
            data = _encode(_copy_stack(sys._getframe(1)))
        except Exception:  # such as a dict that another thread changes
            data = b""
        if len(data) > _SLOT_SIZE - _HEADER.size:
            data = b""
        self._write(data)
        self._allowance.spend(began)

    def _write(self, data: bytes) -> None:
        slot = _HEADER.pack(time_ns(), len(data)) + data
        start = self._count % self._slots * _SLOT_SIZE
        self._memory[start : start + len(slot)] = slot
        self._count += 1


class HistoryReader:
    """The agent's side. It needs no help from the rank, which may be frozen or dead."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def scopes_at(self, moment: int) -> list[Scope]:
        """Return the scopes at the last call before a moment, innermost first. Empty if that call has no copy."""
        memory = os.pread(self._fd, _SLOTS * _SLOT_SIZE, 0)
        latest, data = 0, b""
        for start in range(0, len(memory), _SLOT_SIZE):
            written, length = _HEADER.unpack_from(memory, start)
            if latest < written <= moment:
                latest = written
                data = memory[start + _HEADER.size : start + _HEADER.size + length]
        try:
            copies = msgspec.msgpack.decode(data, type=list[_ScopeCopy])
        except ValueError:  # a gap, or a slot that is being written
            return []
        return [Scope(each.function, each.line, _stand_ins(each.local), _stand_ins(each.module)) for each in copies]


def _copy_stack(innermost: FrameType) -> list[_ScopeCopy]:
    copies = []
    frame: FrameType | None = innermost
    while frame is not None:
        file = frame.f_code.co_filename
        if file == frames.BOUNDARY:
            break
        if frames.is_users(file):
            copies.append(_copy_scope(frame))
        frame = frame.f_back
    return copies


def _copy_scope(frame: FrameType) -> _ScopeCopy:
    namespace = frame.f_globals
    plan = _plans.get(id(frame.f_code))
    if plan is None or not namespace.keys().isdisjoint(plan.other_names):
        plan = _make_plan(frame)
    line = frame.f_lineno or 0
    named_globals = _copy_named(namespace, plan.global_names)
    if plan.function.name == MODULE:
        return _ScopeCopy(plan.function, line, named_globals, {})
    local = variables(frame)
    if named_globals:
        for name in local:  # a local variable that has no copy must not be taken for the global of its name
            named_globals.pop(name, None)
    return _ScopeCopy(plan.function, line, _copy_named(local, local), named_globals)


def _make_plan(frame: FrameType) -> _Plan:
    code, namespace = frame.f_code, frame.f_globals
    names = [name for name in code.co_names if name in namespace and not _is_library(namespace[name])]
    others = [name for name in code.co_names if name not in namespace]
    if len(_plans) >= _MOST_CACHED:
        _plans.clear()
    plan = _plans[id(code)] = _Plan(code, Function.of(code, frames.file_of(frame)), names, others)
    return plan


def _is_library(value: object) -> bool:
    return type(value) is ModuleType and not has_attributes(value)


def _copy_named(values: Mapping[str, Any], names: Iterable[str], enters_objects: bool = True) -> _Copies:
    """Copy numbers and lengths. This reads no text and no array, and touches no device."""
    copies: _Copies = {}
    for name in names:
        value = values.get(name, ...)
        kind = type(value)
        if kind is int:
            if -_LARGEST_INT <= value <= _LARGEST_INT:
                copies[name] = value
        elif kind is float or kind is bool or value is None:
            copies[name] = value
        elif kind is list or kind is dict or kind is set:
            copies[name] = _Summary(len(value), {})
        elif id(kind) in _without_numbers:
            continue
        elif convert := _converter_of_numpy_scalar(kind):
            copies[name] = convert(value)
        elif callable(value) or kind.__module__ == "numpy" or not (kind is ModuleType or has_attributes(value)):
            if len(_without_numbers) >= _MOST_CACHED:
                _without_numbers.clear()
            _without_numbers[id(kind)] = kind
        elif enters_objects:
            attributes = attributes_of(value)
            if inner := _copy_named(attributes, islice(attributes, _MOST_ATTRIBUTES), enters_objects=False):
                copies[name] = _Summary(None, inner)
    return copies


def _converter_of_numpy_scalar(kind: type) -> Callable[[Any], bool | int | float] | None:
    if kind.__module__ != "numpy":
        return None
    if kind.__name__ == "float64":
        return float
    if kind.__name__ == "bool":
        return bool
    if kind.__name__.startswith(("int", "uint")):
        return int
    if issubclass(kind, numbers.Real) and kind.__name__.startswith("float"):
        return lambda value: float(str(value))  # with the digits that a live rank would show
    return None


def _stand_ins(copies: Mapping[str, _Copy]) -> dict[str, object]:
    stand_ins: dict[str, object] = {}
    for name, copy in copies.items():
        if not isinstance(copy, _Summary):
            stand_ins[name] = copy
        elif copy.length is None:
            stand_ins[name] = StandIn(_stand_ins(copy.attributes))
        else:
            stand_ins[name] = of_length(copy.length)
    return stand_ins
