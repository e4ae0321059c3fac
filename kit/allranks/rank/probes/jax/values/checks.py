"""Choose what to read at each launch, and vote on it.

Small inputs are seen at every launch. A hook on each weight would slow every step, so large ones are seen only where a
launch takes JAX's Python path. We send the launches there that `schedule` calls thorough.
"""

from __future__ import annotations

import contextlib
import gc
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from threading import get_ident
from typing import Any

import jax
import msgspec
import numpy as np
from msgspec.structs import replace

from allranks.arrays.leaves import is_copied, is_host_data, portable
from allranks.guard.protocol import ValueDigests
from allranks.rank.probes.jax.completions import Completions
from allranks.rank.probes.jax.observers import JaxObserver
from allranks.rank.probes.jax.private import dispatching
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.values import assertions, schedule
from allranks.rank.probes.jax.values.backlog import Backlog
from allranks.rank.probes.jax.values.host_data import HostData
from allranks.rank.probes.jax.values.host_shards import HostShards
from allranks.rank.probes.jax.values.own_values import OwnValues
from allranks.rank.probes.jax.values.plan import CheckPlan, is_small
from allranks.rank.probes.jax.values.reader import DigestReader, RoleDigests, Shard, shards_of
from allranks.rank.probes.jax.values.schedule import THOROUGH
from allranks.rank.probes.jax.values.tiny_inputs import Snapshots, fetch
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.values import DigestRole, Digests
from allranks.trace.records import digest
from allranks.verbose import tolerate

_MOST_DISPUTES = 3  # of one program in a cell; each holds its ranks for a diagnosis
_MOST_SURPRISES = 8  # in a cell
_MOST_HARMLESS = 256

_OVER_BUDGET = (
    "Some large replicated inputs were not compared between ranks at their launch, since the budget for that was used "
    "up. In a notebook, `%ranks compare` does that."
)
_THINNED_OUT = (
    "After {count:,} launches of a program, the trace holds the digests of its small inputs for ever fewer launches. "
    "A passing difference between two of those goes unseen."
)


class _Check(msgspec.Struct):
    launch: Digests
    inputs: Mapping[int, object]
    unwritten: Snapshots  # those of a launch that the trace would leave out
    plan: CheckPlan | None = None  # of a thorough check


