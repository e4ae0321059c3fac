"""Write the sketches of `--numbers` to the trace, for JAX's launches and MPI's calls alike."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.numbers import STOPPED, SketchedFunction, Sketches
from allranks.trace.records import digest

_MOST_BYTES = 96 << 20  # in a rank's life. As text they fill half of its journal, which must have room for the rest.
_BYTES_OF_ENTRY = 100
_FULL = STOPPED + " after {calls:,} calls, since the sketches take {size} MiB. Later ones are not compared."


@functools.cache
def sketchbook_of(recorder: Recorder) -> Sketchbook:
    """The one that all probes of a rank share."""
    return Sketchbook(recorder)


class Sketchbook:
    """Numbers a cell's calls and sketches, and keeps them within a budget."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._bytes = 0
        self._cell = -1
        self._functions: set[int] = set()
        self.calls = 0  # written in this cell
        self.sketches = 0
        self.mpi_calls = 0

    def begin_cell(self) -> None:
        """A script comes to JAX and to MPI one after the other, so this may be called twice."""
        if self._cell == self._recorder.cell:
            return
        self._cell, self.calls, self.sketches = self._recorder.cell, 0, 0
        self.mpi_calls = 0
        self._functions.clear()
        if self._recorder.checks.numbers and self.is_full:
            self._say_full()

    @property
    def is_full(self) -> bool:
        return self._bytes >= _MOST_BYTES

    def is_last(self, call: int) -> bool:
        """Whether `diff` has seen enough after this call, so that the script is to end there."""
        rerun, identity = self._recorder.checks.rerun, self._recorder.identity
        return bool(rerun and identity and rerun.last_calls.get(identity.rank) == call)

    def function(self, function: SketchedFunction) -> int:
        """Give a function its id, and write it unless this cell has it."""
        key = digest(function)
        if key not in self._functions:
            self._functions.add(key)
            self._recorder.note(replace(function, id=key))
        return key

    def add(
        self,
        function: int,
        site: int,
        rows: np.ndarray,
        inputs: Sequence[int] = (),
        built_at: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Write a call. `Sketches` explains the arguments; `rows` are float32 or float64."""
        if self.is_full:
            return
        numbers = np.array(inputs, "<i4").tobytes()
        entry = Sketches(function, site, self.sketches, rows.tobytes(), numbers, rows.itemsize == 8, tuple(built_at))
        self.calls += 1
        self.sketches += len(rows)
        self._write(entry)

    def add_mpi(self, function: int, site: int, rows: np.ndarray) -> None:
        """Write a call of MPI. These are numbered apart, since they may come in the middle of a launch."""
        if not self.is_full:
            self.mpi_calls += 1
            self._write(Sketches(function, site, self.mpi_calls - 1, rows.tobytes(), is_wide=True))

    def _write(self, entry: Sketches) -> None:
        self._recorder.status.add_in_bulk([entry])
        self._bytes += _BYTES_OF_ENTRY + len(entry.rows) + len(entry.inputs)
        if self.is_full:
            self._say_full()

    def _say_full(self) -> None:
        text = _FULL.format(calls=self.calls + self.mpi_calls, size=_MOST_BYTES >> 20)
        self._recorder.note(Problem(text, self._recorder.cell))
