"""Choose what to read at each launch, and vote on it.

Small inputs are seen at every launch. A hook on each weight would slow every step, so large ones are seen only where a
launch takes JAX's Python path. We send the launches there that `schedule` calls thorough.
"""

from __future__ import annotations

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from allranks.arrays.leaves import is_copied, is_host_data, is_jax_array, is_sharded, plain_array, portable
from allranks.guard.protocol import NO_VALUES, ValueDigests
from allranks.rank.probes.jax.private import dispatching, keys
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.values import schedule
from allranks.rank.probes.jax.values.backlog import Backlog, Launch, Snapshots
from allranks.rank.probes.jax.values.host_data import HostData
from allranks.rank.probes.jax.values.own_values import OwnValues
from allranks.rank.probes.jax.values.reader import SMALL, Reader, Readings, Shard, shards_of, size_of
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries import Digests, Problem, Role
from allranks.trace.records import digest
from allranks.verbose import tolerate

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


class _Check(NamedTuple):
    launch: Launch
    inputs: Mapping[int, object]
    is_thorough: bool
    unwritten: Snapshots  # those of a launch that the trace would leave out
    has_keys: bool = False


class ValueChecks:
    """`wake` must see to it that `backlog.work_off` is soon called."""

    def __init__(self, recorder: Recorder, wake: Callable[[], None]) -> None:
        self._recorder, self._wake = recorder, wake
        self.host_data = HostData(self._note_host_array)
        self.own_values = OwnValues(self.host_data)
        self._reader = Reader(lambda: self._note(_OVER_BUDGET))
        self.backlog = Backlog(recorder, self._reader.read_copies)
        self._enabled = False
        self._current: _Check | None = None  # of the launch that is in progress, or was refused
        self._surprises = 0
        self._notes: set[str] = set()
        # By the program's signature, in this cell:
        self._launches: Counter[int] = Counter()
        self._disputes: Counter[int] = Counter()
        self._up_to_date: set[int] = set()  # checked thoroughly since a large array last came from the host

    def install(self, patches: Patches) -> None:
        self.host_data.install(patches)
        self.own_values.install(patches)
        keys.install(patches)

    def begin_cell(self) -> None:
        enabled = self._recorder.checks.values
        if self._launches or enabled != self._enabled:
            dispatching.forget_dispatch()
        self._enabled, self._surprises, self._current = enabled, 0, None
        for each in (self._launches, self._disputes, self._up_to_date, self._notes, self.backlog):
            each.clear()
        self._reader.begin_cell()
        self.own_values.begin_cell()

    def choose_inputs(self, program: Program, inputs: Sequence[object]) -> None:
        """Decide, at a launch on the Python path, which inputs C++ dispatch must show us."""
        shared = [i for i, value in enumerate(inputs) if self._enabled and _is_shared(value)]
        shared = [i for i in shared if _role(program, i, inputs[i]) == Role.INPUT]
        small = sorted((i for i in shared if _is_small(inputs[i])), key=lambda i: is_jax_array(inputs[i]))
        program.watched = tuple(sorted(small[:_MOST_WATCHED]))
        program.has_large_inputs = len(shared) > len(program.watched)

    def before(self, program: Program, inputs: Mapping[int, object], position: int, site: int) -> ValueDigests:
        """Returns the vote. `inputs` has all of them on the Python path, and else the watched ones."""
        self._current = None
        if not self._enabled:
            return NO_VALUES
        signature = program.signature
        number = self._launches[signature] = self._launches[signature] + 1
        if program.has_large_inputs and number + 1 in schedule.THOROUGH:
            dispatching.forget_dispatch()
        is_thorough = signature not in self._up_to_date or number in schedule.THOROUGH
        if not (is_thorough or program.watched):
            return NO_VALUES
        launch = Launch(self._recorder.cell, program.group, position, signature, program.operation, site, number)
        votes = self._recorder.guarded and self._disputes[signature] < _MOST_DISPUTES
        with tolerate("read the inputs of a launch", Exception):
            vote = self._read_all(launch, program, inputs) if is_thorough else self._glance(launch, program, inputs)
            return vote if votes else NO_VALUES
        return NO_VALUES

    def dispute(self) -> None:
        """The guard holds the launch, since votes differ. The diagnosis decides whether that is more than rounding."""
        assert self._current
        launch = self._current.launch
        self._disputes[launch.signature] += 1
        self.backlog.snapshots.append((launch, self._current.unwritten))
        self.backlog.work_off()
        self._recorder.note(Digests(*launch, is_disputed=True))

    def refused_input(self, position: int, index: int, bounds: str) -> np.ndarray | None:
        check = self._current
        if check is None or check.launch.position != position or index not in check.inputs:
            return None
        shards = shards_of(check.inputs[index], index, Role.INPUT)
        return next((portable(np.array(shard.data)) for shard in shards if shard.bounds == bounds), None)

    def after(self, results: Sequence[object]) -> None:
        check, self._current = self._current, None
        if not (check and check.is_thorough):
            return
        small = sorted((size, i) for i, size in enumerate(map(size_of, results)) if size <= SMALL)
        # A key that comes out differs if the one that went in did.
        wanted = (
            i for _, i in small if _has_copies(results[i]) and not (check.has_keys and keys.has_key_type(results[i]))
        )
        readings: Readings = []
        later: list[Shard] = []
        with tolerate("read the results of a launch", Exception), jax.transfer_guard("allow"):
            for index in itertools.islice(wanted, _MOST_RESULTS):
                readings += self._reader.read(results[index], index, Role.RESULT, later) or []
        self._write(check.launch, readings, later)

    # Whether an array is ready differs from rank to rank, so the arrays on the devices get a vote of their own.

    def _glance(self, launch: Launch, program: Program, inputs: Mapping[int, Any]) -> ValueDigests:
        """This runs at every step, so it only copies the small inputs, and votes on their bytes."""
        is_written = schedule.is_written(launch.number, len(program.ranks))
        if not (is_written or self._recorder.guarded):
            self._note(_THINNED_OUT, count=schedule.written_in_full(len(program.ranks)))
            return NO_VALUES
        snapshots: Snapshots = []
        on_host, on_device, is_complete = 1, 1, True
        for index in program.watched:
            value = inputs.get(index)
            if is_host_data(value):
                data = np.array(value)
                on_host = zlib.crc32(data.tobytes(), on_host)
            elif value is not None and value.is_ready():
                with jax.transfer_guard("allow"):
                    data = np.array(value.addressable_data(0))
                on_device = zlib.crc32(data.tobytes(), on_device)
            else:
                is_complete = False
                continue
            snapshots.append((index, data))
        self._current = _Check(launch, inputs, False, [] if is_written else snapshots)
        if is_written:
            self.backlog.snapshots.append((launch, snapshots))
            self._wake()
        return on_host, on_device if is_complete else 0

    def _read_all(self, launch: Launch, program: Program, inputs: Mapping[int, object]) -> ValueDigests:
        self._up_to_date.add(launch.signature)
        roles = {index: _role(program, index, value) for index, value in inputs.items()}
        self._current = _Check(launch, inputs, True, [], has_keys=Role.KEY in roles.values())
        shared = sorted((i for i in inputs if _is_shared(inputs[i])), key=lambda i: (size_of(inputs[i]), i))
        most = schedule.most_arrays(len(program.ranks))
        if len(shared) > most:
            self._note(_OVER_BUDGET)
        later: list[Shard] = []
        with jax.transfer_guard("allow"):
            by_input = {index: self._reader.read(inputs[index], index, roles[index], later) for index in shared[:most]}
            readings = [reading for own in by_input.values() for reading in own or ()]
            for index, value in inputs.items() if launch.number == 1 else ():
                if value in self.host_data and is_sharded(value) and size_of(value):
                    readings += self._reader.read_own_shards(value, index)
        self._write(launch, readings, later)
        on_host = [own for index, own in by_input.items() if not is_jax_array(inputs[index])]
        on_device = [own for index, own in by_input.items() if is_jax_array(inputs[index])]
        return _vote_on(on_host), _vote_on(on_device)

    def _write(self, launch: Launch, readings: Readings, later: list[Shard]) -> None:
        self.backlog.write(launch, readings)
        if later:
            self.backlog.copies.append((launch, later))
            self._wake()

    def _note_host_array(self, array: Any) -> None:
        """Weights that are restored halfway through a run deserve a thorough check."""
        if self._up_to_date and self._surprises < _MOST_SURPRISES and is_copied(array) and not _is_small(array):
            self._surprises += 1
            self._up_to_date.clear()
            dispatching.forget_dispatch()

    def _note(self, text: str, **details: int) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._recorder.note(Problem(text.format(**details), self._recorder.cell))


def _vote_on(inputs: list[Readings | None]) -> int:
    """Only whole arrays are the same on all members. 0 if an input could not be read."""
    if None in inputs:
        return 0
    readings = (reading for own in inputs for reading in own or ())
    return digest([(each.index, each.value) for role, each in readings if role == Role.INPUT and not each.shard])


def _role(program: Program, index: int, value: object) -> str:
    is_key = keys.has_key_type(value) if program.keys is None else index in program.keys
    return Role.KEY if is_key else Role.INPUT


def _has_copies(value: object) -> bool:
    return is_copied(plain_array(value))


def _is_shared(value: Any) -> bool:
    """JAX takes a value of one host for the same on all."""
    if is_jax_array(value) and not plain_array(value).is_fully_addressable:
        return _has_copies(value)
    return (is_jax_array(value) or is_host_data(value)) and size_of(value) > 0


def _is_small(value: Any) -> bool:
    if is_jax_array(value):
        return size_of(value) <= _TINY and bool(value.is_fully_replicated)
    return size_of(value) <= SMALL