class ValueChecks(JaxObserver):
    """Digests the inputs of launches that must be equal on all ranks, and some of their results."""

    def __init__(self, recorder: Recorder, completions: Completions) -> None:
        self._recorder, self._wake = recorder, completions.wake
        self.host_data = HostData(self._note_host_array)
        self.own_values = OwnValues(self.host_data)
        self._host_shards = HostShards(recorder, completions, self.host_data)
        self._reader = DigestReader(lambda: self._note(_OVER_BUDGET))
        self.backlog = Backlog(recorder)
        completions.add_chore(self.backlog.work_off)
        self._enabled = False
        self._current: _Check | None = None  # of the launch that is in progress, or was refused
        self._surprises = 0
        self._harmless: set[tuple[object, ...]] = set()  # shardings and shapes of host data that is no surprise
        self._notes: set[str] = set()
        # By the program's signature, in this cell:
        self._launches: dict[int, int] = {}
        self._disputes: dict[int, int] = {}
        self._up_to_date: set[int] = set()  # checked thoroughly since a large array last came from the host

    def install(self, patches: Patches) -> None:
        self.host_data.install(patches)
        self.own_values.install(patches)

    def begin_cell(self) -> None:
        enabled = self._recorder.checks.values
        if self._launches or self._host_shards.has_read or enabled != self._enabled:
            dispatching.forget_dispatch()
        self._enabled, self._surprises, self._current = enabled, 0, None
        for each in (self._launches, self._disputes, self._up_to_date, self._harmless, self._notes, self.backlog):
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
        if not self._enabled:
            program.watched = ()
            return
        program.plan = _plan_for(program, dict(enumerate(executable.kept(arguments))))
        program.watched = program.plan.watched

    def before(self, program: Program, inputs: Mapping[int, object], position: int, site: int) -> ValueDigests | None:
        recorder = self._recorder
        if not program.checks_values or recorder.replaying:
            return None
        self._current = None
        if not self._enabled:
            return None
        signature = program.signature
        number = self._launches[signature] = self._launches.get(signature, 0) + 1
        if number + 1 in THOROUGH and program.plan and program.plan.has_large_inputs:
            dispatching.forget_dispatch()
        if signature not in self._up_to_date or number in THOROUGH:
            read = self._read_all
        elif program.watched:
            read = self._glance
        else:
            return None
        launch = Digests(
            recorder.cell, program.group, position, signature, program.operation, site, number,
            function_number=program.number,
        )  # fmt: skip
        try:
            vote = read(launch, program, inputs)
        except Exception:  # and only now `tolerate`, which costs as much as a glance
            with tolerate("read the inputs of a launch", RuntimeError, Exception):  # one may have been deleted
                raise
            return None
        if self._disputes.get(signature, 0) >= _MOST_DISPUTES:
            return None
        return vote

    def disputed(self) -> None:
        """Write the launch's digests down, so that the diagnosis can tell whether they differ by more than rounding."""
        assert self._current
        launch = self._current.launch
        self._disputes[launch.signature] = self._disputes.get(launch.signature, 0) + 1
        self.backlog.snapshots.append((launch, self._current.unwritten))
        self.backlog.work_off()
        self._recorder.note(replace(launch, is_disputed=True))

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
        if check.plan is None:
            return
        readings: RoleDigests = []
        later: list[Shard] = []
        with tolerate("read the results of a launch", RuntimeError, Exception), jax.transfer_guard("allow"):
            chosen = {index: results[index] for index in check.plan.results_among(results)}
            readings = _joined(self._reader.read_all(chosen, dict.fromkeys(chosen, DigestRole.RESULT), later))
        self._write(check.launch, readings, later)

    # Both of these give a vote only under the guard. Whether an array is ready differs from rank to rank, so the arrays
    # on the devices get a vote of their own.

    def _glance(self, launch: Digests, program: Program, inputs: Mapping[int, Any]) -> ValueDigests | None:
        """Copy the small inputs, and vote on their bytes. It does no more, since it runs at every step."""
        is_written, is_guarded = schedule.is_written(launch.number, len(program.ranks)), self._recorder.guarded
        if not (is_written or is_guarded):
            self._note(_THINNED_OUT, count=schedule.written_in_full(len(program.ranks)))
            return None
        on_host: Snapshots = []
        ready, is_complete = {}, True
        for index in program.watched:
            value = inputs.get(index)
            if is_host_data(value):
                on_host.append((index, np.array(value)))
            elif value is not None and value.is_ready():
                ready[index] = value.addressable_data(0)
            else:
                is_complete = False
        if ready and not (is_guarded or program.over_gloo) and (copies := program.copier.copy_new(ready)):
            self.backlog.tiny_copies.append((launch, copies))
            ready = {index: array for index, array in ready.items() if index not in copies}
        on_device: Snapshots = []
        snapshots = on_host
        if ready:
            on_device = fetch(ready, from_cpu=program.over_gloo)
            snapshots = sorted(on_host + on_device)  # by index
        if is_written:
            self.backlog.snapshots.append((launch, snapshots))
            self._wake()
            snapshots = []
        if not is_guarded:
            return None
        self._current = _Check(launch, inputs, snapshots)
        if not is_complete:
            return _checksum(on_host), 0
        return _checksum(on_host), _checksum(on_device)

    def _read_all(self, launch: Digests, program: Program, inputs: Mapping[int, Any]) -> ValueDigests | None:
        """Digest all inputs that must be equal, the smallest first, and vote on the digests."""
        self._up_to_date.add(launch.signature)
        plan = _plan_for(program, inputs)
        self._current = _Check(launch, inputs, [], plan)
        most = schedule.most_arrays(len(program.ranks))
        if len(plan.roles) > most:
            self._note(_OVER_BUDGET)
        chosen = {index: inputs[index] for index in islice(plan.roles, most)}
        later: list[Shard] = []
        with jax.transfer_guard("allow"), _without_collections():
            found = self._reader.read_all(chosen, plan.roles, later)
            self._write(launch, _joined(found), later)
        if not self._recorder.guarded:
            return None
        on_host = [found[index] for index in chosen if index in plan.on_host]
        on_device = [found[index] for index in chosen if index not in plan.on_host]
        return _vote_on(on_host), _vote_on(on_device)

    def _write(self, launch: Digests, readings: RoleDigests, later: list[Shard]) -> None:
        self.backlog.write(launch, readings)
        if later:
            self.backlog.copies.append((launch, later))
            self._wake()

    def _note_host_array(self, array: Any) -> None:
        """Check the next launches thoroughly after a large array has come from the host, as restored weights do."""
        if not self._up_to_date or self._surprises >= _MOST_SURPRISES:
            return
        kind = array.sharding, array.shape
        if kind in self._harmless:  # as the batch of each step is
            return
        if is_copied(array) and not is_small(array):
            self._surprises += 1
            self._up_to_date.clear()
            dispatching.forget_dispatch()
        elif len(self._harmless) < _MOST_HARMLESS:
            self._harmless.add(kind)

    def _note(self, text: str, **details: int) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._recorder.note(Problem(text.format(**details), self._recorder.cell))


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Thousands of short-lived digests would set off a full garbage collection, which takes longer than they do."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _plan_for(program: Program, inputs: Mapping[int, object]) -> CheckPlan:
    if program.plan and program.plan.fits(inputs):
        return program.plan
    return CheckPlan(inputs, program.keys)


def _joined(found: Mapping[int, RoleDigests | None]) -> RoleDigests:
    readings: RoleDigests = []
    for own in found.values():
        readings += own or []
    return readings


def _checksum(snapshots: Snapshots) -> int:
    checksum = 1
    for _, data in snapshots:
        checksum = zlib.crc32(data.tobytes(), checksum)
    return checksum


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
