"""Turn the stacks in a log into the cell that `peek` would have made of them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from msgspec.structs import replace

from allranks.readers.logs.dumps import Dump, Dumps, DumpSeries, Occasion
from allranks.readers.stacks.places import awaits_a_thread, place_of
from allranks.readers.stacks.reader import cell_of
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame
from allranks.trace.logged import Log, LoggedSteps
from allranks.trace.sightings import IN_A_PROGRAM, Process, Sighting, Sightings, ThreadPlace, ThreadState

_MAX_LISTED = 8
_ENOUGH_DUMPS = 3  # at one place, to show that a process stayed there
_AWAITS_PROCESSES = re.compile(r"/(?:subprocess|multiprocessing/popen_\w+)\.py$|/torch/distributed/|/googlecloudsdk/")
_FILES_OF_WAITS = re.compile(r"(?:^|/)(?:threading|queue|selectors|socket|ssl|subprocess|multiprocessing/\w+)\.py$")
_SLEEPS = re.compile(r"\b(?:sleep\((?!0?\.)|input\(|acquire\(|flock\()")  # a short sleep often stands in for work
_IMPORTS_MPI = re.compile(r"from mpi4py import .*\bMPI\b|import mpi4py\.MPI")
_CALL = re.compile(r"([\w.]+)\(")
_OF_THE_HOST = re.compile(r"(?:np|numpy|time|os)\.|(?:sleep|open|range|len)$|.*\.(?:read|write)$")


class _Ending(NamedTuple):
    lines: dict[int, int]  # by file, the number of the first that ends the job
    is_outlived: bool  # steps follow the last stack. A stuck rank writes its buffered ones after its peers' tracebacks.


def dumped_cell(dumps: Dumps, log: Log, size: int) -> Cell | None:
    """Return a cell of the stacks with which a log ends, if there are any. `size` is the job's, if known."""
    latest = _at_the_end(dumps, log.steps)
    if not latest:
        return None
    by_rank = {series.last.line.rank: series for series in latest if series.last.line.rank is not None}
    numbering = ""
    if not by_rank:
        by_rank = dict(enumerate(_of_ranks(latest)))
        size, numbering = 0, _numbering([series.last for series in by_rank.values()], log)
    ending = _Ending(_first_ends(log), is_outlived=log.steps.went_on_after(latest[-1].last.line))
    ranks = {rank: _sighting(by_rank[rank], log.steps, ending) for rank in sorted(by_rank)}
    return cell_of("the stacks in the log", Sightings(ranks, max(size, max(ranks) + 1), numbering))


def _first_ends(log: Log) -> dict[int, int]:
    ends = sorted((failure.line.place for failure in log.failures if failure.ends_job), reverse=True)
    return dict(ends)


def _at_the_end(dumps: Dumps, steps: LoggedSteps) -> list[DumpSeries]:
    """Leave out the stacks that the job went on from, and those of errors that no interrupt explains."""
    every = dumps.series.values()
    was_interrupted = any(series.last.occasion is Occasion.INTERRUPT for series in every)
    kept = []
    for series in every:
        if series.last.occasion is Occasion.REQUEST:
            line = series.last.line
            end = max(line.number, dumps.read_until.get(line.writer, 0))  # py-spy's variables may look like steps
            if not steps.went_on_after(line._replace(number=end)):
                kept.append(series)
        elif was_interrupted:
            kept.append(series)
    return sorted(kept, key=lambda series: series.last.line.place)


def _of_ranks(unlabelled: Sequence[DumpSeries]) -> Sequence[DumpSeries]:
    """Leave out a launcher, the ranks' workers, and tracebacks that may be of the same processes as the dumps."""
    requested = [series for series in unlabelled if series.last.occasion is Occasion.REQUEST]
    candidates = requested or unlabelled
    ranks = []
    for series in candidates:
        if not any(_AWAITS_PROCESSES.search(frame.file) for frame in series.last.main.frames):
            ranks.append(series)
    parents = [series for series in ranks if not series.last.is_of_child]
    return parents or ranks or candidates


