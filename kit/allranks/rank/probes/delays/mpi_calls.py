"""Be late before MPI's sends and after its completed calls: those of mpi4py, and those of mpi4jax inside programs."""

from __future__ import annotations

import contextlib
import functools
import struct
import sys
from collections.abc import Callable
from typing import Any

from allranks.rank.probes.delays.delays import Delays
from allranks.rank.probes.delays.schedule import Moment
from allranks.rank.probes.mpi import mpi_private
from allranks.rank.probes.mpi.probe import MpiProbe
from allranks.rank.probes.patching import Patches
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
    """Install it after the probe, so that the rank sleeps outside the records of its calls."""

    def __init__(self, delays: Delays, recorder: Recorder) -> None:
        self._delays, self._ring = delays, recorder.rings["mpi.ring"]
        self._records = 0

    def install(self, patches: Patches, probe: MpiProbe) -> None:
        for class_name in _CLASSES:
            cls = getattr(sys.modules["mpi4py.MPI"], class_name)
            for name in list(vars(cls)):
                if name in _TESTS or _hands_over(name) or _blocks(name):
                    mpi_private.replace_method(patches, cls, name, functools.partial(self._wrap, name))
        probe.around_calls_in_programs(self._in_program)

    def _wrap(self, name: str, method: Callable[..., object]) -> Callable[..., object]:
        sends, blocks, is_complete = _hands_over(name), _blocks(name), _TESTS.get(name)

        @functools.wraps(method)
        def call(*args: object, **kwargs: object) -> object:
            if sends:
                self._delays.here(Moment.SEND)
            result = method(*args, **kwargs)
            if blocks or (is_complete and is_complete(result)):
                self._note_progress()
                self._delays.here(Moment.CALL)
            return result

        return call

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
