"""Choose what to read at each launch, and vote on it.

Small inputs are seen at every launch. A hook on each weight would slow every step, so large ones are seen only where a
launch takes JAX's Python path. We send the launches there that `schedule` calls thorough.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from threading import get_ident
from typing import Any, NamedTuple

import jax
import numpy as np

from allranks.arrays.leaves import is_copied, is_host_data, is_jax_array, plain_array, portable
from allranks.guard.protocol import ValueDigests
from allranks.rank.probes.jax.completions import Completions
from allranks.rank.probes.jax.observers import JaxObserver
from allranks.rank.probes.jax.private import dispatching, keys
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.values import assertions, schedule
from allranks.rank.probes.jax.values.backlog import Backlog, CheckedLaunch, Snapshots
from allranks.rank.probes.jax.values.host_data import HostData
from allranks.rank.probes.jax.values.host_shards import HostShards
from allranks.rank.probes.jax.values.own_values import OwnValues
from allranks.rank.probes.jax.values.reader import SMALL, DigestReader, RoleDigests, Shard, shards_of, size_of
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.values import DigestRole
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
    launch: CheckedLaunch
    inputs: Mapping[int, object]
    is_thorough: bool
    unwritten: Snapshots  # those of a launch that the trace would leave out
    has_keys: bool = False


class ValueChecks(JaxObserver):
    """Digests the inputs of launches that must be equal on all ranks, and some of their results."""

    def __init__(self, recorder: Recorder, completions: Completions) -> None:
        self._recorder, self._wake = recorder, completions.wake
        self.host_data = HostData(self._note_host_array)
        self.own_values = OwnValues(self.host_data)
        self._host_shards = HostShards(recorder, completions, self.host_data)
        self._reader = DigestReader(lambda: self._note(_OVER_BUDGET))
        self.backlog = Backlog(recorder, self._reader.read_copies)
        completions.add_chore(self.backlog.work_off)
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

    def begin_cell(self) -> None:
        enabled = self._recorder.checks.values
        if self._launches or self._host_shards.has_read or enabled != self._enabled:
            dispatching.forget_dispatch()
        self._enabled, self._surprises, self._current = enabled, 0, None
        for each in (self._launches, self._disputes, self._up_to_date, self._notes, self.backlog):
            each.clear()
        self._reader.begin_cell()
        self.own_values.begin_cell()
        self._host_shards.begin_cell()

    def returned(self, error: BaseException | None) -> None:
        """Write what can be written once the cell's code has returned, or has raised `error`."""
        self.backlog.work_off()
        self._host_shards.work_off()
        if error and self._enabled:
            with tolerate("explain JAX's equality check", Exception):  # it compares any tree of the user's
                assertions.explain(error, self._recorder)

    def end_cell(self) -> None:
        """Write all the rest. Call it once all launches have finished."""
        self.backlog.work_off(wait=True)
        self._host_shards.work_off(wait=True)

    def python_launch(self, executable: Executable, program: Program | None, arguments: Sequence[object]) -> None:
        """Decide which inputs C++ dispatch must show us at later launches."""
        if self._enabled:
            self._host_shards.python_launch(executable, program, arguments)
        if program is None or not program.checks_values:
            return
        on_host, on_device, count = [], [], 0
        if self._enabled:
            for index, value in enumerate(executable.kept(arguments)):
                if not _is_shared(value) or _role(program, index, value) != DigestRole.INPUT:
                    continue
                count += 1
                if not _is_small(value):
                    continue
                if is_jax_array(value):
                    on_device.append(index)
                else:
                    on_host.append(index)
        program.watched = tuple(sorted([*on_host, *on_device][:_MOST_WATCHED]))
        program.has_large_inputs = count > len(program.watched)

    def before(self, program: Program, inputs: Mapping[int, object], position: int, site: int) -> ValueDigests | None:
        recorder = self._recorder
        if not program.checks_values or recorder.replaying:
            return None
        self._current = None
        if not self._enabled:
            return None
        signature = program.signature
        number = self._launches[signature] = self._launches[signature] + 1
        if program.has_large_inputs and number + 1 in schedule.THOROUGH:
            dispatching.forget_dispatch()
        if signature not in self._up_to_date or number in schedule.THOROUGH:
            read = self._read_all
        elif program.watched:
            read = self._glance
        else:
            return None
        launch = CheckedLaunch(
            recorder.cell, program.group, position, signature, program.operation, site, number, program.number
        )
        with tolerate("read the inputs of a launch", RuntimeError, Exception):  # one may have been deleted
            vote = read(launch, program, inputs)
            if recorder.guarded and self._disputes[signature] < _MOST_DISPUTES:
                return vote
        return None

    def disputed(self) -> None:
        """Write the launch's digests down, so that the diagnosis can tell whether they differ by more than rounding."""
        assert self._current
        launch = self._current.launch
        self._disputes[launch.signature] += 1
        self.backlog.snapshots.append((launch, self._current.unwritten))
        self.backlog.work_off()
        self._recorder.note(launch.entry(is_disputed=True))

    def refused_input(self, position: int, index: int, bounds: str) -> np.ndarray | None:
        """The shard with these bounds of an input of the launch that was refused, if that has this position."""
        check = self._current
        if check is None or check.launch.position != position or index not in check.inputs:
            return None
        for shard in shards_of(check.inputs[index], index, DigestRole.INPUT):
            if shard.bounds == bounds:
                return portable(np.array(shard.data))
        return None

    def after(self, program: Program, results: Sequence[object]) -> None:
        check = self._current
        if check is None or get_ident() != self._recorder.thread:
            return
        self._current = None
        if not check.is_thorough:
            return
        readings: RoleDigests = []
        later: list[Shard] = []
        with tolerate("read the results of a launch", RuntimeError, Exception), jax.transfer_guard("allow"):
            for index in islice(_comparable(results, skip_keys=check.has_keys), _MOST_RESULTS):
                if own := self._reader.read(results[index], index, DigestRole.RESULT, later):
                    readings += own
        self._write(check.launch, readings, later)

    # Whether an array is ready differs from rank to rank, so the arrays on the devices get a vote of their own.

    def _glance(self, launch: CheckedLaunch, program: Program, inputs: Mapping[int, Any]) -> ValueDigests | None:
        """Copy the small inputs, and vote on their bytes. It does no more, since it runs at every step."""
        is_written = schedule.is_written(launch.number, len(program.ranks))
        if not (is_written or self._recorder.guarded):
            self._note(_THINNED_OUT, count=schedule.written_in_full(len(program.ranks)))
            return None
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
        if is_written:
            self._current = _Check(launch, inputs, False, [])
            self.backlog.snapshots.append((launch, snapshots))
            self._wake()
        else:
            self._current = _Check(launch, inputs, False, snapshots)
        if not is_complete:
            on_device = 0
        return on_host, on_device

    def _read_all(self, launch: CheckedLaunch, program: Program, inputs: Mapping[int, Any]) -> ValueDigests | None:
        """Digest all inputs that must be equal, the smallest first, and vote on the digests."""
        self._up_to_date.add(launch.signature)
        roles = {index: _role(program, index, value) for index, value in inputs.items()}
        self._current = _Check(launch, inputs, True, [], has_keys=DigestRole.KEY in roles.values())
        shared = [index for index in inputs if _is_shared(inputs[index])]
        shared.sort(key=lambda index: (size_of(inputs[index]), index))
        most = schedule.most_arrays(len(program.ranks))
        if len(shared) > most:
            self._note(_OVER_BUDGET)
        readings: RoleDigests = []
        later: list[Shard] = []
        on_host, on_device = [], []
        with jax.transfer_guard("allow"):
            for index in shared[:most]:
                own = self._reader.read(inputs[index], index, roles[index], later)
                if own:
                    readings += own
                if is_jax_array(inputs[index]):
                    on_device.append(own)
                else:
                    on_host.append(own)
        self._write(launch, readings, later)
        return _vote_on(on_host), _vote_on(on_device)

    def _write(self, launch: CheckedLaunch, readings: RoleDigests, later: list[Shard]) -> None:
        self.backlog.write(launch, readings)
        if later:
            self.backlog.copies.append((launch, later))
            self._wake()

    def _note_host_array(self, array: Any) -> None:
        """Check the next launches thoroughly after a large array has come from the host, as restored weights do."""
        if not self._up_to_date or self._surprises >= _MOST_SURPRISES:
            return
        if is_copied(array) and not _is_small(array):
            self._surprises += 1
            self._up_to_date.clear()
            dispatching.forget_dispatch()

    def _note(self, text: str, **details: int) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._recorder.note(Problem(text.format(**details), self._recorder.cell))


