"""Write the sketches of MPI's calls in the order in which the calls began, which is the same on all ranks."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.arrays.spelling import shape_of
from allranks.rank.probes.mpi.numbers.contents import SketchedValue
from allranks.rank.probes.sketchbook import Sketchbook
from allranks.trace.entries.numbers import SketchedArray, SketchedFunction
from allranks.trace.privacy import public_path

_MOST_WAITING = 10_000  # behind a request that nobody completes
_MOST_FUNCTIONS = 10_000


class Signature(NamedTuple):
    """What all ranks of a call have in common. `SketchedFunction` explains the fields."""

    name: str
    reduction: str
    root: int | None
    ranks: int


@dataclass(slots=True)
class OpenCall:
    signature: Signature
    site: int
    inputs: Sequence[SketchedValue] = ()
    results: Sequence[SketchedValue] | None = None  # until it is complete; only the root has any of a rooted call


class CallWriter:
    """Serves one cell. The calls of mpi4jax come from other threads."""

    def __init__(self, book: Sketchbook) -> None:
        self._book = book
        self._lock = threading.Lock()
        self._waiting: deque[OpenCall] = deque()
        self._functions: dict[Hashable, int] = {}

    def add(self, call: OpenCall) -> None:
        self._waiting.append(call)
        self.write()

    def write(self, *, at_end: bool = False) -> None:
        """Write the calls before the first that is not complete."""
        waiting = self._waiting
        with self._lock:
            while waiting and (waiting[0].results is not None or at_end or len(waiting) > _MOST_WAITING):
                call = waiting.popleft()
                values = [*call.inputs, *(call.results or ())]
                rows = np.array([value.row for value in values], np.float64)
                self._book.add_mpi(self._function(call, values), call.site, rows)

    def _function(self, call: OpenCall, values: Sequence[SketchedValue]) -> int:
        key = call.signature, len(call.inputs), *[(value.path, value.dtype, value.shape) for value in values]
        if key not in self._functions:
            if len(self._functions) > _MOST_FUNCTIONS:
                self._functions.clear()
            name, reduction, root, ranks = call.signature
            inputs, results = _arrays("contribution", call.inputs), _arrays("result", call.results or ())
            entry = SketchedFunction(0, name, inputs, results, ranks, is_mpi=True, reduction=reduction, root=root)
            self._functions[key] = self._book.function(entry)
        return self._functions[key]


def _arrays(name: str, values: Sequence[SketchedValue]) -> tuple[SketchedArray, ...]:
    return tuple(SketchedArray(public_path(name + value.path), shape_of(value)) for value in values)
