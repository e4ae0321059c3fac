"""Check the results of every jitted call, and replay the first that holds a new NaN or infinity."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from types import FrameType
from typing import Any

import numpy as np
from msgspec.structs import replace

from allranks.arrays.leaves import is_jax_array
from allranks.arrays.owners import ranks_of
from allranks.arrays.spelling import shape_of
from allranks.errors import Refused
from allranks.rank.probes import frames
from allranks.rank.probes.execution import REFUSAL_TEXT
from allranks.rank.probes.jax.launches import Launches
from allranks.rank.probes.jax.nans import census, library
from allranks.rank.probes.jax.nans.census import Census
from allranks.rank.probes.jax.nans.history import History, Step
from allranks.rank.probes.jax.nans.origins import Origin, culprit
from allranks.rank.probes.jax.nans.replay import CannotRun, Replay
from allranks.rank.probes.jax.private import dispatching, jaxprs, refs
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.jaxprs import JaxprCall, JitHooks
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.patching import Patches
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
        self._history = History(launches.values.host_data)
        self._returns = library.Returns()
        self.operands: tuple[Any, ...] = ()  # of the operation at which the last cell stopped

    def install(self, patches: Patches) -> None:
        self._hooks.install(patches)
        refs.hook_creation(patches, self._history.note_copy)
        self._launches.on_python_launch = self._note_unchecked
        self._launches.needs_python = lambda key: self._is_on and key not in self._hooks.fast_keys

    def begin_cell(self) -> None:
        self.operands = ()
        for each in (self._numbers, self._votes, self._tolerated, self._unchecked):
            each.clear()
        self._history.begin_cell(is_on=self._recorder.checks.nans)
        if self._is_on != self._recorder.checks.nans:
            self._is_on = self._recorder.checks.nans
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
        describe = functools.cache(describe)
        found = census.count_results(results)
        news = self._news(describe().jaxpr, found) if any(found) else [False, False]
        if peers:
            news = self._union(peers, news)
        if not (any(found) or any(news)) or _only_uploads(describe()):
            return
        launch = describe()
        sources = self._history.sources(launch) if any(found) else {}
        if any(news) or sources:
            has_nans = news[0] if any(news) else found.nans
            entry = Nan(self._recorder.cell, time.time_ns(), name, self._numbers[name], _kind(has_nans))
            entry = replace(entry, frames=frames.current(), is_here=any(found))
            if peers and any(news):
                self._investigate(Step(launch, entry, {}), launch.outputs, peers)
            if sources or not peers:
                if function := library.current_function():
                    self._defer(Step(launch, entry, sources, function.f_code.co_name), results, function)
                    return
                self._investigate(Step(launch, entry, sources), launch.outputs, None)
            self._tolerate(launch.jaxpr, found)
        if found.nans:
            self._history.mark_as_meant(results)

    def _news(self, key: object, found: Census) -> list[bool]:
        """Whether there are more NaNs, and more infinities, than a replay has found to be meant."""
        tolerated = self._tolerated.get(key, Census())
        return [found.nans > tolerated.nans, found.infinities > tolerated.infinities]

    def _tolerate(self, key: object, found: Census) -> None:
        self._tolerated[key] = Census(*map(max, found, self._tolerated.get(key, Census())))

    def _defer(self, step: Step, results: Sequence[Any], function: FrameType) -> None:
        self._history.leave_unjudged(step, results)
        self._returns.expect(function, self._check_returned)

    def _check_returned(self, arrays: list[Any]) -> None:
        for array in arrays:
            if not (source := self._history.source(array)):
                continue
            step, found = source.step, census.count_results([array])
            key = step.function, step.launch.jaxpr
            if any(self._news(key, found)):
                entry = replace(step.entry, kind=_kind(found.nans))
                if step.sources:
                    entry = replace(entry, function=step.function, number=0)
                self._investigate(step._replace(entry=entry), [source.output], None)
                self._tolerate(key, found)
            self._history.mark_as_meant([array])

    def _investigate(self, step: Step, outputs: Sequence[int], peers: Program | None) -> None:
        """Returns only if all that is not finite in these outputs was meant, or may have been."""
        recorder, entry, kind = self._recorder, step.entry, step.entry.kind
        recorder.note(replace(entry, state=Nan.REPLAYING))
        is_leader = not peers or recorder.identity is None or recorder.identity.rank == min(peers.ranks)
        progress = _Progress(entry.function, kind) if is_leader else lambda step: None
        replay = Replay(functools.partial(self._union, peers) if peers else list, progress, is_alone=peers is None)
        origin, obstacle = None, ""
        try:
            with self._replaying(is_alone=peers is None):
                values = self._history.replay(step, replay)
            taints = [values[output].taint for output in outputs]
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
        if origin and origin.argument:
            entry = replace(entry, is_leftover=self._history.is_leftover(origin.operands[0]))
        recorder.note(_with_origin(entry, origin) if origin else replace(entry, obstacle=obstacle))
        self.operands = origin.operands if origin else step.arguments
        raise Refused(f"{REFUSAL_TEXT}, since its results are not finite")

    @contextlib.contextmanager
    def _replaying(self, *, is_alone: bool) -> Iterator[None]:
        dispatching.forget_dispatch()  # or JAX would refuse the very operation that it is still dispatching
        self._recorder.looking, self._recorder.replaying = is_alone, True
        try:
            with jaxprs.untransformed():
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


def _kind(has_nans: int) -> str:
    return "NaN" if has_nans else "infinity"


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