def _vote_on(inputs: list[RoleDigests | None]) -> int:
    """A hash of the whole arrays, since only those are the same on all members. 0 if an input could not be read."""
    values = []
    for readings in inputs:
        if readings is None:
            return 0
        for role, each in readings:
            if role == DigestRole.INPUT and not each.shard:
                values.append((each.index, each.value))
    return digest(values)


def _comparable(results: Sequence[object], *, skip_keys: bool) -> Iterator[int]:
    """The indices of the small results of which other ranks have copies, the smallest first."""
    sizes = [size_of(result) for result in results]
    for index in sorted(range(len(results)), key=sizes.__getitem__):
        if sizes[index] > SMALL:
            return
        if skip_keys and keys.has_key_type(results[index]):  # it differs if the key that went in did
            continue
        if _has_copies(results[index]):
            yield index


def _role(program: Program, index: int, value: object) -> str:
    if program.keys is None:  # its jaxpr is unknown, so the type must tell
        if keys.has_key_type(value):
            return DigestRole.KEY
    elif index in program.keys:
        return DigestRole.KEY
    return DigestRole.INPUT


def _has_copies(value: object) -> bool:
    return is_copied(plain_array(value))


def _is_shared(value: Any) -> bool:
    """Whether other ranks must have the same. JAX takes a value of one host for the same on all."""
    if is_jax_array(value):
        if not plain_array(value).is_fully_addressable:
            return _has_copies(value)
    elif not is_host_data(value):
        return False
    return size_of(value) > 0


def _is_small(value: Any) -> bool:
    if is_jax_array(value):
        return size_of(value) <= _TINY and bool(value.is_fully_replicated)
    return size_of(value) <= SMALL
