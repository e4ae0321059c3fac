"""Be late before MPI's sends and after its completed calls: those of mpi4py, and those of mpi4jax inside programs."""

from __future__ import annotations

import contextlib
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

from allranks.rank.probes.delays.moments import Delayer
from allranks.rank.probes.delays.schedule import Moment
from allranks.rank.probes.mpi.observers import MethodCall
from allranks.rank.probes.mpi.probe import MpiProbe
from allranks.rank.probes.recorder import Recorder
from allranks.runtimes import calls
from allranks.trace.records import COUNT_AT

_CLASSES = ("Comm", "Intracomm", "Intercomm", "Topocomm", "Cartcomm", "Request", "Prequest", "File", "Win")
# By method: whether its result says that a request is complete. A loop of tests that fail has no fixed length.
_TESTS: dict[str, Callable[[Any], object]] = {
    "Test": bool,
    "Testall": bool,
    "Testsome": bool,
    "Testany": lambda result: result[1],
    "testany": lambda result: result[1],
    "test": lambda result: result[0],
    "testall": lambda result: result[0],
    "testsome": lambda result: result[0],
}


def _hands_over(name: str) -> bool:
    call = calls.find(name)
    return call is not None and call.hands_over


def _blocks(name: str) -> bool:
    if name == "Clone":  # mpi4jax makes one in the middle of whatever it first traces
        return False
    call = calls.find(name)
    return call is not None and call.awaits_completion


class MpiDelays:
    """An `MpiObserver` that tells `Delayer` of the moments around MPI's calls."""

    def __init__(self, delays: Delayer, recorder: Recorder) -> None:
        self._delays, self._ring = delays, recorder.rings["mpi.ring"]
        self._records = 0

    def install(self, probe: MpiProbe) -> None:
        probe.observers.add(self)
        probe.around_calls_in_programs(self._in_program)

    def methods(self) -> Iterator[tuple[type, str]]:
        for class_name in _CLASSES:
            cls = getattr(sys.modules["mpi4py.MPI"], class_name)
            for name in vars(cls):
                if name in _TESTS or _hands_over(name) or _blocks(name):
                    yield cls, name

    def around(self, call: MethodCall) -> object:
        if _hands_over(call.name):
            self._delays.here(Moment.SEND)
        result = call.proceed()
        if _has_completed(call.name, result):
            self._note_progress()
            self._delays.here(Moment.CALL)
        return result

    def _in_program(self, name: str, places: list[tuple[str, int, str]], has_ended: bool) -> None:
        lines = tuple((file, line) for file, line, _ in places)
        with contextlib.suppress(KeyboardInterrupt):  # it cannot pass through C, and the program's next call is refused
            if has_ended:
                self._note_progress()
                self._delays.at(Moment.CALL, lines)
            elif _hands_over(name):
                self._delays.at(Moment.SEND, lines)

    def _note_progress(self) -> None:
        """A call that involves no other rank, as on COMM_SELF, leaves no record and holds off no timeout."""
        [records] = struct.unpack_from("<Q", self._ring.memory, COUNT_AT)
        if records != self._records:
            self._records = records
            self._delays.communicated()


def _has_completed(name: str, result: object) -> bool:
    """Whether the method that gave this result has seen an operation to its end."""
    if name in _TESTS:
        return bool(_TESTS[name](result))
    return _blocks(name)
