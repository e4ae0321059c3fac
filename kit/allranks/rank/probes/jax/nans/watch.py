"""Check the results of every jitted call, and replay the first that holds a new NaN or infinity."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from threading import get_ident
from types import FrameType
from typing import Any

import numpy as np
from msgspec.structs import replace

from allranks.arrays.leaves import is_jax_array
from allranks.arrays.owners import ranks_of
from allranks.arrays.spelling import shape_of
from allranks.errors import Refused
from allranks.rank.probes import frames, jax_frames
from allranks.rank.probes.execution import REFUSAL_TEXT
from allranks.rank.probes.jax.nans import census, library
from allranks.rank.probes.jax.nans.census import Census
from allranks.rank.probes.jax.nans.history import ArrayHistory, Step
from allranks.rank.probes.jax.nans.origins import Origin, Taint, culprit, merge
from allranks.rank.probes.jax.nans.replay import CannotRun, Replay
from allranks.rank.probes.jax.observers import JaxObserver
from allranks.rank.probes.jax.private import dispatching, jaxprs, refs
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.jaxprs import JaxprCall, JitHooks
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.nans import Nan
from allranks.trace.privacy import public_path
from allranks.trace.records import Kind

_PROGRESS_SECONDS = 2.0
_UNCHECKED = (
    "--nans does not see the results of {name}, which was compiled ahead of time or by an old pmap. A NaN from there "
    "shows as an argument of a later launch."
)
_UNDECIDED = "The results of {name} hold an infinity, which may be a mask. The replay could not tell, since {obstacle}."


class NanWatch(JaxObserver):
    """Is among the `observers` only during cells with --nans. `from_hosts` has the arrays built from host data."""

    def __init__(self, recorder: Recorder, observers: list[JaxObserver], from_hosts: Container[object]) -> None:
        self._recorder, self._observers = recorder, observers
        self._latest: tuple[Program, Sequence[object]] | None = None  # the launch whose results come next
        self._hooks = JitHooks(self._check, self._is_wanted)
        self._is_on = False
        self._numbers: Counter[str] = Counter()  # of launches in this cell, by function
        self._votes: Counter[int] = Counter()  # by group
        self._tolerated: dict[object, Census] = {}  # by jaxpr: the most that a replay has found to be meant
        self._unchecked: set[int] = set()  # executables
        self._history = ArrayHistory(from_hosts)
        self._returns = library.Returns()
        self.operands: tuple[Any, ...] = ()  # of the operation at which the last cell stopped

    def install(self, patches: Patches) -> None:
        self._hooks.install(patches)
        refs.hook_creation(patches, self._history.note_copy)

    def begin_cell(self) -> None:
        self.operands = ()
        for each in (self._numbers, self._votes, self._tolerated, self._unchecked):
            each.clear()
        self._history.begin_cell(is_on=self._recorder.checks.nans)
        if self._is_on == self._recorder.checks.nans:
            return
        self._is_on, self._latest = self._recorder.checks.nans, None
        if self._is_on:
            self._observers.append(self)
        else:
            self._observers.remove(self)
        self._hooks.watch_fast_path(self._is_on)
        dispatching.forget_dispatch()  # it has the executables that donate, or those that do not

    def forget_backend(self) -> None:
        self.begin_cell()
        census.forget()

    def needs_python(self, key: int) -> bool:
        return key not in self._hooks.fast_keys

    def python_launch(self, executable: Executable, program: Program | None, arguments: Sequence[object]) -> None:
        """Say, once, that a launch has come past `JitHooks`."""
        if self._is_wanted() and executable.key not in self._unchecked:
            self._unchecked.add(executable.key)
            self._recorder.note(Problem(_UNCHECKED.format(name=executable.name), self._recorder.cell))

    def after(self, program: Program, results: Sequence[object]) -> None:
        if get_ident() == self._recorder.thread:
            self._latest = program, results

    def _is_wanted(self) -> bool:
        """Whether a call from here is the program's own, and is really run."""
        recorder = self._recorder
        if not self._is_on or get_ident() != recorder.thread:
            return False
        is_ours = recorder.replaying or recorder.looking or self._hooks.is_calling
        return not (is_ours or recorder.tracing)

    def _program_of(self, results: Sequence[object]) -> Program | None:
        """Of the launch that has just given these results, unless it communicates nothing."""
        latest, self._latest = self._latest, None
        if latest is None:
            return None
        program, own = latest
        only_wrote_refs = not own
        if only_wrote_refs or set(map(id, own)).intersection(map(id, results)):
            return program
        return None

    def _check(self, name: str, results: Sequence[Any], describe: Callable[[], JaxprCall]) -> None:
        """Look at the results of a jitted call. Raises `Refused` if they hold a NaN or infinity that was not meant."""
        self._numbers[name] += 1
        peers = self._program_of(results)  # the ranks that replay it together, if any
        if not any(map(census.is_inexact, results)):
            return
        if peers and not _spans_its_devices(peers, results):
            peers = None
        found = census.count_results(results)
        launch, news = None, [False, False]
        if any(found):
            launch = describe()
            news = self._news(launch.jaxpr, found)
        if peers:
            news = self._union(peers, news)
        if launch is None:
            if not any(news):
                return
            launch = describe()
        if _only_uploads(launch):
            return
        sources = {}
        if any(found):
            sources = self._history.sources(launch)
        if any(news) or sources:
            has_nans = news[0] if any(news) else found.nans
            entry = Nan(self._recorder.cell, time.time_ns(), name, self._numbers[name], _kind(has_nans))
            entry = replace(entry, frames=frames.current(), is_here=any(found))
            if peers and any(news):
                self._investigate(Step(launch, entry, {}), launch.outputs, peers)
            if sources or not peers:
                if function := jax_frames.numerical_function():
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
        """Leave a launch to be judged by what this function of JAX's returns."""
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
        """Replay a launch, and raise `Refused` unless all that is not finite in these outputs may have been meant."""
        recorder, entry, kind = self._recorder, step.entry, step.entry.kind
        recorder.note(replace(entry, state=Nan.REPLAYING))
        replay = self._replay_with(peers, entry)
        origin, obstacle = None, ""
        try:
            with self._replaying(is_alone=peers is None):
                values = self._history.replay(step, replay)
            taints = [values[output].taint for output in outputs]
            origin = culprit(taints)
            if origin is None and _explains(merge(taints), kind):
                recorder.note(replace(entry, state=Nan.MEANT))
                return
        except CannotRun as error:
            origin, obstacle = error.origin, str(error)
        except Exception as error:  # the launch is reported all the same, without its origin
            obstacle = f"allranks itself failed with {error!r}"
        if origin:
            if origin.argument:
                entry = replace(entry, is_leftover=self._history.is_leftover(origin.operands[0]))
            recorder.note(_with_origin(entry, origin))
            self.operands = origin.operands
        elif obstacle and kind != "NaN":
            recorder.note(replace(entry, state=Nan.MEANT))
            recorder.note(Problem(_UNDECIDED.format(name=entry.function, obstacle=obstacle), recorder.cell))
            return
        else:
            recorder.note(replace(entry, obstacle=obstacle))
            self.operands = step.arguments
        raise Refused(f"{REFUSAL_TEXT}, since its results are not finite")

    def _replay_with(self, peers: Program | None, entry: Nan) -> Replay:
        """Of ranks that replay together, only the first tells the user how far they are."""
        if peers is None:
            return Replay(list, _Progress(entry.function, entry.kind), is_alone=True)
        union, identity = functools.partial(self._union, peers), self._recorder.identity
        if identity and identity.rank != min(peers.ranks):
            return Replay(union, lambda step: None, is_alone=False)
        return Replay(union, _Progress(entry.function, entry.kind), is_alone=False)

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
        """For each flag, whether any rank of the program has it set."""
        voter, group = self._recorder.voter, program.group
        assert voter
        self._votes[group] += 1
        found = voter.union(len(program.ranks), self._recorder.cell, group, self._votes[group], flags)
        if found is None:
            raise Refused(REFUSAL_TEXT)
        return found


