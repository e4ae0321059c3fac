"""Say how far the program's main loop had come: which launch of its step function, or which MPI call from a line.

Each record carries its own number, so the count is right however little of the trace is left or was read.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.grouping import variants
from allranks.english import label
from allranks.trace.cell import Call, Cell, Events
from allranks.trace.entries.base import at_line
from allranks.trace.masks import has_flag, is_numbered
from allranks.trace.records import Flag, stack_of

_RECENT = 4096  # records, among which the step is looked for
_MOST_COUNTS = 3  # in one sentence


class StepRate(NamedTuple):
    step: Call
    per_second: float


def step_rate(cell: Cell, rank: int, since: int, until: int) -> StepRate | None:
    """How often a rank ran the program's step between two times, as far as its records reach back."""
    step = _find_step(cell, {rank: None})
    if step is None:
        return None
    events = cell.ranks[rank].events
    is_inside = (events["start"] >= since) & (events["start"] <= until)
    steps = events[is_inside & (events["operation"] == step.operation_id) & (events["site"] == step.site_id)]
    if len(steps) < 2 or steps["start"][0] >= steps["start"][-1]:
        return None
    count = int(steps["device"][-1]) - int(steps["device"][0])
    if count <= 0:
        return None
    return StepRate(step, count * 1e9 / int(steps["start"][-1] - steps["start"][0]))


def step_reached(cell: Cell, calls: Mapping[int, Call | None]) -> str:
    """A sentence on the step at which these ranks made these calls; None stands for the end of a rank's records.

    The first rank that has been in a loop decides which step is meant. It is empty if none has.
    """
    step = _find_step(cell, calls)
    if step is None:
        return ""
    counts, is_in_step = {}, True
    for rank, call in calls.items():
        if not len(cell.ranks[rank].events):  # as with each of the thousands of ranks in a log
            continue
        latest = _latest_of_each_kind(cell, rank, call)
        own = next((each for each in latest if _kind_of(each) == _kind_of(step)), None)
        if own is None:
            continue
        if call and own.start == call.start:
            counts[rank] = own.device - 1
        else:
            counts[rank], is_in_step = own.device, False
    return _sentence(step, counts, is_in_step=is_in_step, is_of_all=len(counts) == len(calls))


def _find_step(cell: Cell, calls: Mapping[int, Call | None]) -> Call | None:
    for rank, call in calls.items():
        if candidates := list(filter(_may_be_step, _latest_of_each_kind(cell, rank, call))):
            return max(candidates, key=_likeness_to_step)
    return None


def _latest_of_each_kind(cell: Cell, rank: int, call: Call | None) -> Iterator[Call]:
    """The last numbered record of each operation and site up to a call, the latest first."""
    events = _up_to(cell, rank, call)[::-1]
    events = events[is_numbered(events) & ~has_flag(events, Flag.PEEK)]
    _, rows = np.unique(events["operation"] ^ events["site"], return_index=True)
    for row in np.sort(rows):
        yield cell.call(rank, events[row])


def _up_to(cell: Cell, rank: int, call: Call | None) -> Events:
    """A rank's recent records up to and with a call, without any gap among them."""
    seen = cell.ranks[rank]
    events = seen.events
    if call:
        rows = np.flatnonzero((events["serial"] == call.serial) & (events["start"] == call.start))
        events = events[: rows.max(initial=-1) + 1]
    events = events[-_RECENT:]
    if seen.unread or seen.damaged:
        gaps = np.flatnonzero(events["serial"][1:] != events["serial"][:-1] + np.uint64(1))
        events = events[gaps.max(initial=-1) + 1 :]
    return events


def _kind_of(call: Call) -> Hashable:
    """What the calls have in common that are numbered together."""
    if not call.is_launch:
        return call.operation_id, stack_of(call.site_id)
    return call.operation.name, _is_users(call)


def _is_users(call: Call) -> bool:
    return not call.site.jax_function and any(collective.frame for collective in call.operation.collectives)


def _may_be_step(call: Call) -> bool:
    """Whether it has run before, and is no helper that a library calls on the way, whose count would say nothing."""
    site = call.site
    if call.device < 2:
        return False
    if not call.is_launch:
        return site.callee.rpartition(".")[2].lower() == call.operation.name.lower()
    return not site.jax_function or all(frame.user for frame in site.stack[:1])


def _likeness_to_step(call: Call) -> tuple[bool, bool, int]:
    """A step is a function of the user's, runs often and takes the whole model."""
    return call.is_launch, _is_users(call), call.device * max(1, len(call.operation.arguments))


def _sentence(step: Call, counts: dict[int, int], *, is_in_step: bool, is_of_all: bool) -> str:
    """`counts` has the steps that each rank had begun before its call."""
    noun = "launch" if step.is_launch else "call"
    of_step = f"of {step.function}{at_line(step.frame)}"
    groups = variants(counts)
    if is_in_step:
        start, offset = "This is", 1
    else:
        start, offset = "This came after", 0
    first = f"{start} {noun} {groups[0].value + offset:,} {of_step}"
    if len(groups) == 1 and is_of_all:
        return f"{first}."
    parts = [f"{first} on {label(groups[0].ranks)}"]
    for ranks, count in groups[1:_MOST_COUNTS]:
        parts.append(f"{noun} {count + offset:,} on {label(ranks)}")
    if len(groups) > _MOST_COUNTS:
        parts.append("others elsewhere")
    return f"{', '.join(parts)}."
