"""Choose what to read at each launch, and write the digests.

Small inputs are seen at every launch. A hook on each weight would slow every step, so large ones are seen only where a
launch takes JAX's Python path. We send the launches there that `schedule` calls thorough.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from msgspec.structs import replace

from allranks.arrays.digests import is_copied
from allranks.arrays.leaves import is_host_data, is_jax_array, is_sharded, plain_array, portable
from allranks.guard.protocol import NO_VALUES, ValueDigests
from allranks.log import tolerate
from allranks.probes.jax import jax_private
from allranks.probes.jax.programs import Program
from allranks.probes.jax.values import schedule
from allranks.probes.jax.values.host_data import HostData
from allranks.probes.jax.values.reader import SMALL, Reader, Readings, Shard, is_key, shards_of, size_of
from allranks.probes.recorder import Recorder
from allranks.trace.entries import Digests, Problem, Role
from allranks.trace.records import digest

_TINY = 16  # elements of an array on the devices, such as a step count
_MOST_WATCHED = 32  # inputs of one program
_MOST_RESULTS = 8
_MOST_DISPUTES = 3  # of one program in a cell; each holds its ranks for a diagnosis
_MOST_SURPRISES = 8  # in a cell

_OVER_BUDGET = (
    "Some large replicated inputs were not compared between ranks at their launch, since the budget for that was used "
    "up. In a notebook, `%ranks compare` does that."
)
_THINNED_OUT = (
    "After {count:,} launches of a program, the trace holds the digests of its small inputs for ever fewer launches. "
    "A passing difference between two of those goes unseen."
)


@dataclass(slots=True)
class Check:
    """What was read for one launch."""

    entry: Digests  # still without digests
    program: Program
    inputs: Mapping[int, object]
    is_thorough: bool
    found: Readings = field(default_factory=list)


class ValueChecks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.host_data = HostData(self._note_host_array)
        self._reader = Reader(lambda: self._note(_OVER_BUDGET))
        self._enabled = False
        # By the program's signature, in this cell:
        self._launches: Counter[int] = Counter()
        self._disputes: Counter[int] = Counter()
        self._up_to_date: set[int] = set()  # checked thoroughly since a large array last came from the host
        self._surprises = 0
        self._notes: set[str] = set()
        self._deferred: list[tuple[Digests, list[Shard]]] = []
        self._current: Check | None = None  # of the launch that is in progress, or was refused

    def begin_cell(self) -> None:
        enabled = self._recorder.checks_values
        if self._launches or enabled != self._enabled:
            jax_private.forget_dispatch()
        self._enabled, self._surprises, self._current = enabled, 0, None
        for each in (self._launches, self._disputes, self._up_to_date, self._notes, self._deferred):
            each.clear()
        self._reader.begin_cell()

    def choose_inputs(self, program: Program, inputs: Sequence[object]) -> None:
        """Decide, at a launch on the Python path, which inputs C++ dispatch must show us."""
        shared = [index for index, value in enumerate(inputs) if _is_shared(value)] if self._enabled else []
        small = sorted((i for i in shared if _is_small(inputs[i])), key=lambda i: is_jax_array(inputs[i]))
        program.watched = frozenset(small[:_MOST_WATCHED])
        program.has_large_inputs = len(shared) > len(program.watched)

    def before(self, program: Program, inputs: Mapping[int, object], position: int, site: int) -> ValueDigests:
        """Returns the vote. `inputs` has all of them on the Python path, and else the watched ones."""
        self._current = None
        if not self._enabled:
            return NO_VALUES
        if self._deferred:
            self.read_deferred(wait=False)
        signature = program.signature
        number = self._launches[signature] = self._launches[signature] + 1
        if program.has_large_inputs and schedule.is_thorough(number + 1):
            jax_private.forget_dispatch()
        is_thorough = signature not in self._up_to_date or schedule.is_thorough(number)
        if not (is_thorough or program.watched):
            return NO_VALUES
        self._up_to_date.add(signature)
        is_due = is_thorough or self._is_written(number, program)
        votes = self._recorder.guarded and self._disputes[signature] < _MOST_DISPUTES
        if not (is_due or votes):
            return NO_VALUES
        entry = Digests(self._recorder.cell, program.group, position, signature, program.operation, site, number)
        check = self._current = Check(entry, program, inputs, is_thorough)
        vote = NO_VALUES
        with tolerate("read the inputs of a launch", Exception), jax.transfer_guard("allow"):
            vote = self._read_inputs(check)
        if is_due:
            self._write(entry, check.found)
            check.found = []
        return vote if votes else NO_VALUES

    def dispute(self) -> None:
        """The guard holds the launch, since digests differ. The diagnosis decides if that is more than rounding."""
        check = self._current
        assert check
        self._disputes[check.program.signature] += 1
        self._write(check.entry, check.found)
        self._recorder.note(replace(check.entry, is_disputed=True))

    def refused_input(self, position: int, index: int, bounds: str) -> np.ndarray | None:
        check = self._current
        if check is None or check.entry.position != position or index not in check.inputs:
            return None
        shards = shards_of(check.inputs[index], index, Role.INPUT)
        return next((portable(np.array(shard.data)) for shard in shards if shard.bounds == bounds), None)

    def after(self, results: Sequence[object]) -> None:
        check, self._current = self._current, None
        if not (check and check.is_thorough):
            return
        # A key that comes out differs if the one that went in did.
        small = sorted((size, i) for i, size in enumerate(map(size_of, results)) if size <= SMALL)
        wanted = (i for _, i in small if _has_copies(results[i]) and not is_key(results[i]))
        found: Readings = []
        later: list[Shard] = []
        with tolerate("read the results of a launch", Exception), jax.transfer_guard("allow"):
            for index in itertools.islice(wanted, _MOST_RESULTS):
                found += self._reader.read(results[index], index, Role.RESULT, later) or []
        self._write(check.entry, found)
        self._defer(check.entry, later)

    def read_deferred(self, *, wait: bool) -> None:
        """Only wait once all launches have finished."""
        while self._deferred and (wait or all(shard.data.is_ready() for shard in self._deferred[0][1])):
            entry, shards = self._deferred.pop(0)
            with tolerate("read a copy of an array", Exception), jax.transfer_guard("allow"):
                self._write(entry, self._reader.read_copies(shards))

    def _read_inputs(self, check: Check) -> ValueDigests:
        """Returns the vote. Whether an array is ready differs from rank to rank, so arrays get a vote of their own."""
        inputs, is_complete = check.inputs, True
        on_host: list[tuple[int, str]] = []
        on_device: list[tuple[int, str]] = []
        later: list[Shard] = []
        for index in self._indices_to_read(check):
            found = self._reader.read(inputs[index], index, Role.INPUT, later if check.is_thorough else None)
            check.found += found or []
            voted = [(index, each.value) for role, each in found or () if role == Role.INPUT and not each.shard]
            if is_jax_array(inputs[index]):
                on_device += voted
                is_complete &= found is not None
            else:
                on_host += voted
        self._defer(check.entry, later)
        if check.entry.number == 1:
            for index, value in inputs.items():
                if value in self.host_data and is_sharded(value) and size_of(value):
                    check.found += self._reader.read_own_shards(value, index)
        return digest(on_host), digest(on_device) if is_complete else 0

    def _indices_to_read(self, check: Check) -> list[int]:
        inputs = check.inputs
        if not check.is_thorough:
            return sorted(check.program.watched & inputs.keys())
        shared = sorted((i for i in inputs if _is_shared(inputs[i])), key=lambda i: (size_of(inputs[i]), i))
        most = schedule.most_arrays(len(check.program.ranks))
        if len(shared) > most:
            self._note(_OVER_BUDGET)
        return shared[:most]

    def _is_written(self, number: int, program: Program) -> bool:
        if schedule.is_written(number, len(program.ranks)):
            return True
        if not self._recorder.guarded and _THINNED_OUT not in self._notes:
            self._note(_THINNED_OUT, count=schedule.written_in_full(len(program.ranks)))
        return False

    def _note_host_array(self, array: Any) -> None:
        """Weights that are restored halfway through a run deserve a thorough check."""
        if self._up_to_date and self._surprises < _MOST_SURPRISES and is_copied(array) and not _is_small(array):
            self._surprises += 1
            self._up_to_date.clear()
            jax_private.forget_dispatch()

    def _defer(self, entry: Digests, shards: list[Shard]) -> None:
        if shards:
            self._deferred.append((entry, shards))

    def _write(self, entry: Digests, found: Readings) -> None:
        """One line for each role. Ranks that agree then write the same lines, which a reader keeps only once."""
        by_role = defaultdict(list)
        for role, each in found:
            by_role[role].append(each)
        for role, digests in by_role.items():
            self._recorder.note(replace(entry, role=role, digests=tuple(digests)))

    def _note(self, text: str, **details: int) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._recorder.note(Problem(text.format(**details), self._recorder.cell))


def _has_copies(value: object) -> bool:
    return is_copied(plain_array(value))


def _is_shared(value: Any) -> bool:
    """JAX takes a value of one host for the same on all."""
    if is_jax_array(value) and not plain_array(value).is_fully_addressable:
        return _has_copies(value)
    return (is_jax_array(value) or is_host_data(value)) and size_of(value) > 0


def _is_small(value: object) -> bool:
    return size_of(value) <= (_TINY if is_jax_array(value) else SMALL)
