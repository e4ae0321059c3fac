"""Follow mpi4py's reductions and broadcasts from their start to their completion, and have them sketched."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from mpi4py import MPI

from allranks.protocol.checks import Rerun
from allranks.rank.probes import frames
from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.mpi.known_sites import KnownSites
from allranks.rank.probes.mpi.mpi_private import reduction_name
from allranks.rank.probes.mpi.numbers import contents, nudges
from allranks.rank.probes.mpi.numbers.contents import Arrays, SketchedValue
from allranks.rank.probes.mpi.numbers.writing import CallWriter, OpenCall, Signature
from allranks.rank.probes.mpi.observers import MethodCall, MpiObservers
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.rank.probes.sketchbook import sketchbook_of
from allranks.runtimes import calls
from allranks.runtimes.calls import Form, Purpose
from allranks.trace.entries.base import at_line
from allranks.trace.entries.cells import Problem
from allranks.verbose import tolerate

_FOLLOWED = ("Allreduce", "Reduce", "Bcast")
_STATE_NUDGED_AT = (0, 2, 8)  # among the calls. At the first, the state may be yet to be built, or all zeros.
_UNREAD = "--numbers could not read the data of {name}{where}, so that is not compared."


@dataclass(slots=True)
class _Collective:
    """A call with its arguments sorted out. A persistent request starts the same one many times."""

    signature: Signature
    site: int
    has_result: bool  # on this rank
    sent: Any
    received: Any  # the buffer

    @property
    def is_pickled(self) -> bool:
        return self.signature.name[0].islower()


@dataclass(slots=True)
class _Started:
    request: MPI.Request  # it must live, since we know it by its id
    collective: _Collective
    call: OpenCall


class ReductionWatch:
    """An `MpiObserver` that is on only during cells with --numbers."""

    def __init__(self, recorder: Recorder, patches: Patches, observers: MpiObservers, sites: KnownSites) -> None:
        self._recorder, self._observers, self._sites = recorder, observers, sites
        self._book = sketchbook_of(recorder)
        self._hooks = Patches()
        patches.on_undo(self._hooks.undo)
        self._writer = CallWriter(self._book)
        self._persistent: ByArray[_Collective] = ByArray()  # by request
        self._started: dict[int, _Started] = {}  # by the id of the request
        self._unread: set[str] = set()
        self._handlers: dict[str, Callable[[MethodCall], object]] = {}
        self._is_nudged, self._last_call = False, sys.maxsize

    def begin_cell(self) -> None:
        rerun = self._recorder.checks.rerun or Rerun()
        self._is_nudged = rerun.is_nudged
        self._last_call = sys.maxsize if rerun.last_mpi_call is None else rerun.last_mpi_call
        self._book.begin_cell()
        self._writer = CallWriter(self._book)
        self._observers.add(self)
        self._hooks.on_undo(lambda: self._observers.remove(self))
        self._hooks.on_import("mpi4jax", lambda: self._recorder.attempt("mpi4jax", self._install_in_programs))

    def end_cell(self) -> None:
        self._hooks.undo()
        self._writer.write(at_end=True)
        self._started.clear()
        self._unread.clear()
        self._sites.forget()

    def _install_in_programs(self) -> None:
        from allranks.rank.probes.mpi.numbers import programs

        programs.install(self._hooks, self._recorder, self._add_from_program)

    def _add_from_program(self, call: OpenCall) -> None:
        recorder = self._recorder
        if recorder.checks.numbers and not (recorder.replaying or recorder.looking):
            self._writer.add(call)

    def methods(self) -> Iterator[tuple[type, str]]:
        by_form = {Form.BLOCKING: self._blocking, Form.NONBLOCKING: self._nonblocking, Form.PERSISTENT: self._prepare}
        by_purpose = {Purpose.START: self._start_again, Purpose.WAIT: self._complete, Purpose.TEST: self._complete}
        for cls in (MPI.Comm, MPI.Request, MPI.Prequest):
            for name in vars(cls):
                function = calls.find_method(cls, name)
                if function and function.base in _FOLLOWED:
                    self._handlers[name] = by_form[function.form]
                    yield cls, name
                elif function and function.purpose in by_purpose:
                    self._handlers[name] = by_purpose[function.purpose]
                    yield cls, name

    def around(self, call: MethodCall) -> object:
        """Other threads' calls have no order that two runs share."""
        if self._recorder.looking or get_ident() != self._recorder.thread or self._book.is_full:
            return call.proceed()
        result = self._handlers[call.name](call)
        if self._book.mpi_calls > self._last_call and not self._started:
            self._last_call = sys.maxsize  # the script may clean up with further calls
            sys.exit()
        return result

    # The forms of a call

    def _blocking(self, call: MethodCall) -> object:
        collective = self._collective(call)
        if collective is None:
            return call.proceed()
        begun = self._begin(collective)
        result = self._finish(collective, begun, call.proceed())
        self._writer.add(begun)
        return result

    def _nonblocking(self, call: MethodCall) -> object:
        collective = self._collective(call)
        if collective is None:
            return call.proceed()
        begun = self._begin(collective)
        request = call.proceed()
        self._follow(request, collective, begun)
        return request

    def _prepare(self, call: MethodCall) -> object:
        request = call.proceed()
        if collective := self._collective(call):
            self._persistent[request] = collective
        return request

    def _start_again(self, call: MethodCall) -> object:
        starting = []
        for request in _requests_of(call):
            if collective := self._persistent.get(request):
                starting.append(_Started(request, collective, self._begin(collective)))
        result = call.proceed()
        for each in starting:
            self._follow(each.request, each.collective, each.call)
        return result

    def _follow(self, request: Any, collective: _Collective, begun: OpenCall) -> None:
        self._started[id(request)] = _Started(request, collective, begun)
        self._writer.add(begun)

    def _complete(self, call: MethodCall) -> object:
        result = call.proceed()
        if self._started:
            for request in _requests_of(call):
                if id(request) in self._started and _is_complete(request):
                    started = self._started.pop(id(request))
                    self._finish(started.collective, started.call)
            self._writer.write()
        return result

    # One call

    def _collective(self, call: MethodCall) -> _Collective | None:
        """None between two groups of ranks, and where mpi4py will say that the arguments are wrong."""
        comm: Any = call.owner
        arguments = call.arguments()
        root, reduction = arguments.get("root", 0), ""
        if not comm or comm.is_inter or not hasattr(root, "__index__"):
            return None
        name = call.name.lower()
        if "reduce" in name:
            reduction = reduction_name(arguments.get("op", MPI.SUM))
        root = None if "allreduce" in name else int(root)
        received = arguments.get("recvbuf", arguments.get("buf"))
        sent = arguments.get("sendbuf", arguments.get("sendobj"))
        if sent is None or sent is MPI.IN_PLACE:
            sent = received
        signature = Signature(call.name, reduction, root, comm.size)
        return _Collective(signature, self._sites.without_data(()), root is None or root == comm.rank, sent, received)

    def _begin(self, collective: _Collective) -> OpenCall:
        begun = OpenCall(collective.signature, collective.site)
        if collective.signature.reduction:
            begun.inputs = self._sketched(collective, collective.sent)
        return begun

    def _finish(self, collective: _Collective, begun: OpenCall, result: object = None) -> object:
        """Returns what the program is to get in place of `result`."""
        if self._is_nudged:
            with tolerate("nudge a reduction", ValueError, BufferError, Exception):
                result = self._nudge(collective, result)
        begun.results = ()
        if collective.has_result:
            begun.results = self._sketched(collective, result if collective.is_pickled else collective.received)
        return result

    def _nudge(self, collective: _Collective, result: object) -> object:
        if self._book.mpi_calls in _STATE_NUDGED_AT:
            nudges.nudge_variables()
        if collective.signature.reduction not in nudges.ROUNDING:
            return result
        if collective.is_pickled:
            return nudges.nudged_object(result)
        for _, array in contents.in_buffer(collective.received):
            nudges.nudge_in_place(array)
        return result

    def _sketched(self, collective: _Collective, data: object) -> list[SketchedValue]:
        # A buffer may be on a GPU. If the arguments are wrong, mpi4py will say how.
        with tolerate("sketch a message", ValueError, BufferError, Exception):
            return contents.sketched(_numbers_in(collective, data))
        problem = _UNREAD.format(name=collective.signature.name, where=at_line(next(iter(frames.current()), None)))
        if problem not in self._unread:
            self._unread.add(problem)
            self._recorder.note(Problem(problem, self._recorder.cell))
        return []


def _numbers_in(collective: _Collective, data: object) -> Arrays:
    arrays = contents.in_object(data) if collective.is_pickled else contents.in_buffer(data)
    if collective.signature.reduction:
        return arrays
    return [(path, array) for path, array in arrays if not contents.may_be_text(array.dtype)]


def _requests_of(call: MethodCall) -> Sequence[Any]:
    if isinstance(call.owner, MPI.Request):
        return [call.owner]
    requests = call.arguments().get("requests")
    return requests if isinstance(requests, Sequence) else ()


def _is_complete(request: MPI.Request) -> bool:
    """A persistent request outlives its completion, and any other becomes null."""
    return not request or (isinstance(request, MPI.Prequest) and request.Get_status())
