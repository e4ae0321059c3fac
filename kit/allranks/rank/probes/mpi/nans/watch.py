"""Stop a rank at the call of mpi4py that would send a NaN.

Since the NaN never leaves, no other rank can pass it on: each rank that stops has made its own, and no clock is needed
to tell the root from its echoes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from allranks.arrays.spelling import shape_of
from allranks.errors import Refused
from allranks.rank.probes import frames
from allranks.rank.probes.execution import REFUSAL_TEXT
from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.mpi.nans import floats
from allranks.rank.probes.mpi.nans.floats import Tally
from allranks.rank.probes.mpi.nans.outgoing import OutgoingCall
from allranks.rank.probes.mpi.observers import MethodCall, MpiObservers, parameters_of
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.runtimes import calls
from allranks.trace.entries.base import at_line
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.nans import NanMessage
from allranks.verbose import tolerate

_CLASSES = (MPI.Comm, MPI.Intracomm, MPI.Topocomm, MPI.Win, pkl5.Comm)
_NOTHING_TO_SEND = ("Recv_init", "Precv_init", "Barrier_init")
_REDUCTIONS = {"Allreduce", "Reduce", "Scan", "allreduce", "reduce", "scan"}  # whose results are looked at
_NO_FLOATS = Tally()
_UNREAD = "--nans could not read the data of {name}{where}, so a rank that passes on a NaN from there would be blamed."


class MessageWatch:
    """An `MpiObserver` that is on only during cells with --nans, so that it costs the others nothing."""

    def __init__(self, recorder: Recorder, patches: Patches, observers: MpiObservers) -> None:
        self._recorder, self._observers = recorder, observers
        self._hooks = Patches()
        patches.on_undo(self._hooks.undo)
        self._is_on = False
        self._numbers = itertools.count(1)
        self._has_noted = False
        self._unread: set[str] = set()
        self._persistent: ByArray[list[OutgoingCall]] = ByArray()  # by request: what each start of it sends

    def begin_cell(self) -> None:
        self._numbers, self._has_noted = itertools.count(1), False
        self._unread.clear()
        if self._is_on != self._recorder.checks.nans:
            self._is_on = self._recorder.checks.nans
            self._hooks.undo()
            if self._is_on:
                self._install()

    def _install(self) -> None:
        self._observers.add(self)
        self._hooks.on_undo(lambda: self._observers.remove(self))
        self._hooks.on_import("mpi4jax", lambda: self._recorder.attempt("mpi4jax", self._install_in_programs))

    def _install_in_programs(self) -> None:
        from allranks.rank.probes.mpi.nans import programs

        programs.install(self._hooks, self._recorder, self._note)

    def methods(self) -> Iterator[tuple[type, str]]:
        for cls in _CLASSES:
            for name in vars(cls):
                function = calls.find_method(cls, name)
                if function and function.sends_data:
                    yield cls, name
        for name in _NOTHING_TO_SEND:
            yield MPI.Comm, name
        yield MPI.Prequest, "Start"
        yield MPI.Prequest, "Startall"

    def around(self, call: MethodCall) -> object:
        if call.name in _NOTHING_TO_SEND:
            request = call.proceed()
            self._persistent[request] = []
            return request
        if self._recorder.looking:
            return call.proceed()
        if call.name == "Start":
            self._check_request(call.owner)
        elif call.name == "Startall":
            for request in call.arguments().get("requests", ()):
                self._check_request(request)
        elif call.args or parameters_of(call.method)[0] in call.kwargs:  # it has been given data
            return self._send(call)
        return call.proceed()

    def _send(self, sending: MethodCall) -> object:
        """Working out which floats a call sends takes ten times as long as a small call. Mostly all are finite."""
        name, args = sending.name, sending.args
        if name.endswith("_init"):
            request = sending.proceed()
            self._persistent[request] = [_outgoing(sending)]
            return request
        number, sent = next(self._numbers), _NO_FLOATS
        if not _sends_only_finite(name, args):
            sent = self._check(_outgoing(sending), number)
        result = sending.proceed()
        if name in _REDUCTIONS and not _gave_only_finite(name, args, result):
            call = _outgoing(sending)
            reduced = self._tally(name, lambda: call.reduced(result))
            if reduced.nans:
                self._stop(call, number, reduced, is_received=True, sent_infinity=sent.has_infinity)
        return result

    def _check_request(self, request: object) -> None:
        prepared = self._persistent.get(request)
        if prepared is None:
            self._note_unread("a request that is partitioned, or was made without --nans, and starts")
            return
        for call in prepared:
            self._check(call, next(self._numbers))

    def _check(self, call: OutgoingCall, number: int) -> Tally:
        sent = self._tally(call.name, call.sent)
        if sent.nans:
            self._stop(call, number, sent)
        return sent

    def _tally(self, name: str, read: Callable[[], list[np.ndarray]]) -> Tally:
        # A buffer may be on a GPU. If the arguments are wrong, mpi4py will say how.
        with tolerate("look for NaNs in a message", ValueError, BufferError, Exception):
            return floats.tally(read())
        self._note_unread(name)
        return _NO_FLOATS

    def _stop(
        self, call: OutgoingCall, number: int, found: Tally, *, is_received: bool = False, sent_infinity: bool = False
    ) -> None:
        """Note the NaNs that were found in a call's data, and refuse it."""
        entry = NanMessage(
            self._recorder.cell,
            call=call.name,
            data=shape_of(call.data),
            frames=frames.current(),
            number=number,
            nans=found.nans,
            size=found.size,
            first=found.first,
            is_received=is_received,
            sent_infinity=sent_infinity,
        )
        self._note(entry)
        raise Refused(f"{REFUSAL_TEXT}, since its data holds a NaN")

    def _note(self, entry: NanMessage) -> None:
        if not self._has_noted:
            self._has_noted = True
            self._recorder.note(entry)

    def _note_unread(self, name: str) -> None:
        if name not in self._unread:
            self._unread.add(name)
            where = at_line(next(iter(frames.current()), None))
            self._recorder.note(Problem(_UNREAD.format(name=name, where=where), self._recorder.cell))


def _sends_only_finite(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a glance at the arguments shows that. This and the next say no if in doubt."""
    if not args:
        return False
    if name[0].islower():
        return floats.is_finite_object(args[0])
    if args[0] is MPI.IN_PLACE and len(args) > 1:
        return floats.is_finite_buffer(args[1])
    return floats.is_finite_buffer(args[0])


def _gave_only_finite(name: str, args: tuple[Any, ...], result: object) -> bool:
    if name[0].islower():
        return floats.is_finite_object(result)
    return len(args) > 1 and floats.is_finite_buffer(args[1])


def _outgoing(sending: MethodCall) -> OutgoingCall:
    function = calls.find(sending.name)
    assert function
    data_first = {parameters_of(sending.method)[0]: None} | sending.arguments()
    return OutgoingCall(sending.owner, sending.name, function, data_first)
