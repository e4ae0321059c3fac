"""Check the results of every jitted call, and replay the first that holds a new NaN or infinity."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from typing import Any

import numpy as np
from msgspec.structs import replace

from allranks.arrays.leaves import is_host_data, is_jax_array
from allranks.arrays.owners import ranks_of
from allranks.arrays.spelling import shape_of
from allranks.errors import Refused
from allranks.probes import frames
from allranks.probes.execution import REFUSAL_TEXT
from allranks.probes.jax.identity import ByArray
from allranks.probes.jax.launches import Launches
from allranks.probes.jax.nans import census
from allranks.probes.jax.nans.census import Census
from allranks.probes.jax.nans.origins import Context, Origin, culprit, is_jax_function
from allranks.probes.jax.nans.replay import CannotRun, Replay, Union
from allranks.probes.jax.private import dispatching, jaxprs
from allranks.probes.jax.private.executables import Executable
from allranks.probes.jax.private.jaxprs import JaxprCall, JitHooks
from allranks.probes.jax.programs import Program
from allranks.probes.patching import Patches
from allranks.trace.entries import Nan, Problem
from allranks.trace.privacy import public_path
from allranks.trace.records import Kind

_PROGRESS_SECONDS = 2.0
_UNCHECKED = (
    "--nans does not see the results of {name}, which was compiled ahead of time or by an old pmap. A NaN from there "
    "shows as an argument of a later launch."
)
_UNDECIDED = "The results of {name} hold an infinity, which may be a mask. The replay could not tell, since {obstacle}."


class NanWatch:
    def __init__(self, launches: Launches) -> None:
        self._launches, self._recorder = launches, launches.recorder
        self._hooks = JitHooks(self._check, self._is_wanted)
        self._is_on = False
        self._numbers: Counter[str] = Counter()  # of launches in this cell, by function
        self._votes: Counter[int] = Counter()  # by group
        self._tolerated: dict[object, Census] = {}  # by jaxpr: the most that a replay has found to be meant
        self._unchecked: set[int] = set()  # executables
        self._meant: ByArray[bool] = ByArray()
        self.operands: tuple[Any, ...] = ()  # of the operation at which the last cell stopped

    def install(self, patches: Patches) -> None:
        self._hooks.install(patches)
        self._launches.on_python_launch = self._note_unchecked
        self._launches.needs_python = lambda key: self._is_on and key not in self._hooks.fast_keys

    def begin_cell(self) -> None:
        self.operands = ()
        for each in (self._numbers, self._votes, self._tolerated, self._unchecked):
            each.clear()
        if self._is_on != self._recorder.checks_nans:
            self._is_on = self._recorder.checks_nans
            self._hooks.watch_fast_path(self._is_on)
            dispatching.forget_dispatch()  # it has the executables that donate, or those that do not

    def forget_backend(self) -> None:
        self.begin_cell()
        census.forget()

    def _is_wanted(self) -> bool:
        recorder = self._recorder
        is_ours = recorder.replaying or recorder.looking or self._hooks.is_calling
        return self._is_on and get_ident() == recorder.thread and not (is_ours or recorder.tracing)

    def _note_unchecked(self, executable: Executable) -> None:
        if self._is_wanted() and executable.key not in self._unchecked:
            self._unchecked.add(executable.key)
            self._recorder.note(Problem(_UNCHECKED.format(name=executable.name), self._recorder.cell))

    def _check(self, name: str, results: Sequence[Any], describe: Callable[[], JaxprCall]) -> None:
        self._numbers[name] += 1
        program = self._launches.program_of(results)
        if not any(map(census.is_inexact, results)):
            return
        peers = program if program and _spans_its_devices(program, results) else None
        union = functools.partial(self._union, peers) if peers else list
        describe = functools.cache(describe)
        found = census.count_results(results)
        tolerated = self._tolerated.get(describe().jaxpr, Census()) if any(found) else Census()
        has_nans, has_infinities = union([found.nans > tolerated.nans, found.infinities > tolerated.infinities])
        if has_nans or has_infinities:
            if _only_uploads(describe()):
                return
            kind = "NaN" if has_nans else "infinity"
            entry = Nan(self._recorder.cell, time.time_ns(), name, self._numbers[name], kind, frames.current())
            self._investigate(describe(), results, replace(entry, is_here=any(found)), union, peers)
            self._tolerated[describe().jaxpr] = Census(*map(max, found, tolerated))
        if found.nans:
            for result in filter(is_jax_array, results):
                self._meant[result] = True

    def _investigate(
        self, launch: JaxprCall, results: Sequence[Any], entry: Nan, union: Union, peers: Program | None
    ) -> None:
        """Returns only if all that is not finite was meant, or may have been."""
        recorder, kind = self._recorder, entry.kind
        recorder.note(replace(entry, state=Nan.REPLAYING))
        is_leader = not peers or recorder.identity is None or recorder.identity.rank == min(peers.ranks)
        progress = _Progress(entry.function, kind) if is_leader else lambda step: None
        replay = Replay(union, progress, is_alone=peers is None)
        origin, obstacle = None, ""
        try:
            with self._replaying(is_alone=peers is None):
                taints = [result.taint for result in replay.run(launch.jaxpr, *self._start(replay, launch))]
            origin = culprit(taints)
            if origin is None and any(taint.nan if kind == "NaN" else taint.infinity for taint in taints):
                recorder.note(replace(entry, state=Nan.MEANT))
                return
        except CannotRun as error:
            origin, obstacle = error.origin, str(error)
        except Exception as error:
            obstacle = f"allranks itself failed with {error!r}"
        if obstacle and not origin and kind != "NaN":
            recorder.note(replace(entry, state=Nan.MEANT))
            recorder.note(Problem(_UNDECIDED.format(name=entry.function, obstacle=obstacle), recorder.cell))
            return
        recorder.note(_with_origin(entry, origin) if origin else replace(entry, obstacle=obstacle))
        self.operands = origin.operands if origin else launch.arguments
        raise Refused(f"{REFUSAL_TEXT}, since its results are not finite")

    def _start(self, replay: Replay, launch: JaxprCall) -> tuple[list[Any], Context]:
        if not all(is_jax_array(data) or is_host_data(data) for data in launch.arguments):
            raise CannotRun("the launch may have changed its own arguments", [])
        is_of_jax = is_jax_function(launch.jaxpr)
        names = [*jaxprs.argument_names(launch.jaxpr), *[""] * len(launch.arguments)]
        arguments = []
        for index, (name, data) in enumerate(zip(names, launch.arguments)):
            # As in jnp.where(valid, x, jnp.nan).
            is_meant = bool(self._meant.get(data)) or (is_of_jax and not is_jax_array(data) and not np.ndim(data))
            arguments.append(replay.argument(name or f"argument {index}", data, is_meant=is_meant))
        return arguments, Context().inside(launch.jaxpr)

    @contextlib.contextmanager
    def _replaying(self, *, is_alone: bool) -> Iterator[None]:
        dispatching.forget_dispatch()  # or JAX would refuse the very operation that it is still dispatching
        self._recorder.looking, self._recorder.replaying = is_alone, True
        try:
            yield
        finally:
            self._recorder.looking = self._recorder.replaying = False

    def _union(self, program: Program, flags: Sequence[bool]) -> list[bool]:
        voter, group = self._recorder.voter, program.group
        assert voter
        self._votes[group] += 1
        found = voter.union(len(program.ranks), self._recorder.cell, group, self._votes[group], flags)
        if found is None:
            raise Refused(REFUSAL_TEXT)
        return found


class _Progress:
    def __init__(self, name: str, kind: str) -> None:
        self._name, self._due = name, time.monotonic() + _PROGRESS_SECONDS
        if kind == "NaN":  # an infinity is mostly a mask, and not worth a word
            print(f"allranks: the results of {name} hold a NaN. Replaying it to see why.", file=sys.stderr, flush=True)

    def __call__(self, step: int) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _PROGRESS_SECONDS
            print(f"allranks: replaying {self._name}, at operation {step:,}", file=sys.stderr, flush=True)


def _spans_its_devices(program: Program, results: Sequence[Any]) -> bool:
    """Other parts of the mesh need not run a program that does not communicate with them."""
    array = next(filter(is_jax_array, results))
    return program.kind == Kind.COLLECTIVE and program.ranks == set(ranks_of(array.sharding.device_set))


def _only_uploads(launch: JaxprCall) -> bool:
    """Such as jnp.asarray on data with missing values. Whoever computes on it is checked."""
    is_from_host = not any(map(is_jax_array, launch.arguments)) and any(map(np.ndim, launch.arguments))
    return is_from_host and launch.name in ("convert_element_type", "copy", "stage")


def _with_origin(entry: Nan, origin: Origin) -> Nan:
    places = frames.describe(place[:3] for place in origin.context.places)
    return replace(
        entry,
        kind=origin.kind,
        is_here=origin.is_here,
        operation=origin.operation,
        within=origin.context.function.strip("_"),
        argument=public_path(origin.argument),
        origin=places[0] if places else None,
        passes=origin.context.passes,
        is_in_gradient=origin.is_in_gradient,
        operands=tuple(map(_describe, origin.operands[:4])),
        obstacle=origin.obstacle,
    )


def _describe(operand: Any) -> str:
    return shape_of(operand) + (" with an infinity" if census.count([operand]).infinities else "")