def _numbering(dumps: Sequence[Dump], log: Log) -> str:
    listed = []
    for rank, dump in enumerate(dumps[:_MAX_LISTED]):
        where = f"line {dump.line.number}"
        if len(log.files) > 1:
            where += f" of {PurePath(log.files[dump.line.file].name).name}"
        if dump.line.label:
            where += f" ({dump.line.label.strip(':| ')})"
        listed.append(f"rank {rank} is the one at {where}")
    if len(dumps) > _MAX_LISTED:
        listed.append("and so on")
    return (
        "No label gives the stacks their ranks, so they are numbered in the order of the log, which need not be the "
        f"program's: {', '.join(listed)}."
    )


def _sighting(series: DumpSeries, steps: LoggedSteps, ending: _Ending) -> Sighting:
    dump = series.last
    place = _place(dump)
    has_moved = series.has_returned or dump.has_output_after or steps.after(series.since, of_any_writer=True) > 0
    has_gone_on = ending.is_outlived
    if dump.occasion is Occasion.REQUEST:
        has_gone_on = has_moved or (bool(series.left) and series.count == 1)
    return Sighting(
        Process(pid=0),
        seconds=0,
        place=place,
        passed=frozenset([place.state]),
        threads=(dump.main, *dump.others),
        dumps=1 if has_moved else series.count,
        has_gone_on=has_gone_on,
        has_stayed=not has_moved and _had_time_to_move(series, ending),
        is_idle=_is_idle(place, dump.occasion),
        was_interrupted=dump.occasion is Occasion.INTERRUPT,
        has_lost_peer=dump.occasion is Occasion.LOST_PEER,
        is_mixed=dump.is_mixed,
    )


def _had_time_to_move(series: DumpSeries, ending: _Ending) -> bool:
    """A dump that the end of the job sets off, as by SIGTERM, may come at any moment."""
    if series.count >= _ENOUGH_DUMPS:
        return True
    dump = series.last
    if dump.occasion is not Occasion.REQUEST:
        return False
    return dump.is_by_timer or dump.line.number < ending.lines.get(dump.line.file, 0)


def _is_idle(place: ThreadPlace, occasion: Occasion) -> bool:
    if place.state is ThreadState.DEVICE:  # JAX's collectives spend time in Python too
        innermost = place_of(place.frames[:1], place.native, {}, has_mpi=True)
        if occasion is Occasion.INTERRUPT:  # which gets through a wait for a result, but not through a launch
            return innermost.what == IN_A_PROGRAM
        return innermost.state.is_wait
    if place.state is ThreadState.HOST:
        return _waits_on_the_host(place.frames[0])
    return place.state.is_wait


def _waits_on_the_host(innermost: Frame) -> bool:
    if _SLEEPS.search(innermost.code.partition("#")[0]):
        return True
    return not innermost.user and bool(_FILES_OF_WAITS.search(innermost.file))


def _may_be_in_a_wait(innermost: Frame) -> bool:
    """Whether a line of the user's may call a jitted function or mpi4py, which add no frames. A dump has no code."""
    if not innermost.code:
        return True
    called = _CALL.findall(innermost.code.partition("#")[0])
    return not all(map(_OF_THE_HOST.match, called))


def _place(dump: Dump) -> ThreadPlace:
    frames = dump.main.frames
    if awaits_a_thread([(frame.file, frame.line, frame.function) for frame in frames]):
        for thread in dump.others:
            place = place_of(thread.frames, [], {}, has_mpi=True)
            if place.state.is_wait:
                return place

    place = place_of(frames, dump.native, {}, has_mpi=True)
    if place.state is not ThreadState.HOST:
        return place
    if dump.gil_holder:
        held = place_of(*dump.gil_holder, {}, has_mpi=True)
        if held.state.is_wait:
            return replace(held, what=f"{held.what}, in a thread that holds the GIL")
    if place.line and _IMPORTS_MPI.match(place.line.code):
        return ThreadPlace(ThreadState.STARTING, "in the import of mpi4py, which starts MPI", frames)
    if frames[0].file.startswith("<frozen importlib"):
        return replace(place, what="in an import")
    if dump.occasion is Occasion.LOST_PEER:
        return ThreadPlace(ThreadState.COLLECTIVE, "in a call that then lost its peer", frames)
    if place.guessed and not _waits_on_the_host(frames[0]) and _may_be_in_a_wait(frames[0]):
        return replace(place, state=ThreadState.DEVICE, what="perhaps in a call of JAX or MPI")
    if place.line and place.line is not frames[0]:
        callee = frames[frames.index(place.line) - 1]
        return replace(place, what=f"in host code ({PurePath(callee.file).stem}.{callee.function})")
    return replace(place, guessed=False)
