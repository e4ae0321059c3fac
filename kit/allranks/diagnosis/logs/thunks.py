"""Compare the places at which XLA's lists of thunks leave the GPUs of a job.

To be behind is not always to be at fault: a GPU that has left a loop early has run fewer thunks than one that waits
for it inside. So a rank is blamed only where it is behind on the way that the others took.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import astuple, replace

from allranks.diagnosis.grouping import group_by
from allranks.english import counted, label
from allranks.runtimes.messages import Role
from allranks.trace.cause import Cause
from allranks.trace.logged import LoggedFailure
from allranks.trace.thunks import DeviceProgress

_MOST_ROWS = 6

_IF_ALIKE = (
    "The lists single out none of them. A process that wrote no list may not have launched this program: look at its "
    "last output. Otherwise look below JAX, at the network or the driver. `allranks doctor` tests collectives."
)
_IF_BEHIND = (
    "Look at that instruction, such as a host callback or a kernel of your own, and at that GPU with nvidia-smi. The "
    "lists do not say which launch of the program they are of."
)
_IF_DIVERGED = (
    "Look for a while_loop or cond that holds a collective, and whose condition differs between ranks. Reduce the "
    "condition over all ranks, for example with pmax. The lists do not say which launch of the program they are of."
)
_IF_OTHER_PROGRAMS = "Some ranks may have moved on, or launch other programs. `allranks record` names the call."

_Group = list[LoggedFailure]  # of the devices that are at one place


def with_thunks(first: LoggedFailure, failures: Sequence[LoggedFailure]) -> LoggedFailure:
    """Replace the words of a wait by what the lists among `failures` show, if there are any."""
    lists = [failure for failure in failures if failure.progress]
    if not lists:
        return first
    groups = sorted(group_by(lists, _place).values(), key=lambda group: _progress(group).completed)
    summary, advice, culprits = _judged(groups)
    rows = [f"  {_who(group)}: {_where(group)}, after {_progress(group).completed:,} thunks" for group in groups]
    table = "\n".join(["Where the GPUs stood:", *rows[:_MOST_ROWS]])
    lines = [group[0].line for group in groups[:_MOST_ROWS]]
    return LoggedFailure(Role.ECHO, Cause.RUNTIME, summary, lines, culprits, advice, details=[table])


def _judged(groups: Sequence[_Group]) -> tuple[str, str, frozenset[int]]:
    """Return a summary, advice and the culprits."""
    last, *others = groups
    if not others:
        return f"XLA gave up on {_who(last)}: {_where(last)}", _IF_ALIKE, frozenset()
    if len({_progress(group).thunks for group in groups}) > 1 or len(_programs(groups)) > 1:
        return "XLA gave up on GPUs that were in different programs", _IF_OTHER_PROGRAMS, frozenset()
    if not all(_is_on_the_way(_progress(last), _progress(group)) for group in others):
        return "XLA gave up on GPUs that took different ways through one program", _IF_DIVERGED, frozenset()
    summary = f"{_who(last)} fell behind inside a program: {_where(last)}"
    if len(last) > sum(map(len, others)):  # they may be waiting for the few, which passed over a branch
        return summary, _IF_DIVERGED, frozenset()
    return summary, _IF_BEHIND, _ranks(last)


def _is_on_the_way(behind: DeviceProgress, ahead: DeviceProgress) -> bool:
    """Whether one place may come before another in the same run of a program."""
    if behind.completed == ahead.completed:
        return False
    if not behind.name or not ahead.name:
        return True
    for (loop, its_pass), (other_loop, other_pass) in zip(behind.loops, ahead.loops):
        if loop != other_loop:
            break
        if its_pass != other_pass:
            return its_pass < other_pass
    if behind.loops and not ahead.loops:
        return False  # it may be in a pass that the other never made
    return behind.index < ahead.index


def _progress(group: _Group) -> DeviceProgress:
    assert group[0].progress
    return group[0].progress


def _place(failure: LoggedFailure) -> Hashable:
    return astuple(replace(_progress([failure]), device=0))


def _programs(groups: Sequence[_Group]) -> set[str]:
    return {_progress(group).program for group in groups} - {""}


def _ranks(group: _Group) -> frozenset[int]:
    return frozenset(failure.line.rank for failure in group if failure.line.rank is not None)


def _who(group: _Group) -> str:
    devices = {_progress([failure]).device for failure in group}
    if ranks := _ranks(group):
        return f"{label(ranks)} ({label(devices, 'device')})"
    if len(devices) == len(group):
        return label(devices, "device")
    return counted(len(group), "device")  # of several processes, each of which counts from 0


def _where(group: _Group) -> str:
    progress = _progress(group)
    words = f"in {progress.name}" if progress.name else "with nothing pending"
    if progress.program:
        words += f" of {progress.program}"
    for loop, its_pass in progress.loops:
        words += f", in iteration {its_pass} of {loop}"  # counted from 0, as in the line that is quoted
    return words