class _Progress:
    """Tells the user that a replay has begun, and now and then how far it is."""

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


def _explains(taint: Taint, kind: str) -> bool:
    """Whether the replay has met the kind of value that the launch gave."""
    if kind == "NaN":
        return taint.nan is not None
    return taint.infinity is not None


def _spans_its_devices(program: Program, results: Sequence[Any]) -> bool:
    """Whether it connects all ranks of its mesh. Otherwise the other parts of the mesh need not run it."""
    array = next(filter(is_jax_array, results))
    return program.kind == Kind.COLLECTIVE and program.ranks == set(ranks_of(array.sharding.device_set))


def _only_uploads(launch: JaxprCall) -> bool:
    """Whether it only moves host data, as jnp.asarray does with missing values. Whoever computes on it is checked."""
    if launch.name not in ("convert_element_type", "copy", "stage"):
        return False
    return not any(map(is_jax_array, launch.arguments)) and any(map(np.ndim, launch.arguments))


def _with_origin(entry: Nan, origin: Origin) -> Nan:
    places = frames.describe(place[:3] for place in origin.context.places)
    return replace(
        entry,
        kind=origin.kind,
        is_here=origin.is_here,
        operation=origin.operation,
        within=origin.context.function.strip("_"),
        argument=public_path(origin.argument),
        origin=next(iter(places), None),
        passes=origin.context.passes,
        is_in_gradient=origin.is_in_gradient,
        operands=tuple(map(_describe, origin.operands[:4])),
        obstacle=origin.obstacle,
    )


def _describe(operand: Any) -> str:
    if census.count([operand]).infinities:
        return f"{shape_of(operand)} with an infinity"
    return shape_of(operand)
